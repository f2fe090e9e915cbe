"""Against real Triton, whose interpreter runs kernels on a CPU. The clock is the tests' own."""

import logging
import shutil
from pathlib import Path

import pytest

import heurcache as hc
from heurcache.formats.tables.measurements import read_records
from heurcache.formats.tables.table import read_mappings
from heurcache.triton import prune, record
from tests.triton.doubler import BLOCKS, FAILING, SIZES, Doubler

OLD_TABLE = Path(__file__).parents[1] / "fixtures/table-1/recorded.csv"


@pytest.fixture(autouse=True)
def modules(interpreter):
    global torch, triton, tl
    torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton")
    tl = triton.language


def pruned(folder, top_k=2, solver="double", errata=None, **options):
    cache = hc.ModelCache([folder], errata=errata)
    return Doubler(prune_configs_by=prune(solver, top_k, cache=cache), **options)


def test_the_recorder_writes_each_timing(folder):
    rows = read_mappings(folder / "double.csv")
    assert len(rows) == len(SIZES) * 5
    assert rows[0] == {
        "table_format": 1,
        "device": "interpreter",
        "N": 8,
        "dtype": "torch.float32",
        "dtypes": "x=float32 y=float32",
        "BLOCK": 16,
        "num_warps": 4,
        "num_ctas": 1,
        "num_stages": 3,
        "time_ms": 5,
    }
    assert (rows[4]["BLOCK"], rows[4]["time_ms"]) == (FAILING, -1)


def test_a_pruned_run_times_only_the_first_k_and_finds_the_best(folder):
    double = pruned(folder)
    for size, best in ((14, 16), (60, 64), (800, 1024)):
        timed = double(size)
        assert (len(timed), FAILING in timed, double.block) == (2, False, best)


@pytest.mark.parametrize(("size", "dtype"), [(1100, "float32"), (60, "float16")])
def test_all_are_kept_outside_the_domain(folder, size, dtype):
    assert pruned(folder)(size, dtype) == [*BLOCKS, FAILING]


@pytest.mark.parametrize("content", [None, b"damaged"])
def test_all_are_kept_without_a_model_and_one_warning_says_so(tmp_path, caplog, content):
    if content:
        (tmp_path / "cpu.double.hcm").write_bytes(content)
    double = pruned(tmp_path)
    assert double(14) == double(60) == [*BLOCKS, FAILING]
    ours = [one for one in caplog.records if one.name == "heurcache.triton"]
    assert [one.levelno for one in ours] == [logging.WARNING]


def test_what_the_model_cannot_judge_is_kept(folder):
    keep = prune("double", 1, cache=hc.ModelCache([folder]))["early_config_prune"]
    configs = [triton.Config(k) for k in ({"OTHER": 1}, {"BLOCK": 1024}, {"BLOCK": 64})]
    arguments = {"x": torch.zeros(1), "N": tl.constexpr(60)}
    assert keep(configs, arguments, configs=None) == [configs[2], configs[0]]


def test_a_problem_function_adds_columns(folder, tmp_path):
    def describe(arguments):
        return {"N": len(arguments["x"]), "out": arguments["y"].dtype}

    extra = [triton.Config({"BLOCK": 32}, maxnreg=64)]
    Doubler(record(tmp_path / "t.jsonl", problem=describe), extra)(20)
    rows = read_mappings(tmp_path / "t.jsonl")
    assert [(row["out"], row["maxnreg"]) for row in rows[-2:]] == [
        ("torch.float32", None),
        ("torch.float32", 64),
    ]
    options = prune("double", 1, problem=describe, cache=hc.ModelCache([folder]))
    configs = [triton.Config({"BLOCK": block}) for block in BLOCKS]
    arguments = dict.fromkeys("xy", torch.zeros(60))
    assert options["early_config_prune"](configs, arguments) == [configs[1]]


def test_the_arch_is_that_of_tritons_target(monkeypatch, tmp_path, caplog):
    from triton.backends.compiler import GPUTarget

    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", 90, 32)

    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(triton.runtime.driver, "_active", Driver())
    keep = prune("double", cache=hc.ModelCache([tmp_path]))["early_config_prune"]
    keep([triton.Config({})], {})
    assert "sm90.double.hcm" in caplog.text


def test_misuse_is_refused_at_once(tmp_path):
    for top_k in (0, 0.5, True):
        with pytest.raises(hc.InvalidInput, match="top_k"):
            prune("double", top_k)
    with pytest.raises(hc.InvalidInput, match=r"above @triton\.autotune"):
        record(tmp_path / "t.csv")(lambda: None)


def test_runs_that_differ_in_a_later_tensors_type_stay_two_problems(tmp_path, caplog):
    double = Doubler(record(tmp_path / "t.csv"))
    double(20, "float16")
    double(20, "float32")

    def problems(*paths):
        records = read_records(paths, ["N", "dtype"], ["BLOCK"], "time_ms")
        return [record.problem for record in records]

    assert [list(one) for one in problems(tmp_path / "t.csv")] == [["N", "dtype"]] * 2
    double(20, "float16", out="int8")
    mixes = ["x=float16 y=float16", "x=float16 y=int8", "x=float32 y=float32"]
    assert [one["dtypes"] for one in problems(tmp_path / "t.csv")] == mixes
    assert "added dtypes to --problem" in caplog.text
    both = problems(tmp_path / "t.csv", OLD_TABLE)
    assert [one["dtypes"] for one in both] == [*mixes, None]


def test_a_table_without_dtypes_still_takes_rows(tmp_path, caplog):
    path = tmp_path / "old.csv"
    path.write_text("table_format,device,N,dtype,BLOCK,num_warps,num_ctas,num_stages,time_ms\n")
    double = Doubler(record(path))
    double(20, "float16")
    assert not caplog.text
    double(20, "float16", out="int8")
    assert {row["dtype"] for row in read_mappings(path)} == {"torch.float16", "x=float16 y=int8"}
    assert "Start a new file" in caplog.text
    with pytest.raises(hc.InvalidInput, match="num_ctas"):
        Doubler(record(shutil.copy(OLD_TABLE, tmp_path)))(20)


def test_other_parameter_names_are_the_cause_given(folder, caplog):
    keep = prune("double", 1, cache=hc.ModelCache([folder]))["early_config_prune"]
    configs = [triton.Config({"BLOCK_SIZE": block}) for block in BLOCKS]
    for _ in range(2):
        assert keep(configs, {"x": torch.zeros(1), "N": 60}) == configs
    [warning] = caplog.messages
    assert "keeping every configuration" in warning
    assert "'BLOCK_SIZE': 16" in warning and "no value for BLOCK;" in warning


def test_a_parameter_new_to_the_model_does_not_fill_every_place_with_one_tile(folder, caplog):
    def kept(top_k):
        keep = prune("double", top_k, cache=hc.ModelCache([folder]))["early_config_prune"]
        configs = [triton.Config({"BLOCK": b, "GROUP_M": g}) for g in (8, 1, 4) for b in BLOCKS]
        return [tuple(one.kwargs.values()) for one in keep(configs, {"x": torch.ones(1), "N": 60})]

    three = kept(3)
    assert three[0] == (64, 8) and len({block for block, _ in three}) == 3
    assert "never saw GROUP_M" in caplog.text
    assert kept(5)[4] == (64, 1)
