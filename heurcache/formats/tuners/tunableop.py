"""PyTorch TunableOp's results: the winner of each GEMM. Sizes are BLAS's, so column-major."""

import re
from collections.abc import Iterator
from typing import Any

from heurcache.formats.tuners.base import (
    DAMAGED,
    Run,
    Tuner,
    TunerFile,
    cells_of,
    dense_sizes,
    milliseconds,
    without_usual,
)

_OP = re.compile(r"([A-Za-z]+)TunableOp_(.+)_[NTC]{2}")
_SIZES = re.compile(
    r"(?P<transA>[ntc])(?P<transB>[ntc])_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)"
    r"(?:_B_(?P<batch_count>\d+))?(?:_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?"
    r"(?:_rw_(?P<rowwise>\d+))?(?:_bias_(?P<bias>[A-Za-z0-9]+))?(?:_(?P<variant>.+))?",
    re.IGNORECASE,
)
# A solution's number means something else in another version of its library.
_OF_DEVICE = {
    "GCN_ARCH_NAME": "",
    "HIPBLASLT_VERSION": "hipBLASLt ",
    "ROCBLAS_VERSION": "rocBLAS ",
}


def _runs(source: TunerFile) -> Iterator[Run]:
    validators: dict[str, str] = {}
    seen: set[tuple[str, ...]] = set()
    device = ""
    for line in source.lines():
        cells = cells_of(line)
        op, sizes, solution, time = [*cells, "", "", "", ""][:4]
        if op == "Validator":
            validators[sizes] = solution.partition(":")[0]
            device = ", ".join(v + validators[k] for k, v in _OF_DEVICE.items() if k in validators)
        elif "TunableOp" not in op:
            continue
        elif (problem := _problem(op, sizes)) is None or (
            solution and not time and "\n" not in line
        ):
            source.skipped[DAMAGED] += 1
        elif not solution or solution.startswith("BLAS_PARAMS"):
            source.skipped["not tuned"] += 1
        elif (device, op, sizes) in seen:  # PyTorch too takes the first.
            source.skipped["repeated"] += 1
        else:
            seen.add((device, op, sizes))
            time_ms = milliseconds(time) if re.match(r"(?i)[-+]?([0-9.]|inf|nan)", time) else None
            yield Run("gemm", problem, {"solution": solution}, time_ms, device, is_winner=True)


def _problem(op: str, sizes: str) -> dict[str, Any] | None:
    kind, found = _OP.fullmatch(op), _SIZES.fullmatch(sizes)
    if kind is None or found is None:
        return None
    problem = {"op": kind[1], "dtype": kind[2], **found.groupdict()}
    problem |= {name: found[name].upper() for name in ("transA", "transB")}
    return without_usual(problem, dense_sizes(problem) | {"bias": "None"})


TUNABLEOP = Tuner(
    "TunableOp results",
    (
        r"TunableOp_[\w:<>]{1,80}_[NTC]{2}\W{1,4}[ntc]{2}_[0-9]|Validator\W{1,4}PT_VERSION\W{1,4}[0-9]",
    ),
    _runs,
    remedy="Tune with PYTORCH_TUNABLEOP_TUNING=1, and give the file of results",
)
