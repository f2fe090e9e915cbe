"""Inductor's `AUTOTUNE` blocks, wherever they lie in a log."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from heurcache.formats.tuners.base import DAMAGED, Run, Tuner, TunerFile, milliseconds

_START = re.compile(r"AUTOTUNE ([\w.:]{1,200})\(([0-9x, ]{0,2000})\)")
_END = re.compile(r"Process AUTOTUNE (?:.{0,200} for ([0-9]{1,9}) choices)?")
_FACT = re.compile(r"\b(strides|dtypes): (.*)")
_ROW = re.compile(r"(?<!\S)(\S+) +(\S+) ms +(?:\S+%|<DIVIDED BY ZERO ERROR>)(.*)")
# How launchers mark each process's lines: torchrun, vLLM and Ray, SGLang, Slurm.
_PROCESS = re.compile(r"\[(?:rank|default) ?[0-9]+\]|pid=[0-9]+|\b[TD]P[0-9]+\b|^ *[0-9]+: ")
_PREFIX_CHARS = 120
# A convolution's template lists these as settings, but they are the problem's.
_OF_PROBLEM = re.compile(r"GROUPS|(?:KERNEL|STRIDE|PADDING|DILATION)_[DHW]")


@dataclass
class _Block:
    op: str
    sizes: str
    facts: dict[str, str] = field(default_factory=dict)
    rows: list[tuple[str, str, str]] = field(default_factory=list)


def _runs(source: TunerFile) -> Iterator[Run]:
    for block in _blocks(source):
        problem = _problem(block)
        configs = [_config(name, settings) for name, _, settings in block.rows]
        bare = Counter(config["choice"] for config in configs if len(config) == 1)
        for (name, _, _), config in zip(block.rows, configs, strict=True):
            problem |= {key: config.pop(key) for key in list(config) if _OF_PROBLEM.fullmatch(key)}
            if len(config) == 1 and (bare[config["choice"]] > 1 or name.startswith("triton_")):
                config["choice"] = name
                source.notes.add(
                    "some choices list no settings, and are told apart only by a counter, as in "
                    "triton_mm_7, which means nothing for another problem. Newer PyTorch lists them"
                )
        for (_, time, _), config in zip(block.rows, configs, strict=True):
            yield Run(block.op, problem, config, milliseconds(time))


def _blocks(source: TunerFile) -> list[_Block]:
    """Processes that share a stream with no prefix may print at once. Such blocks are emptied."""
    blocks: list[_Block] = []
    begun: dict[str, list[_Block]] = defaultdict(list)
    ended: dict[str, list[_Block]] = defaultdict(list)
    for line in source.lines():
        if "AUTOTUNE " not in line and " ms " not in line and "es: " not in line:
            continue
        process = "".join(_PROCESS.findall(line[:_PREFIX_CHARS]))
        current = begun[process]
        if start := _START.search(line):
            blocks.append(_Block(start[1], start[2]))
            current.append(blocks[-1])
        elif end := _END.search(line):
            if not current and len({(one.op, one.sizes) for one in ended[process]}) > 1:
                for one in ended[process]:
                    source.skipped["mixed with another process's"] += len(one.rows)
                    one.rows.clear()
            if current and end[1] and int(end[1]) > len(current[-1].rows):
                source.notes.add(
                    "only the fastest choices are listed; for the rest, set "
                    "TORCHINDUCTOR_AUTOTUNE_NUM_CHOICES_DISPLAYED=all"
                )
            ended[process] = begun.pop(process)
        elif row := _ROW.search(line):
            if not current:
                source.skipped["outside any block"] += 1
            elif _is_cut(row[3], line):
                source.skipped[DAMAGED] += 1
            else:
                current[-1].rows.append((row[1], row[2], row[3].strip()))
        elif current and not current[-1].rows and (fact := _FACT.search(line)):
            current[-1].facts[fact[1]] = fact[2].strip()
    return blocks


def _is_cut(settings: str, line: str) -> bool:
    """A terminal wraps a row after a comma, and a Triton choice's settings end with its warps."""
    is_torn = not line.endswith("\n") and "triton_" in line and not re.search("_warps=.", settings)
    return settings.rstrip().endswith(",") or (is_torn and bool(settings))


def _config(name: str, settings: str) -> dict[str, Any]:
    config: dict[str, Any] = {"choice": re.sub(r"_[0-9]+$", "", name)}
    other, *parts = re.split(r"(?:^|,? )(\w+)=", settings)
    if other:
        config["description"] = other
    for key, value in zip(parts[::2], parts[1::2], strict=True):
        if value != "None" and key != "EVEN_K":  # It follows from k and BLOCK_K.
            config[key] = value.strip("'\"")
    return config


def _problem(block: _Block) -> dict[str, Any]:
    """Name a matrix product's sizes m, n and k. Any other is size<input>_<axis>."""
    shapes = dict(enumerate(one.strip().split("x") for one in block.sizes.split(",")))
    first = int(block.op.endswith(("addmm", "addbmm")) and len(shapes) > 2)  # The bias leads.
    problem: dict[str, Any] = {}
    match shapes.get(first), shapes.get(first + 1):
        case [*batch, m, k], [*same, inner, n] if "mm" in block.op and (batch, k) == (same, inner):
            problem = {"m": m, "n": n, "k": k, "batch": "x".join(batch)}
            shapes = {place: shape for place, shape in shapes.items() if place > first + 1}
    for place, shape in shapes.items():
        problem |= {f"size{place}_{axis}": size for axis, size in enumerate(shape)}
    dtypes = dict.fromkeys(block.facts.get("dtypes", "").split(", ")[first:])
    strides = re.findall(r"\[([^][]*)\]", block.facts.get("strides", ""))
    return problem | {"dtype": " ".join(dtypes), "layout": "".join(map(_layout, strides))}


def _layout(text: str) -> str:
    """N: rows are contiguous. T: columns are. B: broadcast. S: strided in some other way."""
    strides = text.split(", ")
    if len(strides) > 1 and "0" in strides[:-1]:
        return "B"
    return "N" if strides[-1] == "1" else "T" if strides[-2:-1] == ["1"] else "S"


INDUCTOR = Tuner("Inductor autotune log", (_START.pattern,), _runs)
