"""Caches with one bug each, for the stress runner to catch. Otherwise they are the real cache."""

import ctypes
import threading
from types import SimpleNamespace

import numpy as np

from heurcache import Model, ModelCache
from heurcache.cache.flight import Entry
from heurcache.cache.load_once import LoadOnce

# For each cache, the scenario that exposes its bug, and a part of the finding's message.
CAUGHT_BY = {
    "NoLock": ("preempt", "caused 2 loads"),
    "NoSingleFlight": ("preempt", "caused 2 loads"),
    "HalfBuilt": ("preempt", "AttributeError"),
    "StaleAfterClear": ("preempt", "stale model"),
    "InheritedLock": ("fork", "in a forked child: it waits for a lock"),
    "SharedScratch": ("preempt", "another answer"),
}

_FIELDS = [name for name in Model.__slots__ if name != "__weakref__"]


class _WithStore(ModelCache):
    def __init__(self, folders, max_bytes):
        super().__init__(folders, max_bytes)
        self._store = self.Store(self._store._load, self._store._size_of, max_bytes)
        self._tick = self._store.tick


class NoLock(_WithStore):
    class Store(LoadOnce):
        def get(self, key, timeout=None):
            if key not in self._ready:
                value = self._load(key)
                self._counts["loads"] += 1
                self._make_room_locked(self._size_of(value))
                self._ready[key] = Entry(value, self._size_of(value))
            return self._ready[key]


class NoSingleFlight(_WithStore):
    """Locks the table but not the load, as `cachetools.cached(lock=...)` does."""

    class Store(LoadOnce):
        def get(self, key, timeout=None):
            with self._lock:
                if key in self._ready:
                    return self._ready[key]
            value = self._load(key)
            with self._lock:
                self._counts["loads"] += 1
                self._make_room_locked(self._size_of(value))
                return self._ready.setdefault(key, Entry(value, self._size_of(value)))


class HalfBuilt(_WithStore):
    """Publishes a model before it is complete.

    Threads that wait for the load get a complete model. A thread that arrives just as the load ends
    may not.
    """

    class Store(LoadOnce):
        def _record_success(self, key, flight, entry, took_s):
            whole, shell = entry.value.model, Model.__new__(Model)
            shell._network = SimpleNamespace(path=whole.path, digest=whole.digest)
            entry.value.model = shell
            outcome = super()._record_success(key, flight, entry, took_s)
            for name in _FIELDS:
                setattr(shell, name, getattr(whole, name))
            return outcome


class StaleAfterClear(_WithStore):
    class Store(LoadOnce):
        def clear(self):
            with self._lock:
                self._ready.clear()
                self.shortcuts = {}


class InheritedLock(_WithStore):
    class Store(LoadOnce):
        def renew(self):
            self._loading = {}
            self.shortcuts = {}


class _ScratchModel(Model):
    def __init__(self, whole):
        for name in _FIELDS:
            setattr(self, name, getattr(whole, name))
        self._scratch = np.zeros(len(self.input_params), np.float32)

    def encode_input(self, values):
        self._scratch[:] = [values[name] for name in self.input_params]
        return super().encode_input(dict(zip(self.input_params, self._scratch, strict=True)))


class SharedScratch(_WithStore):
    class Store(LoadOnce):
        def _record_success(self, key, flight, entry, took_s):
            entry.value.model = _ScratchModel(entry.value.model)
            return super()._record_success(key, flight, entry, took_s)


class OneLoadAtATime(ModelCache):
    _everything = threading.Lock()

    def _open_ranker(self, *arguments):
        with self._everything:
            return super()._open_ranker(*arguments)


class Segfaults(ModelCache):
    def get_model(self, *arguments):
        ctypes.string_at(0)


class SharedError(ModelCache):
    def get_model(self, *arguments):
        try:
            return super().get_model(*arguments)
        except Exception as error:
            raise vars(self).setdefault("_error", error) from None


class LosesHits(ModelCache):
    def stats(self):
        stats = super().stats()
        return stats._replace(hits=0, misses=stats.misses // 2)


class AbortsAtExit(ModelCache):
    def __init__(self, folders, max_bytes):
        import atexit
        import os

        super().__init__(folders, max_bytes)
        atexit.register(os.abort)
