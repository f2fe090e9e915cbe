"""Tests of the cache's guarantees: single loads, isolation, failures, clearing and eviction.

A miss is counted at the moment when a thread joins a load, so a test can wait for a number of
misses to know that its threads are all waiting.
"""

import itertools
import os
import sys
import sysconfig
import threading
import weakref
from functools import partial
from random import Random

import numpy as np
import pytest

from heurcache import DeadlineExceeded, HeurcacheError, InvalidInput, ModelCache, ModelCorrupt
from heurcache.cache import background
from heurcache.cache.load_once import LoadOnce
from heurcache.cache.settings import SHIPPED
from heurcache.stress.targets import DEFAULT_SOLVER
from tests.cache.helpers import Hold, spawn, until
from tests.toy import HANG_S, PROBLEM

THREADS = 32


def crowd_behind(held, cache, count=THREADS):
    """Return the loader's future, then those of threads that all wait for its load."""
    futures = [spawn(cache.get_model, "gfx942")]
    held.wait()
    futures += [spawn(cache.get_model, "gfx942") for _ in range(count - 1)]
    until(lambda: cache.stats().misses == count)
    return futures


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this Python has a GIL")
def test_nothing_turns_the_gil_back_on(cache):
    cache.rank("gfx942", PROBLEM)
    assert not sys._is_gil_enabled()


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_latch_on_the_shipped_model(arch, hold):
    cache, held, latch = ModelCache([SHIPPED]), hold(arch), threading.Barrier(THREADS)

    def work():
        latch.wait(HANG_S)
        model = cache.get_model(arch, DEFAULT_SOLVER)
        ones, zeros = dict.fromkeys(model.input_params, 1.0), np.zeros((16, model.config_width))
        return [(model.encode_input(ones), model.encode_configs(zeros)) for _ in range(8)]

    futures = [spawn(work) for _ in range(THREADS)]
    until(lambda: cache.stats().misses == THREADS)
    held.release()
    for number, future in enumerate(futures):
        error = future.exception(HANG_S)
        assert error is None, f"thread {number} raised {error!r}"
        for pair in future.result():
            for ours, first in zip(pair, futures[0].result()[0], strict=True):
                assert ours.size, f"thread {number} got an empty encoding"
                assert np.isfinite(ours).all(), f"thread {number} got NaN or infinity"
                assert ours.tobytes() == first.tobytes(), f"thread {number} differs from thread 0"
    assert cache.stats().loads == 1


def test_many_threads_on_an_unloaded_key_cause_one_load(cache, hold):
    futures = crowd_behind(held := hold(), cache)
    held.release()
    assert len({id(future.result(HANG_S)) for future in futures}) == 1
    assert cache.stats()[:5] == (0, THREADS, 1, 0, 0)


def test_a_slow_load_delays_no_other_model(cache, hold):
    (slow,) = crowd_behind(held := hold(), cache, 1)
    for _cold_then_warm in range(2):
        assert spawn(cache.rank, "gfx950", PROBLEM).result(HANG_S).names
    spawn(cache.invalidate, "gfx950").result(HANG_S)
    assert not slow.done()
    held.release()
    assert slow.result(HANG_S).arch == "gfx942"


def test_a_slow_inference_delays_no_other_call_and_shares_no_buffer(cache):
    other = PROBLEM.parse("convfp16 -n 2 -c 8 -k 8 -F 1")
    alone = ModelCache(cache.folders)
    cache.rank("gfx942", PROBLEM.parse("conv -F 1"))
    (lane,) = cache.get_model("gfx942")._network._one_row._idle_buffers
    held, run = Hold(), lane.run
    lane.run = lambda: (held(), run())
    slow = spawn(cache.rank, "gfx942", PROBLEM)
    held.wait()
    quick = spawn(cache.rank, "gfx942", other).result(HANG_S)
    held.release()
    assert quick.scores == alone.rank("gfx942", other).scores
    assert slow.result(HANG_S).scores == alone.rank("gfx942", PROBLEM).scores != quick.scores


def copy_that_shares_attributes(error):
    """What `copy.copy` does to an exception once Dask has installed tblib's pickling."""
    twin = type(error)(*error.args)
    twin.__dict__ = error.__dict__
    return twin


@pytest.mark.parametrize("copier", [None, copy_that_shares_attributes])
def test_one_attempt_fails_all_its_waiters_each_with_its_own_error(
    cache, hold, monkeypatch, copier
):
    monkeypatch.setattr(ModelCorrupt, "__copy__", copier, raising=False)
    futures = crowd_behind(held := hold(), cache)
    error = ModelCorrupt("bad bytes")
    error.add_note("from the loader")
    held.release(error)
    errors = [future.exception(HANG_S) for future in futures]
    assert {(type(error), str(error)) for error in errors} == {(ModelCorrupt, "bad bytes")}
    assert len(set(map(id, errors))) == THREADS
    errors[0].add_note("mine alone")
    assert errors[1].__notes__ == ["from the loader"]
    assert (cache.stats().loads, cache.stats().failures) == (0, 1)


