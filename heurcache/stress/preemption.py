"""The `preempt` scenario. It runs two calls, and stops the first at each of its lines in turn.

Any race that a single badly timed thread switch can cause is therefore met on every run, and the
cache needs no hooks for it. This module replaces locks throughout the process, so it is meant only
for the runner's child processes.
"""

import inspect
import os
import queue
import sys
import threading
from _thread import allocate_lock
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple
from unittest import mock

from heurcache import model as model_package
from heurcache import onnx_graph
from heurcache import ranking as ranking_package
from heurcache._runtime import sharing
from heurcache._runtime.lock import SignalSafeLock
from heurcache.cache import flight, load_once, model_cache, source
from heurcache.cache.locate import Key
from heurcache.cache.model_cache import ModelCache
from heurcache.model.model import Model
from heurcache.stress.harness import CannotTest, Harness, Rounds, failure_context, require
from heurcache.stress.targets import Target

# The function that each thread calls when it is about to block on a watched lock.
_callbacks_by_thread: dict[int, Callable[[], object]] = {}

_CacheCall = Callable[[ModelCache], object]


def _source_path(module: ModuleType) -> str:
    """Return the path of a module's file, or the prefix that all the files of a package share."""
    file = inspect.getfile(module)
    return os.path.dirname(file) + os.sep if hasattr(module, "__path__") else file


# The code in which threads share state. Whole packages are named where possible, so that a new
# module in one of them is covered without being listed here.
_CACHE_CORE = (_source_path(load_once), _source_path(model_cache))
_CACHE_FILES = (*_CACHE_CORE, _source_path(flight), _source_path(sharing))
_MODEL_FILES = tuple(map(_source_path, (ranking_package, model_package, onnx_graph, sharing)))


class _WatchedLock:
    """A real lock that reports when a thread has to wait for it.

    A timeout could not reliably tell a blocked thread from a slow one.
    """

    def __init__(self) -> None:
        self._lock = allocate_lock()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        return _acquire_and_report(self._lock.acquire, blocking, timeout)

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)


class _WatchedSignalSafeLock(SignalSafeLock):  # type: ignore[misc]
    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        return _acquire_and_report(super().acquire, blocking, timeout)


def _acquire_and_report(acquire: Callable[..., bool], blocking: bool, timeout: float) -> bool:
    if acquire(False):
        return True
    if blocking and (callback := _callbacks_by_thread.get(threading.get_ident())):
        callback()
    return acquire(blocking, timeout)


@contextmanager
def _watched_locks() -> Iterator[None]:
    """Watch the locks, events and conditions that are created inside the block."""
    with (
        mock.patch.multiple(threading, Lock=_WatchedLock, _allocate_lock=_WatchedLock),
        mock.patch.object(load_once, "SignalSafeLock", _WatchedSignalSafeLock),
    ):
        yield


def when_blocked(callback: Callable[[], object]) -> None:
    """Call `callback` whenever this thread is about to wait for a watched lock."""
    _callbacks_by_thread[threading.get_ident()] = callback


