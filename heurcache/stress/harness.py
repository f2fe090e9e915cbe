"""What every scenario works with: a private model folder, caches, threads and expected answers."""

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
from typing import Any, TypeVar

from heurcache.cache.model_cache import ModelCache
from heurcache.errors import HeurcacheError
from heurcache.stress.questions import Question, answer_of, questions_for
from heurcache.stress.runner import ScenarioJob
from heurcache.stress.targets import VERSIONS, Target

# A size limit that no set of models reaches.
_UNLIMITED_BYTES = 2**40

_T = TypeVar("_T")

# A scenario is a generator. After each round, it yields the number of loads that the round caused.
Rounds = Iterator[int]


class BrokenPromise(Exception):
    """The cache or the advisor broke one of its guarantees."""


class CannotTest(Exception):
    """The scenario cannot be run, through no fault of the cache.

    For example, a model fails even with one thread and a correct cache.
    """


def require(condition: object, finding: str) -> None:
    """Raise `BrokenPromise` with the message `finding` unless `condition` is true."""
    if not condition:
        raise BrokenPromise(finding)


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, BrokenPromise) else f"{type(error).__name__}: {error}"


@contextmanager
def failure_context(context: str) -> Iterator[None]:
    """Report any failure in the block as a broken promise, with `context` before its message."""
    try:
        yield
    except CannotTest:
        raise
    except Exception as error:
        raise BrokenPromise(f"{context}: {describe(error)}") from error


class Harness:
    """The state of one scenario's process.

    It has no lock. Any thread may call `timed` and the `ask` methods, which change nothing but
    `latencies_ns`, and appending to a list is atomic. Only one thread at a time may swap files.
    """

    def __init__(self, job: ScenarioJob) -> None:
        self.options, self.targets = job.options, job.targets
        self.random = Random(f"{job.options.seed} {job.scenario} {job.number}")
        self.cache_type: Callable[..., ModelCache] = pkgutil.resolve_name(job.options.cache)
        self._scratch = Path(job.scratch)
        self.folder = Path(tempfile.mkdtemp(dir=job.scratch))
        shutil.copytree(self._scratch / VERSIONS[0], self.folder, dirs_exist_ok=True)
        # For each target, the index in `VERSIONS` of the file that is in the folder now.
        self._versions = dict.fromkeys(self.targets, 0)
        self.latencies_ns: list[int] = []
        self.questions: dict[Target, list[Question]] = {}
        self.total_bytes = 0
        self._digests: dict[tuple[Target, int], str] = {}  # By target and version.
        # The expected answers, by target, question number and digest of the model.
        self._answers: dict[tuple[Target, int, str], object] = {}

    def compute_expected_answers(self) -> None:
        """Work out, in a single thread, how each version of each model answers each question."""
        if self.questions:
            return
        for version, name in enumerate(VERSIONS):
            cache = ModelCache([self._scratch / name], max_bytes=_UNLIMITED_BYTES)
            for target in self.targets:
                try:
                    self._compute_answers(cache, target, version)
                except HeurcacheError as error:
                    message = str(error).replace(str(self._scratch / name), target.origin)
                    raise CannotTest(message) from error
            self.total_bytes = cache.stats().bytes

    def rounds(self) -> Iterable[int]:
        return itertools.count() if self.options.rounds is None else range(self.options.rounds)

    def new_cache(self, max_bytes: int = _UNLIMITED_BYTES) -> ModelCache:
        """Return an empty cache of the type under test, on this scenario's folder."""
        return self.cache_type([self.folder], max_bytes=max_bytes)

    def timed(self, call: Callable[..., _T], *arguments: Any) -> _T:
        """Call a function, and record its latency."""
        started = time.perf_counter_ns()
        try:
            return call(*arguments)
        finally:
            self.latencies_ns.append(time.perf_counter_ns() - started)

    def ask(self, cache: ModelCache, question: Question, *, current: bool = False) -> Any:
        """Ask a question, and check that a single version of the model gave the whole answer.

        With `current`, that must be the version that is now on disk.
        """
        result = self.timed(question.ask, cache)
        digest, answer = answer_of(result)
        expected = self._answers.get((question.target, question.number, digest))
        if expected is None:
            raise BrokenPromise(f"{question} was answered by another model, {digest}")
        if answer != expected:
            raise BrokenPromise(f"{question} gave another answer than it gives with one thread")
        if current and digest != self._digests[question.target, self._versions[question.target]]:
            raise BrokenPromise(f"{question} was answered by a stale model")
        return result

    def ask_random(self, cache: ModelCache, target: Target, random: Random) -> None:
        self.ask(cache, random.choice(self.questions[target]))

    def ask_current(self, cache: ModelCache, target: Target) -> None:
        """Check that the model, and any remembered rankings, come from the file now on disk."""
        for kind in ("rank", "encode"):
            for question in self.questions[target]:
                if question.kind == kind:
                    self.ask(cache, question, current=True)
                    break

    def path(self, target: Target) -> Path:
        """Return the file that `swap` replaces. For a set of MIOpen's files, it is the metadata."""
        return self.folder / target.files[-1]

    def swap(self, target: Target) -> None:
        """Replace the target's file with its other version, by a single rename."""
        self._versions[target] = 1 - self._versions[target]
        self.restore(target)

    def restore(self, target: Target) -> None:
        """Put an intact copy of the target's present version in place."""
        source = self._scratch / VERSIONS[self._versions[target]] / target.files[-1]
        os.replace(shutil.copyfile(source, self.folder / "incoming"), self.path(target))
        # A refresh takes up MIOpen's set of files only once every one of them is new.
        for name in target.files[:-1]:
            os.utime(self.folder / name, ns=(time.time_ns(),) * 2)

    def run_threads(self, work: Callable[[int, Random], _T], extra: int = 0) -> list[_T]:
        """Run `work` on the run's number of threads plus `extra`, and return each one's result."""
        return ThreadGroup(self.options.threads + extra, work, self.random).join()

    def _compute_answers(self, cache: ModelCache, target: Target, version: int) -> None:
        if version == 0:
            self.questions[target] = questions_for(target, cache, Random(self.options.seed))
        for question in self.questions[target]:
            digest, answer = answer_of(question.ask(cache))
            self._digests[target, version] = digest
            self._answers[target, question.number, digest] = answer


