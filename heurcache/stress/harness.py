"""What the scenarios work with: a folder of their own, caches, threads, and the right answers.

A `Question` is a call that suits any model. Its answer has a form that can be compared exactly.
"""

import itertools
import os
import pkgutil
import shutil
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, TypeVar

import numpy as np

from heurcache.cache.model_cache import ModelCache
from heurcache.errors import HeurcacheError
from heurcache.families.conv.form import DIRECTIONS
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.model import Model, metadata_of
from heurcache.ranking.ranking import Ranking
from heurcache.stress.runner import ScenarioJob
from heurcache.stress.targets import VERSIONS, Target

_PROBLEMS = 6
_CANDIDATES = 8

_T = TypeVar("_T")

# A scenario yields after each round, giving the loads that the round caused.
Rounds = Iterator[int]


class Encoded(NamedTuple):
    model: Model
    problem: Any
    configs: Any


class Question(NamedTuple):
    """`ask` makes exactly one request of a cache. `kind` is the call's name."""

    target: Target
    kind: str
    number: int
    ask: Callable[[ModelCache], Any]

    def __str__(self) -> str:
        return f"{self.kind} on {self.target}"


def encode(model: Model, value: float = 1.0, rows: int = 16) -> Encoded:
    """Encode `value` for every input parameter, and `rows` all-zero candidates."""
    return Encoded(
        model,
        model.encode_input(dict.fromkeys(model.input_params, value)),
        model.encode_configs(np.zeros((rows, model.config_width), np.float32)),
    )


def answer_of(result: Any) -> tuple[str, object]:
    """Return the digest of the model that answered, and all that it said."""
    if isinstance(result, Encoded):
        return result.model.digest, (result.problem.tobytes(), result.configs.tobytes())
    rankings: list[Ranking] = result if isinstance(result, list) else [result]
    digests = " and ".join(sorted({one.model for one in rankings}))
    return digests, [(one.best, one.order, one.scores, one.times_ms) for one in rankings]


def questions_for(target: Target, cache: ModelCache, random: Random) -> list[Question]:
    """Return questions that the target can answer, as tried on a sound `cache`."""
    arch, solver = target.arch, target.solver
    model = cache.get_model(arch, solver)
    questions: list[Question] = []

    def add(kind: str, ask: Callable[..., Any]) -> bool:
        try:
            ask(cache)
        except HeurcacheError:
            return False
        questions.append(Question(target, kind, len(questions), ask))
        return True

    encode(model)  # A model that cannot do this is at fault, and no cache is.
    for number in (1, 2, 3):
        add("encode", lambda c, n=number: encode(c.get_model(arch, solver), n, rows=n))
    served = (
        problem
        for problem in _problems(model, random)
        if add("rank", lambda c, p=problem: c.rank(arch, p, solver))
    )
    problems = list(itertools.islice(served, _PROBLEMS))
    for start in range(min(2, len(problems))):
        add("rank_many", lambda c, some=problems[start:]: list(c.rank_many(arch, some, solver)))
    some = random.sample(model.candidates, min(_CANDIDATES, len(model.candidates)))
    stored = [(one.get("problem"), one.get("candidates")) for one in metadata_of(model).checks]
    for problem, given in [*((one, some) for one in problems[:2]), *stored[:_PROBLEMS]]:
        add("rank with candidates", lambda c, p=problem, g=given: c.rank(arch, p, solver, g))
    return questions


def _problems(model: Model, random: Random) -> Iterator[Any]:
    forms = list(itertools.product(DIRECTIONS, ("fp32", "fp16", "bf16"), ("NCHW", "NHWC"), (1, 3)))
    random.shuffle(forms)
    for direction, dtype, layout, size in forms:
        batch, channels, filters, side = (2 ** random.randint(3, 7) for _ in range(4))
        shapes = (batch, channels, side, side), (filters, channels, size, size)
        yield ConvProblem(*shapes, dtype=dtype, layout=layout, direction=direction)
    for check in metadata_of(model).checks:
        yield check.get("problem")


class Broken(Exception):
    """The cache broke a promise."""


class Unusable(Exception):
    """A model fails with one thread and a sound cache, so it tells nothing about the cache."""


def require(holds: object, finding: str) -> None:
    if not holds:
        raise Broken(finding)


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, Broken) else f"{type(error).__name__}: {error}"


@contextmanager
def blaming(context: str) -> Iterator[None]:
    """Say where a failure in the block happened."""
    try:
        yield
    except Unusable:
        raise
    except Exception as error:
        raise Broken(f"{context}: {describe(error)}") from error


