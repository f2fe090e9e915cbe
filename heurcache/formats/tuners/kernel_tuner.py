"""Reading Kernel Tuner's cache file, which holds one problem and a record for each configuration.

Kernel Tuner appends the records as it goes, so the JSON of an interrupted run is left unclosed.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from heurcache._runtime.text import brief
from heurcache.families.table.values import is_number, plain
from heurcache.formats.tuners.base import DAMAGED, FAILED, Run, Tuner, TunerFile

_ERROR_NAMES = ("ErrorConfig", "InvalidConfig", "CompilationFailedConfig", "RuntimeFailedConfig")
# Each damaged record costs a pass over the text before it, to work out the error's line number.
_MAX_DAMAGED_RECORDS = 100
_CACHE_START = re.compile(r'"cache"\s*:\s*\{')
_RECORD_START = re.compile(r'"\s*:\s*(?=\{)')


def _read_runs(file: TunerFile) -> Iterator[Run]:
    header, records = _read_header_and_records(file)
    parameters = header.get("tune_params_keys")
    if not isinstance(parameters, list) or not all(isinstance(name, str) for name in parameters):
        raise file.error(f"tune_params_keys is {brief(parameters)}, not a list of names")
    objective = header.get("objective") or "time"
    if objective not in ("time", ["time"]):
        file.notes.add(f"it was tuned for {brief(objective)}, but only its times are read")
    kernel = str(header.get("kernel_name") or "")
    device = str(header.get("device_name") or "")
    problem = _parse_problem(header.get("problem_size"), file)

    for record in records:
        if not isinstance(record, dict) or not all(name in record for name in parameters):
            file.skipped[DAMAGED] += 1
            continue
        config = {name: record[name] for name in parameters}
        # Older releases put the error in place of the objective, which need not be the time.
        if record.get("__error__") or any(value in _ERROR_NAMES for value in record.values()):
            yield Run(kernel, problem, config, FAILED, device)
        elif "time" not in record:
            file.skipped["with no time"] += 1
        elif (time_ms := file.time_ms(record["time"])) is not None:
            yield Run(kernel, problem, config, time_ms, device)


def _parse_problem(problem_size: object, file: TunerFile) -> dict[str, Any]:
    """Return the sizes that are numbers, by axis.

    A size may also be a function or an expression, which does not tell two problems apart. The
    file's name is then added to do that.
    """
    sizes = problem_size if isinstance(problem_size, list) else [problem_size]
    problem: dict[str, Any] = {}
    for axis, size in zip("xyz", sizes, strict=False):
        if is_number(plain(size)):
            problem[f"size_{axis}"] = size
    if not problem or len(problem) < len(sizes):
        problem["file"] = file.name
    return problem


def _read_header_and_records(file: TunerFile) -> tuple[dict[str, Any], Iterable[Any]]:
    text = file.text()
    try:
        match json.loads(text):
            case {"cache": dict(records)} as header:
                return header, records.values()
    except (ValueError, RecursionError):
        if cache_start := _CACHE_START.search(text):
            # The header comes before the records, so closing both objects there gives valid JSON.
            header = file.parse_json(text[: cache_start.end()] + "}}")
            return header, _salvage_records(text, cache_start.end(), file)
    raise file.error('it has no "cache" of records')


def _salvage_records(text: str, position: int, file: TunerFile) -> Iterator[Any]:
    """Yield the records of a file that is not valid JSON, with `None` for each damaged record."""
    decoder = json.JSONDecoder()
    while record_start := _RECORD_START.search(text, position):
        try:
            record, position = decoder.raw_decode(text, record_start.end())
        except (ValueError, RecursionError):
            record, position = None, record_start.end() + 1
        if file.skipped[DAMAGED] >= _MAX_DAMAGED_RECORDS:
            raise file.error(f"more than {_MAX_DAMAGED_RECORDS} of its records are damaged")
        yield record


KERNEL_TUNER = Tuner(
    name="Kernel Tuner cache",
    signatures=(r'"tune_params_keys"\s*:',),
    read_runs=_read_runs,
    starts_with="{",
)
