"""Keeps threads out of onnxruntime while the process forks or exits.

A child forked while another thread is inside onnxruntime can inherit one of its locks held, and
a daemon thread that returns from it during interpreter shutdown aborts the process.

A thread first enters a token in `running` and then reads `closed`; the closer first sets `closed`
and then reads `running`. Whichever is second sees the other, so the open gate takes no lock. This
needs single dict operations to be atomic and ordered, which holds with and without the GIL.
"""

import atexit
import logging
import os
import threading
import time
from threading import get_ident

_log = logging.getLogger(__name__)

# Far above any healthy load or inference. Past it, a stuck thread no longer holds up the process.
DRAIN_S = 5.0

running: dict[object, int] = {}  # token -> thread
closed = False

_door = threading.Lock()  # Held from before a fork until after it.
_closer: int | None = None
_exiter: int | None = None  # The thread that runs the exit handlers. Later ones may still rank.


class Pass:
    """`with Pass():` around code that calls onnxruntime. Passes nest."""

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
    """Step back out until the fork is over. At exit, end the thread quietly instead."""
    me = get_ident()
    # The closer may go on, and so may a thread that is already inside: it is being waited for.
    while closed and _closer != me and list(running.copy().values()).count(me) < 2:
        if _exiter == me and _closer is None:
            return
        running.pop(token, None)
        if _exiter not in (None, me):
            raise SystemExit
        with _door:
            pass
        running[token] = me


def _close() -> None:
    global closed, _closer
    _door.acquire()
    _closer = me = get_ident()
    closed = True
    deadline = time.monotonic() + DRAIN_S
    while any(thread != me for thread in running.copy().values()):
        if time.monotonic() > deadline:
            _log.warning(f"a model load or encoder is still running after {DRAIN_S:g} s; going on")
            return
        time.sleep(0.0001)


def _open() -> None:
    global closed, _closer
    if _closer == get_ident() and _door.locked():
        closed, _closer = _exiter is not None, None
        _door.release()


def _open_in_child() -> None:
    global closed, _closer, _door, _exiter
    me = get_ident()
    for token, thread in running.copy().items():
        if thread != me:
            del running[token]
    closed, _closer, _door, _exiter = False, None, threading.Lock(), None


def _close_for_good() -> None:
    global _exiter
    _exiter = get_ident()
    _close()
    _open()


atexit.register(_close_for_good)
# Fork hooks run last registered first, so ours runs before that of `logging`, imported above. That
# one takes a lock, for which a thread inside the gate may be waiting.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close, after_in_parent=_open, after_in_child=_open_in_child)
