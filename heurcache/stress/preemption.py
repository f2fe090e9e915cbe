"""The `preempt` scenario: two calls, the first stopped at each of its lines in turn.

A race that one badly timed thread switch can cause is thus met on every run, in a cache that need
not know about it. Locks are replaced in the whole process, so this is for the runner's children.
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
from heurcache.cache import load_once, model_cache, source
from heurcache.cache.locate import Key
from heurcache.cache.model_cache import ModelCache
from heurcache.model.model import Model
from heurcache.stress.harness import Harness, Rounds, Unusable, blaming, require
from heurcache.stress.targets import Target

_on_block: dict[int, Callable[[], object]] = {}  # By thread.

_Step = Callable[[ModelCache], object]


def _source_path(module: ModuleType) -> str:
    """Return the path of a module's file, or the prefix that all the files of a package share."""
    file = inspect.getfile(module)
    return os.path.dirname(file) + os.sep if hasattr(module, "__path__") else file


# The code in which threads share state. Whole packages are named where possible, so that a new
# module in one of them is covered without being listed here.
_CACHE_CORE = (_source_path(load_once), _source_path(model_cache))
_CACHE_FILES = (*_CACHE_CORE, _source_path(sharing))
_MODEL_FILES = tuple(map(_source_path, (ranking_package, model_package, onnx_graph, sharing)))


class _WatchedLock:
    """A real lock that tells when a thread must wait for it, which no timeout can tell for sure."""

    def __init__(self) -> None:
        self._lock = allocate_lock()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if self._lock.acquire(False):
            return True
        if blocking and timeout < 0 and (tell := _on_block.get(threading.get_ident())):
            tell()
        return self._lock.acquire(blocking, timeout)

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)


@contextmanager
def _watched_locks() -> Iterator[None]:
    """Watch the locks, events and conditions that are made within the block."""
    with mock.patch.multiple(threading, Lock=_WatchedLock, _allocate_lock=_WatchedLock):
        yield


def when_blocked(tell: Callable[[], object]) -> None:
    """Call `tell` whenever this thread is about to wait for a watched lock."""
    _on_block[threading.get_ident()] = tell


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"