class ThreadGroup:
    """Daemon threads that start together, each with a number and its own seeded `Random`.

    No lock is needed: each thread writes only its own result, and appending an error is atomic.
    """

    def __init__(self, count: int, work: Callable[[int, Random], Any], random: Random) -> None:
        self._results: list[Any] = [None] * count
        self._errors: list[tuple[str, Exception]] = []
        start_together = threading.Barrier(count)

        def run(number: int, seed: float) -> None:
            thread_random = Random(seed)
            start_together.wait()
            try:
                self._results[number] = work(number, thread_random)
            except Exception as error:
                self._errors.append((threading.current_thread().name, error))

        self._threads = [
            threading.Thread(
                target=run, args=(number, random.random()), name=f"thread {number}", daemon=True
            )
            for number in range(count)
        ]
        for number, thread in enumerate(self._threads):
            try:
                thread.start()
            except RuntimeError as error:
                raise CannotTest(f"this machine started only {number} threads: {error}") from error

    def join(self) -> list[Any]:
        for thread in self._threads:
            thread.join()
        self.check()
        return self._results

    def check(self) -> None:
        """If any thread has failed, raise `BrokenPromise` and name the first that did."""
        if self._errors:
            name, error = self._errors[0]
            others = f" (and {len(self._errors) - 1} more)" if len(self._errors) > 1 else ""
            raise BrokenPromise(f"{name}{others}: {describe(error)}") from error


def first_traceback(error: BaseException) -> str:
    """Return the traceback of the original error, inside any `BrokenPromise` wrappers."""
    while isinstance(error, BrokenPromise) and error.__cause__ is not None:
        error = error.__cause__
    return "".join(traceback.format_exception(error))
