"""A family and a format that are defined outside the package go through the whole pipeline."""

import json
from typing import NamedTuple

import pytest

import heurcache as hc
from heurcache import families
from heurcache.devices.names import Arch
from heurcache.families.base import Family, Record
from heurcache.formats import reading
from heurcache.formats.base import Dataset
from heurcache.model.package import unpack
from heurcache.ranking.verification import save
from heurcache.training.learners import table
from heurcache.training.manifest import build, read_manifest

pytest.importorskip("torch")


class Transform(NamedTuple):
    size: int
    batch: int


class Transforms(Family):
    """A made-up family of FFTs, each spelt as "size*batch"."""

    name, group_noun = "fft", "size"

    def accept(self, given):
        if isinstance(given, str):
            return Transform(*map(int, given.split("*")))
        if not isinstance(given, Transform):
            raise hc.InvalidProblem("not a transform")
        return given

    def parse(self, text):
        return [self.accept(text)]

    def to_json(self, problem):
        return f"{problem.size}*{problem.batch}"

    def facts(self, problem):
        return problem._asdict()

    def group(self, problem):
        return str(problem.size)


class TransformLog:
    """A made-up format. After its title, each line has a problem and the times of `NAMES`."""

    def accepts(self, prefix):
        return prefix.startswith("FFT LOG")

    def read(self, paths, options):
        records = []
        for path in paths:
            with open(path) as stream:
                for problem, *times in map(str.split, stream.readlines()[1:]):
                    records.append(Record(FFT.accept(problem), NAMES, tuple(map(float, times))))
        return [Dataset(FFT, tuple(paths), None, records, Arch("toy1"))]


FFT, NAMES = Transforms(), ("radix2", "radix8")


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", (*families.FAMILIES, FFT))
    monkeypatch.setattr(reading, "FORMATS", (*reading.FORMATS, TransformLog()))
    monkeypatch.setattr(table, "_MAX_TIMINGS_STEPS", 80)
    lines = [f"{n}*{b} {n * b} {1000 * b}" for n in range(100, 3000, 70) for b in (1, 2, 4)]
    (tmp_path / "runs").write_text("\n".join(["FFT LOG", *lines]))
    return tmp_path / "runs"


def test_a_new_family_and_format_train_rank_and_are_judged(cli, log, tmp_path, monkeypatch):
    status, out, _ = cli("train", log, "-o", tmp_path)
    assert (status, "a fifth of the sizes held out" in out, "no better" in out) == (0, True, False)
    cache, here = hc.ModelCache([tmp_path]), ("--models", tmp_path)
    assert [cache.rank("toy1", Transform(n, 2)).best for n in (200, 2500)] == list(NAMES)
    ranked = json.loads(cli("rank", "--arch", "toy1", "2500*2", "--json", *here)[1])
    assert (ranked["problem"], ranked["candidates"][0]["name"]) == ("2500*2", "radix8")
    ours, fixed = map(json.loads, cli("eval", log, "--json", *here)[1].splitlines())
    assert ours["slowdown"] < 0.02 < 0.1 < fixed["slowdown"]
    assert cli("diff", "toy1", "toy1", log, *here)[1] == "0 of 126 picks change.\n"
    assert cli("verify", tmp_path)[0] == 0
    assert cli("train", log, "--from", "toy1", *here, "-o", tmp_path / "again")[0] == 0
    assert "family 'fft'" in cli("eval", log, "--arch", "gfx942")[2]
    monkeypatch.undo()
    with pytest.raises(hc.ModelCorrupt, match="family 'fft'"):
        hc.ModelCache([tmp_path]).get_model("toy1")


def test_a_manifest_builds_any_format_and_a_table(log, tmp_path):
    rows = [f"{n},{t},{abs(n - t) + 1},{int(t == 0)}" for n in range(40) for t in (0, 8, 32)]
    (tmp_path / "mm.csv").write_text("\n".join(["n,tile,us,err", *rows]))
    (tmp_path / "models.toml").write_text("""
        [[model]]
        arch = "toy1"
        data = ["runs"]
        [[model]]
        arch = "sm90"
        solver = "mm"
        data = ["*.csv"]
        problem = ["n"]
        config = ["tile"]
        time = "us"
        where = ["err=0"]
    """)
    for entry in read_manifest(tmp_path / "models.toml", tmp_path):
        save(unpack(build(entry)), tmp_path)
    cache = hc.ModelCache([tmp_path])
    assert cache.rank("toy1", "200*1").best == "radix2"
    assert cache.rank("sm90", {"n": 35}, "mm").names == [{"tile": 32}, {"tile": 8}]
