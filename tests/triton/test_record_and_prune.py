"""Tests of `record` and `prune` with Triton's own autotuner, in its interpreter."""

import logging
import shutil
from pathlib import Path

import pytest

import heurcache as hc
from heurcache.formats.tables.measurements import read_records
from heurcache.formats.tables.table import read_mappings
from heurcache.triton import prune, record
from tests.triton.kernels import (
    BLOCKS,
    FAILING_BLOCK,
    SIZES,
    Doubler,
    block_configs,
    tl,
    torch,
    triton,
)

OLD_TABLE = Path(__file__).parents[1] / "fixtures/table-1/recorded.csv"


def pruned(models):
    return Doubler(prune_configs_by=prune("double", 2, cache=hc.ModelCache([models])))


def pruning_function(models, top_k=1, **options):
    return prune("double", top_k, cache=hc.ModelCache([models]), **options)["early_config_prune"]


def test_the_recorder_writes_each_timing(model_folder):
    rows = read_mappings(model_folder / "double.csv")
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
    assert (rows[4]["BLOCK"], rows[4]["time_ms"]) == (FAILING_BLOCK, -1)


def test_a_pruned_run_times_only_the_first_k_and_finds_the_best(model_folder):
    double = pruned(model_folder)
    for size, best in ((14, 16), (60, 64), (800, 1024)):
        timed = double(size)
        assert (len(timed), FAILING_BLOCK in timed, double.block) == (2, False, best)


@pytest.mark.parametrize(("size", "dtype"), [(1100, "float32"), (60, "float16")])
def test_all_are_kept_outside_the_domain(model_folder, size, dtype):
    assert pruned(model_folder)(size, dtype) == [*BLOCKS, FAILING_BLOCK]


@pytest.mark.parametrize("content", [None, b"damaged"])
def test_all_are_kept_without_a_model_and_one_warning_says_so(tmp_path, caplog, content):
    if content:
        (tmp_path / "cpu.double.hcm").write_bytes(content)
    double = pruned(tmp_path)
    assert double(14) == double(60) == [*BLOCKS, FAILING_BLOCK]
    ours = [entry for entry in caplog.records if entry.name == "heurcache.triton"]
    assert [entry.levelno for entry in ours] == [logging.WARNING]


def test_what_the_model_cannot_judge_is_kept(model_folder):
    keep = pruning_function(model_folder)
    configs = [triton.Config({"OTHER": 1}), *block_configs(1024, 64)]
    arguments = {"x": torch.zeros(1), "N": tl.constexpr(60)}
    assert keep(configs, arguments, configs=None) == [configs[2], configs[0]]


def test_a_problem_function_adds_columns(model_folder, tmp_path):
    def describe(arguments):
        return {"N": len(arguments["x"]), "out": arguments["y"].dtype}

    extra = [triton.Config({"BLOCK": 32}, maxnreg=64)]
    Doubler(record(tmp_path / "t.jsonl", problem=describe), extra)(20)
    rows = read_mappings(tmp_path / "t.jsonl")
    assert [(row["out"], row["maxnreg"]) for row in rows[-2:]] == [
        ("torch.float32", None),
        ("torch.float32", 64),
    ]
    keep = pruning_function(model_folder, problem=describe)
    configs = block_configs(*BLOCKS)
    arguments = dict.fromkeys("xy", torch.zeros(60))
    assert keep(configs, arguments) == [configs[1]]


def test_the_arch_is_that_of_tritons_target(monkeypatch, tmp_path, caplog):
    from triton.backends.compiler import GPUTarget

    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", 90, 32)

    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(triton.runtime.driver, "_active", Driver())
    keep = pruning_function(tmp_path)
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
        return [measured.problem for measured in records]

    assert [list(problem) for problem in problems(tmp_path / "t.csv")] == [["N", "dtype"]] * 2
    double(20, "float16", out="int8")
    mixes = ["x=float16 y=float16", "x=float16 y=int8", "x=float32 y=float32"]
    assert [problem["dtypes"] for problem in problems(tmp_path / "t.csv")] == mixes
    assert "added dtypes to --problem" in caplog.text
    both = problems(tmp_path / "t.csv", OLD_TABLE)
    assert [problem["dtypes"] for problem in both] == [*mixes, None]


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


def test_other_parameter_names_are_the_cause_given(model_folder, caplog):
    keep = pruning_function(model_folder)
    configs = [triton.Config({"BLOCK_SIZE": block}) for block in BLOCKS]
    for _ in range(2):
        assert keep(configs, {"x": torch.zeros(1), "N": 60}) == configs
    [warning] = caplog.messages
    assert "keeping every configuration" in warning
    assert "'BLOCK_SIZE': 16" in warning and "no value for BLOCK;" in warning


def test_a_parameter_new_to_the_model_does_not_fill_every_place_with_one_tile(model_folder, caplog):
    def kept(top_k):
        keep = pruning_function(model_folder, top_k)
        configs = [
            triton.Config({"BLOCK": block, "GROUP_M": group})
            for group in (8, 1, 4)
            for block in BLOCKS
        ]
        arguments = {"x": torch.ones(1), "N": 60}
        return [tuple(config.kwargs.values()) for config in keep(configs, arguments)]

    three = kept(3)
    assert three[0] == (64, 8) and len({block for block, _ in three}) == 3
    assert "never saw GROUP_M" in caplog.text
    assert kept(5)[4] == (64, 1)
