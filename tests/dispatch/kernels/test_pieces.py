import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from heurcache.dispatch.kernels import pieces
from tests.toy import HANG_S


@pytest.fixture
def one_helper(monkeypatch):
    monkeypatch.setattr(pieces, "thread_count", lambda: 2)
    monkeypatch.setattr(pieces, "_helpers", pieces._Helpers())


def test_a_helpers_error_reaches_the_caller(one_helper):
    both, caller = threading.Barrier(2), threading.get_ident()

    def work(_):
        both.wait(HANG_S)
        if threading.get_ident() != caller:
            raise MemoryError("in the helper")

    with pytest.raises(MemoryError, match="in the helper"):
        pieces.run_pieces(work, [0, 1])


def test_a_stuck_helper_holds_up_only_its_own_call(one_helper):
    inside, release, done = threading.Barrier(3), threading.Event(), []

    def stuck(_):
        inside.wait(HANG_S)
        assert release.wait(HANG_S)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(pieces.run_pieces, stuck, [0, 1])
        inside.wait(HANG_S)
        for _ in range(10):
            pieces.run_pieces(done.append, [0, 1, 2])
        assert done == [0, 1, 2] * 10 and not first.done()
        assert pieces._helpers._invitations.qsize() <= 2
        release.set()
        first.result(HANG_S)


@pytest.mark.parametrize(("asked", "count"), [("1", 1), ("3,1", 3), ("99", 8), ("0", 8), ("", 8)])
def test_omp_num_threads_is_honoured(monkeypatch, asked, count):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert pieces.thread_count.__wrapped__() == count


BUSY = """
import os, signal, sys, threading
sys.modules["torch"] = None
import numpy as np
from heurcache import ConvProblem
from heurcache.dispatch.kernels import builtin_kernels, pieces

pieces.thread_count = lambda: 2
problem = ConvProblem((4, 32, 24, 24), (32, 32, 3, 3))
x, w = np.ones(problem.input_shape, np.float32), np.ones(problem.weight_shape, np.float32)
kernels = [kernel for kernel in builtin_kernels() if kernel.applies(problem)]
started = threading.Barrier(len(kernels) + 1)

def loop(kernel):
    kernel.run(problem, x, w)
    started.wait()
    while True:
        kernel.run(problem, x, w)

for kernel in kernels:
    threading.Thread(target=loop, args=[kernel], daemon=True).start()
started.wait()
for _ in range(5):
    if not os.fork():
        signal.alarm(30)
        right = all(np.allclose(kernel.run(problem, x, w), 288) for kernel in kernels)
        os._exit(0 if right and threading.active_count() == 2 else 1)
    assert os.wait()[1] == 0
print(*(kernel.name for kernel in kernels))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_without_torch_a_busy_process_forks_and_exits_cleanly():
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", BUSY]
    run = subprocess.run(command, capture_output=True, text=True, timeout=4 * HANG_S)
    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout == "onnxruntime im2col_gemm winograd_2x2 winograd_4x4\n"
