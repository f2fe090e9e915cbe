"""Reading the results of PyTorch's TunableOp, which hold only the winner of each GEMM.

The sizes are those of the BLAS call, so they are column-major.
"""

import re
from collections.abc import Iterator
from typing import Any

from heurcache.formats.tuners.base import (
    DAMAGED,
    Run,
    Tuner,
    TunerFile,
    dense_gemm_layout,
    parse_time_ms,
    split_cells,
    without_defaults,
)

_OPERATOR = re.compile(r"(?P<op>[A-Za-z]+)TunableOp_(?P<dtype>.+)_[NTC]{2}")
_PARAMETERS = re.compile(
    r"(?P<transA>[ntc])(?P<transB>[ntc])_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)"
    r"(?:_B_(?P<batch_count>\d+))?(?:_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?"
    r"(?:_rw_(?P<rowwise>\d+))?(?:_bias_(?P<bias>[A-Za-z0-9]+))?(?:_(?P<variant>.+))?",
    re.IGNORECASE,
)
_STARTS_AS_NUMBER = re.compile(r"(?i)[-+]?([0-9.]|inf|nan)")
# The validators that make up the device's name, each with its prefix there. The libraries' versions
# are part of the name, because a solution's number means something else in another version.
_DEVICE_VALIDATORS = {
    "GCN_ARCH_NAME": "",
    "HIPBLASLT_VERSION": "hipBLASLt ",
    "ROCBLAS_VERSION": "rocBLAS ",
}


def _read_runs(file: TunerFile) -> Iterator[Run]:
    validators: dict[str, str] = {}
    device = ""
    seen: set[tuple[str, str, str]] = set()
    for line in file.lines():
        cells = [*split_cells(line), "", "", "", ""]
        if cells[0] == "Validator":
            name, value = cells[1:3]
            validators[name] = value.partition(":")[0]  # Drop an arch's features, such as xnack.
            device = _device_name(validators)
            continue
        operator, parameters, solution, time = cells[:4]
        if "TunableOp" not in operator:
            continue
        problem = _parse_problem(operator, parameters)
        is_torn_in_solution = solution and not time and not line.endswith("\n")
        if problem is None or is_torn_in_solution:
            file.skipped[DAMAGED] += 1
        elif not solution or solution.startswith("BLAS_PARAMS"):
            file.skipped["not tuned"] += 1
        elif (device, operator, parameters) in seen:  # PyTorch, too, takes the first.
            file.skipped["repeated"] += 1
        else:
            seen.add((device, operator, parameters))
            time_ms = parse_time_ms(time) if _STARTS_AS_NUMBER.match(time) else None
            yield Run("gemm", problem, {"solution": solution}, time_ms, device, is_winner=True)


def _device_name(validators: dict[str, str]) -> str:
    return ", ".join(
        prefix + validators[name]
        for name, prefix in _DEVICE_VALIDATORS.items()
        if name in validators
    )


def _parse_problem(operator: str, parameters: str) -> dict[str, Any] | None:
    """Read a line's first two cells. Return `None` if either is damaged."""
    operator_match = _OPERATOR.fullmatch(operator)
    parameters_match = _PARAMETERS.fullmatch(parameters)
    if operator_match is None or parameters_match is None:
        return None
    problem = operator_match.groupdict() | parameters_match.groupdict()
    for name in ("transA", "transB"):
        problem[name] = problem[name].upper()
    return without_defaults(problem, dense_gemm_layout(problem) | {"bias": "None"})


_RESULT_LINE = r"TunableOp_[\w:<>]{1,80}_[NTC]{2}\W{1,4}[ntc]{2}_[0-9]"
_VALIDATOR_LINE = r"Validator\W{1,4}PT_VERSION\W{1,4}[0-9]"

TUNABLEOP = Tuner(
    name="TunableOp results",
    signatures=(f"{_RESULT_LINE}|{_VALIDATOR_LINE}",),
    read_runs=_read_runs,
    remedy="Tune with PYTORCH_TUNABLEOP_TUNING=1, and give the file of results",
)
