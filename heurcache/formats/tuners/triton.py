"""Triton's `<kernel>.autotune.json`, and its printed log, which is known only to be refused."""

import os
import re
from collections.abc import Iterator
from typing import Any

from heurcache.families.table.values import element_bits
from heurcache.formats.tuners.base import DAMAGED, Run, Tuner, TunerFile, milliseconds


def _runs(source: TunerFile) -> Iterator[Run]:
    match source.json(source.text()):
        case {"key": list(key), "configs_timings": list(pairs)}:
            problem = _problem(key)
        case _:
            raise source.error('its "key" and "configs_timings" must be lists')
    kernel = os.path.basename(source.path).partition(".")[0]
    for pair in pairs:
        match pair:
            case [{"kwargs": dict(tiles), **launch}, [median, *_] | median]:
                config = {str(k): v for k, v in (tiles | launch).items() if k != "pre_hook"}
                yield Run(kernel, problem, config, milliseconds(median))
            case _:
                source.skipped[DAMAGED] += 1


def _problem(key: list[Any]) -> dict[str, Any]:
    """The key holds the key arguments, which it does not name, and then each tensor's type."""
    count = len(key)
    while count and isinstance(last := key[count - 1], str):
        if not (re.match(r"torch\.", last) or element_bits(last)):
            break
        count -= 1
    problem = {f"key_{place}": value for place, value in enumerate(key[:count])}
    for place, dtype in enumerate(key[count:]):
        if not place or dtype != key[count]:
            problem[f"dtype_{place}" if place else "dtype"] = dtype
    return problem


TRITON = Tuner("Triton autotune cache", (r'"configs_timings"\s*:',), _runs, starts_with="{")
TRITON_LOG = Tuner(
    "Triton printed log",
    (r"Triton autotuning for function |Autotuning kernel \w+ with config ",),
    lambda _: (),
    remedy="Triton prints only candidates and winners. Set TRITON_CACHE_AUTOTUNING=1 and give "
    "its cache folder, or use heurcache.triton.record",
)
