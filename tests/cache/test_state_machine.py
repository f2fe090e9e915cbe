"""Compares the cache with a simple reference, while loads stay open across other operations."""

import queue
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from heurcache import ModelCache, ModelCorrupt
from heurcache.cache.load_once import FAILURE_MEMORY_S
from tests.cache.fake_disk import BAD, Disk
from tests.cache.helpers import spawn, until
from tests.toy import HANG_S, PROBLEM

SIZES = {"small": 2, "medium": 3, "large": 4, "huge": 9}
MAX_BYTES = 7
ARCHS = st.sampled_from(list(SIZES))


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patch, self.disk = pytest.MonkeyPatch(), Disk(SIZES)
        self.disk.install(self.patch)
        self.now, self.version = 0.0, 0
        self.cache = ModelCache([], MAX_BYTES)
        self.cache._store._clock = lambda: self.now
        self.cache.clear()
        # The state of the reference implementation.
        self.held = {}  # Arch to version, the least recently used first.
        self.failed = set()
        # The loads that are held open. Clearing or invalidating a key makes its load no longer
        # `wanted`.
        self.loads = []
        self.counts = Counter()

    def teardown(self):
        for load in self.loads:
            load.release.set()
            for caller in load.callers:
                caller.exception(HANG_S)
        self.patch.undo()

    def ask(self, arch):
        try:
            return int(self.cache.rank(arch, PROBLEM).model)
        except ModelCorrupt:
            return BAD

    def store(self, arch, version):
        self.counts["failures" if version == BAD else "loads"] += 1
        if version == BAD:
            if arch not in self.held:
                self.failed.add(arch)
            return
        self.held.pop(arch, None)
        if SIZES[arch] <= MAX_BYTES:
            self.held[arch] = version
        while sum(map(SIZES.get, self.held)) > MAX_BYTES:
            del self.held[next(iter(self.held))]
            self.counts["evictions"] += 1

    def drop(self, archs):
        for arch in archs:
            self.held.pop(arch, None)
            self.failed.discard(arch)
        for load in self.loads:
            load.wanted &= load.arch not in archs

    @rule(arch=ARCHS, hold_open=st.booleans())
    def get(self, arch, hold_open):
        self.counts["hits" if arch in self.held else "misses"] += 1
        joined = [load for load in self.loads if load.wanted and load.arch == arch]
        version = self.disk.files[arch]
        if arch in self.held:
            self.held[arch] = self.held.pop(arch)
            assert self.ask(arch) == self.held[arch]
        elif arch in self.failed:
            assert self.ask(arch) == BAD
        elif joined:
            joined[0].callers.append(caller := spawn(self.ask, arch))
            until(lambda: caller.done() or self.cache.stats().misses == self.counts["misses"])
        elif hold_open:
            read, release = queue.SimpleQueue(), threading.Event()
            self.disk.after_read = lambda _: (read.put(None), release.wait())
            callers = [spawn(self.ask, arch)]
            callers[0].add_done_callback(read.put)
            assert read.get(timeout=HANG_S) is None, "it answered without a load"
            self.disk.after_read = lambda _: None
            load = {"arch": arch, "version": version, "callers": callers, "release": release}
            self.loads.append(SimpleNamespace(**load, wanted=True))
        else:
            self.store(arch, version)
            assert self.ask(arch) == version

    @precondition(lambda self: self.loads)
    @rule(index=st.integers(0, 3))
    def finish_a_load(self, index):
        load = self.loads.pop(index % len(self.loads))
        load.release.set()
        assert {caller.result(HANG_S) for caller in load.callers} == {load.version}
        if load.wanted:
            self.store(load.arch, load.version)
        else:
            self.counts["failures" if load.version == BAD else "loads"] += 1

    @rule(arch=ARCHS, is_valid=st.booleans())
    def change_a_file(self, arch, is_valid):
        self.version += 1
        self.disk.files[arch] = self.version if is_valid else BAD

    @rule()
    def clear(self):
        self.cache.clear()
        self.drop(list(SIZES))

    @rule(arch=ARCHS)
    def invalidate(self, arch):
        self.cache.invalidate(arch)
        self.drop([arch])

    # A refresh would wait for such a load.
    @precondition(lambda self: not any(load.wanted for load in self.loads))
    @rule()
    def refresh(self):
        order = [key.arch.name for key in self.cache._store.keys()]  # noqa: SIM118
        stale = [arch for arch in order if self.held[arch] != self.disk.files[arch]]
        self.failed.clear()
        for arch in stale:
            self.store(arch, self.disk.files[arch])
        swapped, errors = self.cache.refresh()
        bad = [self.disk.files[arch] for arch in stale].count(BAD)
        assert (len(swapped), len(errors)) == (len(stale) - bad, bad)

    @precondition(lambda self: self.failed)
    @rule()
    def let_time_pass(self):
        self.now += 2 * FAILURE_MEMORY_S
        self.failed.clear()

    @invariant()
    def agrees_with_the_reference(self):
        expected = [self.counts[n] for n in ("hits", "misses", "loads", "failures", "evictions")]
        assert self.cache.stats() == (*expected, sum(map(SIZES.get, self.held)))
        assert {key.arch.name for key in self.cache._store._ready} == set(self.held)


TestMachine = Machine.TestCase
# Shrinking is off, because a bug can make every step wait for its whole timeout.
TestMachine.settings = settings(max_examples=80, stateful_step_count=40, phases=[Phase.generate])
