"""`export vllm --measure` from end to end, and its worker process."""

import json
import sys
from contextlib import closing, nullcontext

import pytest

import heurcache as hc
from heurcache.export.measure import run
from heurcache.export.measure.worker import WorkerTimer
from heurcache.export.serving import BATCH_SIZES
from tools.bench.measure import ReplayedTimer, plain_default

# So short a time leaves room for the default alone, however fast the machine is.
INSTANT = "0.000001"
MODEL = {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "hidden_size": 32,
}


@pytest.fixture
def export(cli, tmp_path):
    def run_export(*options):
        return cli("export", "vllm", "--device", "H100", "-o", tmp_path / "out", *options)

    return run_export


def written_rows(tmp_path):
    [path] = (tmp_path / "out").glob("*.json")
    return {int(tokens): row for tokens, row in json.loads(path.read_text()).items()}


def test_the_installed_engine_is_timed_in_a_worker(export, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    (tmp_path / "site/vllm").mkdir(parents=True)
    (tmp_path / "site/vllm/__init__.py").write_text(
        "import pytest\n"
        "from tests.export.measure import stand_in\n"
        "stand_in.install(pytest.MonkeyPatch())\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    (tmp_path / "config.json").write_text(json.dumps(MODEL))

    status, out, err = export("--model", tmp_path / "config.json", "--measure", INSTANT)
    assert status == 0, err
    assert written_rows(tmp_path) == {tokens: plain_default(tokens) for tokens in BATCH_SIZES}
    assert "4096 1 333.3 333.3 1.00x 128 128 64 1 8 3 (default)" in " ".join(out.split())
    assert "assume" not in out
    assert "vllm" not in sys.modules


def test_a_second_run_improves_the_first_runs_file_and_prints_the_gain(
    export, tmp_path, monkeypatch
):
    timer = ReplayedTimer(lambda tokens, config: 0.3 if config == plain_default(tokens) else 0.2)
    monkeypatch.setattr(run, "open_engine", lambda _: nullcontext(timer))
    real_measure = run.measure
    monkeypatch.setattr(run, "measure", lambda *a, **k: real_measure(*a, **k, clock=timer.clock))
    layer = ("--experts", 48, "--width", 2560)

    assert export(*layer, "--measure", INSTANT)[0] == 0
    status, out, err = export(*layer, "--measure", 18)
    assert status == 0, err
    assert out.count("1.50x") == len(BATCH_SIZES)
    assert "resumed from 54 earlier timings" in out
    assert "assume a hidden size of 4096 and a top-k of 8" in out
    assert "never timed" not in out
    assert all(row != plain_default(tokens) for tokens, row in written_rows(tmp_path).items())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--experts", 8, "--width", 64, "--measure", 1), "this Python has no vllm"),
        (("--experts", 8, "--width", 64, "--measure", 0), "minutes"),
        (("--experts", 8, "--width", 64, "--measure", "nan"), "minutes"),
        (("--experts", 8, "--width", 64, "--measure", 1e9), "minutes"),
        (("--gemm", "1024,1024", "--measure", 1), "only MoE layers"),
    ],
)
def test_nothing_is_written_if_it_cannot_be_measured(export, tmp_path, monkeypatch, options, cause):
    monkeypatch.setattr(run, "find_spec", lambda _: None)
    status, _, err = export(*options)
    assert status == 2
    assert cause in err
    assert not (tmp_path / "out").exists()


# The worker unpickles its timer by name, so the class must be in a module that it can import.
FAULTY_TIMER = """
import os, threading
from heurcache.export.measure.timer import Timing

class Timer:
    def versions(self):
        return {"folder": os.environ.get("VLLM_TUNED_CONFIG_FOLDER", "unset")}

    def time(self, tokens, config):
        if config["fault"] == "crash":
            os._exit(9)
        if config["fault"] == "hang":
            threading.Event().wait()
        if config["fault"] == "error":
            raise RuntimeError("an illegal memory access")
        return Timing(float(os.getpid()))
"""


@pytest.fixture
def faulty_timer(tmp_path, monkeypatch):
    (tmp_path / "faulty_timer.py").write_text(FAULTY_TIMER)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("faulty_timer").Timer
    del sys.modules["faulty_timer"]


def test_a_worker_is_replaced_after_a_fault(faulty_timer, monkeypatch):
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", "tuned")
    with closing(WorkerTimer(faulty_timer)) as timer:
        assert timer.versions() == {"folder": "unset"}
        before = timer.time(1, {"fault": None})
        assert "illegal memory" in timer.time(1, {"fault": "error"}).failure
        after = timer.time(1, {"fault": None})
        assert "status 9" in timer.time(1, {"fault": "crash"}).failure
    assert after.failure is None
    assert after.time_ms != before.time_ms  # The times are the workers' process ids.


def test_a_kernel_that_hangs_is_a_failure(faulty_timer):
    with closing(WorkerTimer(faulty_timer, timeout_s=0.05)) as timer:
        assert "killed" in timer.time(1, {"fault": "hang"}).failure


def test_a_worker_that_cannot_start_gives_its_cause():
    with pytest.raises(hc.InvalidInput, match="cannot measure: TypeError"):
        WorkerTimer(len).versions()
