"""Tests of the dispatcher when the process exits or forks. Each runs in a process of its own."""

import os
import platform
import subprocess
import sys
import textwrap

import pytest

from tests.toy import HANG_S

PREAMBLE = """
import os, signal, sys, threading, time
import numpy as np
from heurcache import ModelCache
from heurcache.dispatch import Deadlines, Dispatcher, Kernel

X = np.ones((1, 1, 2, 2), np.float32)
def make(run, cleanup=10, **options):
    kernels = [Kernel("bad", run, lambda p: p.input_shape[0] == 1)]
    kernels.append(Kernel("good", lambda p, x, w: x + 1))
    deadlines = Deadlines(0.2, cleanup, 20)
    return Dispatcher("cpu", kernels, deadlines, cache=ModelCache([]), **options)
def conv(dispatcher, x=X):
    return dispatcher.conv(x, X[..., :1, :1]).max()
"""

ONNXRUNTIME = """
import onnxruntime
from tests.toy import graph
nodes = [("MatMul", [f"v{{i}}", "v0"], f"v{{i + 1}}") for i in range({})]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
session = onnxruntime.InferenceSession(graph(nodes, {{"v0": {}}}, [nodes[-1][2]], {{}}), options)
a = np.zeros(({},) * 2, np.float32)
step = lambda: session.run(None, {{"v0": a}})
"""
# What a stuck kernel does again and again: short native calls, or one that outlasts the process.
STUCK = {
    "asleep": "step = lambda: time.sleep(999)",
    "numpy": "a = np.zeros((9000, 9000))\nstep = lambda: a @ a",
    "onnxruntime": ONNXRUNTIME.format(1, 200, 200),
    "torch": "import torch\na = torch.ones(200, 200)\nstep = lambda: a @ a",
}


def run(*parts, arguments=()):
    script = PREAMBLE + "\n".join(map(textwrap.dedent, parts))
    return subprocess.run(
        [sys.executable, "-W", "ignore", "-c", script, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=2 * HANG_S,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "2"},
    )


@pytest.mark.parametrize("inside", STUCK)
def test_an_abandoned_kernel_neither_blocks_nor_crashes_the_exit(inside):
    if inside == "torch":
        pytest.importorskip("torch")
    done = run(
        STUCK[inside],
        """
        def stuck(*_):
            while True:
                step()
        print(conv(make(stuck)))
        signal.alarm(10)
        sys.exit(7)
        """,
    )
    assert (done.returncode, done.stdout) == (7, "2.0\n"), done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
def test_a_kernel_that_returns_from_native_code_during_finalisation_does_not_abort():
    done = run(
        ONNXRUNTIME.format(5000, 1000, 1000),
        """
        import heurcache.dispatch.shutdown
        heurcache.dispatch.shutdown.GRACE_S = 0.01
        stop = onnxruntime.RunOptions()
        conv(make(lambda *_: session.run(None, {"v0": a}, stop)))

        class EndsTheRun:
            def __del__(self, stop=stop, sleep=time.sleep, write=os.write):
                stop.terminate = True
                sleep(0.5)
                write(1, b"finalising")
        sys.last_to_go = EndsTheRun()
        """,
    )
    assert (done.returncode, done.stdout) == (0, "finalising"), done.stderr


# A C library's exit handler, and a report of whether the terminate handler is still the first one.
OTHER_LIBRARY = """
import ctypes
libc, terminate = ctypes.CDLL(None), ctypes.CDLL("libstdc++.so.6")["_ZSt13get_terminatev"]
libc.strdup.restype = terminate.restype = ctypes.c_void_p
libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"torn down")), None)

class Reports:
    def __del__(self, terminate=terminate, first=terminate(), write=os.write):
        write(1, b"kept\\n" if terminate() == first else b"replaced\\n")
sys.last_to_go = Reports()
"""
STAYS_ASLEEP = "conv(make(lambda *_: time.sleep(999)))"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
class TestTheExitGuard:
    def test_says_what_it_does_to_the_process(self):
        done = run(OTHER_LIBRARY, STAYS_ASLEEP, "sys.stderr = None")
        assert (done.returncode, done.stdout) == (0, "replaced\n")
        said = done.stderr.splitlines()[-1]
        assert said.startswith("heurcache: kernels or hooks are still running at exit (1)")
        assert "libraries are skipped and the C++ terminate handler is replaced" in said
        assert "HEURCACHE_EXIT_GUARD=0" in said

    @pytest.mark.parametrize(
        "script",
        [
            f"{STAYS_ASLEEP}\nos.environ['HEURCACHE_EXIT_GUARD'] = '0'",
            "conv(make(lambda p, x, w: x))",
        ],
        ids=["turned off", "nothing stuck"],
    )
    def test_otherwise_leaves_the_process_alone(self, script):
        done = run(OTHER_LIBRARY, script)
        assert (done.returncode, done.stdout) == (0, "kept\ntorn down\n")
        assert "at exit" not in done.stderr


def test_the_quarantine_outlives_a_process_that_is_killed_right_after_the_call(tmp_path):
    script = """
        print(conv(make(lambda *_: print("ran") or time.sleep(999), state_dir=sys.argv[1])))
        sys.stdout.flush()
        os._exit(0)
    """
    assert run(script, arguments=[tmp_path]).stdout == "ran\n2.0\n"
    assert run(script, arguments=[tmp_path]).stdout == "2.0\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_a_reset_with_every_lock_held_keeps_dispatching(tmp_path):
    done = run(
        """
        resetting, never = threading.Event(), threading.Event()
        reset = lambda: resetting.set() or never.wait()
        dispatcher = make(lambda *_: never.wait(), 19, reset=reset, state_dir=sys.argv[1])
        conv(dispatcher, np.ones((2, 1, 2, 2), np.float32))
        threading.Thread(target=conv, args=[dispatcher], daemon=True).start()
        resetting.wait()
        assert dispatcher.quarantined == {"bad"}  # This leaves an idle worker too.
        for part in (*dispatcher._shared[1:], dispatcher._planner):
            part._lock.acquire()
        if not os.fork():
            signal.alarm(10)
            print(conv(dispatcher), *dispatcher.quarantined, flush=True)
            os._exit(0)
        os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
        """,
        arguments=[tmp_path],
    )
    assert (done.returncode, done.stdout) == (0, "2.0 bad\n"), done.stderr
