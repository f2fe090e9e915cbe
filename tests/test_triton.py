"""Against real Triton, whose interpreter runs kernels on a CPU. The clock is the tests' own."""

import logging
import math

import pytest

import heurcache as hc
from heurcache.devices.names import Arch
from heurcache.formats.base import ReadOptions
from heurcache.formats.reading import read_datasets
from heurcache.formats.tables.table import read_mappings
from heurcache.model.build import save
from heurcache.training.learners.base import Job
from heurcache.training.pipeline import train
from heurcache.triton import prune, record

BLOCKS = (16, 64, 256, 1024)
FAILING = 2048
SIZES = (8, 12, 16, 40, 50, 64, 150, 200, 256, 700, 900, 1024)


@pytest.fixture(scope="module", autouse=True)
def interpreter():
    global torch, triton, tl
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton")
        tl = triton.language
        yield


class Doubler:
    """An autotuned kernel that is fastest with the smallest block that covers its input."""

    def __init__(self, decorate=lambda kernel: kernel, extra=(), **options):
        configs = [triton.Config({"BLOCK": block}) for block in (*BLOCKS, FAILING)]

        @decorate
        @triton.autotune([*configs, *extra], key=["N"], do_bench=self.bench, **options)
        @triton.jit
        def double(x, y, N, BLOCK: tl.constexpr):
            places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(y + places, 2 * tl.load(x + places, places < N), places < N)

        self.kernel = double

    def bench(self, call, quantiles):
        call()
        self.timed.append(self.block)
        if self.block == FAILING:
            raise triton.OutOfResources(FAILING, 1024, "shared memory")
        time_ms = math.ceil(self.size / self.block) * (1 + self.block**0.5)
        return [time_ms, 0.9 * time_ms, 1.1 * time_ms]

    def grid(self, arguments):
        self.block = arguments["BLOCK"]
        return (triton.cdiv(self.size, self.block),)

    def __call__(self, size, dtype="float32"):
        """Run it, check the result, and return the blocks that were timed."""
        self.size, self.timed = size, []
        x = torch.arange(size).to(getattr(torch, dtype))
        y = torch.zeros_like(x)
        self.kernel[self.grid](x, y, N=size)
        assert torch.equal(y, 2 * x)
        return self.timed


@pytest.fixture(scope="module")
def folder(interpreter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    double = Doubler(record(folder / "double.csv"))
    for size in SIZES:
        double(size)
    columns = {"problem": ["N", "dtype"], "config": ["BLOCK", "num_warps"], "time": "time_ms"}
    datasets = read_datasets([folder / "double.csv"], ReadOptions("double", **columns))
    package = train(Job(Arch("cpu"), "double", settings={"steps": 100}), datasets)
    save(package, folder)
    return folder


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
