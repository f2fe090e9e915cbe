"""The real `ModelCache` over files that are numbers in a dict, so that a load costs nothing."""

import functools
from types import SimpleNamespace

from heurcache import Model, ModelCorrupt
from heurcache.cache import model_cache
from heurcache.model.build import open_package
from tests import toy

BAD = "bad"


@functools.cache
def _template():
    return open_package(toy.package())


class Disk:
    """`files` maps an arch to its version, or `BAD`. A model's digest is its version."""

    def __init__(self, sizes):
        self.sizes = sizes
        self.files = dict.fromkeys(sizes, 0)
        self.after_read = lambda arch: None

    def install(self, monkeypatch):
        monkeypatch.setattr(model_cache, "Source", self._load)

    def _load(self, folders, key):
        arch = key.arch.name
        version = self.files[arch]
        self.after_read(arch)
        if version == BAD:
            raise ModelCorrupt(f"{arch} is bad")
        model = Model.__new__(Model)
        for name in set(Model.__slots__) - {"__weakref__"}:
            setattr(model, name, getattr(_template(), name))
        model._digest, model._size_bytes = str(version), self.sizes[arch]
        return SimpleNamespace(model=model, has_changed=lambda _: self.files[arch] != version)
