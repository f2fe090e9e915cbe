"""The scenarios in which many threads run freely: latch, mixed, churn and damaged."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from heurcache.cache.model_cache import ModelCache
from heurcache.errors import HeurcacheError
from heurcache.model.model import Model
from heurcache.model.package import SUFFIX
from heurcache.stress.harness import Broken, Harness, Rounds, answer_of, blaming, encode, require
from heurcache.stress.targets import Target

# Of churn's calls, the share that go to any model and so may evict the round's favourite.
_STRAYS = 0.1

_holds: dict[str, Callable[[], object]] = {}  # By path.


@contextmanager
def _held_open(path: Path, wait: Callable[[], object]) -> Iterator[None]:
    """Make every thread that opens `path` call `wait` first, and so hold its load open."""
    _listen_for_opens()
    _holds[str(path)] = wait
    try:
        yield
    finally:
        del _holds[str(path)]


@functools.cache
def _listen_for_opens() -> None:
    def listen(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (wait := _holds.get(str(arguments[0]))):
            wait()

    sys.addaudithook(listen)


def latch(harness: Harness) -> Rounds:
    """Each round is one cold cache. In every other, the load stays open until all have asked."""
    answers: dict[Target, object] = {}
    for number in harness.rounds():
        for target in harness.targets:
            try:
                with blaming(str(target)):
                    answer = _latch_round(harness, target, hold=number % 2 == 0)
                    same = answers.setdefault(target, answer) == answer
                    require(same, "its encodings differ from those of an earlier round")
            finally:
                harness.learn_answers()  # Only now, so that the first round finds the process cold.
            yield 1


def _latch_round(harness: Harness, target: Target, *, hold: bool) -> object:
    cache = harness.cold_cache()
    asking: list[int] = []
    all_asking = threading.Event()

    def work(number: int, _: Random) -> tuple[Model, object]:
        asking.append(number)
        if len(asking) == harness.options.threads:
            all_asking.set()
        model = harness.timed(cache.get_model, target.arch, target.solver)
        answers = set()
        for _iteration in range(harness.options.iterations):
            encoded = harness.timed(encode, model)
            for encoding in (encoded.problem, encoded.configs):
                require(encoding.size, "an encoding is empty")
                require(np.isfinite(encoding).all(), "an encoding is NaN or infinite")
            answers.add(answer_of(encoded))
        require(len(answers) == 1, "its encodings differ from one iteration to the next")
        return model, answers.pop()

    with _held_open(harness.path(target), all_asking.wait) if hold else nullcontext():
        results = harness.run_threads(work)
    loads = cache.stats().loads
    require(loads == 1, f"{len(results)} threads on a cold cache caused {loads} loads, not 1")
    for number, (model, answer) in enumerate(results):
        require(model is results[0][0], f"thread {number} got another model object than thread 0")
        require(answer == results[0][1], f"thread {number} got other encodings than thread 0")
    return results[0][1]


def mixed(harness: Harness) -> Rounds:
    """Threads must get through their calls on other models while one model's load stays open."""
    harness.learn_answers()
    for number in harness.rounds():
        yield _mixed_round(harness, harness.targets[number % len(harness.targets)])


def _mixed_round(harness: Harness, slow: Target) -> int:
    cache, options = harness.cold_cache(), harness.options
    others = [target for target in harness.targets if target != slow]
    loading, others_served = threading.Event(), threading.Barrier(options.threads)
    released = threading.Event()

    def hold() -> None:
        loading.set()
        released.wait()

    def work(number: int, random: Random) -> None:
        if number == options.threads:
            try:
                return harness.ask_any(cache, slow, random)
            finally:
                loading.set()
        loading.wait()
        try:
            for _ in range(options.iterations if others else 0):
                harness.ask_any(cache, random.choice(others), random)
        finally:
            others_served.wait()
            released.set()
        for target in random.sample(harness.targets, len(harness.targets)):
            harness.ask_any(cache, target, random)

    with _held_open(harness.path(slow), hold):
        harness.run_threads(work, extra=1)
    loads = cache.stats().loads
    require(loads == len(harness.targets), f"{len(harness.targets)} models took {loads} loads")
    return loads


