"""Tests of the kernel, cleanup and call deadlines."""

import itertools
import math
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from heurcache import ConvProblem, DeadlineExceeded, HeurcacheError, InvalidInput, ModelCache
from heurcache.dispatch import Deadlines, Kernel, NoKernel, watchdog, workers
from heurcache.dispatch.run import scale_deadlines
from tests.dispatch.rig import (
    PROBLEM,
    QUICK,
    W,
    X,
    answer,
    batch,
    eventually,
    filled,
    gives,
    on_batch,
    write_model,
)
from tests.toy import HANG_S


@pytest.mark.parametrize(
    "seconds", [(1, 1, 1.9), (0, 1, 2), (1, -1, 2), (math.nan, 1, 2), (1, 1, None), (True, 1, 2)]
)
def test_impossible_deadlines_are_refused(seconds):
    with pytest.raises(InvalidInput, match="deadline"):
        Deadlines(*seconds)


@pytest.mark.parametrize("seconds", [(0.1, 0.2, 0.3), (math.inf,) * 3, (10**400, 1, math.inf)])
def test_deadlines_at_the_edge_work(make, seconds):
    deadlines = Deadlines(*seconds)
    assert deadlines.cleanup == seconds[1]
    if deadlines.call == math.inf:
        assert answer(make(gives("k", 1), deadlines=deadlines).conv(X, W)) == 1


def test_only_the_defaults_grow_with_the_problem():
    huge = ConvProblem((256, 512, 224, 224), (512, 512, 3, 3))
    assert scale_deadlines(Deadlines(), PROBLEM, on_gpu=False) == Deadlines()
    assert scale_deadlines(Deadlines(), huge, on_gpu=False).kernel > 24 * 3600
    assert scale_deadlines(QUICK, huge, on_gpu=False) == QUICK


def test_a_hung_kernel_is_cancelled_then_reset_and_the_next_one_runs(make, block, callers):
    steps, hang = [], block()
    dispatcher = make(
        Kernel("hangs", hang, cancel=lambda: steps.append("cancel")),
        Kernel("next", lambda problem, x, w: steps.append("next") or filled(problem, 1)),
        reset=lambda: steps.append("reset"),
        deadlines=QUICK,
    )
    y = callers.submit(dispatcher.conv, X, W).result(HANG_S)
    assert steps == ["cancel", "reset", "next"]
    hang.release.set()
    eventually(lambda: not dispatcher._shared.watchdog._abandoned)
    assert answer(y) == answer(dispatcher.conv(X, W)) == 1
    assert dispatcher.quarantined == {"hangs"} and len(hang.calls) == 1


def test_a_cancel_hook_may_take_the_problem(make, block):
    cancelled = []
    hangs = Kernel("hangs", block(), cancel=lambda problem: cancelled.append(problem))
    make(hangs, gives("next", 1), deadlines=QUICK).conv(X, W)
    assert cancelled == [PROBLEM]


def test_stuck_hooks_are_logged_and_the_call_goes_on(make, block, caplog):
    cancel, reset = block(), block()
    dispatcher = make(
        Kernel("hangs", block(), cancel=cancel),
        gives("next", 1),
        reset=reset,
        deadlines=Deadlines(0.25, 0.1, HANG_S),
    )
    assert answer(dispatcher.conv(X, W)) == 1
    cancel.wait_until_entered()
    reset.wait_until_entered()
    assert "the cancel hook of hangs is stuck" in caplog.text
    assert "the reset after hangs is stuck" in caplog.text


def test_hooks_that_raise_are_logged_and_the_call_goes_on(make, block, caplog):
    hangs = Kernel("hangs", block(), cancel=lambda: 1 / 0)
    dispatcher = make(hangs, gives("next", 1), reset=lambda: [][0], deadlines=QUICK)
    assert answer(dispatcher.conv(X, W)) == 1
    assert "raised ZeroDivisionError" in caplog.text and "raised IndexError" in caplog.text


def test_twelve_stuck_kernels_end_at_the_call_deadline(make, block):
    hang = block()
    dispatcher = make(*(Kernel(f"k{i}", hang) for i in range(12)), deadlines=Deadlines(0.1, 0.1, 1))
    began = time.monotonic()
    with pytest.raises(TimeoutError, match=r"(?s)call deadline of 1 s fired.*k0: hung") as caught:
        dispatcher.conv(X, W)
    assert isinstance(caught.value, DeadlineExceeded)
    assert time.monotonic() - began >= 1 and len(hang.calls) <= 10


