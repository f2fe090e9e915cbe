import functools
import gc
import hashlib
import os

import pytest

from heurcache import ModelCache
from heurcache.cache import source
from heurcache.model.package import file_name, pack
from tests import toy
from tests.cache.helpers import Hold


@functools.cache
def _file(arch, solver, seed, **fields):
    package = toy.package(arch, solver, seed=seed, **fields)
    units = fields.get("compute_units")
    return file_name(f"{arch}@{units}" if units else arch, solver), pack(package)


@pytest.fixture
def put(tmp_path):
    """Return a function that writes a toy model atomically, and returns the model's digest."""

    def write(arch="gfx942", solver=None, *, seed=0, folder=tmp_path, **fields):
        name, data = _file(arch, solver, seed, **fields)
        folder.mkdir(exist_ok=True)
        (folder / "incoming").write_bytes(data)
        os.replace(folder / "incoming", folder / name)
        return hashlib.sha256(data).hexdigest()

    return write


@pytest.fixture
def cache(tmp_path, put):
    """An empty cache with models for gfx942 and gfx950. Its invariants are checked afterwards."""
    put("gfx942"), put("gfx950")
    cache = ModelCache([tmp_path])
    yield cache
    store = cache._store
    assert not store._loading
    assert cache.stats().bytes == sum(entry.size for entry in store._ready.values())
    assert all(entry in store._ready.values() for entry, _ in store.shortcuts.values())


@pytest.fixture
def hold(monkeypatch):
    """`hold(arch)` pauses that arch's next load, after the load has read its file."""
    holds, made, build = {}, [], source.build_model

    def held_build(paths, key):
        stop = holds.get(key.arch.name, lambda: None)
        try:
            return build(paths, key)
        finally:
            stop()

    def arm(arch="gfx942"):
        made.append(Hold())
        holds[arch] = made[-1]
        return made[-1]

    monkeypatch.setattr(source, "build_model", held_build)
    yield arm
    for held in made:
        held.release()


@pytest.fixture
def no_collector():
    """Turn off the garbage collector, so that an object in a reference cycle is never freed."""
    gc.disable()
    yield
    gc.enable()
