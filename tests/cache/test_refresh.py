"""Tests of swapping models and errata, of the remembered rankings, and of what is logged."""

import asyncio
import logging
import os
import threading

import pytest

from heurcache import (
    ConvProblem,
    DeadlineExceeded,
    HeurcacheError,
    InvalidInput,
    ModelCache,
    ModelCorrupt,
    ModelNotFound,
)
from heurcache.cache import errata_file, source
from heurcache.cache.flight import Flight
from tests.cache.helpers import Hold, spawn, until
from tests.toy import HANG_S, PROBLEM


def test_the_old_model_serves_until_the_new_one_is_whole(cache, hold, put, tmp_path):
    old = cache.rank("gfx942", PROBLEM)
    new, held = put(seed=1), hold()
    refreshing = spawn(cache.refresh)
    held.wait()
    assert spawn(cache.rank, "gfx942", PROBLEM).result(HANG_S) is old
    held.release()
    assert refreshing.result(HANG_S) == ((tmp_path / "gfx942.hcm",), ())
    after = cache.rank("gfx942", PROBLEM)
    assert after.model == new != old.model
    assert after.scores == ModelCache(tmp_path).rank("gfx942", PROBLEM).scores != old.scores


def test_a_swap_in_the_middle_of_a_batch_does_not_split_it(cache, put):
    old = cache.rank("gfx942", PROBLEM)

    def problems():
        yield from [PROBLEM] * 300
        put(seed=1)
        assert cache.refresh().swapped
        yield from [PROBLEM] * 300

    rankings = cache.rank_many("gfx942", problems())
    assert {ranking.model for ranking in rankings} == {old.model}
    assert rankings[-1].scores == pytest.approx(old.scores, abs=1e-5)


def test_refresh_sees_a_file_that_changed_while_it_was_being_loaded(cache, hold, put, monkeypatch):
    held, waiting, wait = hold(), threading.Event(), Flight.wait_for_end
    first = spawn(cache.get_model, "gfx942")
    held.wait()
    new = put(seed=1)
    monkeypatch.setattr(Flight, "wait_for_end", lambda *given: (waiting.set(), wait(*given)))
    refreshing = spawn(cache.refresh)
    until(lambda: waiting.is_set() or refreshing.done())
    held.release()
    assert first.result(HANG_S).digest != new
    assert refreshing.result(HANG_S).swapped
    assert cache.get_model("gfx942").digest == new


def test_a_load_that_fails_during_refresh_is_not_held_against_the_mended_file(
    cache, hold, monkeypatch
):
    held, wait = hold(), Flight.wait_for_end
    cache._store._clock = lambda: 0.0
    cache.clear()
    first = spawn(cache.get_model, "gfx942")
    held.wait()
    monkeypatch.setattr(
        Flight, "wait_for_end", lambda *given: (held.release(ModelCorrupt("old")), wait(*given))
    )
    cache.refresh()
    assert isinstance(first.exception(HANG_S), ModelCorrupt)
    assert cache.get_model("gfx942").arch == "gfx942"


def test_a_swap_that_began_before_clear_is_not_stored(cache, hold, put):
    cache.get_model("gfx942")
    put(seed=1)
    held = hold()
    refreshing = spawn(cache.refresh)
    held.wait()
    newest = put(seed=2)
    cache.clear()
    held.release()
    refreshing.result(HANG_S)
    assert cache.get_model("gfx942").digest == newest


@pytest.mark.parametrize("kind", [ModelCorrupt, ModelNotFound])
def test_a_bad_new_file_leaves_the_old_model_serving(cache, put, tmp_path, caplog, kind):
    old, _ = cache.get_model("gfx942"), cache.get_model("gfx950")
    old.path.write_bytes(b"junk") if kind is ModelCorrupt else old.path.unlink()
    put("gfx950", seed=1)
    swapped, (error,) = cache.refresh()
    assert (swapped, type(error)) == ((tmp_path / "gfx950.hcm",), kind)
    assert str(old.path) in str(error)
    assert len(cache.refresh().errors) == 1
    assert cache.get_model("gfx942") is old
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "the old one still serves" in caplog.text
    new = put(seed=2)
    assert not cache.refresh().errors
    assert cache.get_model("gfx942").digest == new


def test_an_unchanged_file_is_not_loaded_again_or_even_read(cache, put, monkeypatch):
    model = cache.get_model("gfx942")
    put()
    assert cache.refresh() == ((), ())
    monkeypatch.setattr(source, "_TIMESTAMP_RESOLUTION_NS", -(10**12))
    cache.refresh()
    monkeypatch.setattr(source, "read_file", None)
    assert cache.refresh() == ((), ())
    assert cache.get_model("gfx942") is model


def test_a_change_is_seen_though_the_timestamps_do_not_show_it(cache, put, monkeypatch):
    monkeypatch.setattr(source, "_TIMESTAMP_RESOLUTION_NS", 3600 * 10**9)
    frozen, stat = os.stat(cache.folders[0] / "gfx942.hcm"), os.stat
    monkeypatch.setattr(
        os, "stat", lambda path, **k: frozen if str(path).endswith(".hcm") else stat(path, **k)
    )
    cache.get_model("gfx942")
    new = put(seed=1)
    cache.refresh()
    assert cache.get_model("gfx942").digest == new


def test_refresh_takes_up_a_file_that_now_takes_precedence(tmp_path, put):
    put(), put("gfx950")
    cache = ModelCache([tmp_path / "first", tmp_path])
    requests = [("gfx942", None), ("gfx950@128", None), ("sm90", "gfx950")]
    for arch, borrow in requests:
        cache.get_model(arch, borrow=borrow)
    new = [put(seed=1, folder=tmp_path / "first"), put("gfx950", compute_units=128), put("sm90")]
    cache.refresh()
    assert [cache.get_model(arch, borrow=borrow).digest for arch, borrow in requests] == new


