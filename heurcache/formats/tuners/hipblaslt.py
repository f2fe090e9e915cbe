"""Reading the output of hipblaslt-bench.

For each result it prints a line of column names and a line of values. With `--print_kernel_info`,
the solution's index and name follow on lines of their own.
"""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from heurcache.formats.tuners.base import (
    DAMAGED,
    FAILED,
    Run,
    Tuner,
    TunerFile,
    dense_gemm_layout,
    name_cells,
    parse_number,
    split_cells,
    without_defaults,
)

_HEADER = re.compile(r"transA\W{1,4}transB\W.{0,2000}\Wus\b")
_POSITION_BEFORE_HEADER = re.compile(r"\[([0-9]+)\]:?(?:function,)?$")
_DEVICE = re.compile(r"Device ID (?P<id>[0-9]+) : (?P<name>[^:\n]+)")
_TARGET_DEVICE = re.compile(r"Target device ID is (?P<id>[0-9]+)")
_GIT_VERSION = re.compile(r"Git Version: *(?P<version>[\w.-]+)")
_SOLUTION = re.compile(r"--Solution (?P<field>index|name): *(?P<value>\S+)")
_MACRO_TILE = re.compile(r"_MT(?P<tile_m>[0-9]+)x(?P<tile_n>[0-9]+)x(?P<tile_k>[0-9]+)_")
_GROUPED_SIZES = re.compile(r"(?<=,)\([0-9, ]+\)")
# The problem's columns come first, and end at the first column that has one of these names.
_AFTER_PROBLEM = re.compile(
    r"splitK|wgm|rotating_buffer|flush|use_gpu_timer|us|hipblaslt-.*|.*(?:freq|CLK).*"
    r"|num_cu|tiles_per_cu|.*gran.*|efficiency"
)
_PROBLEM_DEFAULTS = {
    **dict.fromkeys(("grouped_gemm", "beta", "bias_vector", "amaxD", "swizzle_a", "swizzle_b"), 0),
    **{f"scale{matrix}": 0 for matrix in "ABCDE"},
    "alpha": 1,
    "activation_type": "none",
}
# The columns that make up a configuration, and the names that they get.
_CONFIG_NAME_BY_COLUMN = {
    "soulution_index": "solution_index",  # hipblaslt-bench has this misspelling.
    "kernel_name": "solution",
    "solution_index": "solution_index",
    "solution": "solution",
    "splitK": "splitK",
    "wgm": "wgm",
}
_MAX_NORM_ERROR = 0.5  # This relative error is far beyond the rounding error of any type.
_MAX_RATE_MISMATCH = 0.02


class _Result(NamedTuple):
    """One line of values.

    Attributes:
        row: The values by column name, and the solution's index and name if they were printed.
        position: The solution's position in the list of those that were tried.
        device: The name of the device that the benchmark ran on.
        is_winner_summary: Whether the line follows "Winner:", which repeats the best result.
        version: The version of hipBLASLt that a file of winners names.
        line_number: The line's number in the file.
    """

    row: dict[str, str]
    position: str
    device: str
    is_winner_summary: bool
    version: str
    line_number: int


def _read_runs(file: TunerFile) -> Iterator[Run]:
    previous_problem = None
    for result in _read_results(file):
        row = result.row
        problem = _parse_problem(row)
        if result.is_winner_summary and problem == previous_problem:
            continue
        previous_problem = problem
        config = _parse_config(row)
        if "solution" not in config and "solution_index" not in config:
            config["solution"] = f"unnamed_{result.position}"
            file.notes.add(
                "some solutions are known only by their place in a list, which means nothing for "
                "another problem. Run hipblaslt-bench with --print_kernel_info"
            )
        # The file that HIPBLASLT_TUNING_FILE names has the same lines, but only for the winners.
        # It can be told by its column for the arch.
        is_winner = bool(row.get("gcnArchName"))
        time_ms = FAILED if _is_wrong(row) else file.time_ms(row["us"], "us", result.line_number)
        if time_ms is None:
            continue
        yield Run(
            kernel="gemm",
            problem=problem,
            config=config,
            time_ms=time_ms,
            device=_device_of_winner(result) if is_winner else result.device,
            is_winner=is_winner,
            extra_cells=row,
        )


def _device_of_winner(result: _Result) -> str:
    """Name the device by its arch and compute units, since one arch covers unlike products.

    The library's version is part of the name, because another version has other solution indexes.
    """
    parts = [result.row["gcnArchName"].partition(":")[0]]
    if compute_units := result.row.get("CUs"):
        parts.append(f"{compute_units} CUs")
    if result.version:
        parts.append(f"hipBLASLt {result.version}")
    return ", ".join(parts)


