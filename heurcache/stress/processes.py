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
from heurcache.stress.bench import Bench, Broken, Crowd, Rounds, describe, require
from heurcache.stress.forcing import when_blocked
from heurcache.stress.questions import encode
from heurcache.stress.sweeps import Pair, first_rank, reusing_models, sweep

_FORKS_A_ROUND = 2
# Enough that a thread spends most of its time inside the encoder.
_MANY_ROWS = 1024


def fork(bench: Bench) -> Rounds:
    """Fork at each line of a load, so also with each lock held; then amid a busy crowd."""
    bench.learn_answers()
    warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
    target = bench.random.choice(bench.targets)
    pair = Pair(
        "a load against a fork",
        first_rank(bench, target),
        lambda cache: _in_child(bench, partial(bench.ask_current, cache, target)),
        # A fork waits for a thread inside onnxruntime, so one cannot be stopped there.
        allowed=lambda: not gate.running,
    )
    with reusing_models():
        yield from sweep(bench, pair)
    for _ in bench.rounds():
        yield _fork_round(bench)


def _fork_round(bench: Bench) -> int:
    cache, forked = bench.cold_cache(), threading.Event()

    def ask_all() -> None:
        for target in bench.targets:
            bench.ask_current(cache, target)

    def work(number: int, random: Random) -> None:
        if number == 0:
            try:
                for _ in range(_FORKS_A_ROUND):
                    bench.ask_any(cache, random.choice(bench.targets), random)
                    _in_child(bench, ask_all)
            finally:
                forked.set()
        # The pause leaves the processor to the child.
        while not forked.wait(random.random() * bench.plan.threads / 1000):
            if number == 1:
                cache.clear()
            bench.ask_any(cache, random.choice(bench.targets), random)

    bench.crowd(work, extra=1)
    return cache.stats().loads


def _in_child(bench: Bench, check: Callable[[], object]) -> None:
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        _be_the_child(check, writer, bench.plan.round_deadline_s / 2)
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


def exit_while_busy(bench: Bench) -> Rounds:
    """One round a process: it leaves its threads running, and the runner sees how it ends."""
    bench.learn_answers()
    cache: ModelCache = bench.cold_cache()
    busy = threading.Barrier(bench.plan.threads + 1)

    def work(number: int, random: Random) -> None:
        target = random.choice(bench.targets)
        try:
            bench.ask_any(cache, target, random)
        finally:
            busy.wait()
        while True:
            if number == 1:
                cache.invalidate(target.arch, target.solver)
            if number % 4 == 3:
                random.choice(bench.questions[target]).ask(cache)
            else:
                encode(cache.get_model(target.arch, target.solver), rows=_MANY_ROWS)

    crowd = Crowd(bench.plan.threads, work, bench.random)
    busy.wait()
    crowd.check()
    yield cache.stats().loads
