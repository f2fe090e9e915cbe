"""`record`: every timing that an autotuner makes, as a table to train on."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.formats.tables.append import Appender, MissingColumns
from heurcache.formats.tables.measurements import TYPE_COLUMN, TYPES_COLUMN
from heurcache.triton.guided import GuidedKernel
from heurcache.triton.launch import (
    Arguments,
    Describe,
    Warnings,
    has_one_type,
    problem_of,
    row_of,
    time_of,
)

_Kernel = TypeVar("_Kernel")


def record(
    path: str | os.PathLike[str], *, problem: Describe | None = None
) -> Callable[[_Kernel], _Kernel]:
    """Return a decorator, to go above an `autotune`, that appends each timing to a table.

    `path` ends in .csv, .tsv or .jsonl. A row holds the autotuner's `key` arguments, `dtype`,
    `dtypes`, whatever `problem(arguments)` adds, the configuration, and `time_ms`, which is -1 for
    a failure. The kernel's launch raises `InvalidInput` if the row cannot be written.
    """
    table, warn = Appender(path), Warnings(os.fspath(path))

    def decorate(kernel: _Kernel) -> _Kernel:
        tuner = _autotuner(kernel)

        def write(arguments: Arguments, config: Any, time_ms: float) -> None:
            row = row_of(problem_of(arguments, tuner.keys, problem), tuner.configs, config, time_ms)
            try:
                table.append(row)
            except MissingColumns as error:
                if error.names != [TYPES_COLUMN]:
                    raise
                types = row.pop(TYPES_COLUMN)
                if not has_one_type(arguments):
                    what = f"it has no column {TYPES_COLUMN}, so mixed types go in {TYPE_COLUMN}"
                    warn("types", f"{what}, where prune cannot match them. Start a new file.")
                    row[TYPE_COLUMN] = types
                table.append(row)

        if isinstance(tuner, GuidedKernel):
            tuner.listeners.append(write)
            return kernel
        bench = tuner._bench  # noqa: SLF001

        # Triton's listener is one slot for the process, hears of timings only once all are in, and
        # is not given the arguments.
        def recording(*positional: Any, config: Any, **keywords: Any) -> Any:
            timing = bench(*positional, config=config, **keywords)
            arguments = {**dict(zip(tuner.arg_names, positional, strict=False)), **keywords}
            write(arguments, config, time_of(timing))
            return timing

        tuner._bench = recording  # noqa: SLF001
        return kernel

    return decorate


def _autotuner(kernel: object) -> Any:
    found: Any = kernel
    while found is not None and not (isinstance(found, GuidedKernel) or hasattr(found, "_bench")):
        found = getattr(found, "fn", None)
    if found is None:
        raise InvalidInput(f"record must go above @triton.autotune, not on {brief(kernel)}")
    return found
