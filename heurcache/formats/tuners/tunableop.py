"""Reading the results of PyTorch's TunableOp, which hold only the winner of each GEMM.

The sizes are those of the BLAS call, so they are column-major.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import dropwhile, takewhile
from typing import Any

from heurcache._runtime.text import brief
from heurcache.formats.tables.times import FAILURE_WORDS
from heurcache.formats.tuners.base import (
    DAMAGED,
    FAILED,
    Run,
    Tuner,
    TunerFile,
    dense_gemm_layout,
    parse_number,
    split_cells,
    without_defaults,
)

_OPERATOR = re.compile(r"(?<![A-Za-z])(?P<op>[A-Za-z]+)TunableOp_(?P<dtype>.+)_[NTC]{2}$")
_PARAMETERS = re.compile(
    r"(?P<transA>[ntc])(?P<transB>[ntc])_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)"
    r"(?:_B_(?P<batch_count>\d+))?(?:_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?"
    r"(?:_rw_(?P<rowwise>\d+))?(?:_bias_(?P<bias>[A-Za-z0-9]+))?(?:_(?P<variant>.+))?",
    re.IGNORECASE,
)
# The validators that make up the device's name, each with its prefix there. The libraries' versions
# are part of the name, because a solution's number means something else in another version.
_DEVICE_VALIDATORS = {
    "GCN_ARCH_NAME": "",
    "CUDA_DEVICE": "",
    "HIPBLASLT_VERSION": "hipBLASLt ",
    "ROCBLAS_VERSION": "rocBLAS ",
    "CUBLASLT_VERSION": "cuBLASLt ",
}
# Any other validator with such a name is taken to describe the device too.
_OTHER_DEVICE_VALIDATOR = re.compile(r"DEVICE|ARCH|BLAS")
_CUDA_DEVICE = re.compile(r"(?P<major>[0-9]+)[.,](?P<minor>[0-9]):(?P<name>.+)")
_FIRST_CELL = re.compile(r"\bValidator$|TunableOp_")
_SOLUTION = re.compile(r"Default|Gemm_.+")


@dataclass
class _Section:
    """The validators and results of one file. Files that were joined with `cat` have several."""

    validators: dict[str, str] = field(default_factory=dict)
    # Each result's cells, and whether its line has a line end.
    results: list[tuple[list[str], bool]] = field(default_factory=list)


def _read_runs(file: TunerFile) -> Iterator[Run]:
    seen: set[tuple[str, str, str]] = set()
    for section in _read_sections(file):
        device = _device_name(section.validators)
        for cells, is_ended in section.results:
            operator, parameters, solution, later_cells = _split_result(cells)
            problem = _parse_problem(operator, parameters)
            is_torn_in_solution = solution and not any(later_cells) and not is_ended
            if problem is None or is_torn_in_solution:
                file.skipped[DAMAGED] += 1
            elif not solution or solution.startswith("BLAS_PARAMS"):
                file.skipped["not tuned"] += 1
            elif (device, operator, parameters) in seen:  # PyTorch, too, takes the first.
                file.skipped["repeated"] += 1
            else:
                seen.add((device, operator, parameters))
                time_ms = _time_ms(later_cells, file)
                yield Run("gemm", problem, {"solution": solution}, time_ms, device, is_winner=True)


def _read_sections(file: TunerFile) -> list[_Section]:
    sections = [_Section()]
    is_sorted = follows_result = False
    for line in file.lines():
        # A log may have put a prefix, or a spreadsheet a column, before the line's own cells.
        cells = list(dropwhile(lambda cell: not _FIRST_CELL.search(cell), split_cells(line)))
        if not cells:
            continue
        if not cells[0].endswith("Validator"):
            sections[-1].results.append((cells, line.endswith("\n")))
            follows_result = True
            continue
        name, value = [*cells, "", ""][1:3]
        # Sorting a file puts its validators after the results to which they apply.
        is_sorted = is_sorted or (follows_result and not sections[-1].validators)
        has_changed = sections[-1].validators.get(name, value) != value
        if is_sorted and has_changed and _describes_device(name):
            raise file.error(
                f"line {file.line_number} gives {brief(name)} a second value, and there is no "
                "telling which device each result is from. Give the files as PyTorch wrote them."
            )
        if not is_sorted and (follows_result or has_changed):
            sections.append(_Section())
        sections[-1].validators[name] = value
        follows_result = False
    return sections


def _split_result(cells: list[str]) -> tuple[str, str, str, list[str]]:
    """Return a result's operator, parameters and solution, and the cells after the solution.

    The cells are found by their content where possible, since someone may have added a column.
    """
    operator = match[0] if (match := _OPERATOR.search(cells[0])) else ""
    rest = list(dropwhile(lambda cell: not _PARAMETERS.fullmatch(cell), cells[1:]))
    parameters, *rest = rest or [""]
    from_solution = list(dropwhile(lambda cell: not _SOLUTION.fullmatch(cell), rest))
    solution, *rest = from_solution or rest or [""]  # Some releases name a solution by a number.
    return operator, parameters, solution, rest


def _time_ms(later_cells: list[str], file: TunerFile) -> float | None:
    """Return a winner's time, which may be absent. It is `FAILED` if no solution worked."""
    cells = list(takewhile(lambda cell: not cell.startswith("BLAS_PARAMS"), later_cells))
    numbers = [number for number in map(parse_number, cells) if number is not None]
    if not all(map(math.isfinite, numbers)):
        return FAILED
    if not numbers:
        return FAILED if any(map(FAILURE_WORDS.match, cells)) else None
    # Of several numbers, a whole one is more likely a count that someone added than a time.
    time = next((number for number in numbers if not number.is_integer()), numbers[0])
    return file.time_ms(time)


def _describes_device(validator: str) -> bool:
    return validator in _DEVICE_VALIDATORS or bool(_OTHER_DEVICE_VALIDATOR.search(validator))


def _device_name(validators: dict[str, str]) -> str:
    parts = []
    for name in dict.fromkeys([*_DEVICE_VALIDATORS, *sorted(validators)]):
        value = validators.get(name)
        if not value or not _describes_device(name):
            continue
        if name == "GCN_ARCH_NAME":
            value = value.partition(":")[0]  # Drop the arch's features, such as xnack.
        elif cuda := _CUDA_DEVICE.fullmatch(value):
            value = f"{cuda['name']} sm{cuda['major']}{cuda['minor']}"
        parts.append(_DEVICE_VALIDATORS.get(name, f"{name} ") + value)
    return ", ".join(parts)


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
