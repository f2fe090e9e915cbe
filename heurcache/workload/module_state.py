"""What a torch module or its result holds, and taking back what a run on fakes did to it."""

import gc
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import is_
from types import FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

_MOST_STEPS = 8  # An attribute takes two: the object's dictionary, and its value there.
_CLOSED = (Tensor, nn.Module, type, ModuleType, FunctionType, FrameType, GeneratorType)
_CONTAINERS = (dict, list, deque, set)


def tensors_in(value: object) -> list[Tensor]:
    """Find tensors in containers and in result objects, such as a VAE's distribution."""
    return [one for one in _within(value) if _is(one, Tensor)]


def layers_of(call: object, inputs: object) -> list[nn.Module]:
    """Find the modules that a call may run: its own, or those of a lambda, partial or pipeline."""
    roots = [call, inputs]
    if isinstance(function := getattr(call, "func", call), FunctionType):
        roots += [function.__closure__, *map(function.__globals__.get, function.__code__.co_names)]
    modules = [one for one in _within(*roots) if _is(one, nn.Module)]
    return list({id(layer): layer for one in modules for layer in one.modules()}.values())


@contextmanager
def kept(call: object, layers: Sequence[nn.Module]) -> Iterator[None]:
    """Give the layers their attributes back afterwards, and leave no fake in what they hold.

    Other changes to what lies deeper stay, since it may be shared, as a logger is.
    """
    states = [vars(layer) for layer in layers]
    own = {id(one) for state in states for one in (state, *state.values())}
    before = [(one, _members(one)) for one in _within(call, *states) if _is(one, _CONTAINERS)]
    try:
        yield
    finally:
        for container, members in before:
            now = _members(container)
            if len(now) == len(members) and all(map(is_, now, members)):
                continue  # It may well be frozen, as the config of a diffusers model is.
            known = set(map(id, members))
            added = _within(*(one for one in now if id(one) not in known))
            if id(container) in own or any(_is(one, FakeTensor) for one in added):
                _refill(container, members)


def _within(*roots: object) -> Iterator[Any]:
    """Yield each object once, the nearest first. Modules, tensors and code are not opened."""
    seen: dict[int, object] = {}
    level = list(roots)
    for _ in range(_MOST_STEPS + 1):
        level, last = [], level
        for one in last:
            if id(one) not in seen and not _is(one, (str, int, float)):
                seen[id(one)] = one
                yield one
                if not _is(one, _CLOSED):
                    # A dictionary that nobody has asked for may not exist yet.
                    level += [vars(one)] if type(one).__dictoffset__ else []
                    level += gc.get_referents(one)


def _is(value: object, kinds: Any) -> bool:
    """Unlike `isinstance`, this asks nothing of a proxy or a lazy import."""
    return issubclass(type(value), kinds)


def _members(container: Any) -> list[object]:
    if not isinstance(container, dict):
        return list(container)
    items = (OrderedDict if isinstance(container, OrderedDict) else dict).items(container)
    return [one for item in list(items) for one in item]


def _refill(container: Any, members: list[object]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(members[::2], members[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(members)
