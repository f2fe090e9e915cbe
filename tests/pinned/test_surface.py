"""Every released name, argument and command-line flag must stay. New ones may be added."""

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
    "heurcache.search",
    "heurcache.triton",
    "heurcache.workload",
]
COMMANDS = [
    "convert",
    "diff",
    "eval",
    "explain",
    "export miopen",
    "export onnx",
    "export sglang",
    "export vllm",
    "models",
    "pack",
    "plan",
    "quarantine",
    "rank",
    "stress",
    "train",
    "tune",
    "verify",
]
# Users receive these objects and never build them, so their constructors are not pinned.
PRIVATE_CONSTRUCTORS = {"Advice", "Model", "Profile", "Ranking"}


def parameters(function):
    """Return the parameters as `name` or `name=default`, with a `*` before keyword-only ones."""
    shown = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.default is parameter.empty:
            default = ""
        elif isinstance(parameter.default, (bool, int, float, str, tuple, type(None))):
            default = f"={parameter.default!r}"
        else:
            default = "=..."
        prefix = "*" if parameter.kind is parameter.KEYWORD_ONLY else ""
        shown.append(f"{prefix}{parameter.name}{default}")
    return " ".join(shown)


def members(kind):
    """Return the public members that this package's classes give `kind`."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("heurcache")]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in names if not name.startswith("_"))


def surface(module):
    """Map each public name of a module to its parameters, or to `None` if it has none to pin."""
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.isclass(value):
            found[name] = parameters(value)
        elif issubclass(value, Exception):
            found[name] = None
            found |= {f"{name} is a {base.__name__}": None for base in value.__mro__[1:-3]}
        else:
            found[name] = None if name in PRIVATE_CONSTRUCTORS else parameters(value)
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
            positional = [parameter for parameter in old if not parameter.startswith("*")]
            assert new[: len(positional)] == positional, member
            old = {parameter.lstrip("*") for parameter in old}
            new = {parameter.lstrip("*") for parameter in new}
            assert old <= new, member
            assert all("=" in added for added in new - old), member


def test_every_released_flag_is_still_there(cli):
    found = {}
    for command in COMMANDS:
        status, out, _ = cli(*command.split(), "--help")
        assert status == 0
        listed = re.findall(r"^  ((?:-[\w-]+(?:, )?)+)", out.partition("Options:")[2], re.M)
        found[command] = " ".join(listed).replace(",", "")
    for command, flags in golden("flags.json", found).items():
        assert {"--help"} < set(flags.split()) <= set(found[command].split()), command
