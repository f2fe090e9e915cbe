"""Reading the CUTLASS profiler's CSV, in its own file or at the end of the profiler's output."""

import re
from collections.abc import Iterator

from heurcache.formats.tables.devices import DEVICE_COLUMNS
from heurcache.formats.tuners.base import (
    DAMAGED,
    FAILED,
    Run,
    Tuner,
    TunerFile,
    split_cells,
)

_HEADER_COLUMNS = {"Provider", "OperationKind", "Operation", "Disposition", "Status", "Runtime"}
# The arguments that describe the problem. All the others describe the configuration. The column
# `Problem` is no help: it is only a counter, and one value of it spans several layouts.
_PROBLEM_ARGUMENT = re.compile(
    r"[a-zA-E]|ld[a-e]|alpha|beta|batch_count|groups|(?:pad|stride|dilation)_[dhw]|Activation"
    r"|Filter|Output|conv_kind|(?:conv|side|fill|blas)_mode|diag_type|problem.sizes|runtime_input.*"
    r"|SF[A-D]|scale_vec_size_[mnk]|num_groups"
)
_IGNORED_ARGUMENTS = {"min_cc", "max_cc", "Bytes", "Flops", "Flops/Byte", ""}
# The verdicts of the profiler's verification. The printed forms have spaces for the underscores.
_GOOD_DISPOSITIONS = ("passed", "not_verified")
_BAD_DISPOSITIONS = (
    "incorrect",
    "failed",
    "not_run",
    "invalid_problem",
    "not_supported",
    "invalid",
)


def _read_runs(file: TunerFile) -> Iterator[Run]:
    header: list[str] = []
    problem_columns: list[str] = []
    config_columns: list[str] = []
    for line in file.lines():
        cells = split_cells(line)
        if _HEADER_COLUMNS.issubset(cells):
            header = cells
            problem_columns, config_columns = _split_arguments(header)
            continue
        row = dict(zip(header, cells, strict=False))
        # The counter is tested by its last character, because a log may put a prefix before it.
        is_result = row.get("Operation") and row.get("Problem", "0")[-1:].isdigit()
        if not is_result:
            continue
        disposition = row.get("Disposition", "").lower().replace(" ", "_")
        has_verdict = disposition in (*_GOOD_DISPOSITIONS, *_BAD_DISPOSITIONS) and row.get("Status")
        if not has_verdict or "Runtime" not in row or any(cells[len(header) :]):
            file.skipped[DAMAGED] += 1
            continue
        time_ms: float | None = FAILED
        if disposition in _GOOD_DISPOSITIONS and row["Status"].lower() == "success":
            if _has_lost_cells(line, cells, header):
                file.skipped[DAMAGED] += 1
                continue
            time_ms = file.time_ms(row["Runtime"])
        if time_ms is None:
            continue

        config = {name: row[name] for name in config_columns}
        provider = row.get("Provider", "")
        if provider.upper() != "CUTLASS":
            config["Provider"] = provider
        # The profiler names no device, but the user may have added one with its --tags.
        device = next((row[name] for name in row if name.lower() in DEVICE_COLUMNS), "")
        yield Run(
            kernel=row.get("OperationKind", ""),
            problem={name: row[name] for name in problem_columns},
            config=config,
            time_ms=time_ms,
            device=device,
            extra_cells=row,
        )


def _has_lost_cells(line: str, cells: list[str], header: list[str]) -> bool:
    """Say whether a row is short of cells, so that what stands under `Runtime` may be no time.

    A whole line that lacks a cell has a rate there. A file that is cut off may end within the time.
    """
    if not any(header[len(cells) :]):
        return False
    return line.endswith("\n") or len(cells) <= header.index("Runtime") + 1


def _split_arguments(header: list[str]) -> tuple[list[str], list[str]]:
    """Return the columns of the problem, and those of the configuration."""
    problem_columns, config_columns = [], ["Operation"]
    for name in header[header.index("Status") + 1 : header.index("Runtime")]:
        if _PROBLEM_ARGUMENT.fullmatch(name):
            problem_columns.append(name)
        elif name not in _IGNORED_ARGUMENTS:
            config_columns.append(name)
    return problem_columns, config_columns


_CSV_HEADER = (
    r"Provider\W{1,4}OperationKind\W{1,4}Operation\W{1,4}Disposition\W{1,4}Status\W.{0,4000}Runtime"
)
_PRINTED_REPORT = r"OperationKind: .{1,40}\n.{0,200}Operation: "

CUTLASS = Tuner(
    name="CUTLASS profiler output",
    signatures=(f"{_CSV_HEADER}|{_PRINTED_REPORT}",),
    read_runs=_read_runs,
    remedy="Give the CSV file that --output names, or a log that goes on to `CSV Results:`",
)
