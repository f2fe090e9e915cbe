"""The `preempt` scenario: two calls, the first stopped at each of its lines in turn.

A race that one badly timed thread switch can cause is thus met on every run.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from heurcache.cache import desk, load_once, model_cache, source
from heurcache.cache.locate import Key
from heurcache.cache.model_cache import ModelCache
from heurcache.model import session
from heurcache.model.model import Model
from heurcache.stress.bench import Bench, Rounds, blaming, require
from heurcache.stress.forcing import Line, preempt, trace, watched_locks
from heurcache.stress.plan import Target

_Step = Callable[[ModelCache], object]

# Where threads share state: the cache's code, and for a model's own calls its code too.
_CACHE_FILES = tuple(inspect.getfile(module) for module in (desk, load_once, model_cache))
_MODEL_FILES = (os.path.dirname(inspect.getfile(session)) + os.sep,)


class Pair(NamedTuple):
    """`before` and `after` run alone, on the same fresh cache as `first` and `second`."""

    name: str
    first: _Step
    second: _Step
    before: _Step = lambda _: None
    after: _Step = lambda _: None
    files: tuple[str, ...] = _CACHE_FILES
    allowed: Callable[[], bool] = lambda: True


@contextmanager
def reusing_models() -> Iterator[None]:
    """Build a model once for the same bytes. A sweep loads thousands of times, to test the rest."""
    built: dict[tuple[object, ...], Model] = {}
    build = source.build_model

    def reuse(paths: tuple[str, ...], key: Key) -> Model:
        content = (paths, Path(paths[-1]).read_bytes())
        return built.get(content) or built.setdefault(content, build(paths, key))

    with mock.patch.object(source, "build_model", reuse):
        yield


def sweep(bench: Bench, pair: Pair) -> Rounds:
    """Run `pair` once for each line that its first call runs."""
    lines: dict[Line, None] = {}
    with blaming(f"{pair.name}, in one thread"):
        for files in ((), (*pair.files, inspect.getfile(bench.cache_type))):  # Warm up, then trace.
            cache = bench.cold_cache()
            pair.before(cache)
            trace(partial(pair.first, cache), files, lines.setdefault)
    for line in lines:
        with blaming(f"{pair.name}, stopped at {line}"), watched_locks():
            cache = bench.cold_cache()
            pair.before(cache)
            preempt(partial(pair.first, cache), partial(pair.second, cache), line, pair.allowed)
            pair.after(cache)
        yield cache.stats().loads


def preempt_each_line(bench: Bench) -> Rounds:
    bench.learn_answers()
    target = bench.random.choice(bench.targets)
    with reusing_models():
        for pair in (*_loading_pairs(bench, target), *_serving_pairs(bench, target)):
            yield from sweep(bench, pair)


def first_rank(bench: Bench, target: Target) -> _Step:
    """Return a call that goes through all that a cache remembers, where the model has one."""
    questions = bench.questions[target]
    return partial(
        bench.ask, question=next((q for q in questions if q.kind == "rank"), questions[0])
    )


def _loading_pairs(bench: Bench, target: Target) -> Iterator[Pair]:
    ask, is_current = first_rank(bench, target), partial(bench.ask_current, target=target)

    def loaded_once(cache: ModelCache) -> None:
        loads = cache.stats().loads
        require(loads == 1, f"two threads caused {loads} loads, not 1")

    def after_swap(step: _Step) -> _Step:
        def both(cache: ModelCache) -> None:
            bench.swap(target)
            step(cache)

        return both

    def go_stale(cache: ModelCache) -> None:
        ask(cache)
        bench.swap(target)

    yield Pair("a load against another", ask, is_current, after=loaded_once)
    drops: dict[str, _Step] = {
        "clear": lambda cache: cache.clear(),
        "invalidate": lambda cache: cache.invalidate(target.arch, target.solver),
        "refresh": lambda cache: cache.refresh(),
    }
    for name, drop in drops.items():
        yield Pair(f"a load against a swap and {name}", ask, after_swap(drop), after=is_current)
    yield Pair("a refresh against a call", drops["refresh"], ask, before=go_stale, after=is_current)


def _serving_pairs(bench: Bench, target: Target) -> Iterator[Pair]:
    questions = bench.questions[target]
    for kind in dict.fromkeys(question.kind for question in questions):
        alike = [question for question in questions if question.kind == kind]
        yield Pair(
            f"{kind} against another",
            partial(bench.ask, question=alike[0]),
            partial(bench.ask, question=alike[-1]),
            before=lambda cache: cache.get_model(target.arch, target.solver),
            files=_MODEL_FILES,
        )
