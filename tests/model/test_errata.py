import math

import numpy as np
import pytest

from heurcache import ConvProblem, InvalidInput, ModelCache
from heurcache.model.build import assemble, save
from heurcache.model.metadata import Known, Metadata, Side
from tests import toy

ERRATUM = """\
[[erratum]]
arch = "gfx942"
kernel = "FwdB"
reason = "hangs"
when = { batch = { min = 17, max = 31 }, dtype = "FP16" }
"""


def conv(batch, dtype="fp16"):
    return ConvProblem((batch, 64, 56, 56), (64, 64, 3, 3), padding=1, dtype=dtype)


@pytest.fixture
def cache_with(tmp_path):
    toy.write(tmp_path)
    toy.write(tmp_path, "gfx950")
    toy.write(tmp_path, solver="Tuned")

    def make(text, encoding="utf-8"):
        (tmp_path / "errata.toml").write_bytes(text.encode(encoding))
        return ModelCache([tmp_path], errata=tmp_path / "errata.toml")

    return make


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("candidates", [None, ["FwdB", "Wino"]])
def test_an_erratum_puts_its_kernel_last_where_its_conditions_hold(
    cache_with, encoding, candidates
):
    cache = cache_with(ERRATUM.replace("\n", "\r\n"), encoding)
    problems = [conv(16), conv(20), conv(32), conv(20, "fp32")]
    singly = [cache.rank("gfx942", one, None, candidates) for one in problems]
    for rankings in (singly, cache.rank_many("gfx942", problems, None, candidates)):
        assert [one.best == "FwdB" for one in rankings] == [True, False, True, True]
        hit = rankings[1]
        assert (hit.names[-1], hit.scores[-1]) == ("FwdB", -math.inf)
        assert "FwdB: errata: hangs" in hit.explain()
    assert cache.rank("gfx950", conv(20)).best == "FwdB"


def test_a_borrowing_arch_keeps_its_own_errata(cache_with):
    cache = cache_with(ERRATUM.replace("gfx942", "gfx1100"))
    assert cache.rank("gfx1100", conv(20), borrow="gfx942").best != "FwdB"
    assert cache.rank("gfx942", conv(20)).best == "FwdB"


@pytest.mark.parametrize(("device", "hit"), [("@80", True), ("@304", False), ("", True)])
def test_an_erratum_for_one_count_of_compute_units(cache_with, device, hit):
    cache = cache_with(ERRATUM.replace("gfx942", "gfx942@80"))
    assert (cache.rank("gfx942" + device, conv(20)).best != "FwdB") == hit


def test_with_everything_ruled_out_the_best_is_still_one_that_could_serve(cache_with):
    cache = cache_with('[[erratum]]\narch = "*"\nkernel = "*"\nreason = "all bad"')
    ranking = cache.rank(
        "gfx942", ConvProblem((1, 1, 3, 3), (1, 1, 3, 3), direction="backward_data")
    )
    assert (ranking.best, ranking.names, ranking.scores) == (
        "Bwd",
        ["Bwd", "Wino"],
        [-math.inf] * 2,
    )


def test_an_erratum_for_a_solver_covers_its_configurations(cache_with):
    cache = cache_with(ERRATUM.replace("FwdB", "Tuned"))
    assert set(cache.rank("gfx942", conv(20), "Tuned").reasons) == {"errata: hangs"}
    assert set(cache.rank("gfx942", conv(20)).reasons) == {None}


def test_an_erratum_for_a_tables_configurations(cache_with, tmp_path):
    sides = Side("fields-1", ["m"]), Side("fields-1", ["tile"])
    metadata = Metadata("sm90", "mm", *sides, [Known({"tile": 64}), Known({"tile": 256})])
    save(assemble(metadata, toy.linear(np.eye(1)), toy.linear(np.eye(1))), tmp_path)
    cache = cache_with(
        '[[erratum]]\narch = "sm90"\nkernel = "mm"\nreason = "spills"\n'
        "config = { tile = { min = 200 } }\nwhen_fields = { m = { multiple_of = 2 } }"
    )
    assert [cache.rank("sm90", {"m": m}, "mm").best["tile"] for m in (3, 4)] == [256, 64]


def test_removing_an_erratum_drops_remembered_rankings(cache_with, tmp_path):
    cache = cache_with(ERRATUM)
    assert cache.rank("gfx942", conv(20)).best != "FwdB"
    (tmp_path / "errata.toml").write_text("")
    assert cache.refresh().swapped == (tmp_path / "errata.toml",)
    assert cache.rank("gfx942", conv(20)).best == "FwdB"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batch", "bacth", "erratum 1: when: 'bacth' is not one of batch"),
        ("FP16", "half", "dtype 'half' is not one of"),
        ("min = 17", "least = 17", "'least' is not min, max"),
        ("min = 17", "min = 99", "min above its max"),
        ("min = 17", "min = nan", "min cannot be nan"),
        ("{ min = 17, max = 31 }", '"20"', "batch must be a number"),
        ('reason = "hangs"', "", "reason must be given"),
        ("kernel", "kernal", "unknown key 'kernal'"),
        ("[[erratum]]", "[[errata]]", r"must start with \[\[erratum\]\]"),
        ('"hangs"', "hangs", "not valid TOML.*line 4"),
        ('"hangs"', "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_file_is_an_error_not_a_silent_pass(cache_with, old, new, message):
    with pytest.raises(InvalidInput, match=rf"errata\.toml: .*{message}"):
        cache_with(ERRATUM.replace(old, new)).rank("gfx942", conv(20))
