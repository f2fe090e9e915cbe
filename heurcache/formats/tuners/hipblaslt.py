"""What hipblaslt-bench prints: for each result a header, its values, and perhaps its name."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from heurcache.formats.tuners.base import (
    DAMAGED,
    FAILED,
    Run,
    Tuner,
    TunerFile,
    cells_of,
    dense_sizes,
    milliseconds,
    row_of,
    without_usual,
)

_HEADER = re.compile(r"transA\W{1,4}transB\W.{0,2000}\Wus\b")
_DEVICE = re.compile(r"Device ID ([0-9]+) : ([^:\n]+)")
_TARGET = re.compile(r"Target device ID is ([0-9]+)")
_IDENTITY = re.compile(r"--Solution (index|name): *(\S+)")
_TILE = re.compile(r"_MT(?P<tile_m>[0-9]+)x(?P<tile_n>[0-9]+)x(?P<tile_k>[0-9]+)_")
_GROUPED_SIZES = re.compile(r"(?<=,)\([0-9, ]+\)")
# The problem's columns come first. Any of these is the first that is not one of them.
_AFTER_PROBLEM = re.compile(
    r"splitK|wgm|rotating_buffer|flush|use_gpu_timer|us|hipblaslt-.*|.*(?:freq|CLK).*"
    r"|num_cu|tiles_per_cu|.*gran.*|efficiency"
)
_USUAL = {
    **dict.fromkeys(("grouped_gemm", "beta", "bias_vector", "amaxD", "swizzle_a", "swizzle_b"), 0),
    **{f"scale{matrix}": 0 for matrix in "ABCDE"},
    "alpha": 1,
    "activation_type": "none",
}
_WRONG_NORM = 0.5  # A relative error far past the rounding of any type.


@dataclass
class _Result:
    place: str
    row: dict[str, str]
    device: str
    is_repeat: bool


def _runs(source: TunerFile) -> Iterator[Run]:
    previous = None
    for result in _results(source):
        row, problem = result.row, _problem(result.row)
        if result.is_repeat and problem == previous:
            continue
        previous = problem
        config = _config(row)
        if "solution" not in config and "solution_index" not in config:
            config["solution"] = f"unnamed_{result.place}"
            source.notes.add(
                "some solutions are known only by their place in a list, which means nothing for "
                "another problem. Run hipblaslt-bench with --print_kernel_info"
            )
        time = FAILED if _is_wrong(row) else milliseconds(row["us"], 1e-3)
        # HIPBLASLT_TUNING_FILE has the same lines, for winners alone.
        arch = row.get("gcnArchName", "").partition(":")[0]
        yield Run("gemm", problem, config, time, arch or result.device, bool(arch), row)


def _results(source: TunerFile) -> Iterator[_Result]:
    header: list[str] = []
    device, target, place, is_repeat = "", "0", "0", False
    result = None
    for line in source.lines():
        if found := _IDENTITY.search(line):
            if result is not None and line.endswith("\n"):
                result.row["solution" if found[1] == "name" else "solution_index"] = found[2]
        elif found := _TARGET.search(line):
            target = found[1]
        elif found := _DEVICE.search(line):
            device = found[2].strip() if found[1] == target else device
        elif "Winner:" in line:
            is_repeat = True
        elif found := _HEADER.search(line):
            yield from [result] if result else ()
            header, result = _cells(line), None
            place = [*re.findall(r"\[([0-9]+)\]:?(?:function,)?$", line[: found.start()]), "0"][0]
        elif "us" in header and len(cells := _cells(line)) > 3:
            row = row_of(header, cells)
            if row is None or not (line.endswith("\n") or _is_whole(row)):
                source.skipped[DAMAGED] += any(cell in ("N", "T") for cell in cells[:4])
            elif row.get("transB") in ("N", "T", "C"):
                yield from [result] if result else ()
                result, is_repeat = _Result(place, row, device, is_repeat), False
    yield from [result] if result else ()


def _cells(line: str) -> list[str]:
    """Split a line, and take any log's prefix off the cell before transB's."""
    cells = cells_of(_GROUPED_SIZES.sub(r'"\g<0>"', line))
    return [re.split(r"[\s:\]]", cell)[-1] if i < 3 else cell for i, cell in enumerate(cells)]


def _problem(row: dict[str, str]) -> dict[str, Any]:
    names = list(takewhile(lambda name: not _AFTER_PROBLEM.fullmatch(name), row))
    names = names[names.index("transA") :] if "transA" in names else names
    problem = {name.lower() if name in ("M", "N", "K") else name: row[name] for name in names}
    unused = ["aux_type", *(["bias_type"] if problem.get("bias_vector") == "0" else [])]
    if problem.get("batch_count", "1") == "1":
        unused += [f"stride_{matrix}" for matrix in "abcde"]
    usual = _USUAL | dense_sizes(problem) | {name: problem.get(name) for name in unused}
    return without_usual(problem, usual)


def _config(row: dict[str, str]) -> dict[str, str]:
    names = {"soulution_index": "solution_index", "kernel_name": "solution"}  # Its own spelling.
    names |= {name: name for name in ("solution_index", "solution", "splitK", "wgm")}
    config = {ours: row[theirs] for theirs, ours in names.items() if theirs in row}
    tile = _TILE.search(config.get("solution", ""))
    return config | (tile.groupdict() if tile else {})


def _is_wrong(row: dict[str, str]) -> bool:
    try:
        is_close = abs(float(row.get("norm_error", 0))) < _WRONG_NORM
    except ValueError:
        is_close = True
    return not is_close or "failed" in (row.get("atol"), row.get("rtol"))


def _is_whole(row: dict[str, str]) -> bool:
    """Say whether the time on a line with no end agrees with its rate, as a torn one would not."""
    try:
        flops = 2 * float(row.get("batch_count", 1))
        for size in "mnk":
            flops *= float(row.get(size) or row[size.upper()])
        rate = flops / float(row["us"]) / 1e3
        return list(row)[-1] != "us" or abs(rate / float(row["hipblaslt-Gflops"]) - 1) < 0.02
    except (KeyError, ValueError, ZeroDivisionError):
        return bool(row["us"].strip("0.,"))


HIPBLASLT = Tuner("hipblaslt-bench output", (_HEADER.pattern, "hipblaslt-G"), _runs)
