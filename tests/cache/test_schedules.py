"""Runs get, clear, invalidate, evict and refresh against each other, in every schedule."""

import sys
from functools import partial

import pytest

from heurcache import ModelCache, ModelCorrupt
from heurcache._runtime import flag
from heurcache.cache import load_once, model_cache
from tests.cache.explorer import explore, lines_matching
from tests.cache.fake_disk import BAD, Disk

# A thread may be switched out wherever it takes or leaves the lock, and wherever it touches state
# that threads share outside the lock.
POINTS = (
    lines_matching(load_once, r"with self\._lock", r"if flight\.entry", r"flight\.raise_any_error")
    | lines_matching(
        flag, r"self\.is_set = True", r"self\.is_set or", r"\[waiter\] =", "for waiter in"
    )
    | lines_matching(model_cache, r"shortcuts\b", r"\.used = ")
)


class CacheUnderTest:
    """A cache with room for one model, and the operations that threads perform on it.

    `oldest_allowed` is the oldest version of the model that a call which starts now may get.
    """

    def __init__(self, schedule, monkeypatch, start):
        primitives = schedule.primitives()
        monkeypatch.setattr(flag, "threading", primitives)
        monkeypatch.setattr(load_once, "SignalSafeLock", primitives.Lock)
        self.disk = Disk({"a": 1, "b": 1})
        self.disk.install(monkeypatch)
        self.disk.after_read = lambda _: schedule.pause("the load")
        self.cache = ModelCache([], max_bytes=1)
        self.cache._store._clock = lambda: 0.0
        self.cache.clear()
        self.oldest_allowed = self.newest = self.requests = 0
        self.errors, self.may_fail = [], start == "bad"
        if start == "warm":
            self.get()
        if start == "bad":
            self.disk.files["a"] = BAD

    def get(self):
        oldest_allowed = self.oldest_allowed
        self.requests += 1
        try:
            assert int(self.cache.get_model("a").digest) >= oldest_allowed, "a stale model answered"
        except ModelCorrupt as error:
            assert self.may_fail and not oldest_allowed, "a stale failure answered"
            self.errors.append(error)

    def evict(self):
        self.requests += 1
        self.cache.get_model("b")

    def clear(self):
        self._swap(self.cache.clear)

    def invalidate(self):
        self._swap(partial(self.cache.invalidate, "a"))

    def refresh(self):
        self._swap(self.cache.refresh)

    def corrupt(self):
        self.disk.files["a"] = BAD
        assert len(self.cache.refresh().errors) == 1

    def _swap(self, drop):
        self.newest = version = self.disk.files["a"] = self.newest + 1
        drop()
        self.oldest_allowed = max(self.oldest_allowed, version)

    def check(self, program):
        stats = self.cache.stats()
        attempts = stats.loads + stats.failures
        if set(program) == {"get"}:
            assert attempts == 1
        assert attempts <= 1 + len(program) * len(set(program) - {"get"})
        assert len(set(map(id, self.errors))) == len(self.errors)
        assert stats.hits + stats.misses == self.requests
        store = self.cache._store
        assert not store._loading
        assert stats.bytes == len(store._ready) <= 1
        assert all(entry in store._ready.values() for entry, _ in store.shortcuts.values())
        self.get()


PROGRAMS = [
    *[("cold", f"get {other}", 2) for other in ("get", "clear", "invalidate", "evict", "refresh")],
    *[("bad", f"get {other}", 2) for other in ("get", "clear", "invalidate", "refresh")],
    *[("warm", f"refresh {other}", 2) for other in ("get", "clear", "invalidate", "refresh")],
    ("warm", "refresh evict", 2),
    ("warm", "corrupt get", 2),
    ("cold", "get get get", 1),
    ("bad", "get get get", 1),
    ("cold", "get get clear", 1),
    ("bad", "get get invalidate", 1),
    ("cold", "get evict refresh", 1),
    ("warm", "get evict refresh", 1),
    ("warm", "get clear refresh", 1),
]


@pytest.mark.parametrize(("start", "program", "preemptions"), PROGRAMS)
def test_every_schedule_keeps_the_promises(start, program, preemptions, record_property):
    def trial(schedule):
        with pytest.MonkeyPatch.context() as monkeypatch:
            subject = CacheUnderTest(schedule, monkeypatch, start)
            schedule.run([getattr(subject, name) for name in program.split()])
            subject.check(program.split())
        files_reached.update(schedule.files_reached)

    files_reached = set()
    count = explore(trial, preemptions, POINTS)
    assert {load_once.__file__, flag.__file__} <= files_reached
    if "get" in program:
        assert model_cache.__file__ in files_reached
    record_property("schedules", count)
    assert count > 10


def test_the_explorer_finds_a_lost_update_only_with_a_switch_to_spend():
    points = lines_matching(sys.modules[__name__], r"^ +total\[0\] = seen")

    def trial(schedule):
        total = [0]

        def add():
            seen = total[0]
            total[0] = seen + 1

        schedule.run([add, add])
        assert total == [2]

    assert explore(trial, 0, points) == 2
    with pytest.raises(AssertionError):
        explore(trial, 1, points)


def test_the_explorer_finds_a_deadlock():
    def trial(schedule):
        def both(first, second):
            with first:
                schedule.pause("between the locks")
                with second:
                    pass

        lock_a, lock_b = schedule.primitives().Lock(), schedule.primitives().Lock()
        schedule.run([partial(both, lock_a, lock_b), partial(both, lock_b, lock_a)])

    with pytest.raises(AssertionError, match="deadlocked"):
        explore(trial, 1, set())


def test_a_pattern_that_matches_no_line_is_an_error():
    with pytest.raises(AssertionError, match="no line of"):
        lines_matching(flag, "def wait", "def no_such_function")