class Line(NamedTuple):
    """A line of source code at which a thread can be stopped."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"


def _trace(
    call: Callable[[], object], files: tuple[str, ...], on_line: Callable[[Line], None]
) -> None:
    """Run `call`, and call `on_line` before each line that it runs under the prefixes `files`."""

    def each_line(frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            on_line(Line(frame.f_code.co_filename, frame.f_lineno))
        return each_line

    def each_call(frame: FrameType, *_: object) -> Any:
        return each_line if frame.f_code.co_filename.startswith(files) else None

    previous_tracer = sys.gettrace()
    sys.settrace(each_call)
    try:
        call()
    finally:
        sys.settrace(previous_tracer)


def _preempt(
    first: Callable[[], object],
    second: Callable[[], object],
    line: Line,
    allowed: Callable[[], bool] = lambda: True,
) -> None:
    """Stop `first` at `line`, run `second` until it ends or must wait, and then finish both.

    If `first` does not reach the line at an `allowed` moment, `second` runs after it.
    """
    second_paused: queue.SimpleQueue[None] = queue.SimpleQueue()
    errors: list[Exception] = []

    def run_second() -> None:
        when_blocked(lambda: second_paused.put(None))
        try:
            second()
        except Exception as error:
            errors.append(error)
        finally:
            del _callbacks_by_thread[threading.get_ident()]
            second_paused.put(None)

    thread = threading.Thread(target=run_second, name="second", daemon=True)

    def on_line(reached: Line) -> None:
        if reached == line and thread.ident is None and allowed():
            thread.start()
            second_paused.get()

    with failure_context("the first thread"):
        _trace(first, (line.file,), on_line)
    if thread.ident is None:
        thread.start()
    thread.join()
    with failure_context("the second thread"):
        if errors:
            raise errors[0]


class Pair(NamedTuple):
    """Two calls to run against each other, on a fresh cache each time.

    `before` and `after` run alone on that cache. `first` is stopped at each line that it runs in
    `files`, which are path prefixes, but only at moments when `allowed()` is true. It must run at
    least one line under each prefix in `must_reach`.
    """

    name: str
    first: _CacheCall
    second: _CacheCall
    before: _CacheCall = lambda _: None
    after: _CacheCall = lambda _: None
    files: tuple[str, ...] = _CACHE_FILES
    must_reach: tuple[str, ...] = _CACHE_CORE
    allowed: Callable[[], bool] = lambda: True


@contextmanager
def reusing_models() -> Iterator[None]:
    """Build each model only once for the same file content.

    A sweep loads thousands of times, and what it tests is the code around the build.
    """
    built: dict[tuple[object, ...], Model] = {}
    build = source.build_model

    def reuse(paths: tuple[Path, ...], key: Key) -> Model:
        content = (paths, paths[-1].read_bytes())
        return built.get(content) or built.setdefault(content, build(paths, key))

    with mock.patch.object(source, "build_model", reuse):
        yield


def sweep(harness: Harness, pair: Pair) -> Rounds:
    """Run `pair` once for each line that its first call runs."""
    for line in _find_switch_points(harness, pair):
        with failure_context(f"{pair.name}, stopped at {line}"), _watched_locks():
            cache = harness.new_cache()
            pair.before(cache)
            _preempt(partial(pair.first, cache), partial(pair.second, cache), line, pair.allowed)
            pair.after(cache)
        yield cache.stats().loads


def _find_switch_points(harness: Harness, pair: Pair) -> list[Line]:
    """Return the lines that the pair's first call runs, in the order in which it reaches them."""
    lines: dict[Line, None] = {}
    traced_files = (*pair.files, inspect.getfile(harness.cache_type))
    with failure_context(f"{pair.name}, in one thread"):
        # The first pass traces nothing. It uses up the work that a process does only once.
        for files in ((), traced_files):
            cache = harness.new_cache()
            pair.before(cache)
            _trace(partial(pair.first, cache), files, lines.setdefault)
    # Without this check, moving code to another file would silently take it out of the scenario.
    for prefix in pair.must_reach:
        if not any(line.file.startswith(prefix) for line in lines):
            raise CannotTest(f"{pair.name}: the stress runner found no line to stop at in {prefix}")
    return list(lines)


def preempt_each_line(harness: Harness) -> Rounds:
    harness.compute_expected_answers()
    target = harness.random.choice(harness.targets)
    with reusing_models():
        for pair in (*_loading_pairs(harness, target), *_serving_pairs(harness, target)):
            yield from sweep(harness, pair)


def ranking_call(harness: Harness, target: Target) -> _CacheCall:
    """Return a call that ranks with the target, or else encodes if the model can rank nothing.

    Ranking is preferred because it goes through everything that a cache remembers.
    """
    questions = harness.questions[target]
    rank_questions = [question for question in questions if question.kind == "rank"]
    return partial(harness.ask, question=(rank_questions or questions)[0])


def _loading_pairs(harness: Harness, target: Target) -> Iterator[Pair]:
    """Yield pairs in which a load races with another load, or with a swap of the model's file."""
    ask, check_current = ranking_call(harness, target), partial(harness.ask_current, target=target)

    def check_loaded_once(cache: ModelCache) -> None:
        loads = cache.stats().loads
        require(loads == 1, f"two threads caused {loads} loads, not 1")

    def after_swap(step: _CacheCall) -> _CacheCall:
        def both(cache: ModelCache) -> None:
            harness.swap(target)
            step(cache)

        return both

    def load_then_swap(cache: ModelCache) -> None:
        ask(cache)
        harness.swap(target)

    yield Pair("a load against another", ask, check_current, after=check_loaded_once)
    ways_to_drop: dict[str, _CacheCall] = {
        "clear": lambda cache: cache.clear(),
        "invalidate": lambda cache: cache.invalidate(target.arch, target.solver),
        "refresh": lambda cache: cache.refresh(),
    }
    for name, drop in ways_to_drop.items():
        yield Pair(f"a load against a swap and {name}", ask, after_swap(drop), after=check_current)
    yield Pair(
        "a refresh against a call",
        ways_to_drop["refresh"],
        ask,
        before=load_then_swap,
        after=check_current,
    )


def _serving_pairs(harness: Harness, target: Target) -> Iterator[Pair]:
    """Yield pairs of calls of the same kind on a model that is already loaded."""
    questions = harness.questions[target]
    for kind in dict.fromkeys(question.kind for question in questions):
        same_kind = [question for question in questions if question.kind == kind]
        entry_package = model_package if kind == "encode" else ranking_package
        yield Pair(
            f"{kind} against another",
            partial(harness.ask, question=same_kind[0]),
            partial(harness.ask, question=same_kind[-1]),
            before=lambda cache: cache.get_model(target.arch, target.solver),
            files=_MODEL_FILES,
            must_reach=(_source_path(entry_package), _source_path(onnx_graph)),
        )
