"""A signal handler that calls the cache gets an answer or an error, and never hangs.

Handlers run only on the main thread, where a hang would stop the whole suite. Each test therefore
runs in a forked child, which an alarm ends.
"""

import asyncio
import contextlib
import itertools
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import heurcache
from heurcache import HeurcacheError, ModelCache
from heurcache._runtime import signals
from heurcache._runtime.lock import SignalSafeLock, WouldDeadlock
from heurcache.cache import source
from heurcache.stress.preemption import reusing_models
from tests.cache.helpers import in_child, needs_fork, spawn, until
from tests.toy import HANG_S, PROBLEM

pytestmark = needs_fork

_PACKAGE = Path(heurcache.__file__).parent
FILES_WITH_LOCKS = tuple(
    str(_PACKAGE / name)
    for name in ("cache/load_once.py", "cache/flight.py", "_runtime/gate.py", "_runtime/flag.py")
)


def signal_at_line(number, call, handler):
    """Run `call`, with a signal before its `number`th line. Say whether it had so many lines."""
    lines, was_sent = itertools.count(), []

    def each_line(frame, event, _):
        if event == "line" and next(lines) == number:
            was_sent.append(True)
            signal.raise_signal(signal.SIGUSR1)
        return each_line

    signal.signal(signal.SIGUSR1, lambda *_: handler())
    sys.settrace(lambda f, *_: each_line if f.f_code.co_filename in FILES_WITH_LOCKS else None)
    try:
        call()
    finally:
        sys.settrace(None)
    return bool(was_sent)


HANDLER_CALLS = {
    "rank": lambda cache: cache.rank("gfx942", PROBLEM),
    "another model": lambda cache: cache.get_model("gfx950"),
    "clear": lambda cache: (cache.stats(), cache.invalidate("gfx942"), cache.clear()),
}


@pytest.mark.parametrize("name", HANDLER_CALLS)
def test_a_handler_at_any_line_of_a_load_gets_an_answer_or_an_error(cache, name):
    expected = cache.rank("gfx942", PROBLEM).scores

    def check():
        outcomes = set()

        def handler():
            try:
                HANDLER_CALLS[name](cache)
                outcomes.add("answer")
            except WouldDeadlock:
                outcomes.add("error")

        def load_and_rank():
            cache.clear()
            assert cache.rank("gfx942", PROBLEM).scores == expected

        with reusing_models():
            for line in itertools.count():
                if not signal_at_line(line, load_and_rank, handler):
                    return line > 50 and outcomes == {"answer", "error"}

    assert in_child(check) == 0


def test_an_error_from_a_handler_at_any_line_leaves_the_cache_whole(cache):
    one_model = cache.get_model("gfx942")._network.size_bytes
    small = ModelCache(cache.folders, max_bytes=1.5 * one_model)

    def interrupt():
        raise KeyboardInterrupt

    def evict():
        with contextlib.suppress(KeyboardInterrupt):
            small.get_model("gfx950")

    def check():
        with reusing_models():
            for line in itertools.count():
                small.get_model("gfx942")
                assert small.stats().bytes == one_model and not small._store._loading
                if not signal_at_line(line, evict, interrupt):
                    return line > 50
                # A tracer, unlike a real signal, can also raise just before a `with` block ends.
                if small._store._lock.is_held_by_this_thread():
                    small._store._lock.release()
                    small.clear()

    assert in_child(check) == 0


@pytest.mark.parametrize("where", ["in the lock", "in a load"])
def test_a_refresh_from_a_handler_raises_nothing_and_is_not_lost(cache, put, monkeypatch, where):
    def check():
        refreshed, digests = [], []

        def swap_and_signal():
            digests.append(put(seed=1))
            signal.raise_signal(signal.SIGUSR1)

        signal.signal(signal.SIGUSR1, lambda *_: refreshed.append(cache.refresh()))
        if where == "in the lock":
            cache.get_model("gfx942")
            with cache._store._lock:
                swap_and_signal()
        else:
            build = source.build_model

            def interrupted_build(*arguments):
                model = build(*arguments)
                monkeypatch.setattr(source, "build_model", build)
                swap_and_signal()
                return model

            monkeypatch.setattr(source, "build_model", interrupted_build)
            cache.get_model("gfx942")
        until(lambda: cache.get_model("gfx942").digest == digests[0])
        return "ends in the background" in str(refreshed[0].errors[0])

    assert in_child(check) == 0


@pytest.mark.parametrize(
    "get",
    [ModelCache.get_model, lambda cache, arch: asyncio.run(cache.get_model_async(arch))],
    ids=["blocking", "async"],
)
def test_only_a_handler_stops_waiting_for_another_threads_load(cache, hold, monkeypatch, get):
    monkeypatch.setattr(signals, "MAX_HANDLER_WAIT_S", 0.01)
    in_signal_handler = signals.in_signal_handler

    def check():
        held = hold()  # As if the loader needed a lock that the interrupted code holds.
        loader = spawn(cache.get_model, "gfx942")
        held.wait()
        signal.signal(signal.SIGUSR1, lambda number, frame: get(cache, "gfx942"))
        with pytest.raises(HeurcacheError, match="a signal handler has waited"):
            signal.raise_signal(signal.SIGUSR1)

        def release_once_asked():
            held.release()
            return in_signal_handler()

        monkeypatch.setattr(signals, "in_signal_handler", release_once_asked)
        return get(cache, "gfx942") is loader.result(HANG_S)

    assert in_child(check) == 0


def test_a_half_imported_module_fails_only_the_handlers_own_load(cache, monkeypatch):
    def half_imported(*_):
        raise ImportError("partially initialized module")

    def check():
        signal.signal(signal.SIGUSR1, lambda *_: cache.get_model("gfx942"))
        with monkeypatch.context() as patch, pytest.raises(HeurcacheError, match="importing"):
            patch.setattr(source, "build_model", half_imported)
            signal.raise_signal(signal.SIGUSR1)
        return cache.get_model("gfx942").arch == "gfx942"

    assert in_child(check) == 0


def test_real_interrupts_never_leave_the_lock_held():
    """With a plain lock, this fails on Python 3.14."""
    lock, is_armed = SignalSafeLock(), False

    def interrupt(*_):
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise KeyboardInterrupt

    def keep_signalling(main_thread):
        while True:
            signal.pthread_kill(main_thread, signal.SIGUSR1)
            time.sleep(0)

    def check():
        nonlocal is_armed
        sys.setswitchinterval(1e-5)
        signal.signal(signal.SIGUSR1, interrupt)
        spawn(keep_signalling, threading.get_ident())
        for _ in range(200):
            with contextlib.suppress(KeyboardInterrupt):
                is_armed = True
                while True:
                    with lock:
                        pass
            assert not lock.is_held_by_this_thread()
        return True

    assert in_child(check) == 0
