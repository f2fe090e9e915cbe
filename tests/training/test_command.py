import sys

import pytest

import heurcache as hc
from heurcache.families.base import Record
from heurcache.model.model import network_of
from tests.training.world import conv, records, write_find_db

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def db(tmp_path):
    return write_find_db(tmp_path / "gfx90a68.HIP.3_5_2.ufdb.txt", records())


def test_a_find_db_gives_a_model_that_the_cache_serves(cli, db, tmp_path):
    status, out, err = cli("train", db, "--credit", "our lab", "-o", tmp_path / "new")
    assert status == 0
    assert "fixed order" in out
    assert "no better" not in out
    assert "training gfx90a.hcm: 50%" in err
    cache = hc.ModelCache([tmp_path / "new"])
    assert cache.rank("MI210", conv(batch=128)).best == "ConvLargeFwd"
    assert not cache.rank("MI250X", conv()).in_domain
    assert cache.get_model("gfx90a")._network.metadata.provenance["credit"] == "our lab"


@pytest.mark.parametrize(
    ("arch", "name"), [("MI210", "gfx90a.hcm"), ("gfx90a@104", "gfx90a@104.hcm")]
)
def test_the_file_name_has_compute_units_only_if_the_arch_spells_them_out(
    cli, db, tmp_path, arch, name
):
    assert cli("train", db, "--arch", arch, "-o", tmp_path)[0] == 0
    assert [path.name for path in tmp_path.glob("*.hcm")] == [name]


def test_it_says_when_a_fixed_order_does_as_well(cli, tmp_path):
    dull = [Record(record.problem, ("A", "B"), (1.0, 2.0)) for record in records()]
    db = write_find_db(tmp_path / "dull.txt", dull)
    status, out, _ = cli("train", db, "--arch", "gfx1100", "-o", tmp_path)
    assert status == 0
    assert "no better than the best fixed order" in out


def test_from_a_shipped_model_keeps_its_solvers_and_credit(cli, db, tmp_path):
    status, out, _ = cli("train", db, "--arch", "gfx1100", "--from", "gfx942", "-o", tmp_path)
    assert status == 0
    assert "may have seen them" in out
    model = hc.ModelCache([tmp_path]).get_model("gfx1100")
    assert {"ConvLargeFwd", "GemmWrwUniversal"} <= set(model.candidates)
    assert "Advanced Micro Devices" in model._network.metadata.provenance["credit"]


def test_from_says_whether_it_helped_and_keeps_the_versions(cli, db, tmp_path):
    assert cli("train", db, "-o", tmp_path / "first")[0] == 0
    first = tmp_path / "first" / "gfx90a.hcm"
    reversed_times = [record._replace(times_ms=record.times_ms[::-1]) for record in records()]
    update = write_find_db(tmp_path / "gfx90a68.HIP.3_10_0_abc.ufdb.txt", reversed_times)
    out = cli("train", update, "--from", first, "-o", tmp_path)[1]
    assert "; starting model " in out
    assert "Training helped" in out
    provenance = network_of(hc.ModelCache([tmp_path]).get_model("gfx90a")).metadata.provenance
    assert provenance["miopen_versions"] == ["3.5.2", "3.10.0"]

    # The starting model already picks the winner of each of these.
    easy = write_find_db(db, [record for record in records() if len(record.candidates) == 3])
    assert "Training did not help" in cli("train", easy, "--from", first, "-o", tmp_path)[1]


def test_the_newest_version_has_the_last_word_whatever_the_order_of_files(cli, db, tmp_path):
    problem = conv(batch=128)
    upset = Record(problem, ("ConvSmallFwd", "ConvLargeFwd"), (1.0, 2.0))
    newer = write_find_db(tmp_path / "gfx90a68.HIP.3_10_0_abc.ufdb.txt", [upset])
    assert cli("train", db, newer, "-o", tmp_path)[0] == 0
    assert hc.ModelCache([tmp_path]).rank("gfx90a", problem).best == "ConvSmallFwd"


def test_a_perf_db_with_few_winners_is_only_noted(cli, db, tmp_path):
    perf = tmp_path / "gfx90a68.udb.txt"
    perf.write_text("2x64x28x28x1x3x3x1x64x8x0x0x0x1x1x0x1x1x0x0x1xNCHWxFP32xF=ConvX:1,2\n")
    status, _, err = cli("train", db, perf, "-o", tmp_path)
    assert status == 0
    assert "note: too few records to train a model of ConvX" in err
    assert cli("train", perf, "-o", tmp_path)[0] == 2


def test_a_table_reaches_its_trainer(cli, tmp_path, monkeypatch):
    from heurcache.training.learners import table
    from tools import simulate_table

    monkeypatch.setattr(table, "_MAX_TIMINGS_STEPS", 10)
    simulate_table.write(tmp_path / "mm.csv", 40, 6)
    columns = "--problem", "m, k, n, dtype", "--config", ",".join(simulate_table.CONFIG)
    options = "--arch", "H100", "--solver", "mm", "--time", "time_ms", "-o", tmp_path
    assert cli("train", tmp_path / "mm.csv", *columns, *options)[0] == 0
    problem = simulate_table.problems(1)[0]
    assert len(hc.ModelCache([tmp_path]).rank("sm90", problem, solver="mm").times_ms) == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{db} --solver ConvX -o {out}", "no tuned configuration of ConvX"),
        ("{db} --solver ../x -o {out}", "not a solver's name"),
        ("{db} -o {db}/models", "is not a folder"),
        ("{db} -o {out}.hcm", "takes a folder"),
        ("{db} --from gfx9999 -o {out}", "cannot find the gfx9999 solver model"),
        ("{db} --problem m,n -o {out}", "is not a table"),
        ("{db} --device x -o {out}", "no file holds any"),
        ("{db}.gone -o {out}", "cannot read it"),
        ("{few} -o {out}", "give --arch"),
        ("{few} --arch gfx942 -o {out}", "too few records"),
        ("{table} --arch sm90 -o {out}", "a table needs"),
    ],
)
def test_bad_input_is_one_error_and_writes_nothing(cli, db, tmp_path, arguments, message):
    few, table = write_find_db(tmp_path / "few.txt", records()[:8]), tmp_path / "mm.csv"
    table.write_text("m,us\n1,2\n")
    paths = {"db": db, "few": few, "table": table, "out": tmp_path / "out"}
    status, out, err = cli("train", *(word.format(**paths) for word in arguments.split()))
    assert (status, out) == (2, "")
    assert message in err.partition("error: ")[2]
    assert not list(tmp_path.glob("out*"))


def test_without_torch_it_names_the_extra(cli, db, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    status, _, err = cli("train", db, "-o", tmp_path)
    assert status == 2
    assert ".[train]" in err
