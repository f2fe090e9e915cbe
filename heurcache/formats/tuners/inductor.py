"""Reading the `AUTOTUNE` blocks that PyTorch's Inductor prints, wherever they lie in a log.

A block looks like this, though older releases print neither strides, types nor settings:

    AUTOTUNE mm(48x320, 320x96)
    strides: [320, 1], [1, 320]
    dtypes: torch.bfloat16, torch.bfloat16
      triton_mm_3 0.0200 ms 100.0% BLOCK_M=16, num_warps=2
      mm 0.0250 ms 80.0%
    SingleProcess AUTOTUNE benchmarking takes 0.5 seconds for 2 choices
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from heurcache.formats.tuners.base import DAMAGED, Run, Tuner, TunerFile
from heurcache.formats.tuners.inductor_settings import take_problem_settings

_BLOCK_START = re.compile(r"AUTOTUNE (?P<op>[\w.:]{1,200})\((?P<shapes>[0-9x, ]{0,2000})\)")
_ANY_BLOCK_START = re.compile(r"AUTOTUNE [\w.:]{1,200}\(")
_BLOCK_END = re.compile(r"Process AUTOTUNE (?:.{0,200} for (?P<choice_count>[0-9]{1,9}) choices)?")
_DETAIL = re.compile(r"\b(?P<name>strides|dtypes): (?P<value>.*)")
_CHOICE = re.compile(
    r"(?<!\S)(?P<name>\S+) +(?P<time>\S+) ms +(?:\S+%|<DIVIDED BY ZERO ERROR>)(?P<settings>.*)"
)
# How launchers tag each process's lines: torchrun, then vLLM and Ray, then SGLang, then Slurm.
_PROCESS_TAG = re.compile(r"\[(?:rank|default) ?[0-9]+\]|pid=[0-9]+|\b[TD]P[0-9]+\b|^ *[0-9]+: ")
_MAX_LOG_PREFIX_CHARS = 120
_SPLIT_AT_MINUS = re.compile(r"^([0-9.]+e|), (?=[0-9])")


class _Choice(NamedTuple):
    """One timed line of a block, as text."""

    name: str
    time: str
    settings: str
    line_number: int


@dataclass
class _Block:
    """The tuning of one operator. `details` holds its lines of strides and dtypes, by name."""

    op: str
    shapes: str
    details: dict[str, str] = field(default_factory=dict)
    choices: list[_Choice] = field(default_factory=list)


def _read_runs(file: TunerFile) -> Iterator[Run]:
    for block in _read_blocks(file):
        problem = _parse_problem(block)
        configs = [_parse_config(choice) for choice in block.choices]
        printed = [dict(config) for config in configs]
        problem |= take_problem_settings(block.op, problem["dtype"], configs)
        counts_without_settings = Counter(
            config["choice"] for config in configs if len(config) == 1
        )
        for choice, config, settings in zip(block.choices, configs, printed, strict=True):
            # Without settings, only the counter in their names keeps such choices apart.
            has_namesakes = counts_without_settings[config["choice"]] > 1
            if len(config) == 1 and (has_namesakes or choice.name.startswith("triton_")):
                config["choice"] = choice.name
                file.notes.add(
                    "some choices list no settings, and are told apart only by a counter, as in "
                    "triton_mm_7, which means nothing for another problem. Newer PyTorch lists them"
                )
            time_ms = file.time_ms(choice.time, line_number=choice.line_number)
            if time_ms is not None:
                yield Run(block.op, problem, config, time_ms, extra_cells=settings)


def _read_blocks(file: TunerFile) -> list[_Block]:
    """Return a log's blocks. Lines of several processes are kept apart by the launcher's tags."""
    blocks: list[_Block] = []
    # For each process: the blocks begun since its last end line, and those which that line ended.
    open_blocks: dict[str, list[_Block]] = defaultdict(list)
    last_ended: dict[str, list[_Block]] = defaultdict(list)
    for line in file.lines():
        # Most of a log is about other things, and these tests are much quicker than the patterns.
        if "AUTOTUNE " not in line and " ms " not in line and "es: " not in line:
            continue
        process = "".join(_PROCESS_TAG.findall(line[:_MAX_LOG_PREFIX_CHARS]))
        current = open_blocks[process][-1] if open_blocks[process] else None
        if start := _BLOCK_START.search(line):
            block = _Block(start["op"], start["shapes"])
            blocks.append(block)
            open_blocks[process].append(block)
        elif _ANY_BLOCK_START.search(line):
            # Its sizes cannot be read. It is opened so that its choices join no other block.
            open_blocks[process].append(_Block("", ""))
        elif end := _BLOCK_END.search(line):
            if current is None:
                _discard_if_interleaved(last_ended[process], file)
            elif int(end["choice_count"] or 0) > len(current.choices):
                file.notes.add(
                    "only the fastest choices are listed; for the rest, set "
                    "TORCHINDUCTOR_AUTOTUNE_NUM_CHOICES_DISPLAYED=all"
                )
            last_ended[process] = open_blocks.pop(process)
        elif choice := _CHOICE.search(line):
            if current is None:
                file.skipped["outside any block"] += 1
            elif not current.op:
                file.skipped["under a heading that cannot be read"] += 1
            elif _is_cut_short(choice["settings"], line):
                file.skipped[DAMAGED] += 1
            else:
                settings = choice["settings"].strip()
                current.choices.append(
                    _Choice(choice["name"], choice["time"], settings, file.line_number)
                )
        elif current is not None and not current.choices and (detail := _DETAIL.search(line)):
            current.details[detail["name"]] = detail["value"].strip()
    return blocks


def _discard_if_interleaved(blocks: list[_Block], file: TunerFile) -> None:
    """Empty the blocks that came before two end lines in a row, if their problems differ.

    Two end lines in a row mean that untagged processes printed at the same time, so there is no
    telling which of the blocks a choice belongs to.
    """
    if len({(block.op, block.shapes) for block in blocks}) > 1:
        for block in blocks:
            file.skipped["mixed with another process's"] += len(block.choices)
            block.choices.clear()


def _is_cut_short(settings: str, line: str) -> bool:
    """Say whether a choice's line has lost some of its settings."""
    if settings.rstrip().endswith(","):  # A terminal wrapped the line.
        return True
    # The settings of a Triton choice end with the number of warps.
    lacks_warps = "triton_" in line and not re.search("_warps=.", settings)
    return bool(settings) and lacks_warps and not line.endswith("\n")


