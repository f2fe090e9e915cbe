"""Tests in which a hang wedges the device. It is reset once, and no other run is blamed."""

import threading

import pytest

from heurcache import DeadlineExceeded
from heurcache.dispatch import Deadlines, Kernel, NoKernel, watchdog
from tests.dispatch.rig import W, X, answer, batch, eventually, filled, gives, on_batch
from tests.toy import HANG_S

# Long enough for a test to get its other threads into their kernels first.
ROOMY = Deadlines(kernel=1, cleanup=HANG_S / 3, call=HANG_S)


class Device:
    """A device that `bad` wedges until `reset`. Meanwhile, `good` acts as `when_wedged` says."""

    def __init__(self, when_wedged):
        self.when_wedged = when_wedged
        self.wedged, self.freed = threading.Event(), threading.Event()
        self.resets = self.casualties = 0
        self.kernels = [Kernel("bad", self.bad, on_batch(1)), Kernel("good", self.good)]

    def bad(self, problem, x, w):
        self.wedged.set()
        self.freed.wait(HANG_S)
        return filled(problem, -1)

    def good(self, problem, x, w):
        if self.wedged.is_set() and not self.freed.is_set():
            self.casualties += 1
            return self.when_wedged(self, problem)
        return filled(problem, len(x))

    def reset(self):
        self.resets += 1
        self.freed.set()


def raises_at_the_reset(device, problem):
    device.freed.wait(HANG_S)
    raise RuntimeError("the device was reset")


def returns_garbage_at_the_reset(device, problem):
    device.freed.wait(HANG_S)
    return filled(problem, -1)


def raises_at_once(device, problem):
    raise RuntimeError("the device is lost")


@pytest.mark.parametrize(
    "when_wedged", [raises_at_the_reset, returns_garbage_at_the_reset, raises_at_once, None]
)
def test_other_threads_retry_after_one_reset_and_are_not_blamed(make, callers, block, when_wedged):
    stuck = block()
    device = Device(when_wedged or (lambda device, problem: stuck(problem)))
    dispatcher = make(*device.kernels, reset=device.reset, deadlines=ROOMY)
    calls = [callers.submit(dispatcher.conv, batch(1), W)]
    assert device.wedged.wait(HANG_S)
    calls += [callers.submit(dispatcher.conv, batch(n), W) for n in range(2, 9)]
    assert [answer(call.result(HANG_S)) for call in calls] == list(range(1, 9))
    assert device.casualties and device.resets == 1
    assert dispatcher.quarantined == {"bad"}
    assert "passed over" not in dispatcher.explain("2-4-4-1x1-3-4-4-2-0x0-1x1-1x1-0-NCHW-FP32-F")


def test_a_later_kernel_is_not_blamed_though_its_deadline_is_noticed_first(
    make, callers, monkeypatch
):
    device, noticed = Device(raises_at_the_reset), threading.Event()
    declare = watchdog.Watchdog._declare_hung

    def later_one_first(self, run):
        if run.kernel.name == "bad":
            assert noticed.wait(HANG_S)
        verdict = declare(self, run)
        noticed.set()
        return verdict

    monkeypatch.setattr(watchdog.Watchdog, "_declare_hung", later_one_first)
    dispatcher = make(*device.kernels, reset=device.reset, deadlines=ROOMY)
    hung = callers.submit(dispatcher.conv, batch(1), W)
    assert device.wedged.wait(HANG_S)
    assert answer(dispatcher.conv(batch(2), W)) == 2 and answer(hung.result(HANG_S)) == 1
    assert dispatcher.quarantined == {"bad"}


def test_exceptions_on_a_wedged_device_are_forgiven_though_a_fallback_answered(make, callers):
    device = Device(raises_at_once)
    dispatcher = make(*device.kernels, gives("host", 0), reset=device.reset, deadlines=ROOMY)
    hung = callers.submit(dispatcher.conv, batch(1), W)
    assert device.wedged.wait(HANG_S)
    for n in range(2, 7):
        dispatcher.conv(batch(n), W)
    assert answer(hung.result(HANG_S)) == 1 and device.casualties
    assert answer(dispatcher.conv(batch(2), W)) == 2 and dispatcher.quarantined == {"bad"}


def test_an_exception_beside_a_healthy_run_is_the_kernels_own(make, callers, block):
    slow = block()
    kernels = Kernel("slow", slow, on_batch(1)), Kernel("raises", lambda *_: 1 / 0)
    dispatcher = make(*kernels, reset=pytest.fail)
    healthy = callers.submit(dispatcher.conv, X, W)
    slow.wait_until_entered()
    failing = [callers.submit(dispatcher.conv, batch(n), W) for n in (2, 3, 4)]
    eventually(
        lambda: len(dispatcher._shared.faults._recent_faults.get(("cpu", "raises"), ())) == 3
    )
    assert not dispatcher.quarantined
    slow.release.set()
    assert answer(healthy.result(HANG_S)) == -1
    assert all(isinstance(call.exception(HANG_S), NoKernel) for call in failing)
    assert dispatcher.quarantined == {"raises"}


