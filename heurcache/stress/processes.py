"""The scenarios in which the process itself forks or exits."""

import faulthandler
import os
import signal
import threading
import warnings
from collections.abc import Callable
from functools import partial
from random import Random
from typing import NoReturn

from heurcache._runtime import gate
from heurcache.cache.model_cache import ModelCache
from heurcache.stress.harness import BrokenPromise, Harness, Rounds, ThreadGroup, describe, require
from heurcache.stress.preemption import Pair, ranking_call, reusing_models, sweep, when_blocked
from heurcache.stress.questions import encode

_FORKS_PER_ROUND = 2
# With this many rows, a thread spends most of its time inside the encoder.
_MANY_ROWS = 1024


def fork(harness: Harness) -> Rounds:
    """Check that a forked child can use the cache that it inherits.

    First we fork at each line of a load, which includes the lines at which a lock is held. Then we
    fork at random moments while many threads are busy.
    """
    harness.compute_expected_answers()
    warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
    target = harness.random.choice(harness.targets)
    pair = Pair(
        "a load against a fork",
        ranking_call(harness, target),
        lambda cache: _check_in_child(harness, partial(harness.ask_current, cache, target)),
        # A fork waits for any thread that is inside onnxruntime, so stopping the loading thread
        # there would only make the fork wait.
        allowed=lambda: not gate.running,
    )
    with reusing_models():
        yield from sweep(harness, pair)
    for _ in harness.rounds():
        yield _fork_round(harness)


def _fork_round(harness: Harness) -> int:
    """Thread 0 forks while thread 1 keeps clearing the cache and the others ask questions."""
    cache, forked = harness.new_cache(), threading.Event()

    def ask_all() -> None:
        for target in harness.targets:
            harness.ask_current(cache, target)

    def work(number: int, random: Random) -> None:
        if number == 0:
            try:
                for _ in range(_FORKS_PER_ROUND):
                    harness.ask_random(cache, random.choice(harness.targets), random)
                    _check_in_child(harness, ask_all)
            finally:
                forked.set()
        # The threads pause between calls, so that the child gets some processor time.
        while not forked.wait(random.random() * harness.options.threads / 1000):
            if number == 1:
                cache.clear()
            harness.ask_random(cache, random.choice(harness.targets), random)

    harness.run_threads(work, extra=1)
    return cache.stats().loads


def _check_in_child(harness: Harness, check: Callable[[], object]) -> None:
    """Fork, run `check` in the child, and raise `BrokenPromise` if it fails, hangs or crashes."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        _child_main(check, writer, harness.options.round_deadline_s / 2)
    os.close(writer)
    with open(reader, encoding="utf-8", errors="replace") as stream:
        finding = stream.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    require(status != -signal.SIGALRM, "a forked child hung")
    require(not finding, f"in a forked child: {finding}")
    require(status == 0, f"a forked child crashed, with status {status}")


def _child_main(check: Callable[[], object], writer: int, deadline_s: float) -> NoReturn:
    """Run `check`, write any failure to the pipe `writer`, and exit."""

    def deadlocked() -> NoReturn:
        raise BrokenPromise("it waits for a lock or a load of a thread that it does not have")

    status = 1
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.setitimer(signal.ITIMER_REAL, deadline_s)
        # The child has only one thread, so any wait for a lock would never end.
        when_blocked(deadlocked)
        check()
        status = 0
    except Exception as error:
        os.write(writer, describe(error).encode(errors="replace"))
    finally:
        os._exit(status)


def exit_while_busy(harness: Harness) -> Rounds:
    """Return from the scenario while threads are still using the cache.

    Each process can run only one round. The runner checks that the process then exits cleanly.
    """
    harness.compute_expected_answers()
    cache: ModelCache = harness.new_cache()
    busy = threading.Barrier(harness.options.threads + 1)

    def work(number: int, random: Random) -> None:
        target = random.choice(harness.targets)
        try:
            harness.ask_random(cache, target, random)
        finally:
            busy.wait()
        while True:
            if number == 1:
                cache.invalidate(target.arch, target.solver)
            # A quarter of the threads ask ordinary questions. The rest stay in the encoders.
            if number % 4 == 3:
                random.choice(harness.questions[target]).ask(cache)
            else:
                encode(cache.get_model(target.arch, target.solver), rows=_MANY_ROWS)

    threads = ThreadGroup(harness.options.threads, work, harness.random)
    busy.wait()
    threads.check()
    yield cache.stats().loads
