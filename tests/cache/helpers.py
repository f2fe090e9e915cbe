"""Helpers that force an order on threads. A timeout here only turns a hang into a failure."""

import os
import subprocess
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import Future
from pathlib import Path

import pytest

from tests.toy import HANG_S

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")


def spawn(call, *arguments, **options):
    """Run a call in a daemon thread, so that it cannot hang the suite, and return its future."""
    future = Future()

    def run():
        try:
            future.set_result(call(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def until(condition):
    deadline = time.monotonic() + HANG_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)


class Hold:
    """Blocks the first thread that calls it until `release`, which may make it raise an error."""

    def __init__(self):
        self._entered, self._released = threading.Event(), threading.Event()
        self._first = threading.Lock()
        self._error = None

    def __call__(self):
        if self._first.acquire(blocking=False):
            self._entered.set()
            assert self._released.wait(2 * HANG_S)
            if self._error is not None:
                raise self._error

    def wait(self):
        assert self._entered.wait(HANG_S)

    def release(self, error=None):
        self._error = self._error or error
        self._released.set()


def run_script(script, *arguments, cwd=None, **environment):
    """Run a script in a new interpreter. An environment variable set to None is removed."""
    merged = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])} | environment
    return subprocess.run(
        [sys.executable, "-B", "-c", script, *map(str, arguments)],
        cwd=cwd,
        env={name: str(value) for name, value in merged.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=3 * HANG_S,
    )


def in_child(check):
    """Run `check` in a forked child. Return its exit status, which is 0 if `check` was true."""
    import signal

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if pid == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(HANG_S)
            status = 0 if check() else 2
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