def test_the_kernel_deadline_is_named_when_no_kernel_is_left(make, block):
    with pytest.raises(DeadlineExceeded, match=r"(?s)kernel deadline fired.*only: hung.*lift"):
        make(Kernel("only", block()), deadlines=QUICK).conv(X, W)


def test_applies_that_hangs_or_raises_is_its_kernels_fault(make, block):
    dispatcher = make(
        gives("hangs", 0, applies=block()),
        gives("raises", 0, applies=lambda problem: 1 / 0),
        gives("good", 1),
        deadlines=QUICK,
    )
    assert answer(dispatcher.conv(X, W)) == 1
    (entry,) = dispatcher.quarantine_entries()
    assert entry.kernel == "hangs" and "applies() overran" in entry.reason


@pytest.fixture
def interrupt(monkeypatch):
    """Raise KeyboardInterrupt in this thread's next wait, once a block has been entered."""

    def arm(block):
        wait, me = workers.wait, threading.get_ident()
        watched = SimpleNamespace(**vars(workers))
        monkeypatch.setattr(watchdog, "workers", watched)

        def interrupted(signal, until):
            if threading.get_ident() != me:
                return wait(signal, until)
            watched.wait = wait
            block.wait_until_entered()
            raise KeyboardInterrupt

        watched.wait = interrupted

    return arm


def test_a_hang_that_its_caller_has_left_is_still_cleaned_up(make, block, interrupt):
    hang, was_reset = block(), threading.Event()
    dispatcher = make(Kernel("hangs", hang), gives("next", 1), reset=was_reset.set, deadlines=QUICK)
    interrupt(hang)
    with pytest.raises(KeyboardInterrupt):
        dispatcher.conv(X, W)
    assert was_reset.wait(HANG_S)
    assert answer(dispatcher.conv(X, W)) == 1 and dispatcher.quarantined == {"hangs"}


def test_a_healthy_kernel_that_its_caller_has_left_is_not_blamed(make, block, interrupt):
    slow = block()
    dispatcher = make(Kernel("slow", slow))
    interrupt(slow)
    with pytest.raises(KeyboardInterrupt):
        dispatcher.conv(X, W)
    slow.release.set()
    assert answer(dispatcher.conv(X, W)) == -1 and not dispatcher.quarantined


def test_ctrl_c_at_any_point_of_a_call_leaves_the_dispatcher_working(make, tmp_path, callers):
    # With a model nothing is logged. That matters because Ctrl-C can break logging's own locks.
    write_model(tmp_path, ["k"])
    cache = ModelCache([tmp_path])

    def interrupt_at(step):
        steps = itertools.count()

        def profile(frame, event, _):  # Python handles a signal at these two events.
            if event in ("call", "c_return") and next(steps) == step:
                raise KeyboardInterrupt

        return profile

    def use(dispatcher):
        y = dispatcher.conv(X, W)
        assert dispatcher._shared.quarantine._file_lock.acquire(timeout=HANG_S)
        dispatcher._shared.quarantine._file_lock.release()
        return answer(y)

    for step in itertools.count():
        dispatcher = make(gives("k", 1), cache=cache, state_dir=tmp_path)
        try:
            sys.setprofile(interrupt_at(step))
            dispatcher.conv(X, W)
            sys.setprofile(None)
            break
        except (KeyboardInterrupt, HeurcacheError):  # Interrupting `Thread.start` gives the latter.
            sys.setprofile(None)
        assert callers.submit(use, dispatcher).result(HANG_S) == 1
    assert step > 100


