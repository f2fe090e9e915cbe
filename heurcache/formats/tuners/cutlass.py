"""The CUTLASS profiler's CSV, in its own file or at the end of what the profiler prints."""

import re
from collections.abc import Iterator

from heurcache.formats.tuners.base import (
    DAMAGED,
    FAILED,
    Run,
    Tuner,
    TunerFile,
    cells_of,
    milliseconds,
)

_NEEDED = {"Provider", "OperationKind", "Operation", "Disposition", "Status", "Runtime"}
# The other arguments are the configuration. `Problem` is only a counter, and spans layouts.
_OF_PROBLEM = re.compile(
    r"[a-zA-E]|ld[a-e]|alpha|beta|batch_count|groups|(?:pad|stride|dilation)_[dhw]|Activation"
    r"|Filter|Output|conv_kind|(?:conv|side|fill|blas)_mode|diag_type|problem.sizes|runtime_input.*"
)
_USABLE = ("passed", "not_verified", "not verified")
_UNUSED = {"min_cc", "max_cc", "Bytes", "Flops", "Flops/Byte", ""}


def _runs(source: TunerFile) -> Iterator[Run]:
    header: list[str] = []
    problem: list[str] = []
    config: list[str] = []
    for line in source.lines():
        cells = cells_of(line)
        if _NEEDED.issubset(cells):
            header = cells
            arguments = header[header.index("Status") + 1 : header.index("Runtime")]
            problem = list(filter(_OF_PROBLEM.fullmatch, arguments))
            config = ["Operation", *(one for one in arguments if one not in {*problem, *_UNUSED})]
            continue
        row = dict(zip(header, cells, strict=False))
        if not row.get("Operation") or not row.get("Problem", "0")[-1:].isdigit():
            continue
        # Rates follow the time, so a line that ends with the time may be torn within it.
        is_torn = not line.endswith("\n") and len(cells) < len(header) and "GB/s" not in row
        if "Runtime" not in row or "Status" not in row or is_torn or any(cells[len(header) :]):
            source.skipped[DAMAGED] += 1
            continue
        ran = row.get("Disposition", "").lower() in _USABLE and row["Status"].lower() == "success"
        provider = row.get("Provider", "")
        yield Run(
            row.get("OperationKind", ""),
            {name: row[name] for name in problem},
            {name: row[name] for name in config}
            | ({} if provider.upper() == "CUTLASS" else {"Provider": provider}),
            milliseconds(row["Runtime"]) if ran else FAILED,
            row.get("device") or row.get("gpu", ""),  # Tags of the user's own, from --tags.
            extra_cells=row,
        )


CUTLASS = Tuner(
    "CUTLASS profiler output",
    (
        r"Provider\W{1,4}OperationKind\W{1,4}Operation\W{1,4}Disposition\W{1,4}Status\W.{0,4000}Runtime"
        r"|OperationKind: .{1,40}\n.{0,200}Operation: ",
    ),
    _runs,
    remedy="Give the CSV file that --output names, or a log that goes on to `CSV Results:`",
)
