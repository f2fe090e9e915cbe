"""Checking and timing a configuration, with a stand-in for vLLM and its GPU."""

import sys

import pytest

import heurcache as hc
from heurcache.export.measure.layer import layer_for
from heurcache.export.measure.timer import Timing
from heurcache.formats.serving.files import FileName
from tools.bench.measure import plain_default

pytest.importorskip("torch")
pytest.importorskip("triton")

from heurcache.export.measure.bench import Bench
from tests.export.measure import stand_in

NAME = FileName("vllm", "NVIDIA_H100_80GB_HBM3", n=16, experts=8)
LAYER = layer_for(NAME, hidden=64, top_k=2, total_experts=None)


@pytest.fixture(autouse=True)
def engine(monkeypatch):
    stand_in.install(monkeypatch)
    yield
    sys.modules.pop("heurcache.export.measure.adapter_vllm", None)


def time_with(tokens, **changes):
    return Bench(LAYER).time(tokens, plain_default(tokens) | changes)


@pytest.mark.parametrize("tokens", [1, 64])
def test_the_time_is_that_of_one_call_and_rounding_is_tolerated(tokens):
    assert time_with(tokens, num_stages=2, BLOCK_SIZE_K=256) == Timing(0.5)


@pytest.mark.parametrize(
    "stages", [stand_in.WRITES_NOTHING, stand_in.MISSES_A_VALUE, stand_in.GIVES_NAN]
)
def test_wrong_output_gets_no_time(stages):
    timing = time_with(64, num_stages=stages)
    assert timing.is_wrong
    assert timing.time_ms is None


def test_a_compiler_error_is_a_failure_unless_the_gpu_is_broken_too(monkeypatch):
    timing = time_with(8, num_stages=stand_in.DOES_NOT_COMPILE)
    assert timing == Timing(failure="RuntimeError: out of resource: shared memory")

    def synchronize():
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr("torch.cuda.synchronize", synchronize)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        time_with(8, num_stages=stand_in.DOES_NOT_COMPILE)


def test_another_gpu_than_the_files_is_refused():
    with pytest.raises(hc.InvalidInput, match=r"looks for .*H100.*, not for .*H200"):
        Bench(LAYER._replace(name=NAME._replace(device="NVIDIA_H200")))


def test_a_machine_with_no_gpu_is_refused(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(hc.InvalidInput, match="finds no GPU"):
        Bench(LAYER)