def test_a_kernels_keyboard_interrupt_reaches_the_caller(make):
    def run(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make(Kernel("k", run), gives("next", 1)).conv(X, W)


def test_abandoned_kernels_are_bounded_and_calls_resume_when_they_end(make, block, monkeypatch):
    monkeypatch.setattr(watchdog, "MAX_ABANDONED", 1)
    hang = block()
    kernels = [Kernel(f"k{i}", hang) for i in range(20)]
    dispatcher = make(*kernels, deadlines=Deadlines(0.03, 1, HANG_S))
    with pytest.raises(DeadlineExceeded, match="5 abandoned"):
        dispatcher.conv(X, W)
    with pytest.raises(NoKernel, match="5 abandoned"):
        dispatcher.conv(X, W)
    hang.wait_until_entered(5)
    assert len(hang.calls) == 5
    hang.release.set()
    eventually(lambda: not dispatcher._shared.watchdog._abandoned)
    assert answer(dispatcher.conv(X, W)) == -1


def test_a_hang_on_all_of_32_threads_leaves_room_for_the_next_kernel(make, block, callers):
    hang, together = block(), threading.Barrier(32)

    def run(*arguments):
        together.wait(HANG_S)
        return hang(*arguments)

    dispatcher = make(Kernel("hangs", run), gives("next", 1), deadlines=Deadlines(1, 1, HANG_S))
    assert set(callers.map(lambda _: answer(dispatcher.conv(X, W)), range(32))) == {1}
    assert dispatcher.quarantined == {"hangs"}


class Clock:
    """A fake clock for the watchdog. Supervisors read it every few milliseconds."""

    def __init__(self, monkeypatch):
        self.now, self._looks, wait = time.perf_counter(), threading.Semaphore(0), workers.wait

        def glance(signal, until):
            # A caller does not wait, so that its run gets a supervisor at once.
            if not threading.current_thread().daemon:
                return wait(signal, time.perf_counter() + (HANG_S if until > self.now + 99 else 0))
            self._looks.release()
            return wait(signal, time.perf_counter() + 0.002)

        monkeypatch.setattr(watchdog, "perf_counter", lambda: self.now)
        monkeypatch.setattr(watchdog, "run_queue_wait_s", lambda run: 0.0)
        self.workers = SimpleNamespace(**vars(workers) | {"wait": glance})
        monkeypatch.setattr(watchdog, "workers", self.workers)

    def advance(self, seconds):
        """Advance the clock, and wait until the supervisors have read it."""
        for step in (0, seconds):
            self.now += step
            while self._looks.acquire(blocking=False):
                pass
            for _ in range(6):
                assert self._looks.acquire(timeout=HANG_S), "no run is being watched any more"


SLOW = Deadlines(kernel=10, cleanup=10, call=1000)


def test_time_behind_an_earlier_run_is_not_held_against_a_kernel(make, block, callers, monkeypatch):
    clock, first, second = Clock(monkeypatch), block(), block()
    monkeypatch.setattr(watchdog, "_STALL_S", math.inf)
    dispatcher = make(Kernel("first", first, on_batch(1)), Kernel("second", second), deadlines=SLOW)
    calls = []
    for n, kernel in ((1, first), (2, second)):
        calls.append(callers.submit(dispatcher.conv, batch(n), W))
        kernel.wait_until_entered()
    for kernel, call in zip((first, second), calls, strict=True):
        clock.advance(8)
        kernel.release.set()
        assert answer(call.result(HANG_S)) == -1
    assert not dispatcher.quarantined


def test_time_waiting_for_a_core_is_not_held_against_a_kernel(make, block, callers, monkeypatch):
    clock, starved, waited = Clock(monkeypatch), block(), [0.0]
    monkeypatch.setattr(watchdog, "_STALL_S", math.inf)
    monkeypatch.setattr(watchdog, "run_queue_wait_s", lambda run: waited[0])
    dispatcher = make(Kernel("starved", starved), gives("next", 1), deadlines=SLOW)
    call = callers.submit(dispatcher.conv, X, W)
    starved.wait_until_entered()
    clock.advance(1)
    waited[0] = 20
    clock.advance(25)
    assert not dispatcher.quarantined
    clock.now += 5
    assert answer(call.result(HANG_S)) == 1 and dispatcher.quarantined == {"starved"}


def test_a_stall_of_the_whole_process_is_not_held_against_a_kernel(
    make, block, callers, monkeypatch
):
    clock, stalled, jump = Clock(monkeypatch), block(), []
    wait = clock.workers.wait

    def stalling(signal, until):
        if jump and threading.current_thread().daemon:
            clock.now += jump.pop()
        return wait(signal, until)

    clock.workers.wait = stalling
    dispatcher = make(Kernel("stalled", stalled), deadlines=SLOW)
    call = callers.submit(dispatcher.conv, X, W)
    stalled.wait_until_entered()
    clock.advance(0)
    jump.append(60)
    clock.advance(0)
    stalled.release.set()
    np.testing.assert_array_equal(call.result(HANG_S), filled(PROBLEM, -1))
