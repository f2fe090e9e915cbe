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
from heurcache.stress.harness import BrokenPromise, Harness, Rounds, failure_context, require
from heurcache.stress.questions import answer_of, encode
from heurcache.stress.targets import Target

# The share of the churn scenario's calls that go to a random model, and so may evict the round's
# main model.
_OTHER_MODEL_SHARE = 0.1

# In a zip file with no comment, these bytes hold the offset of the central directory.
_ZIP_DIRECTORY_OFFSET = slice(-6, -2)
# These bytes of an entry in the central directory hold the member's checksum.
_ZIP_CHECKSUM_BYTES = range(16, 20)

# A thread that opens one of these paths first calls the function that is stored for it.
_waits_by_path: dict[str, Callable[[], object]] = {}


@contextmanager
def _held_open(path: Path, wait: Callable[[], object]) -> Iterator[None]:
    """Make every thread that opens `path` call `wait` first. This holds a model's load open."""
    _listen_for_opens()
    _waits_by_path[str(path)] = wait
    try:
        yield
    finally:
        del _waits_by_path[str(path)]


@functools.cache
def _listen_for_opens() -> None:
    """Install an audit hook, only once, since an audit hook can never be removed."""

    def listen(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (wait := _waits_by_path.get(str(arguments[0]))):
            wait()

    sys.addaudithook(listen)


def latch(harness: Harness) -> Rounds:
    """Release all threads at once on an empty cache. They must share a single load.

    In every other round, the load is held open until every thread has asked for the model.
    """
    answers: dict[Target, object] = {}
    for number in harness.rounds():
        for target in harness.targets:
            try:
                with failure_context(str(target)):
                    answer = _latch_round(harness, target, hold=number % 2 == 0)
                    same = answers.setdefault(target, answer) == answer
                    require(same, "its encodings differ from those of an earlier round")
            finally:
                # This loads models, so it comes last. The first round must meet a process that has
                # never loaded one.
                harness.compute_expected_answers()
            yield 1


def _latch_round(harness: Harness, target: Target, *, hold: bool) -> object:
    cache = harness.new_cache()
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
    """Hold one model's load open. Threads must still finish their calls on other models."""
    harness.compute_expected_answers()
    for number in harness.rounds():
        yield _mixed_round(harness, harness.targets[number % len(harness.targets)])


def _mixed_round(harness: Harness, slow: Target) -> int:
    cache, options = harness.new_cache(), harness.options
    others = [target for target in harness.targets if target != slow]
    loading, others_served = threading.Event(), threading.Barrier(options.threads)
    released = threading.Event()

    def hold() -> None:
        loading.set()
        released.wait()

    def work(number: int, random: Random) -> None:
        if number == options.threads:  # The extra thread starts the slow load.
            try:
                return harness.ask_random(cache, slow, random)
            finally:
                loading.set()
        loading.wait()
        try:
            for _ in range(options.iterations if others else 0):
                harness.ask_random(cache, random.choice(others), random)
        finally:
            others_served.wait()
            released.set()
        for target in random.sample(harness.targets, len(harness.targets)):
            harness.ask_random(cache, target, random)

    with _held_open(harness.path(slow), hold):
        harness.run_threads(work, extra=1)
    loads = cache.stats().loads
    require(loads == len(harness.targets), f"{len(harness.targets)} models took {loads} loads")
    return loads


def churn(harness: Harness) -> Rounds:
    """Rank while models are evicted, dropped and swapped.

    One cache serves every round. It is one byte too small to hold all of the models.
    """
    harness.compute_expected_answers()
    max_bytes = harness.total_bytes
    if len(harness.targets) > 1:
        max_bytes -= 1
    cache = harness.new_cache(max_bytes)
    for _ in harness.rounds():
        before = cache.stats()
        requests = _churn_round(harness, cache, max_bytes)
        after = cache.stats()
        counted = after.hits + after.misses - before.hits - before.misses
        require(counted == requests, f"{requests} requests counted as {counted} hits and misses")
        require(not after.failures, f"{after.failures} loads of sound files failed")
        yield after.loads - before.loads


def _churn_round(harness: Harness, cache: ModelCache, max_bytes: int) -> int:
    """Run one round, and return how many requests it made of the cache.

    Thread 0 swaps a model's file and checks that the new version is served. Thread 1 keeps dropping
    models. All the other threads ask questions.
    """
    main_target = harness.random.choice(harness.targets)
    requests_before = len(harness.latencies_ns)
    ways_to_drop: list[Callable[[], object]] = [
        cache.clear,
        cache.refresh,
        lambda: cache.invalidate(main_target.arch, main_target.solver),
    ]

    def work(number: int, random: Random) -> None:
        for _ in range(harness.options.iterations):
            if number == 0:
                harness.swap(main_target)
                random.choice(ways_to_drop)()
                harness.ask(cache, random.choice(harness.questions[main_target]), current=True)
                held = cache.stats().bytes
                require(held <= max_bytes, f"it holds {held} bytes; max_bytes is {max_bytes}")
            elif number == 1:
                random.choice(ways_to_drop)()
            else:
                target = main_target
                if random.random() < _OTHER_MODEL_SHARE:
                    target = random.choice(harness.targets)
                harness.ask_random(cache, target, random)

    harness.run_threads(work, extra=2)
    return len(harness.latencies_ns) - requests_before


def damaged(harness: Harness) -> Rounds:
    """Damage each model's file in each way, once.

    A cache that holds the model must keep serving it, and an empty cache must raise a clear error.
    """
    harness.compute_expected_answers()
    for target in harness.targets:
        warm, path = harness.new_cache(), harness.path(target)
        for kind, damage in _kinds_of_damage(path, harness.random):
            loads = warm.stats().loads
            with failure_context(f"{target} with its file {kind}"):
                harness.ask_current(warm, target)
                intact = path.read_bytes()
                path.unlink()
                damage(intact)
                _damaged_round(harness, target, warm)
                if path.is_dir():
                    path.rmdir()
                harness.swap(target)
                warm.refresh()
                harness.ask_current(warm, target)
            yield warm.stats().loads - loads


def _kinds_of_damage(path: Path, random: Random) -> Iterator[tuple[str, Callable[[bytes], object]]]:
    """Yield a name and a function for each kind of damage.

    The file is deleted before the function is called, and the function is given its former content.
    """
    yield "empty", lambda _: path.touch()
    yield "truncated", lambda data: path.write_bytes(data[: random.randint(1, len(data) // 2)])
    yield "overwritten", lambda data: path.write_bytes(random.randbytes(len(data)))
    yield "a directory", lambda _: path.mkdir()
    yield "missing", lambda _: None
    if path.suffix == SUFFIX:  # MIOpen's files have no checksum that would reveal this.
        yield "bit-flipped", lambda data: path.write_bytes(_flip_a_checksum_bit(data, random))


def _flip_a_checksum_bit(data: bytes, random: Random) -> bytes:
    # Many of a zip file's bytes are never read, so we flip a bit of the first member's checksum.
    directory = int.from_bytes(data[_ZIP_DIRECTORY_OFFSET], "little")
    changed = bytearray(data)
    changed[directory + random.choice(_ZIP_CHECKSUM_BYTES)] ^= 1 << random.randrange(8)
    return bytes(changed)


def _damaged_round(harness: Harness, target: Target, warm: ModelCache) -> None:
    cold = harness.new_cache()

    def work(number: int, random: Random) -> HeurcacheError:
        if number == 0:
            require(warm.refresh().errors, "refresh did not report it")
        harness.ask(warm, random.choice(harness.questions[target]), current=True)
        try:
            harness.timed(cold.get_model, target.arch, target.solver)
        except HeurcacheError as error:
            require(str(harness.folder) in str(error), f"the error names no file: {error}")
            return error
        raise BrokenPromise("a cold cache loaded it")

    errors = harness.run_threads(work)
    require(len(set(map(id, errors))) == len(errors), "threads raised one shared exception object")
    harness.ask_current(warm, target)
