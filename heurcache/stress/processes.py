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
from heurcache.stress.harness import Broken, Harness, Rounds, ThreadGroup, describe, encode, require
from heurcache.stress.preemption import Pair, first_rank, reusing_models, sweep, when_blocked

_FORKS_A_ROUND = 2
# Enough that a thread spends most of its time inside the encoder.
_MANY_ROWS = 1024


def fork(harness: Harness) -> Rounds:
    """Fork at each line of a load, so also with each lock held; then amid busy threads."""
    harness.learn_answers()
    warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
    target = harness.random.choice(harness.targets)
    pair = Pair(
        "a load against a fork",
        first_rank(harness, target),
        lambda cache: _in_child(harness, partial(harness.ask_current, cache, target)),
        # A fork waits for a thread inside onnxruntime, so one cannot be stopped there.
        allowed=lambda: not gate.running,
    )
    with reusing_models():
        yield from sweep(harness, pair)
    for _ in harness.rounds():
        yield _fork_round(harness)


def _fork_round(harness: Harness) -> int:
    cache, forked = harness.cold_cache(), threading.Event()

    def ask_all() -> None:
        for target in harness.targets:
            harness.ask_current(cache, target)

    def work(number: int, random: Random) -> None:
        if number == 0:
            try:
                for _ in range(_FORKS_A_ROUND):
                    harness.ask_any(cache, random.choice(harness.targets), random)
                    _in_child(harness, ask_all)
            finally:
                forked.set()
        # The pause leaves the processor to the child.
        while not forked.wait(random.random() * harness.options.threads / 1000):
            if number == 1:
                cache.clear()
            harness.ask_any(cache, random.choice(harness.targets), random)

    harness.run_threads(work, extra=1)
    return cache.stats().loads


def _in_child(harness: Harness, check: Callable[[], object]) -> None:
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        _be_the_child(check, writer, harness.options.round_deadline_s / 2)
    os.close(writer)
    with open(reader, encoding="utf-8", errors="replace") as stream:
        finding = stream.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    require(status != -signal.SIGALRM, "a forked child hung")
    require(not finding, f"in a forked child: {finding}")
    require(status == 0, f"a forked child crashed, with status {status}")


def _be_the_child(check: Callable[[], object], writer: int, deadline_s: float) -> NoReturn:
    def deadlocked() -> NoReturn:
        raise Broken("it waits for a lock or a load of a thread that it does not have")

    status = 1
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.setitimer(signal.ITIMER_REAL, deadline_s)
        when_blocked(deadlocked)
        check()
        status = 0
    except Exception as error:
        os.write(writer, describe(error).encode(errors="replace"))
    finally:
        os._exit(status)


def exit_while_busy(harness: Harness) -> Rounds:
    """One round a process: it leaves its threads running, and the runner sees how it ends."""
    harness.learn_answers()
    cache: ModelCache = harness.cold_cache()
    busy = threading.Barrier(harness.options.threads + 1)

    def work(number: int, random: Random) -> None:
        target = random.choice(harness.targets)
        try:
            harness.ask_any(cache, target, random)
        finally:
            busy.wait()
        while True:
            if number == 1:
                cache.invalidate(target.arch, target.solver)
            if number % 4 == 3:
                random.choice(harness.questions[target]).ask(cache)
            else:
                encode(cache.get_model(target.arch, target.solver), rows=_MANY_ROWS)

    threads = ThreadGroup(harness.options.threads, work, harness.random)
    busy.wait()
    threads.check()
    yield cache.stats().loads