class Harness:
    """Any thread may call `timed` and `ask`. One thread at a time changes the files."""

    def __init__(self, job: ScenarioJob) -> None:
        self.options, self.targets = job.options, job.targets
        self.random = Random(f"{job.options.seed} {job.scenario} {job.number}")
        self.cache_type: Callable[..., ModelCache] = pkgutil.resolve_name(job.options.cache)
        self._scratch = Path(job.scratch)
        self.folder = Path(tempfile.mkdtemp(dir=job.scratch))
        shutil.copytree(self._scratch / VERSIONS[0], self.folder, dirs_exist_ok=True)
        self._versions = dict.fromkeys(self.targets, 0)
        self.latencies_ns: list[int] = []
        self.questions: dict[Target, list[Question]] = {}
        self.total_bytes = 0
        self._digests: dict[tuple[Target, int], str] = {}
        self._answers: dict[tuple[Target, int, str], object] = {}

    def learn_answers(self) -> None:
        """Work out, in one thread, what each version of each model says to each question."""
        if self.questions:
            return
        for version, name in enumerate(VERSIONS):
            cache = ModelCache([self._scratch / name], max_bytes=2**40)
            for target in self.targets:
                try:
                    self._learn(cache, target, version)
                except HeurcacheError as error:
                    message = str(error).replace(str(self._scratch / name), target.origin)
                    raise Unusable(message) from error
            self.total_bytes = cache.stats().bytes

    def rounds(self) -> Iterable[int]:
        return itertools.count() if self.options.rounds is None else range(self.options.rounds)

    def cold_cache(self, max_bytes: int = 2**40) -> ModelCache:
        return self.cache_type([self.folder], max_bytes=max_bytes)

    def timed(self, call: Callable[..., _T], *arguments: Any) -> _T:
        started = time.perf_counter_ns()
        try:
            return call(*arguments)
        finally:
            self.latencies_ns.append(time.perf_counter_ns() - started)

    def ask(self, cache: ModelCache, question: Question, *, current: bool = False) -> Any:
        """Check that one version gave the whole answer; with `current`, the one now on disk."""
        result = self.timed(question.ask, cache)
        digest, answer = answer_of(result)
        expected = self._answers.get((question.target, question.number, digest))
        if expected is None:
            raise Broken(f"{question} was answered by another model, {digest}")
        if answer != expected:
            raise Broken(f"{question} gave another answer than it gives with one thread")
        if current and digest != self._digests[question.target, self._versions[question.target]]:
            raise Broken(f"{question} was answered by a stale model")
        return result

    def ask_any(self, cache: ModelCache, target: Target, random: Random) -> None:
        self.ask(cache, random.choice(self.questions[target]))

    def ask_current(self, cache: ModelCache, target: Target) -> None:
        """Check that the model, and the rankings remembered for it, are those now on disk."""
        firsts = {one.kind: one for one in reversed(self.questions[target])}
        for question in filter(None, map(firsts.get, ("rank", "encode"))):
            self.ask(cache, question, current=True)

    def path(self, target: Target) -> Path:
        """Return the file that a swap replaces. Of a MIOpen set, it is the metadata."""
        return self.folder / target.files[-1]

    def swap(self, target: Target) -> None:
        """Put the target's other version in place, by one rename."""
        self._versions[target] ^= 1
        self.restore(target)

    def restore(self, target: Target) -> None:
        source = self._scratch / VERSIONS[self._versions[target]] / target.files[-1]
        os.replace(shutil.copyfile(source, self.folder / "incoming"), self.path(target))

    def run_threads(self, work: Callable[[int, Random], _T], extra: int = 0) -> list[_T]:
        """Release the run's threads from one latch, and return what each gave."""
        return ThreadGroup(self.options.threads + extra, work, self.random).join()

    def _learn(self, cache: ModelCache, target: Target, version: int) -> None:
        if version == 0:
            self.questions[target] = questions_for(target, cache, Random(self.options.seed))
        for question in self.questions[target]:
            digest, answer = answer_of(question.ask(cache))
            self._digests[target, version] = digest
            self._answers[target, question.number, digest] = answer


class ThreadGroup:
    """Daemon threads that start together. Each has a number and a seeded `Random` of its own."""

    def __init__(self, count: int, work: Callable[[int, Random], Any], random: Random) -> None:
        self._results: list[Any] = [None] * count
        self._errors: list[tuple[str, Exception]] = []
        latch = threading.Barrier(count)

        def run(number: int, seed: float) -> None:
            own = Random(seed)
            latch.wait()
            try:
                self._results[number] = work(number, own)
            except Exception as error:
                self._errors.append((threading.current_thread().name, error))

        self._threads = [
            threading.Thread(target=run, args=(n, random.random()), name=f"thread {n}", daemon=True)
            for n in range(count)
        ]
        for number, thread in enumerate(self._threads):
            try:
                thread.start()
            except RuntimeError as error:
                raise Unusable(f"this machine started only {number} threads: {error}") from error

    def join(self) -> list[Any]:
        for thread in self._threads:
            thread.join()
        self.check()
        return self._results

    def check(self) -> None:
        """Raise `Broken`, naming the first thread that has failed, if any has."""
        if self._errors:
            name, error = self._errors[0]
            others = f" (and {len(self._errors) - 1} more)" if len(self._errors) > 1 else ""
            raise Broken(f"{name}{others}: {describe(error)}") from error


def first_traceback(error: BaseException) -> str:
    """Return the traceback of the failure that `Broken` errors were wrapped around."""
    while isinstance(error, Broken) and error.__cause__ is not None:
        error = error.__cause__
    return "".join(traceback.format_exception(error))
