"""Released names, arguments and flags stay. New ones may join them."""

import dataclasses
import importlib
import inspect
import re

import pytest

from tests.pinned.pins import golden

MODULES = [
    "heurcache",
    "heurcache.dispatch",
    "heurcache.gemm",
    "heurcache.miopen",
    "heurcache.triton",
]
COMMANDS = "diff eval explain models pack quarantine rank stress train tune verify".split()  # noqa: SIM905
# The cache makes these; their constructors take its internals.
HANDED_OUT = {"Model", "Ranking", "Profile"}


def parameters(function):
    """Return each as `name` or `name=default`, with a `*` before those that need a keyword."""
    shown = []
    for one in inspect.signature(function).parameters.values():
        plain = isinstance(one.default, (bool, int, float, str, tuple, type(None)))
        default = "" if one.default is one.empty else f"={one.default!r}" if plain else "=..."
        variadic = one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
        if not variadic:
            shown.append(f"{'*' * (one.kind is one.KEYWORD_ONLY)}{one.name}{default}")
    return " ".join(shown)


def members(kind):
    """Return the public members that this package's classes give `kind`."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("heurcache")]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in names if not name.startswith("_"))


def surface(module):
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.isclass(value):
            found[name] = parameters(value)
        elif issubclass(value, Exception):
            found[name] = None
            found |= {f"{name} is a {base.__name__}": None for base in value.__mro__[1:-3]}
        else:
            found[name] = None if name in HANDED_OUT else parameters(value)
            for member in members(value):
                held = getattr(value, member, None)
                found[f"{name}.{member}"] = parameters(held) if inspect.isroutine(held) else None
    return found


@pytest.mark.parametrize("name", MODULES)
def test_every_released_call_still_binds(name):
    found = surface(importlib.import_module(name))
    pinned = golden(f"surface-{name}.json", found)
    assert not pinned.keys() - found.keys()
    for member, signature in pinned.items():
        if signature is not None:
            old, new = signature.split(), found[member].split()
            positional = [one for one in old if one[0] != "*"]
            assert new[: len(positional)] == positional, member
            old, new = ({one.lstrip("*") for one in side} for side in (old, new))
            assert old <= new, member
            assert all("=" in added for added in new - old), member


def test_every_released_flag_is_still_there(cli):
    found = {}
    for command in COMMANDS:
        status, out, _ = cli(command, "--help")
        assert status == 0
        listed = re.findall(r"^  ((?:-[\w-]+(?:, )?)+)", out.partition("Options:")[2], re.M)
        found[command] = " ".join(listed).replace(",", "")
    for command, flags in golden("flags.json", found).items():
        assert {"--help"} < set(flags.split()) <= set(found[command].split()), command