def test_many_threads_in_the_hung_kernel_cause_one_reset(make, callers):
    device = Device(raises_at_once)
    dispatcher = make(*device.kernels, reset=device.reset, deadlines=ROOMY)
    assert set(callers.map(lambda _: answer(dispatcher.conv(X, W)), range(16))) == {1}
    assert (device.resets, device.casualties) == (1, 0)


def test_no_kernel_starts_during_a_reset_and_waiting_is_not_held_against_it(make, callers, block):
    reset, during = block(), []

    def good(problem, x, w):
        during.append(not reset.release.is_set())
        return filled(problem, 1)

    kernels = Kernel("bad", block(), on_batch(1)), Kernel("good", good)
    dispatcher = make(*kernels, reset=reset, deadlines=Deadlines(0.2, HANG_S, 2 * HANG_S))
    hung = callers.submit(dispatcher.conv, X, W)
    reset.wait_until_entered()
    waiting = callers.submit(dispatcher.conv, batch(2), W)
    with pytest.raises(TimeoutError):
        waiting.result(0.3)
    reset.release.set()
    assert answer(hung.result(HANG_S)) == answer(waiting.result(HANG_S)) == 1
    assert during == [False, False] and dispatcher.quarantined == {"bad"}


def test_a_kernel_chosen_before_a_reset_is_chosen_again_after_it(make, callers, block, monkeypatch):
    hang, held = block(), block()
    dispatcher = make(Kernel("bad", hang), gives("good", 1), reset=lambda: None, deadlines=ROOMY)
    the_watchdog = dispatcher._shared.watchdog
    admit = the_watchdog._admit
    monkeypatch.setattr(the_watchdog, "_admit", lambda *a: held() or admit(*a))
    late = callers.submit(dispatcher.conv, X, W)
    held.wait_until_entered()
    monkeypatch.setattr(the_watchdog, "_admit", admit)
    assert answer(dispatcher.conv(X, W)) == 1
    held.release.set()
    assert answer(late.result(HANG_S)) == 1 and len(hang.calls) == 1


def test_a_reset_that_ends_late_aborts_the_runs_on_the_device(make, block):
    reset, attempts = block(), []

    def good(problem, x, w):
        attempts.append(problem)
        if len(attempts) == 1:
            reset.release.set()
            eventually(lambda: dispatcher._shared.watchdog.resets == 2)
            return filled(problem, -1)
        return filled(problem, 1)

    kernels = Kernel("bad", block()), Kernel("good", good)
    dispatcher = make(*kernels, reset=reset, deadlines=Deadlines(1, 0.05, HANG_S))
    assert answer(dispatcher.conv(X, W)) == 1 and dispatcher.quarantined == {"bad"}


def test_the_call_deadline_ends_the_wait_for_cleanup_but_not_the_cleanup(make, block):
    reset, hang = block(), block()
    resets = iter([lambda: None, reset])
    kernels = Kernel("first", hang), Kernel("second", hang), gives("good", 1)
    dispatcher = make(*kernels, reset=lambda: next(resets)(), deadlines=Deadlines(0.2, 1.3, 1.5))
    with pytest.raises(DeadlineExceeded, match=r"call deadline.*cleaning up after second"):
        dispatcher.conv(X, W)
    reset.release.set()
    assert answer(dispatcher.conv(X, W)) == 1


def test_a_wrongly_blamed_kernel_is_released_when_the_real_cause_hangs_again(make, callers, block):
    older, culprit = block(), block()
    dispatcher = make(
        Kernel("older", older, on_batch(1)),
        Kernel("culprit", culprit, on_batch(2)),
        gives("good", 1),
        reset=older.release.set,
        deadlines=ROOMY,
    )
    first = callers.submit(dispatcher.conv, batch(1), W)
    older.wait_until_entered()
    assert answer(dispatcher.conv(batch(2), W)) == answer(first.result(HANG_S)) == 1
    assert dispatcher.quarantined == {"culprit"}


def test_a_reset_that_calls_conv_gets_an_error_at_once(make, block, caplog):
    kernels = Kernel("hangs", block()), gives("next", 2)
    deadlines = Deadlines(kernel=0.25, cleanup=HANG_S / 3, call=HANG_S)
    dispatcher = make(*kernels, deadlines=deadlines, reset=lambda: dispatcher.conv(X, W))
    assert answer(dispatcher.conv(X, W)) == 2
    assert "a hook cannot call conv" in caplog.text
