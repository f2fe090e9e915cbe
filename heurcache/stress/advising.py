"""The scenario in which the advisors of several processes share a user folder with MIOpen.

The scenario's own process plays MIOpen. It forks the workers, which call `Advisor.prepare` from
several threads each, and it kills and replaces some of them as they work.
"""

import faulthandler
import itertools
import math
import multiprocessing
import os
import pkgutil
import signal
import tempfile
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import closing
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from random import Random

from heurcache.cache.model_cache import ModelCache
from heurcache.cache.settings import SHIPPED
from heurcache.formats.miopen.guesses import has_guessed_time
from heurcache.miopen import live_db
from heurcache.miopen.advisor import Advice, Advisor
from heurcache.stress.fake_miopen import FakeDatabase
from heurcache.stress.harness import (
    BrokenPromise,
    CannotTest,
    Harness,
    Rounds,
    ThreadGroup,
    describe,
    first_traceback,
    require,
)
from heurcache.stress.shared_folder import MAX_GUESSES, SharedFolder, problem_numbered

_WORKERS = 4
_KILLS_PER_ROUND = 3
# A full folder drops its oldest guesses, but keeps at least this many. A round has no more problems
# than that, so none of its own guesses may be dropped.
_MAX_PROBLEMS = 100
# MIOpen measures one of this many problems that the workers have most recently asked about.
_RECENT_PROBLEMS = 16
# MIOpen holds its lock for a random time of up to this, so that the workers queue up behind it with
# decisions that it then makes out of date. Between two writes it rests for up to `_MAX_REST_S`.
_MAX_HOLD_S = 0.01
_MAX_REST_S = 0.05
_SHARE_OF_TUNINGS = 0.3


def advisor(harness: Harness) -> Rounds:
    """Check that advisors keep a shared folder sound, whatever MIOpen writes and whoever dies.

    The rounds alternate between the two places in which builds of MIOpen keep their lock files.
    """
    warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
    # This process runs nothing but the scenario, so it need not restore these two settings.
    os.environ["TMPDIR"] = str(harness.folder)
    live_db.MAX_RUNNING_GUESSES = MAX_GUESSES
    cache = ModelCache([SHIPPED])
    for number in harness.rounds():
        loads = cache.stats().loads
        with tempfile.TemporaryDirectory(dir=harness.folder) as path:
            folder = SharedFolder(
                Path(path).resolve(), harness.random, lock_in_temp_folder=number % 2 == 1
            )
            with closing(folder), closing(_Round(harness, folder, cache)) as this_round:
                if number == 0:
                    _check_that_it_can_guess(folder, cache)
                this_round.run()
        yield cache.stats().loads - loads


def _check_that_it_can_guess(folder: SharedFolder, cache: ModelCache) -> None:
    """This also loads the models, which the workers then inherit."""
    advice = Advisor(folder.installation, cache=cache).advise(problem_numbered(0))
    if advice.configuration is None:
        raise CannotTest(f"even one advisor guesses no configuration: {advice.reason}")


