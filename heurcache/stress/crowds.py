"""The scenarios in which many threads run freely: latch, mixed, churn and damaged."""

import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from random import Random

import numpy as np

from heurcache.cache.model_cache import ModelCache
from heurcache.errors import HeurcacheError
from heurcache.model.model import Model
from heurcache.model.package import SUFFIX
from heurcache.stress.bench import Bench, Broken, Rounds, blaming, require
from heurcache.stress.forcing import held_open
from heurcache.stress.plan import Target
from heurcache.stress.questions import answer_of, encode

# Of churn's calls, the share that go to any model and so may evict the round's favourite.
_STRAYS = 0.1


def latch(bench: Bench) -> Rounds:
    """Each round is one cold cache. In every other, the load stays open until all have asked."""
    answers: dict[Target, object] = {}
    for number in bench.rounds():
        for target in bench.targets:
            try:
                with blaming(str(target)):
                    answer = _latch_round(bench, target, hold=number % 2 == 0)
                    same = answers.setdefault(target, answer) == answer
                    require(same, "its encodings differ from those of an earlier round")
            finally:
                bench.learn_answers()  # Only now, so that the first round finds the process cold.
            yield 1


def _latch_round(bench: Bench, target: Target, *, hold: bool) -> object:
    cache = bench.cold_cache()
    asking: list[int] = []
    all_asking = threading.Event()

    def work(number: int, _: Random) -> tuple[Model, object]:
        asking.append(number)
        if len(asking) == bench.plan.threads:
            all_asking.set()
        model = bench.timed(cache.get_model, target.arch, target.solver)
        answers = set()
        for _iteration in range(bench.plan.iterations):
            encoded = bench.timed(encode, model)
            for encoding in (encoded.problem, encoded.configs):
                require(encoding.size, "an encoding is empty")
                require(np.isfinite(encoding).all(), "an encoding is NaN or infinite")
            answers.add(answer_of(encoded))
        require(len(answers) == 1, "its encodings differ from one iteration to the next")
        return model, answers.pop()

    with held_open(bench.path(target), all_asking.wait) if hold else nullcontext():
        results = bench.crowd(work)
    loads = cache.stats().loads
    require(loads == 1, f"{len(results)} threads on a cold cache caused {loads} loads, not 1")
    for number, (model, answer) in enumerate(results):
        require(model is results[0][0], f"thread {number} got another model object than thread 0")
        require(answer == results[0][1], f"thread {number} got other encodings than thread 0")
    return results[0][1]


def mixed(bench: Bench) -> Rounds:
    """The crowd must get through its calls on other models while one model's load stays open."""
    bench.learn_answers()
    for number in bench.rounds():
        yield _mixed_round(bench, bench.targets[number % len(bench.targets)])


def _mixed_round(bench: Bench, slow: Target) -> int:
    cache, plan = bench.cold_cache(), bench.plan
    others = [target for target in bench.targets if target != slow]
    loading, others_served = threading.Event(), threading.Barrier(plan.threads)
    released = threading.Event()

    def hold() -> None:
        loading.set()
        released.wait()

    def work(number: int, random: Random) -> None:
        if number == plan.threads:
            try:
                return bench.ask_any(cache, slow, random)
            finally:
                loading.set()
        loading.wait()
        try:
            for _ in range(plan.iterations if others else 0):
                bench.ask_any(cache, random.choice(others), random)
        finally:
            others_served.wait()
            released.set()
        for target in random.sample(bench.targets, len(bench.targets)):
            bench.ask_any(cache, target, random)

    with held_open(bench.path(slow), hold):
        bench.crowd(work, extra=1)
    loads = cache.stats().loads
    require(loads == len(bench.targets), f"{len(bench.targets)} models took {loads} loads")
    return loads


def churn(bench: Bench) -> Rounds:
    """One cache, a byte too small for all the models, serves every round."""
    bench.learn_answers()
    max_bytes = bench.total_bytes - (len(bench.targets) > 1)
    cache = bench.cold_cache(max_bytes)
    for _ in bench.rounds():
        before = cache.stats()
        requests = _churn_round(bench, cache, max_bytes)
        after = cache.stats()
        counted = after.hits + after.misses - before.hits - before.misses
        require(counted == requests, f"{requests} requests counted as {counted} hits and misses")
        require(not after.failures, f"{after.failures} loads of sound files failed")
        yield after.loads - before.loads


def _churn_round(bench: Bench, cache: ModelCache, max_bytes: int) -> int:
    favourite, earlier = bench.random.choice(bench.targets), len(bench.latencies_ns)
    drops: list[Callable[[], object]] = [
        cache.clear,
        cache.refresh,
        lambda: cache.invalidate(favourite.arch, favourite.solver),
    ]

    def work(number: int, random: Random) -> None:
        for _ in range(bench.plan.iterations):
            if number == 0:
                bench.swap(favourite)
                random.choice(drops)()
                bench.ask(cache, random.choice(bench.questions[favourite]), current=True)
                held = cache.stats().bytes
                require(held <= max_bytes, f"it holds {held} bytes; max_bytes is {max_bytes}")
            elif number == 1:
                random.choice(drops)()
            else:
                stray = random.random() < _STRAYS
                bench.ask_any(cache, random.choice(bench.targets) if stray else favourite, random)

    bench.crowd(work, extra=2)
    return len(bench.latencies_ns) - earlier


def damaged(bench: Bench) -> Rounds:
    """Each kind of damage to each model, once."""
    bench.learn_answers()
    for target in bench.targets:
        warm, path = bench.cold_cache(), bench.path(target)
        for kind, damage in _damages(path, bench.random):
            loads = warm.stats().loads
            with blaming(f"{target} with its file {kind}"):
                bench.ask_current(warm, target)
                sound = path.read_bytes()
                path.unlink()
                damage(sound)
                _damaged_round(bench, target, warm)
                if path.is_dir():
                    path.rmdir()
                bench.swap(target)
                warm.refresh()
                bench.ask_current(warm, target)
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


def _damaged_round(bench: Bench, target: Target, warm: ModelCache) -> None:
    cold = bench.cold_cache()

    def work(number: int, random: Random) -> HeurcacheError:
        if number == 0:
            require(warm.refresh().errors, "refresh did not report it")
        bench.ask(warm, random.choice(bench.questions[target]), current=True)
        try:
            bench.timed(cold.get_model, target.arch, target.solver)
        except HeurcacheError as error:
            require(str(bench.folder) in str(error), f"the error names no file: {error}")
            return error
        raise Broken("a cold cache loaded it")

    errors = bench.crowd(work)
    require(len(set(map(id, errors))) == len(errors), "threads raised one shared exception object")
    bench.ask_current(warm, target)