def test_refresh_interval_takes_up_changes_until_the_cache_is_gone(tmp_path, put):
    put()
    others = set(threading.enumerate())
    cache = [ModelCache(tmp_path, refresh_interval=0.005)]
    assert set(threading.enumerate()) <= others
    cache[0].rank("gfx942", PROBLEM)
    (watcher,) = set(threading.enumerate()) - others
    new = put(seed=1)
    until(lambda: cache[0].rank("gfx942", PROBLEM).model == new)
    cache.clear()
    watcher.join(HANG_S)
    assert watcher.daemon and not watcher.is_alive()


def test_a_long_interval_does_not_outlive_its_cache(tmp_path, put):
    put()
    others = set(threading.enumerate())
    cache = ModelCache(tmp_path, refresh_interval=float("inf"))
    cache.get_model("gfx942")
    (watcher,) = set(threading.enumerate()) - others
    del cache
    watcher.join(HANG_S)
    assert not watcher.is_alive()


def test_loads_swaps_and_failures_are_logged(cache, put, caplog):
    caplog.set_level(logging.INFO, "heurcache")
    old = cache.get_model("gfx942")
    new = put(seed=1)
    cache.refresh()
    with pytest.raises(ModelNotFound):
        cache.get_model("sm90")
    loaded, swapped, failed = caplog.messages
    assert loaded.startswith(f"loaded the gfx942 solver model: {old.path} ({old.digest[:12]})")
    assert swapped.startswith("swapped the gfx942") and new[:12] in swapped
    assert failed.startswith("could not load the sm90")


def test_a_log_handler_may_use_the_cache(cache, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "heurcache")
    seen = []
    monkeypatch.setattr(caplog.handler, "emit", lambda _: seen.append(cache.get_model("gfx942")))
    assert [spawn(cache.get_model, "gfx942").result(HANG_S)] == seen


def test_remembered_rankings_are_bounded(cache, monkeypatch):
    monkeypatch.setattr("heurcache.ranking.memo.MAX_ENTRIES", 10)
    for batch in range(1, 50):
        problem = ConvProblem((batch, 8, 8, 8), (8, 8, 3, 3))
        assert cache.rank("gfx942", problem) is cache.rank("gfx942", problem)
        assert len(cache._ready_ranker("gfx942").memo) <= 10


def test_endless_spellings_and_devices_take_bounded_memory(cache, monkeypatch):
    monkeypatch.setattr("heurcache.cache.model_cache._MAX_SHORTCUTS", 16)
    for units in range(1, 100):
        cache.rank(f"gfx942@{units}", PROBLEM)
    (entry,) = cache._store._ready.values()
    assert len(cache._store.shortcuts) <= 16
    assert len(entry.value._rankers) <= 8


def forbid(path, kernel):
    path.write_text(f'[[erratum]]\narch = "gfx942"\nkernel = "{kernel}"\nreason = "hangs"\n')


def test_refresh_takes_up_errata_and_keeps_them_over_a_bad_file(cache, tmp_path):
    first, second, _ = cache.rank("gfx942", PROBLEM).names
    forbid(path := tmp_path / "errata.toml", first)
    careful = ModelCache(tmp_path, errata=path)
    assert careful.rank("gfx942", PROBLEM).best == second
    assert careful.rank("gfx950", PROBLEM).best == first
    forbid(path, second)
    assert careful.refresh() == ((path,), ())
    assert careful.rank("gfx942", PROBLEM).names[::2] == [first, second]
    path.write_text("[[erratum")
    (error,) = careful.refresh().errors
    assert isinstance(error, InvalidInput)
    assert careful.rank("gfx942", PROBLEM).names[::2] == [first, second]
    assert careful.stats().loads == 2


def test_a_timeout_covers_the_errata_too(cache, tmp_path, monkeypatch):
    held = Hold()
    monkeypatch.setattr(errata_file, "read_errata", lambda *_, **__: held() or ())
    careful = ModelCache(tmp_path, errata=tmp_path / "slow.toml")
    error = spawn(careful.get_model, "gfx942", timeout=0.001).exception(HANG_S)
    held.release()
    assert isinstance(error, DeadlineExceeded)


def run_async(main):
    return spawn(asyncio.run, main()).result(HANG_S)


def test_the_event_loop_runs_on_while_a_model_loads(cache, hold):
    held = hold()

    async def main():
        slow = [asyncio.create_task(cache.get_model_async("gfx942")) for _ in range(40)]
        await asyncio.to_thread(held.wait)
        assert (await cache.get_model_async("gfx950")).arch == "gfx950"
        assert not any(task.done() for task in slow)
        slow.pop(0).cancel()
        held.release()
        return {*await asyncio.gather(*slow), await cache.get_model_async("gfx942")}

    assert run_async(main) == {cache.get_model("gfx942")}
    assert cache.stats().loads == 2


def test_an_awaiter_gets_errors_timeouts_and_the_end_of_an_interrupted_load(cache, hold):
    held = hold()
    hold("gfx950").release(KeyboardInterrupt())

    async def main():
        with pytest.raises(ModelNotFound):
            await cache.get_model_async("sm90")
        with pytest.raises(DeadlineExceeded):
            await cache.get_model_async("gfx942", timeout=0.001)
        with pytest.raises(HeurcacheError, match="KeyboardInterrupt"):
            await cache.get_model_async("gfx950")
        held.release()
        return await cache.get_model_async("sm90", borrow="gfx942")

    assert run_async(main).arch == "gfx942"
