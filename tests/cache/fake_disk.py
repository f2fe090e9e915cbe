"""A fake disk for the real `ModelCache`. Its files are numbers in a dict, so loads are free."""

import copy
import functools

from heurcache import Model, ModelCorrupt
from heurcache.cache import model_cache, source
from heurcache.model.build import open_package
from tests import toy

BAD = "bad"


@functools.cache
def _template():
    return open_package(toy.package())


class Disk:
    """`files` maps each arch to a version number, or to `BAD`. A model's digest is its version."""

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
        held = source.Source.__new__(source.Source)
        held._key, held._rankers, held.model = key, {}, Model.__new__(Model)
        held.model._network = network = copy.copy(_template()._network)
        network.digest, network.size_bytes = str(version), self.sizes[arch]
        held.has_changed = lambda _: self.files[arch] != version
        return held
