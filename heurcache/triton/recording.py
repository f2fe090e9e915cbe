"""`record`: writes every timing that an autotuner makes to a table, for training."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.formats.tables.append import Appender, MissingColumns
from heurcache.formats.tables.measurements import TYPE_COLUMN, TYPES_COLUMN
from heurcache.triton.launch import (
    Arguments,
    Describe,
    WarnOnce,
    median_ms,
    parameter_names,
    problem_of,
    row_of,
    tensor_types,
)

_Kernel = TypeVar("_Kernel")
# It is called with a launch's arguments, a configuration, and its time, which is inf for a failure.
TimingListener = Callable[[Arguments, Any, float], None]


def record(
    path: str | os.PathLike[str], *, problem: Describe | None = None
) -> Callable[[_Kernel], _Kernel]:
    """Return a decorator, to go above an `autotune`, that appends each timing to a table.

    `path` ends in .csv, .tsv or .jsonl. A row holds the autotuner's `key` arguments, `dtype`,
    `dtypes`, whatever `problem(arguments)` adds, the configuration, and `time_ms`, which is -1 for
    a failure. The kernel's launch raises `InvalidInput` if the row cannot be written.
    """
    table, warn = Appender(path), WarnOnce(os.fspath(path))

    def decorate(kernel: _Kernel) -> _Kernel:
        autotuner = _find_autotuner(kernel)

        def write(arguments: Arguments, config: Any, time_ms: float) -> None:
            columns = problem_of(arguments, autotuner.keys, problem)
            row = row_of(columns, parameter_names(autotuner.configs), config, time_ms)
            try:
                table.append(row)
            except MissingColumns as error:
                if error.names != [TYPES_COLUMN]:
                    raise
                all_types = row.pop(TYPES_COLUMN)
                if len(set(tensor_types(arguments).values())) > 1:
                    row[TYPE_COLUMN] = all_types
                    warn(
                        "mixed types",
                        f"it has no column {TYPES_COLUMN}, so mixed types go in {TYPE_COLUMN}, "
                        "where prune cannot match them. Start a new file.",
                    )
                table.append(row)

        if hasattr(autotuner, "timing_listeners"):  # It is heurcache's autotuner.
            autotuner.timing_listeners.append(write)
        else:
            listen_to_triton(autotuner, write)
        return kernel

    return decorate


def listen_to_triton(autotuner: Any, listener: TimingListener) -> None:
    """Call `listener` after each timing that one of Triton's own autotuners makes.

    This wraps a private method, because Triton's public listener cannot serve: there is only one
    for the process, it is called only after the last timing, and it is not given the arguments.
    """
    bench = autotuner._bench  # noqa: SLF001

    def bench_and_tell(*positional: Any, config: Any, **keywords: Any) -> Any:
        timing = bench(*positional, config=config, **keywords)
        arguments = {**dict(zip(autotuner.arg_names, positional, strict=False)), **keywords}
        listener(arguments, config, median_ms(timing))
        return timing

    autotuner._bench = bench_and_tell  # noqa: SLF001


def _find_autotuner(kernel: object) -> Any:
    """Return the outermost autotuner, looking through wrappers such as `triton.heuristics`."""
    layer: Any = kernel
    while layer is not None and not hasattr(layer, "_bench"):
        layer = getattr(layer, "fn", None)
    if layer is None:
        raise InvalidInput(f"record must go above @triton.autotune, not on {brief(kernel)}")
    return layer
