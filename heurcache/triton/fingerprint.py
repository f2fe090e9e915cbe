"""Tells whether a Python function, such as a heuristic, has changed since an earlier run.

The source text would not do: it misses a changed constant or helper outside the function, and for a
lambda it is the whole line. So we describe the bytecode and the values that the function refers to.
"""

import contextlib
import inspect
import sys
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

_MAX_DEPTH = 5  # How many references to follow in a row. This also ends any cycle.
# The state of these packages differs between runs, so their objects are described only by name.
_LIBRARIES = frozenset(["triton", "torch", "numpy", *sys.stdlib_module_names])


def fingerprint(function: object) -> str:
    """Return text that is the same in every process unless the function has changed."""
    return repr(_describe(function, _MAX_DEPTH))


def _describe(value: Any, depth: int) -> object:
    if value is None or isinstance(value, (int, float, str, bytes, range, Enum)):
        return value
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _describe(value.co_consts, depth)
    if isinstance(value, tuple):
        return [_describe(item, depth) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(repr(_describe(item, depth)) for item in value)
    parts = _parts_of(value) if depth > 0 else ()
    return type(value).__name__, _describe(parts, depth - 1)


def _parts_of(value: Any) -> tuple[Any, ...]:
    """Return what decides the behaviour of a callable, or the content of a container."""
    if isinstance(value, list):
        return tuple(value)
    if isinstance(value, dict):
        return tuple(value.items())
    if type(value).__name__ in ("constexpr", "dtype"):
        return (str(value),)
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__func__, _attributes_of(value.__self__)
    if _is_from_library(value):
        return (getattr(value, "__name__", None),)
    if inspect.isfunction(value):
        return _parts_of_function(value)
    attributes = _attributes_of(value)
    if inner := attributes.get("__wrapped__", attributes.get("fn")):  # A decorated function.
        return (inner,)
    if callable(value) and not isinstance(value, type):
        return type(value).__call__, attributes
    return ()


def _parts_of_function(function: FunctionType) -> tuple[Any, ...]:
    names = _names_in(function.__code__)
    referenced = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            referenced.append(cell.cell_contents)
    # These are the values of expressions such as `settings.MAX_BLOCK`.
    attributes = [
        _attributes_of(owner)[name]
        for owner in referenced
        for name in names
        if name in _attributes_of(owner)
    ]
    defaults = function.__defaults__, function.__kwdefaults__
    return function.__code__, defaults, *referenced, *attributes


def _attributes_of(value: Any) -> Any:
    is_library_module = isinstance(value, ModuleType) and _is_from_library(value)
    return {} if is_library_module else getattr(value, "__dict__", {})


def _is_from_library(value: Any) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(module).partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> list[str]:
    """Return the global names and attributes that code uses, with those of its inner functions."""
    inner_codes = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for inner in inner_codes for name in _names_in(inner))]
