"""A Triton launch in a table's words: its problem, its configuration and its device."""

import contextlib
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Number
from typing import Any

from heurcache._runtime.text import brief
from heurcache.devices.gpus import gpu_named
from heurcache.errors import InvalidInput, ModelNotFound
from heurcache.families.table.values import Value, plain
from heurcache.formats.tables.measurements import DEVICE_COLUMN, TYPE_COLUMN, TYPES_COLUMN

Arguments = Mapping[str, Any]
Describe = Callable[[Arguments], Arguments]
Row = dict[str, Value]

TIME_COLUMN = "time_ms"
_FAILED = -1
_SHORTEST_MS = 1e-9  # A coarse timer's zero is a fast run, but a table's zero is a failure.

log = logging.getLogger("heurcache.triton")


class Warnings:
    """Logs each cause once for a kernel. Racing threads at worst warn twice."""

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self._causes: set[object] = set()

    def __call__(self, cause: object, message: str) -> None:
        if cause not in self._causes:
            self._causes.add(cause)
            log.warning("%s: %s", self._kernel, message)


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InvalidInput(f"{name} must be a whole number, at least 1, not {brief(value)}")


def problem_of(arguments: Arguments, names: Iterable[str], describe: Describe | None) -> Row:
    """Return the named arguments that are not tensors, the first tensor's type, and every one's."""
    types = {name: _element_type(value) for name, value in arguments.items()}
    found = {name: arguments.get(name) for name in names if types.get(name) is None}
    if tensors := {name: one for name, one in types.items() if one is not None}:
        found.setdefault(TYPE_COLUMN, next(iter(tensors.values())))
        each = (f"{name}={str(tensors[name]).removeprefix('torch.')}" for name in sorted(tensors))
        found.setdefault(TYPES_COLUMN, " ".join(each))
    return _values({**found, **(describe(arguments) if describe else {})})


def has_one_type(arguments: Arguments) -> bool:
    return len({str(one) for one in map(_element_type, arguments.values()) if one is not None}) < 2


def values_of(config: Any) -> Row:
    return _values(config.all_kwargs())


def time_of(timing: Any) -> float:
    """Return the median from what a `do_bench` gave, or inf for a failure."""
    median = float(timing[0] if isinstance(timing, Sequence) else timing)
    return max(median, _SHORTEST_MS) if median >= 0 else math.inf


def row_of(problem: Row, configs: Iterable[Any], config: Any, time_ms: float) -> Row:
    """Return a timing's row, with a column for each parameter that any of `configs` sets."""
    return {
        DEVICE_COLUMN: device_name(),
        **problem,
        **dict.fromkeys(name for one in configs for name in one.all_kwargs()),
        **values_of(config),
        TIME_COLUMN: time_ms if math.isfinite(time_ms) else _FAILED,
    }


def current_arch() -> str:
    if _is_interpreted():
        return "cpu"
    try:
        from triton.runtime import driver

        target = driver.active.get_current_target()
    except (ImportError, RuntimeError) as error:
        raise ModelNotFound(f"Triton names no device ({error}); pass arch=") from error
    if target.backend != "cuda":
        return str(target.arch)
    with contextlib.suppress(AttributeError):  # A back end that is not built on torch.
        if gpu := gpu_named(driver.active.get_device_interface().get_device_name()):
            return f"{gpu.arch}@{gpu.name}"
    return f"sm{target.arch}"


def device_name() -> str:
    if _is_interpreted():
        return "interpreter"
    from triton.runtime import driver

    try:
        return str(driver.active.get_device_interface().get_device_name())
    except AttributeError:  # A back end that is not built on torch.
        return current_arch()


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _element_type(value: Any) -> Any:
    if isinstance(value, Number):  # numpy's numbers have a dtype too.
        return None
    # A tensor descriptor keeps its tensor as `base`.
    return getattr(value, "dtype", None) or getattr(getattr(value, "base", None), "dtype", None)


def _values(given: Arguments) -> Row:
    """A `tl.constexpr` keeps what it stands for as `value`."""
    return {
        name: plain(value.value if type(value).__name__ == "constexpr" else value)
        for name, value in given.items()
    }
