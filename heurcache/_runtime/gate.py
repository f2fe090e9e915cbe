"""The fork gate, which keeps threads out of onnxruntime while the process forks or exits.

A child that is forked while another thread is inside onnxruntime can inherit one of onnxruntime's
locks in the held state. A daemon thread that returns from onnxruntime during interpreter shutdown
aborts the process.

Passing through the open gate takes no lock. An entering thread first puts a token in `running` and
then reads `closed`. The thread that closes the gate first sets `closed` and then reads `running`.
Whichever of the two acts second sees the other. This relies on single dict operations being atomic
and ordered, which they are with or without the GIL.
"""

import atexit
import logging
import os
import time
from threading import get_ident

from heurcache._runtime.lock import SignalSafeLock

_log = logging.getLogger(__name__)

# How long a fork or an exit waits for threads to leave. It is far longer than any healthy load or
# inference takes, and it stops a stuck thread from holding up the process for ever.
DRAIN_S = 5.0
_DRAIN_POLL_S = 0.0001

running: dict[object, int] = {}  # Maps each token inside the gate to the thread that holds it.
closed = False

# The closing thread holds this lock from before a fork until after it. Other threads wait for the
# gate to open by acquiring it.
_fork_lock = SignalSafeLock()
_closing_thread: int | None = None
# The thread that runs the exit handlers. It may still pass the gate, so that exit handlers which
# run after ours can rank.
_exiting_thread: int | None = None


class Pass:
    """Put `with Pass():` around any code that calls onnxruntime. Passes may be nested."""

    __slots__ = ()

    def __enter__(self) -> None:
        try:
            running[self] = get_ident()
            if closed:
                wait_until_open(self)
        except BaseException:
            running.pop(self, None)
            raise

    def __exit__(self, *_: object) -> None:
        running.pop(self, None)


def wait_until_open(token: object) -> None:
    """Withdraw `token` from the gate until the fork is over, and then enter it again.

    If the process is exiting, this ends the calling thread quietly instead.
    """
    this_thread = get_ident()
    # Two threads may pass a closed gate: the one that closed it, and one that was already inside
    # under an outer pass, because the closing thread is waiting for it to finish.
    while closed and _closing_thread != this_thread and not _has_outer_pass(this_thread):
        if _exiting_thread == this_thread and _closing_thread is None:
            return
        running.pop(token, None)
        if _exiting_thread not in (None, this_thread):
            raise SystemExit
        with _fork_lock:
            pass
        running[token] = this_thread


def _has_outer_pass(thread: int) -> bool:
    """Return whether `thread` holds another token besides the one with which it is entering."""
    return list(running.copy().values()).count(thread) > 1


def _close() -> None:
    """Close the gate, and wait for the other threads that are inside to leave."""
    global closed, _closing_thread
    _fork_lock.acquire()
    _closing_thread = this_thread = get_ident()
    closed = True
    deadline = time.monotonic() + DRAIN_S
    while any(thread != this_thread for thread in running.copy().values()):
        if time.monotonic() > deadline:
            _log.warning(f"a model load or encoder is still running after {DRAIN_S:g} s; going on")
            return
        time.sleep(_DRAIN_POLL_S)


def _open() -> None:
    """Let waiting threads go on. Once the process is exiting, the gate itself stays closed."""
    global closed, _closing_thread
    if _fork_lock.is_held_by_this_thread():
        closed, _closing_thread = _exiting_thread is not None, None
        _fork_lock.release()


def _open_in_child() -> None:
    """Forget the threads that the child does not have, and open the gate."""
    global closed, _closing_thread, _fork_lock, _exiting_thread
    this_thread = get_ident()
    for token, thread in running.copy().items():
        if thread != this_thread:
            del running[token]
    closed, _closing_thread, _fork_lock, _exiting_thread = False, None, SignalSafeLock(), None


def _close_at_exit() -> None:
    global _exiting_thread
    _exiting_thread = get_ident()
    _close()
    _open()


atexit.register(_close_at_exit)
# Hooks that run before a fork are called in reverse order of registration, so ours runs before that
# of `logging`, which is imported above. The order matters because the hook of `logging` takes a
# lock that a thread inside the gate may still need.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close, after_in_parent=_open, after_in_child=_open_in_child)
