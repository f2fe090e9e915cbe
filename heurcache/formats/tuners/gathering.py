"""Knowing each tuner's file by its content, and gathering the runs of many."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from heurcache._runtime.files import label, open_text
from heurcache._runtime.text import brief, some_of
from heurcache.errors import InvalidInput
from heurcache.families.table.values import Value, plain
from heurcache.formats.tables.measurements import LARGEST_NUMBER, LONGEST_TEXT, MAX_SIDE_COLUMNS
from heurcache.formats.tuners.autoheuristic import AUTOHEURISTIC
from heurcache.formats.tuners.base import FAILED, Run, Source, Tuner
from heurcache.formats.tuners.converted import CONVERTED
from heurcache.formats.tuners.cutlass import CUTLASS
from heurcache.formats.tuners.hipblaslt import HIPBLASLT
from heurcache.formats.tuners.inductor import INDUCTOR
from heurcache.formats.tuners.kernel_tuner import KERNEL_TUNER
from heurcache.formats.tuners.t4 import T4
from heurcache.formats.tuners.triton import TRITON, TRITON_LOG
from heurcache.formats.tuners.tunableop import TUNABLEOP

TUNERS = (
    CONVERTED,
    KERNEL_TUNER,
    T4,
    TRITON,
    AUTOHEURISTIC,
    INDUCTOR,
    TUNABLEOP,
    HIPBLASLT,
    CUTLASS,
    TRITON_LOG,
)

MAX_RUNS = 5_000_000

_PIECE_CHARS, _OVERLAP_CHARS = 2**20, 2**15
_MOST_NAMED = 3


class Gathered(NamedTuple):
    """Runs of plain values, with what to tell the user of the files that they came from."""

    runs: list[Run]
    sources: tuple[str, ...]
    kinds: list[str]
    skipped: Counter[str]
    notes: list[str]

    def describe(self) -> str:
        runs = self.runs
        problems = len({(run.kernel, run.device, id(run.problem)) for run in runs})
        failed = sum(run.time_ms == FAILED for run in runs)
        winners = sum(run.winner and run.time_ms != FAILED for run in runs)
        counts = {"problem": problems, "timing": len(runs) - failed - winners, "winner": winners}
        counts["failed or wrong run"] = failed
        text = f"{some_of(self.sources)} ({', '.join(self.kinds)}): "
        text += ", ".join(f"{n} {noun}{'s' * (n != 1)}" for noun, n in counts.items() if n)
        return "\n  ".join([text + _skips(self.skipped), *self.notes])


def tuner_in(text: str, head: str) -> Tuner | None:
    """Return the tuner whose marks are in `text`, a part of a file that starts with `head`."""
    for tuner in TUNERS:
        if head.lstrip().startswith(tuner.opening) and all(re.search(m, text) for m in tuner.marks):
            return tuner
    return None


def tuner_of(path: str) -> Tuner | None:
    """Search a whole file, since a tuner's lines may come late in a long log."""
    found, text = None, ""
    with open_text(path) as stream:
        head = piece = stream.read(_PIECE_CHARS)
        is_text = "\n" in head or len(head) < _PIECE_CHARS or head.startswith("{")
        if "\0" in head[:64] or not is_text:  # Whatever reads it will refuse it at once.
            return None
        while piece and found in (None, TRITON_LOG):  # Another tuner may have times in that log.
            text = text[-_OVERLAP_CHARS:] + piece
            found = tuner_in(text, head) or found
            piece = stream.read(_PIECE_CHARS)
    return found


def gather(paths: Sequence[str], wanted: Iterable[str] = ()) -> Gathered:
    """Read every run. Of their other cells, keep those named in `wanted`, in any letter case."""
    found = Gathered([], (), [], Counter(), [])
    sought = {name.casefold() for name in wanted}
    shared: dict[frozenset[tuple[str, Value]], Mapping[str, Value]] = {}
    sources, barren, notes = [], [], set()

    def tidy(values: Mapping[str, Any]) -> Mapping[str, Value]:
        pairs = ((name, _value(name, value, source)) for name, value in values.items() if name)
        kept = {name: value for name, value in pairs if value is not None}
        if len(kept) > MAX_SIDE_COLUMNS:
            raise source.fault(f"a problem or configuration has over {MAX_SIDE_COLUMNS} values")
        return shared.setdefault(frozenset(kept.items()), kept)

    for source in map(Source, paths, _names(paths)):
        if (tuner := tuner_of(source.path)) is None:
            raise source.fault("it changed while it was being read")
        before = len(found.runs)
        for run in tuner.runs(source):
            cells = {k: v for k, v in run.cells.items() if k.casefold() in sought} if sought else {}
            problem = tidy(run.problem) or tidy({"file": source.name})
            found.runs.append(
                run._replace(problem=problem, config=tidy(run.config), cells=tidy(cells))
            )
            if len(found.runs) > MAX_RUNS:
                raise source.fault(f"it takes the runs past the limit of {MAX_RUNS}")
        if len(found.runs) == before:
            why = f"{label(source.path)} ({tuner.name}) holds no times{_skips(source.skipped)}"
            barren.append(f"{why}. {tuner.remedy}." if tuner.remedy else why)
            continue
        sources.append(label(source.path))
        found.kinds.extend({tuner.name}.difference(found.kinds))
        found.skipped.update(source.skipped)
        notes |= source.notes
    if len(barren) > _MOST_NAMED:
        barren[_MOST_NAMED:] = [f"and {len(barren) - _MOST_NAMED} more files hold none"]
    if not sources:
        raise InvalidInput("\n".join(barren))
    return found._replace(sources=tuple(sources), notes=barren + sorted(notes))


def _names(paths: Sequence[str]) -> list[str]:
    """Name each file by its stem, or by its path where the stems are not all different."""
    stems = [Path(re.sub(r"\.(gz|bz2|xz)$", "", path)).stem for path in paths]
    if len(set(stems)) == len(stems):
        return stems
    top = os.path.commonpath(map(os.path.abspath, paths))
    return [os.path.relpath(path, top) for path in paths]


_plain_text = lru_cache(maxsize=2**12)(plain)


def _value(name: str, given: object, source: Source) -> Value:
    value = _plain_text(given) if type(given) is str else plain(given)
    if isinstance(value, int | float) and abs(value) > LARGEST_NUMBER:
        raise source.fault(f"{brief(name)} is {brief(value)}, beyond the limit of 2^63")
    if len(name) + (len(value) if isinstance(value, str) else 0) > LONGEST_TEXT:
        raise source.fault(f"{brief(name)} is longer than {LONGEST_TEXT} characters")
    return value


def _skips(skipped: Counter[str]) -> str:
    listed = ", ".join(f"{count} {cause}" for cause, count in skipped.most_common() if count)
    return f"; skipped {listed}" if listed else ""
