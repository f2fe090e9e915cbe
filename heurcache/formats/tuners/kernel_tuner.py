"""Kernel Tuner's cache: one problem, and a record appended for each configuration."""

import json
import re
from collections.abc import Iterator
from typing import Any

from heurcache._runtime.text import brief
from heurcache.families.table.values import is_number, plain
from heurcache.formats.tuners.base import DAMAGED, FAILED, Run, Tuner, TunerFile, milliseconds

_ERRORS = ("ErrorConfig", "InvalidConfig", "CompilationFailedConfig", "RuntimeFailedConfig")
_MOST_DAMAGED = 100  # Each costs a pass over the text before it.
_RECORDS = re.compile(r'"cache"\s*:\s*\{')
_RECORD = re.compile(r'"\s*:\s*(?=\{)')


def _runs(source: TunerFile) -> Iterator[Run]:
    header, records = _parts(source)
    names = header.get("tune_params_keys")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise source.error(f"tune_params_keys is {brief(names)}, not a list of names")
    if (objective := header.get("objective") or "time") not in ("time", ["time"]):
        source.notes.add(f"it was tuned for {brief(objective)}, but what is read is its time")
    kernel, device = (str(header.get(key) or "") for key in ("kernel_name", "device_name"))
    problem = _problem(header.get("problem_size"), source)
    for record in records:
        if not isinstance(record, dict) or not all(name in record for name in names):
            source.skipped[DAMAGED] += 1
            continue
        # Older releases put the error in place of the objective, which need not be the time.
        failed = record.get("__error__") or any(value in _ERRORS for value in record.values())
        if failed or "time" in record:
            time = FAILED if failed else milliseconds(record["time"])
            yield Run(kernel, problem, {name: record[name] for name in names}, time, device)
        else:
            source.skipped["with no time"] += 1


def _problem(size: object, source: TunerFile) -> dict[str, Any]:
    """A size that is a function or an expression is no help in telling two problems apart."""
    sizes = size if isinstance(size, list) else [size]
    named = {f"size_{axis}": one for axis, one in zip("xyz", sizes, strict=False)}
    numbers = {name: one for name, one in named.items() if is_number(plain(one))}
    return numbers if numbers and len(numbers) == len(sizes) else numbers | {"file": source.name}


def _parts(source: TunerFile) -> tuple[dict[str, Any], Any]:
    text = source.text()
    try:
        match json.loads(text):
            case {"cache": dict(records)} as header:
                return header, records.values()
    except (ValueError, RecursionError):
        if start := _RECORDS.search(text):
            header = source.json(text[: start.end()] + "}}")
            return header, _salvaged(text, start.end(), source)
    raise source.error('it has no "cache" of records')


def _salvaged(text: str, place: int, source: TunerFile) -> Iterator[Any]:
    """Give the records of a file that is unclosed or torn, and `None` for each that is torn."""
    decoder = json.JSONDecoder()
    while found := _RECORD.search(text, place):
        try:
            record, place = decoder.raw_decode(text, found.end())
        except (ValueError, RecursionError):
            record, place = None, found.end() + 1
        if source.skipped[DAMAGED] >= _MOST_DAMAGED:
            raise source.error(f"more than {_MOST_DAMAGED} of its records are damaged")
        yield record


KERNEL_TUNER = Tuner("Kernel Tuner cache", (r'"tune_params_keys"\s*:',), _runs, starts_with="{")