def _trace(call: Callable[[], object], files: tuple[str, ...], at: Callable[[Line], None]) -> None:
    """Run `call`, and `at` before each line that it runs in files whose paths start so."""

    def each_line(frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            at(Line(frame.f_code.co_filename, frame.f_lineno))
        return each_line

    before = sys.gettrace()
    sys.settrace(lambda f, *_: each_line if f.f_code.co_filename.startswith(files) else None)
    try:
        call()
    finally:
        sys.settrace(before)


def _preempt(
    first: Callable[[], object],
    second: Callable[[], object],
    line: Line,
    allowed: Callable[[], bool] = lambda: True,
) -> None:
    """Stop `first` at `line`, run `second` until it ends or must wait, and then finish both.

    If `first` does not reach the line at an `allowed` moment, `second` runs after it.
    """
    settled: queue.SimpleQueue[None] = queue.SimpleQueue()
    errors: list[Exception] = []

    def run_second() -> None:
        when_blocked(lambda: settled.put(None))
        try:
            second()
        except Exception as error:
            errors.append(error)
        finally:
            del _on_block[threading.get_ident()]
            settled.put(None)

    thread = threading.Thread(target=run_second, name="second", daemon=True)

    def at(reached: Line) -> None:
        if reached == line and thread.ident is None and allowed():
            thread.start()
            settled.get()

    with blaming("the first thread"):
        _trace(first, (line.file,), at)
    if thread.ident is None:
        thread.start()
    thread.join()
    with blaming("the second thread"):
        if errors:
            raise errors[0]


class Pair(NamedTuple):
    """Two calls to run against each other, on a fresh cache each time.

    `before` and `after` run alone on that cache. `first` is stopped at each line that it runs in
    `files`, which are path prefixes, but only at moments when `allowed()` is true. It must run at
    least one line under each prefix in `must_reach`.
    """

    name: str
    first: _Step
    second: _Step
    before: _Step = lambda _: None
    after: _Step = lambda _: None
    files: tuple[str, ...] = _CACHE_FILES
    must_reach: tuple[str, ...] = _CACHE_CORE
    allowed: Callable[[], bool] = lambda: True


@contextmanager
def reusing_models() -> Iterator[None]:
    """Build a model once for the same bytes. A sweep loads thousands of times, to test the rest."""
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
        with blaming(f"{pair.name}, stopped at {line}"), _watched_locks():
            cache = harness.cold_cache()
            pair.before(cache)
            _preempt(partial(pair.first, cache), partial(pair.second, cache), line, pair.allowed)
            pair.after(cache)
        yield cache.stats().loads


def _find_switch_points(harness: Harness, pair: Pair) -> list[Line]:
    """Return the lines that the pair's first call runs, in the order in which it reaches them."""
    lines: dict[Line, None] = {}
    traced_files = (*pair.files, inspect.getfile(harness.cache_type))
    with blaming(f"{pair.name}, in one thread"):
        # The first pass traces nothing. It uses up the work that a process does only once.
        for files in ((), traced_files):
            cache = harness.cold_cache()
            pair.before(cache)
            _trace(partial(pair.first, cache), files, lines.setdefault)
    # Without this check, moving code to another file would silently take it out of the scenario.
    for prefix in pair.must_reach:
        if not any(line.file.startswith(prefix) for line in lines):
            raise Unusable(f"{pair.name}: the stress runner found no line to stop at in {prefix}")
    return list(lines)


def preempt_each_line(harness: Harness) -> Rounds:
    harness.learn_answers()
    target = harness.random.choice(harness.targets)
    with reusing_models():
        for pair in (*_loading_pairs(harness, target), *_serving_pairs(harness, target)):
            yield from sweep(harness, pair)


def first_rank(harness: Harness, target: Target) -> _Step:
    """Return a call that goes through all that a cache remembers, where the model has one."""
    questions = harness.questions[target]
    return partial(
        harness.ask, question=next((q for q in questions if q.kind == "rank"), questions[0])
    )


def _loading_pairs(harness: Harness, target: Target) -> Iterator[Pair]:
    ask, is_current = first_rank(harness, target), partial(harness.ask_current, target=target)

    def loaded_once(cache: ModelCache) -> None:
        loads = cache.stats().loads
        require(loads == 1, f"two threads caused {loads} loads, not 1")

    def after_swap(step: _Step) -> _Step:
        def both(cache: ModelCache) -> None:
            harness.swap(target)
            step(cache)

        return both

    def go_stale(cache: ModelCache) -> None:
        ask(cache)
        harness.swap(target)

    yield Pair("a load against another", ask, is_current, after=loaded_once)
    drops: dict[str, _Step] = {
        "clear": lambda cache: cache.clear(),
        "invalidate": lambda cache: cache.invalidate(target.arch, target.solver),
        "refresh": lambda cache: cache.refresh(),
    }
    for name, drop in drops.items():
        yield Pair(f"a load against a swap and {name}", ask, after_swap(drop), after=is_current)
    yield Pair("a refresh against a call", drops["refresh"], ask, before=go_stale, after=is_current)


def _serving_pairs(harness: Harness, target: Target) -> Iterator[Pair]:
    """Yield pairs of calls of the same kind on a model that is already loaded."""
    questions = harness.questions[target]
    for kind in dict.fromkeys(question.kind for question in questions):
        alike = [question for question in questions if question.kind == kind]
        entry_package = model_package if kind == "encode" else ranking_package
        yield Pair(
            f"{kind} against another",
            partial(harness.ask, question=alike[0]),
            partial(harness.ask, question=alike[-1]),
            before=lambda cache: cache.get_model(target.arch, target.solver),
            files=_MODEL_FILES,
            must_reach=(_source_path(entry_package), _source_path(onnx_graph)),
        )