def test_a_failure_is_remembered_for_less_than_a_second():
    now, attempts = [0.0], []

    def load(key):
        attempts.append(now[0])
        raise ModelCorrupt(key)

    store, errors = LoadOnce(load, len, 100, clock=lambda: now[0]), []
    for now[0] in (0.0, 0.1, 0.2, 0.999):
        with pytest.raises(ModelCorrupt) as caught:
            store.get("a")
        errors.append(caught.value)
    assert attempts == [0.0, 0.999]
    assert len(set(map(id, errors))) == 4


@pytest.mark.parametrize("drop", ["clear", "refresh", "invalidate"])
def test_dropping_a_key_forgets_its_remembered_failure(cache, tmp_path, put, drop):
    cache._store._clock = lambda: 0.0
    cache.clear()
    (tmp_path / "gfx942.hcm").write_bytes(b"junk")
    with pytest.raises(ModelCorrupt):
        cache.get_model("gfx942")
    digest = put()
    arguments = ["gfx942"] if drop == "invalidate" else []
    getattr(cache, drop)(*arguments)
    assert cache.get_model("gfx942").digest == digest


def test_an_interrupt_reaches_only_the_loader_and_a_waiter_takes_over(cache, hold):
    loader, *waiters = crowd_behind(held := hold(), cache, 4)
    held.release(KeyboardInterrupt())
    assert isinstance(loader.exception(HANG_S), KeyboardInterrupt)
    assert len({id(future.result(HANG_S)) for future in waiters}) == 1
    assert cache.stats()[:4] == (0, 4, 1, 0)


def test_an_interrupt_at_any_line_of_a_wait_harms_no_other_thread(cache, hold):
    futures = crowd_behind(held := hold(), cache, 2)
    ((key, flight),) = cache._store._loading.items()

    def wait_interrupted_at(line):
        lines = itertools.count()

        def interrupt(frame, event, _):
            # Do not interrupt a finaliser that the collector runs: it would swallow the error.
            is_ours = frame.f_globals["__name__"].startswith(("heurcache", "threading"))
            if is_ours and event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return interrupt

        sys.settrace(interrupt)
        try:
            flight.wait_for_end(key, deadline=0)
        finally:
            sys.settrace(None)

    for line in itertools.count():
        if isinstance(spawn(wait_interrupted_at, line).exception(HANG_S), DeadlineExceeded):
            break
        assert line < 100
    held.release()
    assert line > 3
    assert futures[0].result(HANG_S) is futures[1].result(HANG_S)


@pytest.mark.parametrize("timeout", [None, 2 * HANG_S])
def test_a_loader_that_asks_for_its_own_key_gets_an_error(timeout):
    store = LoadOnce(lambda key: store.get(key), len, 100)
    error = spawn(store.get, "a", timeout).exception(HANG_S)
    assert isinstance(error, HeurcacheError)
    assert "would wait for ever" in str(error)


@pytest.mark.parametrize("first", [True, False], ids=["as the first", "as a waiter"])
def test_a_timeout_ends_the_wait_but_not_the_load(cache, hold, first):
    held = hold()
    if not first:
        crowd_behind(held, cache, 1)
    for call in (cache.get_model, partial(cache.rank, problem=PROBLEM), cache.preload):
        error = spawn(call, "gfx942", timeout=0.001).exception(HANG_S)
        assert isinstance(error, DeadlineExceeded)
        assert "gfx942" in str(error)
    held.release()
    model = cache.get_model("gfx942", timeout=float("inf"))
    assert cache.get_model("gfx942", timeout=0) is model
    assert cache.stats().loads == 1


