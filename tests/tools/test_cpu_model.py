"""Tests the shipped `cpu` model, its timings, and the tools that make and measure it."""

import math
from pathlib import Path

import pytest

from heurcache import ModelCache
from heurcache.dispatch.kernels import builtin_kernels
from heurcache.families.conv import CONV
from heurcache.formats.timings import read_timings
from heurcache.model.model import network_of
from tools import cpu_workload
from tools.resnet50_layers import layers

ROOT = Path(__file__).parents[2]
RESNET = [layer.problem for layer in layers(16)]


@pytest.fixture(scope="module")
def records():
    return read_timings(ROOT / "tools" / "cpu-timings.jsonl.xz").records


@pytest.fixture(scope="module")
def cache():
    return ModelCache([ROOT / "models"])


def test_it_learnt_from_these_timings_and_no_layer_of_resnet50(records, cache):
    assert network_of(cache.get_model("cpu")).metadata.provenance["records"] == len(records)
    assert {CONV.group(record.problem) for record in records}.isdisjoint(map(CONV.group, RESNET))
    assert all(cache.rank("cpu", problem).in_domain for problem in RESNET)


def test_it_knows_every_built_in_kernel(cache):
    pytest.importorskip("torch")
    assert set(cache.get_model("cpu").candidates) == {kernel.name for kernel in builtin_kernels()}


@pytest.mark.parametrize("with_torch", [True, False])
def test_it_beats_the_fixed_order_on_its_timings(records, cache, with_torch):
    model_loss = fixed_order_loss = 0.0
    for record in records:
        times = dict(zip(record.candidates, record.times_ms, strict=True))
        names = [name for name in times if with_torch or not name.startswith("torch")]
        best = min(times[name] for name in names)
        pick = cache.rank("cpu", record.problem, candidates=names).best
        model_loss += math.log(times[pick] / best)
        fixed_order_loss += math.log(times[names[0]] / best)
    assert model_loss < fixed_order_loss / 2


def test_the_workload_is_seeded_and_leaves_resnet50_out():
    problems = cpu_workload.workload(RESNET, 200)
    assert len(set(problems)) == 200 and problems == cpu_workload.workload(RESNET, 200)
    assert set(map(CONV.group, problems)).isdisjoint(map(CONV.group, RESNET))


def test_the_benchmark_runs(capsys):
    pytest.importorskip("torch")
    from tools.bench import cpu_kernels as bench_kernels

    bench_kernels.main(["--batch", "1", "--rounds", "1", "--shrink", "16"])
    lines = capsys.readouterr().out.splitlines()
    # There is a header, a line for each distinct layer, and five totals.
    assert len(lines) == 1 + len(set(RESNET)) + 5
    assert "dispatcher / conv2d" in lines[-1]
