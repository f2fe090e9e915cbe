"""T4, the results format that Kernel Tuner, KTT and BAT share. It names no problem or device."""

from collections.abc import Iterator
from typing import Any

from heurcache._runtime.text import brief
from heurcache.families.table.values import folded, plain
from heurcache.formats.tables.units import MILLISECONDS, named_unit
from heurcache.formats.tuners.base import DAMAGED, FAILED, Run, Tuner, TunerFile, milliseconds

_SOUND = {"invalidity": "correct", "correctness": 1}


def _runs(source: TunerFile) -> Iterator[Run]:
    document = source.json(source.text())
    results, metadata = document.get("results"), document.get("metadata")
    if not isinstance(results, list):
        raise source.error('it has no list of "results"')
    unit = (metadata.get("timeunit") if isinstance(metadata, dict) else None) or "ms"
    for result in results:
        if not isinstance(result, dict) or not isinstance(result.get("configuration"), dict):
            source.skipped[DAMAGED] += 1
            continue
        verdict = [folded(plain(result.get(key, good))) for key, good in _SOUND.items()]
        time = _time(result, unit, source) if verdict == [*_SOUND.values()] else FAILED
        if time is None:
            source.skipped["with no time"] += 1
        else:
            yield Run("", {"file": source.name}, result["configuration"], time)


def _time(result: dict[str, Any], unit: object, source: TunerFile) -> float | None:
    """Take the measurement named time, or else the mean of the repeats."""
    value = None
    match result:
        case {"times": {"runtimes": [_, *_] as value}}:
            pass
    measurements = result.get("measurements")
    for one in measurements if isinstance(measurements, list) else ():
        if isinstance(one, dict) and str(one.get("name")).lower() == "time":
            value, unit = one.get("value") or [FAILED], one.get("unit") or unit
    if value is None:
        return None
    if (known := named_unit(str(unit))) is None:
        raise source.error(f"its unit of time is {brief(unit)}, not s, ms, us or ns")
    repeats = value if isinstance(value, list) else [value]
    return sum(milliseconds(one, MILLISECONDS[known]) for one in repeats) / len(repeats)


T4 = Tuner(
    "T4 results", (r'"results"\s*:\s*\[\s*\{', r'"configuration"\s*:'), _runs, starts_with="{"
)