class _Round:
    """The workers of one round, as their parent sees them. The parent has a single thread."""

    def __init__(self, harness: Harness, folder: SharedFolder, cache: ModelCache) -> None:
        self._harness, self._folder, self._cache = harness, folder, cache
        self._random = harness.random
        self._threads = math.ceil(harness.options.threads / _WORKERS)  # In each worker.
        self._workers: dict[Connection, BaseProcess] = {}  # By the pipe on which each reports.
        self._worker_numbers = itertools.count()
        self._recent_problems = deque([0], maxlen=_RECENT_PROBLEMS)
        self._calls = 0

    def run(self) -> None:
        for _ in range(_WORKERS):
            self._start_worker()
        # Each kill comes once the workers have made a random number of calls, not after a set time,
        # so that it falls in the middle of the work on a machine of any speed.
        calls = _WORKERS * self._threads * self._harness.options.iterations
        kills_at = [self._random.randrange(calls) for _ in range(_KILLS_PER_ROUND)]
        while self._workers:
            self._write_as_miopen()
            rest_until = time.monotonic() + self._random.uniform(0, _MAX_REST_S)
            while self._workers and time.monotonic() < rest_until:
                self._read_reports(rest_until - time.monotonic())
                if self._workers and kills_at and self._calls > min(kills_at):
                    kills_at.remove(min(kills_at))
                    self._kill(self._random.choice(list(self._workers)))
                    self._start_worker()
        for database in (self._folder.find_db, self._folder.perf_db):
            with database.locked():
                self._folder.check_locked(database)

    def close(self) -> None:
        for pipe in list(self._workers):
            self._kill(pipe)

    def _write_as_miopen(self) -> None:
        """Check one database, and then measure or tune a problem that a worker is busy with."""
        folder = self._folder
        tunes = self._random.random() < _SHARE_OF_TUNINGS
        database = folder.perf_db if tunes else folder.find_db
        with database.locked():
            before = database.path.read_bytes()
            folder.check_locked(database)
            time.sleep(self._random.uniform(0, _MAX_HOLD_S))
            require(
                database.path.read_bytes() == before,
                f"{database.path.name} was changed while MIOpen held its lock",
            )
            self._read_reports(timeout_s=0)
            problem = problem_numbered(self._random.choice(self._recent_problems))
            if tunes:
                folder.tune_locked(problem)
            else:
                folder.measure_locked(problem)

    def _start_worker(self) -> None:
        context = multiprocessing.get_context("fork")
        reader, writer = context.Pipe(duplex=False)
        worker = _Worker(self._harness, self._folder, next(self._worker_numbers), writer)
        process = context.Process(
            target=worker.run, args=(self._cache, self._threads, Random(self._random.random()))
        )
        process.start()
        writer.close()
        self._workers[reader] = process

    def _kill(self, pipe: Connection) -> None:
        self._workers[pipe].kill()
        self._wait_for_exit(pipe)

    def _wait_for_exit(self, pipe: Connection) -> int | None:
        process = self._workers.pop(pipe)
        process.join()
        pipe.close()
        return process.exitcode

    def _read_reports(self, timeout_s: float) -> None:
        """Wait until some worker has reported, and then take in all that has been reported."""
        wait(list(self._workers), max(0, timeout_s))
        for pipe in list(self._workers):
            try:
                while pipe.poll():
                    self._take_report(*pipe.recv())
            except EOFError:
                status = self._wait_for_exit(pipe)
                require(status != -signal.SIGALRM, "a worker process hung")
                require(status == 0, f"a worker process crashed, with status {status}")

    def _take_report(self, kind: str, value: int | str) -> None:
        if kind == "asking":
            self._recent_problems.append(int(value))
        elif kind == "latency_ns":
            self._calls += 1
            self._harness.latencies_ns.append(int(value))
        elif kind == "unusable":
            raise CannotTest(value)
        else:
            raise BrokenPromise(f"in a worker process, {value}")


class _Worker:
    """A forked process that uses one advisor from several threads. `_pipe_lock` guards `_pipe`."""

    def __init__(
        self, harness: Harness, folder: SharedFolder, number: int, pipe: Connection
    ) -> None:
        self._options, self._folder, self._number = harness.options, folder, number
        self._pipe, self._pipe_lock = pipe, threading.Lock()

    def run(self, cache: ModelCache, threads: int, random: Random) -> None:
        # A worker that hangs prints its stacks and ends itself, before its parent's deadline.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.setitimer(signal.ITIMER_REAL, 0.9 * self._options.round_deadline_s)
        try:
            self._work(cache, threads, random)
        except CannotTest as error:
            self._report("unusable", str(error))
        except Exception as error:
            os.write(2, first_traceback(error).encode(errors="replace"))
            self._report("finding", describe(error))

    def _work(self, cache: ModelCache, threads: int, random: Random) -> None:
        installation, iterations = self._folder.installation, self._options.iterations
        advisor_type: Callable[..., Advisor] = pkgutil.resolve_name(self._options.advisor)
        advisor = advisor_type(installation, cache=cache)
        find_db = FakeDatabase(
            installation.find_db, lock_in_temp_folder=self._folder.lock_in_temp_folder
        )

        def work(thread_number: int, thread_random: Random) -> None:
            for iteration in range(iterations):
                # Half of the calls are on problems that every worker comes to at about the same
                # time. The others are on problems that other workers come to earlier or later.
                number = iteration * threads + thread_number
                if thread_random.random() < 0.5:
                    number += (self._number + 1) * _MAX_PROBLEMS // _WORKERS
                number %= _MAX_PROBLEMS
                self._report("asking", number)
                started = time.perf_counter_ns()
                advice = advisor.prepare(problem_numbered(number))
                self._report("latency_ns", time.perf_counter_ns() - started)
                _check_advice(advice, find_db.look_up(advice.problem.key))

        ThreadGroup(threads, work, random).join()

    def _report(self, kind: str, value: int | str) -> None:
        with self._pipe_lock:
            self._pipe.send((kind, value))


def _check_advice(advice: Advice, items: list[str]) -> None:
    """Compare the advice with the record that the process's MIOpen sees just afterwards."""
    key = advice.problem.key
    require(advice.action != "find", f"{key} was left to Find, though it is safe: {advice.reason}")
    # MIOpen may have replaced a guess with a measurement by now, but there must be some record.
    require(items, f"{key} was {advice.action}, but a running MIOpen sees no record of it")
    if advice.action == "measured":
        require(not any(map(has_guessed_time, items)), f"the guess of {key} passed for measured")
