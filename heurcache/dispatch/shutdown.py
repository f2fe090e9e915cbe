"""Lets the process exit promptly, and with its own exit status, while kernels are running.

It is not enough that the kernels' threads are daemons. A thread that returns from C++ while the
interpreter finalises is killed by unwinding its stack, and that aborts the process. A thread that
is still computing crashes when `exit` destroys its library's globals, or it holds up OpenBLAS,
which joins its threads at that point.

The remedy affects the whole process and not only this library, so we announce it on standard error.
A program that would rather take the risk can set `HEURCACHE_EXIT_GUARD=0` at any time before it
exits.
"""

import atexit
import contextlib
import ctypes
import os
import time
from collections.abc import Callable
from threading import get_ident
from typing import TypeVar

from heurcache._runtime.forking import call_after_fork

_T = TypeVar("_T")

GRACE_S = 0.25  # How long the exit waits for kernels and hooks to stop.
_POLL_S = 0.002
_GUARD_VARIABLE = "HEURCACHE_EXIT_GUARD"
_OFF_VALUES = ("0", "false", "no", "off")

# The threads that are inside a kernel or a hook. This needs no lock, because single dict operations
# are atomic with or without the GIL.
_threads_in_user_code: dict[int, None] = {}
_exiting_thread: int | None = None


def call_user_code(function: Callable[[], _T], caller: int | None = None) -> _T:
    """Call a kernel or a hook on behalf of the thread `caller`.

    Once the process is exiting, this raises `SystemExit`, unless `caller` is the thread that runs
    the remaining exit handlers.
    """
    this_thread = get_ident()
    try:
        # Register before testing, so that either the exit handler sees this thread or this thread
        # sees that the process is exiting.
        _threads_in_user_code[this_thread] = None
        if _exiting_thread is not None and caller != _exiting_thread:
            raise SystemExit
        return function()
    finally:
        _threads_in_user_code.pop(this_thread, None)


def _stop_kernels_at_exit() -> None:
    global _exiting_thread
    _exiting_thread = get_ident()
    # Each thread raises `SystemExit` as soon as it is back in Python code.
    for thread in _threads_in_user_code.copy():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread), ctypes.py_object(SystemExit)
        )
    deadline = time.monotonic() + GRACE_S
    while _threads_in_user_code and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    stuck = len(_threads_in_user_code)
    if stuck and os.environ.get(_GUARD_VARIABLE, "").strip().lower() not in _OFF_VALUES:
        _announce(stuck, _install_exit_guard())


def _install_exit_guard() -> list[str]:
    """Stop stuck threads from crashing or delaying the exit. Python still finalises in full.

    Return a description of each step that this system allowed. The steps need glibc.
    """
    steps = []
    with contextlib.suppress(OSError, AttributeError, TypeError):
        libc = ctypes.CDLL(None)
        # C's exit handlers run in reverse order of registration, so registering `_exit` skips all
        # the existing ones. `on_exit` passes the exit status as the first argument, which is what
        # `_exit` takes.
        libc.on_exit(libc._exit, None)  # noqa: SLF001
        steps.append("the exit handlers of C and C++ libraries are skipped")
        # This handler runs just before `_exit`, which would not flush C's streams itself.
        libc["__cxa_atexit"](libc.fflush, None, None)
        # Call std::set_terminate, so that a thread that cannot unwind sleeps instead of aborting.
        ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"](libc.pause)
        steps.append("the C++ terminate handler is replaced")
    return steps


def _announce(stuck: int, steps: list[str]) -> None:
    """Write straight to file descriptor 2, since the log and `sys.stderr` may be closed by now."""
    if steps:
        message = (
            f"heurcache: kernels or hooks are still running at exit ({stuck}), so "
            f"{' and '.join(steps)}. To turn this off, and risk a crash or a wait, "
            f"set {_GUARD_VARIABLE}=0.\n"
        )
        with contextlib.suppress(OSError):
            os.write(2, message.encode())


def _reset_in_child() -> None:
    global _exiting_thread
    _threads_in_user_code.clear()
    _exiting_thread = None


atexit.register(_stop_kernels_at_exit)
call_after_fork(_reset_in_child)
