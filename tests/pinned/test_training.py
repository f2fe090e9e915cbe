"""`train` on each kind of file: what it writes and prints, not the numbers that it learns."""

import json
import re

import pytest

import heurcache as hc
from tests.pinned.pins import CK

pytest.importorskip("torch")

WIDTHS = [(inputs, outputs) for inputs in range(16, 97, 16) for outputs in (16, 24, 32, 256, 512)]


def conv(inputs, outputs):
    return hc.ConvProblem((2, inputs, 32, 32), (outputs, inputs, 3, 3), dtype="bf16")


def instance(outputs):
    tile = 32 if outputs < 256 else 256
    return (
        f"DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle<256, 128, {tile}, 32, Default, "
        "32, 32, 2, 2, 8, 8, 8, 1, 1, 1>"
    )


@pytest.fixture
def train(cli, tmp_path):
    """Train on one file of these lines, check what is said and written, and give a cache."""

    def run(name, lines, model, *options):
        source, folder = tmp_path / name, tmp_path / "models"
        source.write_text("".join(f"{line}\n" for line in lines))
        status, out, err = cli("train", source, "-o", folder, "--credit", "our lab", *options)
        assert status == 0, err
        assert [path.name for path in folder.iterdir()] == [model]
        assert re.match(rf"wrote {re.escape(str(folder / model))} \(\d+ kB\)\n", out)
        assert re.search(rf"^  {name}, \d+ records, .*:\n    .*fixed order", out, re.M)
        assert cli("verify", folder)[0] == 0
        listed = cli("models", "--models", folder, "--arch", model.split(".")[0], "--json")[1]
        (about,) = [json.loads(line) for line in listed.splitlines() if str(folder) in line]
        assert (about["provenance"]["data"], about["provenance"]["credit"]) == ([name], "our lab")
        assert {"data", "method", "summary", "model", "fixed_order"} <= about["held_out"][0].keys()
        return hc.ModelCache([folder])

    return run


def test_a_find_db(train):
    rest = "0,miopenConvolutionFwdAlgoGEMM"
    lines = [f"{conv(c, k).key}=Narrow:{k / 100},{rest};Wide:1,{rest}" for c, k in WIDTHS]
    cache = train("gfx90a68.HIP.fdb.txt", lines, "gfx90a.hcm")
    narrow, wide = cache.rank_many("gfx90a", [conv(64, 16), conv(64, 512)])
    assert (narrow.best, wide.best, narrow.in_domain) == ("Narrow", "Wide", True)
    assert narrow.times_ms[0] < narrow.times_ms[1]


def test_a_perf_db(train):
    lines = [
        f"2x{c}x32x32x1x3x3x1x{k}x2x0x0x0x1x1x0x1x1x0x0x1xNCHWxBF16xF={CK}:{instance(k)}"
        for c, k in WIDTHS
    ]
    cache = train("gfx942130.udb.txt", lines, f"gfx942.{CK}.hcm")
    for outputs in (16, 512):
        ranking = cache.rank("gfx942", conv(64, outputs), CK)
        assert (ranking.best, ranking.times_ms) == (instance(outputs), None)


def test_a_table(train):
    sizes = [2**power + extra for power in range(4, 11) for extra in (0, 8)]
    rows = [f"{m},{block},{-(-m // block) * (block + 40)}" for m in sizes for block in (16, 256)]
    options = "--arch sm90 --solver mm --problem m --config block --time us"
    cache = train("mm.csv", ["m,block,us", *rows], "sm90.mm.hcm", *options.split())
    small, large = cache.rank_many("sm90", [{"m": 16}, {"m": 1024}], "mm")
    assert (small.best, large.best) == ({"block": 16}, {"block": 256})
    assert 0.3 < large.times_ms[0] < 4  # It took 1,184 us.
