"""Tests of threads and ranks that meet a new key at the same time."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from heurcache.formats.tables.table import read_mappings
from heurcache.triton import record, turns
from tests.triton.kernels import HANG_S, Matmul, Stub, torch

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def signal_when_waiting(monkeypatch, waiting, is_holder_timing):
    """Set `waiting` when a caller finds that the turn is taken."""
    wait = turns._wait

    def watched_wait(try_to_acquire, progress):
        def watched_try():
            acquired = try_to_acquire()
            if not acquired and is_holder_timing():
                waiting.set()
            return acquired

        return wait(watched_try, object)  # A new object each time makes the wait endless.

    monkeypatch.setattr(turns, "MAX_STALL_S", 0.01)
    monkeypatch.setattr(turns, "_wait", watched_wait)


@pytest.mark.parametrize(("second_size", "timing_count"), [(256, 4), (512, 8)])
def test_threads_take_turns_and_tune_each_key_once(monkeypatch, second_size, timing_count):
    timing, waiting = threading.Event(), threading.Event()

    def hold():
        timing.set()
        assert waiting.wait(HANG_S)

    signal_when_waiting(monkeypatch, waiting, timing.is_set)
    matmul = Matmul(hold, budget=4)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(matmul, 256)
        assert timing.wait(HANG_S)
        pool.submit(matmul, second_size).result(HANG_S)
        first.result(HANG_S)
    assert len(matmul.times_ms) == timing_count


def test_a_rank_waits_for_the_one_that_is_tuning_and_takes_its_result(monkeypatch):
    timing, waiting = FORK.Event(), FORK.Event()

    def hold():
        timing.set()
        assert waiting.wait(HANG_S)

    rank = FORK.Process(target=Matmul(hold, budget=4), args=[256], daemon=True)
    rank.start()
    assert timing.wait(HANG_S)
    signal_when_waiting(monkeypatch, waiting, timing.is_set)
    matmul = Matmul(budget=4)
    matmul(256)
    rank.join(HANG_S)
    assert (rank.exitcode, matmul.times_ms) == (0, [])
    assert len(read_mappings(matmul.kernel.table)) == 4


def test_a_waiter_gives_up_only_when_the_holder_makes_no_progress():
    tries = iter([False, False, True])
    assert turns._wait(tries.__next__, iter([1, 2, 3]).__next__)
    assert not turns._wait(lambda: False, iter([1, 2, 2]).__next__)


def test_a_timing_may_wait_for_another_thread_that_tunes(monkeypatch):
    monkeypatch.setattr(turns, "MAX_STALL_S", 0.01)
    inner = Stub(source="inner")
    with ThreadPoolExecutor(1) as pool:

        def timer(block):
            pool.submit(inner).result(HANG_S)
            return block

        assert Stub(timer=timer)() == [1, 2, 3, 4]


def test_ranks_that_must_run_together_time_the_same_configurations(monkeypatch):
    """Each timing needs both ranks, and their clocks disagree about which block is fastest."""
    monkeypatch.setattr(turns, "MAX_STALL_S", 0.01)
    barrier, results = FORK.Barrier(2), FORK.SimpleQueue()

    def run_rank(fastest):
        def timer(block):
            barrier.wait(HANG_S)
            return 1 + abs(block - fastest)

        stub = Stub(range(1, 60), budget=12, timer=timer)
        stub()
        return stub.timed, stub.block

    other = FORK.Process(target=lambda: results.put(run_rank(50)), daemon=True)
    other.start()
    own_result = run_rank(5)
    other.join(HANG_S)
    assert other.exitcode == 0 and results.get() == own_result


@pytest.mark.parametrize(
    ("ranks", "collective", "count"), [(2, None, 4), (1, True, 4), (2, False, 2), (1, None, 2)]
)
def test_a_collective_kernel_is_timed_as_triton_does(
    monkeypatch, tmp_path, ranks, collective, count
):
    Stub(budget=1)()  # Other ranks may not have this history, so it must not be used.
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: ranks)
    stub = Stub(budget=3, collective=collective)
    record(tmp_path / "t.csv")(stub.kernel)
    assert len(stub()) == len(read_mappings(tmp_path / "t.csv")) == count
    if count == 4:
        assert (stub.timed, stub.block) == ([4, 2, 1, 3], 1)
    assert stub() == []