def churn(harness: Harness) -> Rounds:
    """One cache, a byte too small for all the models, serves every round."""
    harness.learn_answers()
    max_bytes = harness.total_bytes - (len(harness.targets) > 1)
    cache = harness.cold_cache(max_bytes)
    for _ in harness.rounds():
        before = cache.stats()
        requests = _churn_round(harness, cache, max_bytes)
        after = cache.stats()
        counted = after.hits + after.misses - before.hits - before.misses
        require(counted == requests, f"{requests} requests counted as {counted} hits and misses")
        require(not after.failures, f"{after.failures} loads of sound files failed")
        yield after.loads - before.loads


def _churn_round(harness: Harness, cache: ModelCache, max_bytes: int) -> int:
    favourite, earlier = harness.random.choice(harness.targets), len(harness.latencies_ns)
    drops: list[Callable[[], object]] = [
        cache.clear,
        cache.refresh,
        lambda: cache.invalidate(favourite.arch, favourite.solver),
    ]

    def work(number: int, random: Random) -> None:
        for _ in range(harness.options.iterations):
            if number == 0:
                harness.swap(favourite)
                random.choice(drops)()
                harness.ask(cache, random.choice(harness.questions[favourite]), current=True)
                held = cache.stats().bytes
                require(held <= max_bytes, f"it holds {held} bytes; max_bytes is {max_bytes}")
            elif number == 1:
                random.choice(drops)()
            else:
                stray = random.random() < _STRAYS
                harness.ask_any(
                    cache, random.choice(harness.targets) if stray else favourite, random
                )

    harness.run_threads(work, extra=2)
    return len(harness.latencies_ns) - earlier


def damaged(harness: Harness) -> Rounds:
    """Each kind of damage to each model, once."""
    harness.learn_answers()
    for target in harness.targets:
        warm, path = harness.cold_cache(), harness.path(target)
        for kind, damage in _damages(path, harness.random):
            loads = warm.stats().loads
            with blaming(f"{target} with its file {kind}"):
                harness.ask_current(warm, target)
                sound = path.read_bytes()
                path.unlink()
                damage(sound)
                _damaged_round(harness, target, warm)
                if path.is_dir():
                    path.rmdir()
                harness.swap(target)
                warm.refresh()
                harness.ask_current(warm, target)
            yield warm.stats().loads - loads


def _damages(path: Path, random: Random) -> Iterator[tuple[str, Callable[[bytes], object]]]:
    yield "empty", lambda _: path.touch()
    yield "truncated", lambda data: path.write_bytes(data[: random.randint(1, len(data) // 2)])
    yield "overwritten", lambda data: path.write_bytes(random.randbytes(len(data)))
    yield "a directory", lambda _: path.mkdir()
    yield "missing", lambda _: None
    if path.suffix == SUFFIX:  # MIOpen's files have no checksum to notice this by.
        yield "bit-flipped", lambda data: path.write_bytes(_flipped(data, random))


def _flipped(data: bytes, random: Random) -> bytes:
    # Much of a zip's bookkeeping is never read, so flip a bit of the first member's checksum.
    directory = int.from_bytes(data[-6:-2], "little")
    changed = bytearray(data)
    changed[directory + random.randrange(16, 20)] ^= 1 << random.randrange(8)
    return bytes(changed)


def _damaged_round(harness: Harness, target: Target, warm: ModelCache) -> None:
    cold = harness.cold_cache()

    def work(number: int, random: Random) -> HeurcacheError:
        if number == 0:
            require(warm.refresh().errors, "refresh did not report it")
        harness.ask(warm, random.choice(harness.questions[target]), current=True)
        try:
            harness.timed(cold.get_model, target.arch, target.solver)
        except HeurcacheError as error:
            require(str(harness.folder) in str(error), f"the error names no file: {error}")
            return error
        raise Broken("a cold cache loaded it")

    errors = harness.run_threads(work)
    require(len(set(map(id, errors))) == len(errors), "threads raised one shared exception object")
    harness.ask_current(warm, target)
