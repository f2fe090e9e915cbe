"""Reading T4, the format for results that Kernel Tuner, KTT and BAT share.

A T4 file names neither its problem nor its device, so each file counts as one problem.
"""

from collections.abc import Iterator
from typing import Any

from heurcache._runtime.text import brief
from heurcache.families.table.values import folded, plain
from heurcache.formats.tables.units import named_unit
from heurcache.formats.tuners.base import DAMAGED, FAILED, Run, Tuner, TunerFile


def _read_runs(file: TunerFile) -> Iterator[Run]:
    document = file.parse_json(file.text())
    results, metadata = document.get("results"), document.get("metadata")
    if not isinstance(results, list):
        raise file.error('it has no list of "results"')
    file_unit = metadata.get("timeunit") if isinstance(metadata, dict) else None
    for result in results:
        if not isinstance(result, dict) or not isinstance(result.get("configuration"), dict):
            file.skipped[DAMAGED] += 1
            continue
        time_ms = _time_ms(result, file_unit or "ms", file) if _is_correct(result) else FAILED
        if time_ms is not None:
            yield Run("", {"file": file.name}, result["configuration"], time_ms)


def _is_correct(result: dict[str, Any]) -> bool:
    """Say whether a run worked and gave the right result. A missing verdict counts as good."""
    invalidity = folded(plain(result.get("invalidity", "correct")))
    correctness = plain(result.get("correctness", 1))
    return invalidity == "correct" and correctness == 1


def _time_ms(result: dict[str, Any], unit: object, file: TunerFile) -> float | None:
    """Return the measurement named "time", or else the mean of the runtimes.

    If there is no time that can be read, the result is counted as skipped and `None` is returned.
    """
    value: object = None
    times = result.get("times")
    if isinstance(times, dict) and isinstance(times.get("runtimes"), list):
        value = times["runtimes"] or None
    measurements = result.get("measurements")
    if isinstance(measurements, list):
        for measurement in measurements:
            if isinstance(measurement, dict) and str(measurement.get("name")).lower() == "time":
                value = measurement.get("value")
                if value is None or value == []:
                    value = FAILED
                unit = measurement.get("unit") or unit
    if value is None:
        file.skipped["with no time"] += 1
        return None
    known_unit = named_unit(str(unit))
    if known_unit is None:
        raise file.error(f"its unit of time is {brief(unit)}, not s, ms, us or ns")
    repeats = value if isinstance(value, list) else [value]
    total_ms = 0.0
    for time in repeats:
        if (time_ms := file.time_ms(time, known_unit)) is None:
            return None
        total_ms += time_ms
    return total_ms / len(repeats)


T4 = Tuner(
    name="T4 results",
    signatures=(r'"results"\s*:\s*\[\s*\{', r'"configuration"\s*:'),
    read_runs=_read_runs,
    starts_with="{",
)
