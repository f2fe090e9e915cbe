"""Lets the process exit, promptly and with its own status, while kernels are still running.

Being daemons is not enough for their threads. One that returns from C++ while the interpreter
finalises is killed by an unwinding that aborts the process. One that is still computing crashes
when `exit` destroys its library's globals, or holds up OpenBLAS, which joins its threads there.

The remedy for both reaches beyond this library, so it is announced, and a program that would rather
take the risk can set `HEURCACHE_EXIT_GUARD=0` at any time before it exits.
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

GRACE_S = 0.25
_SWITCH = "HEURCACHE_EXIT_GUARD"
_OFF = ("0", "false", "no", "off")

_inside: dict[int, None] = {}  # The threads that are in a kernel or hook.
_exiting_thread: int | None = None


def call_foreign(function: Callable[[], _T], caller: int | None = None) -> _T:
    """Call a kernel or hook for the thread `caller`. At exit, only later exit handlers may."""
    me = get_ident()
    try:
        _inside[me] = None  # Set before the test, so that `_wind_down` sees us or we see it.
        if _exiting_thread is not None and caller != _exiting_thread:
            raise SystemExit
        return function()
    finally:
        _inside.pop(me, None)


def _wind_down() -> None:
    global _exiting_thread
    _exiting_thread = get_ident()
    for thread in _inside.copy():  # Each unwinds as soon as it is back in Python.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread), ctypes.py_object(SystemExit)
        )
    deadline = time.monotonic() + GRACE_S
    while _inside and time.monotonic() < deadline:
        time.sleep(0.002)
    stuck = len(_inside)
    if stuck and os.environ.get(_SWITCH, "").strip().lower() not in _OFF:
        _announce(stuck, _leave_without_them())


def _leave_without_them() -> list[str]:
    """Return the steps that this system allowed: they need glibc. Python finalises in full."""
    steps = []
    with contextlib.suppress(OSError, AttributeError, TypeError):
        libc = ctypes.CDLL(None)
        # Exit handlers run last to first. `on_exit` passes the status, as `_exit` wants it.
        libc.on_exit(libc._exit, None)  # noqa: SLF001
        steps.append("the exit handlers of C and C++ libraries are skipped")
        libc["__cxa_atexit"](libc.fflush, None, None)
        # std::set_terminate: a thread that cannot unwind sleeps instead of aborting.
        ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"](libc.pause)
        steps.append("the C++ terminate handler is replaced")
    return steps


def _announce(stuck: int, steps: list[str]) -> None:
    """Write to the descriptor: by now the program may have closed its log, or `sys.stderr`."""
    if steps:
        message = (
            f"heurcache: kernels or hooks are still running at exit ({stuck}), so "
            f"{' and '.join(steps)}. To turn this off, and risk a crash or a wait, "
            f"set {_SWITCH}=0.\n"
        )
        with contextlib.suppress(OSError):
            os.write(2, message.encode())


def _forget_in_child() -> None:
    global _exiting_thread
    _inside.clear()
    _exiting_thread = None


atexit.register(_wind_down)
call_after_fork(_forget_in_child)
