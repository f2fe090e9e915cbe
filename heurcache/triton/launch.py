"""Describes a Triton launch as a table's row: its problem, its configuration and its device."""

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

# A launch's arguments by name.
Arguments = Mapping[str, Any]
# The user's `problem` function, which computes more problem columns from the arguments.
Describe = Callable[[Arguments], Arguments]
Row = dict[str, Value]

TIME_COLUMN = "time_ms"
FAILED = -1  # What a table holds in place of the time of a configuration that failed.
# A coarse timer gives zero for a fast run, but in a table a time of zero means a failure.
_MIN_TIME_MS = 1e-9

log = logging.getLogger("heurcache.triton")


class WarnOnce:
    """Logs one warning for each cause. Threads that race may log the same warning twice."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._logged_causes: set[object] = set()

    def __call__(self, cause: object, message: str) -> None:
        if cause not in self._logged_causes:
            self._logged_causes.add(cause)
            log.warning("%s: %s", self._subject, message)


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InvalidInput(f"{name} must be a whole number, at least 1, not {brief(value)}")


def problem_of(
    arguments: Arguments,
    names: Iterable[str],
    describe: Describe | None,
    convert: Callable[[Any], Value] = plain,
) -> Row:
    """Return the problem columns of a launch, with `convert` applied to each value.

    The columns are those of `names` that are not tensors, the first tensor's element type, every
    tensor's element type, and whatever `describe` adds.
    """
    types = tensor_types(arguments)
    columns = {name: arguments.get(name) for name in names if name not in types}
    if types:
        each_type = (f"{name}={types[name].removeprefix('torch.')}" for name in sorted(types))
        columns.setdefault(TYPE_COLUMN, next(iter(types.values())))
        columns.setdefault(TYPES_COLUMN, " ".join(each_type))
    if describe is not None:
        columns.update(describe(arguments))
    return {name: convert(_unwrap(value)) for name, value in columns.items()}


def tensor_types(arguments: Arguments) -> dict[str, str]:
    """Return the element type of each argument that is a tensor or a tensor descriptor."""
    return {
        name: str(dtype)
        for name, value in arguments.items()
        # numpy's numbers have a dtype too.
        if not isinstance(value, Number) and (dtype := dtype_of(value)) is not None
    }


def dtype_of(value: Any) -> Any:
    """Return the `dtype` of a value, or of a descriptor's tensor, or else `None`."""
    dtype = getattr(value, "dtype", None)
    return getattr(getattr(value, "base", None), "dtype", None) if dtype is None else dtype


def parameters_of(config: Any) -> Row:
    """Return the meta-parameters and the compiler options of a `triton.Config`."""
    return {name: plain(_unwrap(value)) for name, value in config.all_kwargs().items()}


def parameter_names(configs: Iterable[Any]) -> list[str]:
    """Return the name of each parameter that any of the configurations sets."""
    return list(dict.fromkeys(name for config in configs for name in config.all_kwargs()))


def median_ms(timing: Any) -> float:
    """Return the median from the result of a `do_bench`, or inf for a failure."""
    median = float(timing[0] if isinstance(timing, Sequence) else timing)
    return max(median, _MIN_TIME_MS) if median >= 0 else math.inf


def row_of(problem: Row, names: Iterable[str], config: Any, time_ms: float) -> Row:
    """Return a timing's row. It has a column for each of `names`, even if `config` lacks it."""
    return {
        DEVICE_COLUMN: device_name(),
        **problem,
        **dict.fromkeys(names),
        **parameters_of(config),
        TIME_COLUMN: time_ms if math.isfinite(time_ms) else FAILED,
    }


def current_arch() -> str:
    """Return the arch of Triton's current device. Raises `ModelNotFound` if there is none."""
    if _is_interpreted():
        return "cpu"
    try:
        from triton.runtime import driver

        target = driver.active.get_current_target()
    except (ImportError, RuntimeError) as error:
        raise ModelNotFound(f"Triton names no device ({error}); pass arch=") from error
    if target.backend != "cuda":
        return str(target.arch)
    with contextlib.suppress(AttributeError):  # A back end that is not built on torch has no name.
        if gpu := gpu_named(driver.active.get_device_interface().get_device_name()):
            return f"{gpu.arch}@{gpu.name}"
    return f"sm{target.arch}"


def current_device() -> object:
    """Return the index of Triton's current device, or `None` if Triton cannot tell."""
    if _is_interpreted():
        return None
    with contextlib.suppress(ImportError, RuntimeError, AttributeError):
        from triton.runtime import driver

        return driver.active.get_current_device()
    return None


def device_name() -> str:
    if _is_interpreted():
        return "interpreter"
    from triton.runtime import driver

    try:
        return str(driver.active.get_device_interface().get_device_name())
    except AttributeError:  # A back end that is not built on torch has no name.
        return current_arch()


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _unwrap(value: Any) -> Any:
    """Return the value inside a `tl.constexpr`, or any other value as it is."""
    return value.value if type(value).__name__ == "constexpr" else value