def _parse_config(choice: _Choice) -> dict[str, Any]:
    """Return a choice's settings, and under "choice" its name without the counter."""
    config: dict[str, Any] = {"choice": re.sub(r"_[0-9]+$", "", choice.name)}
    description, *names_and_values = re.split(r"(?:^|,? )(\w+)=", choice.settings)
    if description:
        config["description"] = description
    for name, value in zip(names_and_values[::2], names_and_values[1::2], strict=True):
        if value != "None":
            # Inductor prints each minus sign as a comma and a space, so 1e-05 appears as `1e, 05`.
            config[name] = _SPLIT_AT_MINUS.sub(r"\1-", value).strip("'\"")
    return config


def _parse_problem(block: _Block) -> dict[str, Any]:
    """Name a block's sizes: m, n and k for a matrix product, or else `size<input>_<axis>`."""
    shapes = [shape.strip().split("x") for shape in block.shapes.split(",")]
    has_leading_bias = block.op.endswith(("addmm", "addbmm")) and len(shapes) > 2
    first_operand = 1 if has_leading_bias else 0

    problem: dict[str, Any] = {}
    named_inputs = 0
    match shapes[first_operand : first_operand + 2]:
        case [[*left_batch, m, k], [*right_batch, right_k, n]]:
            if "mm" in block.op and left_batch == right_batch and k == right_k:
                problem = {"m": m, "n": n, "k": k, "batch": "x".join(left_batch)}
                named_inputs = first_operand + 2
    for index, shape in enumerate(shapes[named_inputs:], named_inputs):
        problem |= {f"size{index}_{axis}": size for axis, size in enumerate(shape)}

    dtypes = block.details.get("dtypes", "").split(", ")[first_operand:]
    problem["dtype"] = " ".join(dict.fromkeys(dtypes))
    strides_by_input = re.findall(r"\[([^][]*)\]", block.details.get("strides", ""))
    problem["layout"] = "".join(map(_layout_letter, strides_by_input))
    return problem


def _layout_letter(strides_text: str) -> str:
    """Sum up one input's strides in a letter."""
    *outer_strides, last_stride = strides_text.split(", ")
    if "0" in outer_strides:
        return "B"  # It is broadcast.
    if last_stride == "1":
        return "N"  # Its rows are contiguous.
    if outer_strides and outer_strides[-1] == "1":
        return "T"  # Its columns are contiguous.
    return "S"  # It is strided in some other way.


INDUCTOR = Tuner(
    name="Inductor autotune log", signatures=(_BLOCK_START.pattern,), read_runs=_read_runs
)
