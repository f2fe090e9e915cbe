"""Kernels for `--kernels`, which worker processes import."""

import ctypes
import os
import re
import threading
from pathlib import Path

import numpy as np

from heurcache.dispatch import Kernel


def right(problem, x, w):
    return np.einsum("nchw,kc->nkhw", x, w[:, :, 0, 0])


def slow(problem, x, w):
    threading.Event().wait(0.02)
    return right(problem, x, w)


def one_wrong(problem, x, w):
    y = right(problem, x, w)
    y[-1, 1, 2, 3] += 0.1
    return y


def scribbles(problem, x, w):
    y = right(problem, x, w)
    ctypes.memset(x.ctypes.data, 0, 4)
    return y


def raises(problem, x, w):
    print("chatter")
    raise MemoryError("no room\x1b[2J")


def holds_the_gil(problem, x, w):
    re.match(r"(a+)+b", "a" * 99)


def stalls_once(problem, x, w):
    """Block the first time the batch is 3, after writing the process ids to the marker file."""
    marker = Path(os.environ["TOY_MARKER"])
    if len(x) == 3 and not marker.exists():
        marker.with_suffix(".new").write_text(f"{os.getppid()} {os.getpid()}")
        marker.with_suffix(".new").rename(marker)
        threading.Event().wait()
    return right(problem, x, w)


SOUND = [Kernel("slow", slow), Kernel("right", right), Kernel("never", right, lambda _: False)]
FAULTY = [
    Kernel("scribbles", scribbles),
    Kernel("one_wrong", one_wrong),
    Kernel("raises", raises),
    Kernel("crashes", lambda *_: os._exit(7)),
    Kernel("right", right),
]
HANGING = [Kernel("hangs", holds_the_gil), Kernel("right", right)]
STALLING = [Kernel("right", right), Kernel("stalls_once", stalls_once)]
# These have the same names as the candidates of the models in `tests.toy`.
RANKED = [Kernel("FwdA", slow), Kernel("FwdB", right), Kernel("Fwd1x1", right)]