def _read_results(file: TunerFile) -> Iterator[_Result]:
    header: list[str] = []
    device, version, target_id, position = "", "", "0", "0"
    is_winner_summary = False
    pending = None  # A result is held back, because its solution's name may still follow.
    for line in file.lines():
        if match := _SOLUTION.search(line):
            if pending is not None and line.endswith("\n"):
                column = "solution" if match["field"] == "name" else "solution_index"
                pending.row[column] = match["value"]
        elif match := _TARGET_DEVICE.search(line):
            target_id = match["id"]
        elif match := _DEVICE.search(line):
            if match["id"] == target_id:
                device = match["name"].strip()
        elif match := _GIT_VERSION.search(line):
            version = match["version"]
        elif "Winner:" in line:
            is_winner_summary = True
        elif match := _HEADER.search(line):
            if pending is not None:
                yield pending
            header, pending = _split_line(line), None
            numbered = _POSITION_BEFORE_HEADER.search(line[: match.start()])
            position = numbered[1] if numbered else "0"
        elif row := _parse_values(line, header, file):
            if pending is not None:
                yield pending
            pending = _Result(row, position, device, is_winner_summary, version, file.line_number)
            is_winner_summary = False
    if pending is not None:
        yield pending


def _parse_values(line: str, header: list[str], file: TunerFile) -> dict[str, str] | None:
    """Return a line of values by column name, or `None` if it is another line or is damaged."""
    if "us" not in header:
        return None
    cells = _split_line(line)
    if len(cells) < 4:
        return None
    row = name_cells(header, cells)
    if row is None or not (line.endswith("\n") or _has_whole_time(row)):
        # Only a line that starts with the transposes was a result, and not some other output.
        if any(cell in ("N", "T") for cell in cells[:4]):
            file.skipped[DAMAGED] += 1
        return None
    return row if row.get("transB") in ("N", "T", "C") else None


def _split_line(line: str) -> list[str]:
    """Split a line into cells, and remove any prefix that a log put before the first values."""
    # A grouped GEMM lists its sizes in parentheses, with commas but without quotes.
    cells = split_cells(_GROUPED_SIZES.sub(r'"\g<0>"', line))
    # The prefix may contain commas of its own, so it can reach as far as the third cell.
    cells[:3] = [re.split(r"[\s:\]]", cell)[-1] for cell in cells[:3]]
    return cells


def _parse_problem(row: dict[str, str]) -> dict[str, Any]:
    names = list(takewhile(lambda name: not _AFTER_PROBLEM.fullmatch(name), row))
    if "transA" in names:
        names = names[names.index("transA") :]
    problem = {name.lower() if name in ("M", "N", "K") else name: row[name] for name in names}

    irrelevant = ["aux_type"]
    if problem.get("bias_vector") == "0":
        irrelevant.append("bias_type")
    if problem.get("batch_count", "1") == "1":
        irrelevant += [f"stride_{matrix}" for matrix in "abcde"]
    for name in irrelevant:
        problem.pop(name, None)
    return without_defaults(problem, _PROBLEM_DEFAULTS | dense_gemm_layout(problem))


def _parse_config(row: dict[str, str]) -> dict[str, str]:
    config = {name: row[column] for column, name in _CONFIG_NAME_BY_COLUMN.items() if column in row}
    if tile := _MACRO_TILE.search(config.get("solution", "")):
        config.update(tile.groupdict())
    return config


def _is_wrong(row: dict[str, str]) -> bool:
    """Say whether the benchmark's own verification found the result to be wrong."""
    norm_error = parse_number(row.get("norm_error", ""))
    is_close = norm_error is None or abs(norm_error) < _MAX_NORM_ERROR
    return not is_close or "failed" in (row.get("atol", "").lower(), row.get("rtol", "").lower())


def _has_whole_time(row: dict[str, str]) -> bool:
    """Say whether the time is complete on a line that has no line end.

    If the time is the last value, it may have lost digits. It then disagrees with the line's rate.
    """
    try:
        flops = 2 * float(row.get("batch_count", 1))
        for size in ("m", "n", "k"):
            flops *= float(row.get(size) or row[size.upper()])
        gflops = flops / float(row["us"]) / 1e3
        if list(row)[-1] != "us":
            return True
        return abs(gflops / float(row["hipblaslt-Gflops"]) - 1) < _MAX_RATE_MISMATCH
    except (KeyError, ValueError, ZeroDivisionError):
        # The rate cannot be checked, so accept any time that has got as far as a non-zero digit.
        return bool(row["us"].strip("0.,"))


HIPBLASLT = Tuner(
    name="hipblaslt-bench output", signatures=(_HEADER.pattern, "hipblaslt-G"), read_runs=_read_runs
)