def test_a_load_with_a_timeout_runs_in_the_caller_if_no_thread_can_start(cache, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert cache.get_model("gfx942", timeout=HANG_S).arch == "gfx942"


@pytest.mark.parametrize("bad", [-1, float("nan"), "1", [1]])
def test_a_bad_number_is_named(cache, bad):
    with pytest.raises(InvalidInput, match="timeout"):
        cache.get_model("gfx942", timeout=bad)
    for option in ("max_bytes", "refresh_interval"):
        with pytest.raises(InvalidInput, match=option):
            ModelCache([], **{option: bad})


DROPS = {"clear": ModelCache.clear, "invalidate": lambda cache: cache.invalidate("gfx942")}


@pytest.mark.parametrize("drop", DROPS)
def test_a_load_that_began_before_a_drop_answers_but_is_not_stored(cache, hold, put, drop):
    futures = crowd_behind(held := hold(), cache, 2)
    old, new = put(), put(seed=1)
    DROPS[drop](cache)
    held.release()
    assert [future.result(HANG_S).digest for future in futures] == [old, old]
    assert cache.stats().bytes == 0
    assert cache.get_model("gfx942").digest == new


@pytest.mark.parametrize("drop", DROPS)
@pytest.mark.parametrize("error", [None, ModelCorrupt("old")], ids=["succeeds", "fails"])
def test_a_load_that_was_dropped_does_not_disturb_the_next_load(cache, hold, put, drop, error):
    (stale,) = crowd_behind(first := hold(), cache, 1)
    new = put(seed=1)
    DROPS[drop](cache)
    second = hold()
    fresh = spawn(cache.get_model, "gfx942")
    second.wait()
    first.release(error)
    stale.exception(HANG_S)
    late = spawn(cache.get_model, "gfx942")
    until(lambda: sum(cache.stats()[:2]) == 3)
    second.release()
    assert late.result(HANG_S) is fresh.result(HANG_S) is cache.get_model("gfx942")
    assert fresh.result().digest == new


def test_invalidate_drops_just_the_model_that_it_names(cache, put):
    put("gfx942", "mm")
    names = [("gfx942", None), ("gfx942", "mm"), ("gfx950", None)]
    before = [cache.get_model(*name) for name in names]
    cache.invalidate("MI300X")
    kept = [cache.get_model(*name) is old for name, old in zip(names, before, strict=True)]
    assert kept == [False, True, True]


def test_eviction_is_by_bytes_and_takes_the_least_recently_used(cache, put):
    put("sm90")
    cache.get_model("gfx942")
    size = cache.stats().bytes
    small = ModelCache(cache.folders, max_bytes=3 * size - 1)
    used, unused = small.get_model("gfx942"), small.get_model("gfx950")
    scores = small.rank("gfx950", PROBLEM).scores
    ranking = small.rank("gfx950", PROBLEM)
    small.rank("gfx942", PROBLEM)
    small.get_model("sm90")
    assert (small.stats().evictions, small.stats().bytes) == (1, 2 * size)
    assert small.get_model("gfx942") is used
    assert ranking.scores == scores
    assert unused.encode_input(dict.fromkeys(unused.input_params, 1.0)).any()
    assert small.get_model("gfx950") is not unused


def test_a_model_past_max_bytes_answers_is_not_kept_and_warns_once(cache, caplog):
    tiny = ModelCache(cache.folders, max_bytes=1)
    assert tiny.get_model("gfx942") is not tiny.get_model("gfx942")
    assert tiny.stats().bytes == 0
    assert caplog.text.count("exceed max_bytes") == 1


@pytest.mark.parametrize("drop", [*DROPS, "evict", "swap"])
def test_a_dropped_model_is_freed_at_once_with_its_rankings(cache, put, no_collector, drop):
    cache.get_model("gfx942")
    small = ModelCache(cache.folders, max_bytes=cache.stats().bytes)
    small.rank("gfx942", PROBLEM), small.rank("gfx942", PROBLEM, candidates=["FwdA"])
    model = weakref.ref(small.get_model("gfx942"))
    assert model() is not None
    put(seed=1)
    ways = DROPS | {"evict": lambda c: c.get_model("gfx950"), "swap": ModelCache.refresh}
    ways[drop](small)
    assert model() is None


def test_nothing_that_callers_share_can_be_changed(cache):
    model, ranking = cache.get_model("gfx942"), cache.rank("gfx942", PROBLEM)
    for shared in (*model._network.known, model.encode_configs([])):
        assert not shared.flags.writeable
    for owner, name in [(model, "digest"), (model, "anything"), (ranking, "best")]:
        with pytest.raises(AttributeError):
            setattr(owner, name, 1)
    ones = dict.fromkeys(model.input_params, 1.0)
    model.encode_input(ones)[:] = 0
    for listed in (ranking.names, ranking.order, ranking.scores, ranking.times_ms):
        listed.clear()
    again = cache.rank("gfx942", PROBLEM)
    assert again.names and again.order and again.scores and again.times_ms
    assert model.encode_input(ones).any()


def test_counters_are_exact_under_threads(cache):
    cache.preload("gfx942")

    def work(seed):
        random = Random(seed)
        for _ in range(2000):
            if random.random() < 0.01:
                cache.stats()
            cache.rank("gfx942", PROBLEM)

    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for future in [spawn(work, seed) for seed in range(8)]:
            future.result(HANG_S)
    finally:
        sys.setswitchinterval(before)
    assert cache.stats()[:5] == (8 * 2000, 1, 1, 0, 0)


def test_a_timeout_covers_a_hung_file_system_and_leaves_few_threads(cache, monkeypatch):
    mended, stuck, lstat, listdir = threading.Event(), [], os.lstat, os.listdir

    def hang_before(call):
        def hung(path, **options):
            if str(path).startswith(str(cache.folders[0])) and not mended.is_set():
                stuck.append(threading.current_thread())
                mended.wait(2 * HANG_S)
            return call(path, **options)

        return hung

    monkeypatch.setattr(background, "_MIN_LOOKUP_WAIT_S", 0)
    monkeypatch.setattr(background, "_MAX_STUCK_LOOKUPS", 3)
    monkeypatch.setattr(os, "lstat", hang_before(lstat))
    monkeypatch.setattr(os, "listdir", hang_before(listdir))
    for call in 2 * (cache.get_model, partial(cache.get_model, borrow="gfx950"), cache.preload):
        assert isinstance(spawn(call, "MI300X", timeout=0).exception(HANG_S), DeadlineExceeded)
    until(lambda: len(stuck) == 3)
    mended.set()
    for thread in stuck:
        thread.join(HANG_S)
    assert len(stuck) == 3 and cache.get_model("gfx942", timeout=HANG_S).arch == "gfx942"
