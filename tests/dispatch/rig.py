"""Fake kernels whose behaviour a test controls, and helpers for driving them."""

import threading
import time

import numpy as np

from heurcache import ConvProblem
from heurcache.dispatch import Deadlines, Kernel
from heurcache.model.metadata import KnownCandidate
from tests import toy
from tests.toy import HANG_S

X = np.ones((1, 2, 4, 4), np.float32)
W = np.ones((3, 2, 1, 1), np.float32)
PROBLEM = ConvProblem(X.shape, W.shape)
# The deadlines for tests in which a kernel hangs. A healthy kernel takes only microseconds.
QUICK = Deadlines(kernel=0.25, cleanup=HANG_S / 3, call=HANG_S)
PATIENT = Deadlines(kernel=HANG_S, cleanup=HANG_S, call=3 * HANG_S)


def batch(n):
    """Return an input like `X`, with a batch of `n`."""
    return np.ones((n, *X.shape[1:]), np.float32)


def filled(problem, value):
    return np.full(problem.output_shape, value, np.float32)


def answer(y):
    """Return the value that fills a result, which tells which kernel computed it."""
    return float(y.flat[0])


def gives(name, value, **options):
    """Return a kernel whose result is filled with `value`."""
    return Kernel(name, lambda problem, x, w: filled(problem, value), **options)


def on_batch(n):
    """Return an `applies` function that accepts only a batch of `n`."""
    return lambda problem: problem.input_shape[0] == n


class Raises:
    """A kernel's `run` that raises while `error` is set."""

    def __init__(self, error):
        self.error, self.calls = error, 0

    def __call__(self, problem, x, w):
        self.calls += 1
        if self.error is not None:
            raise self.error
        return filled(problem, 7)


class Block:
    """A kernel or hook that blocks until its `release` event is set."""

    def __init__(self):
        self._entered = threading.Semaphore(0)
        self.release = threading.Event()
        self.calls = []

    def __call__(self, problem=None, x=None, w=None):
        self.calls.append(problem)
        self._entered.release()
        self.release.wait(2 * HANG_S)
        return problem and filled(problem, -1)

    def wait_until_entered(self, times=1):
        for _ in range(times):
            assert self._entered.acquire(timeout=HANG_S)


def eventually(condition):
    """Poll until `condition` is true, for background work that signals nobody when it ends."""
    deadline = time.monotonic() + HANG_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def write_model(folder, names, seed=0):
    return toy.write(folder, "cpu", seed=seed, candidates=[KnownCandidate(name) for name in names])
