"""Gathering the runs of many tuners' files into one list of plain values."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from heurcache._runtime.files import label
from heurcache._runtime.text import brief, some_of
from heurcache.errors import InvalidInput
from heurcache.families.table.values import Value, plain
from heurcache.formats.tables.columns import MAX_NAMED_COLUMNS, MAX_NUMBER, MAX_TEXT_CHARS
from heurcache.formats.tuners.base import FAILED, UNREADABLE_TIME, Run, Tuner, TunerFile
from heurcache.formats.tuners.detection import detect_tuner

MAX_RUNS = 5_000_000

_MAX_EMPTY_FILES_NAMED = 3


class GatheredRuns(NamedTuple):
    """The runs of several files, and what to tell the user about those files.

    The runs hold only plain values, and equal problems are one object, as are equal configurations.
    `sources` lists the files that held a run. `skipped` counts the entries left out, by cause.
    """

    runs: list[Run]
    sources: tuple[str, ...]
    format_names: list[str]
    skipped: Counter[str]
    notes: list[str]

    def describe(self) -> str:
        """Return a line that counts what was read, followed by a line for each note."""
        failures = sum(run.time_ms == FAILED for run in self.runs)
        winners = sum(run.is_winner and run.time_ms != FAILED for run in self.runs)
        counts = {
            "problem": len({(run.kernel, run.device, id(run.problem)) for run in self.runs}),
            "timing": len(self.runs) - failures - winners,
            "winner": winners,
            "failed or wrong run": failures,
        }
        phrases = [
            f"1 {noun}" if count == 1 else f"{count} {noun}s"
            for noun, count in counts.items()
            if count
        ]
        files = f"{some_of(self.sources)} ({', '.join(self.format_names)})"
        first_line = f"{files}: {', '.join(phrases)}{_describe_skipped(self.skipped)}"
        return "\n  ".join([first_line, *self.notes])


def gather(paths: Sequence[str], extra_columns: Iterable[str] = ()) -> GatheredRuns:
    """Read every run in the files. Raises `InvalidInput` if none of the files holds one.

    Of each run's `extra_cells`, only those named in `extra_columns`, in any letter case, are kept.
    """
    normaliser = _Normaliser(extra_columns)
    runs: list[Run] = []
    sources, format_names, empty_files = [], [], []
    skipped: Counter[str] = Counter()
    notes: set[str] = set()
    for file in map(TunerFile, paths, _distinct_names(paths)):
        tuner = detect_tuner(file.path)
        if tuner is None:
            raise file.error("it changed while it was being read")
        count_before = len(runs)
        for run in tuner.read_runs(file):
            runs.append(normaliser.normalise(run, file))
            if len(runs) > MAX_RUNS:
                raise file.error(f"with this file there are more than {MAX_RUNS:,} runs, the limit")
        if len(runs) == count_before:
            empty_files.append(_describe_empty_file(file, tuner))
            continue
        sources.append(label(file.path))
        if tuner.name not in format_names:
            format_names.append(tuner.name)
        skipped.update(file.skipped)
        notes |= file.notes

    if (unnamed := len(empty_files) - _MAX_EMPTY_FILES_NAMED) > 0:
        empty_files[_MAX_EMPTY_FILES_NAMED:] = [f"and {unnamed} more files hold none"]
    if not sources:
        raise InvalidInput("\n".join(empty_files))
    return GatheredRuns(runs, tuple(sources), format_names, skipped, empty_files + sorted(notes))


class _Normaliser:
    """Turns the values in runs into plain ones, and makes equal mappings one shared object."""

    def __init__(self, extra_columns: Iterable[str]) -> None:
        self._extra_columns = {name.casefold() for name in extra_columns}
        self._shared: dict[frozenset[tuple[str, Value]], Mapping[str, Value]] = {}

    def normalise(self, run: Run, file: TunerFile) -> Run:
        extra_cells = {}
        if self._extra_columns:
            for name, cell in run.extra_cells.items():
                if name.casefold() in self._extra_columns:
                    extra_cells[name] = cell
        # A file that does not describe its problem counts as one problem, named after the file.
        problem = self._plain_mapping(run.problem, file)
        return run._replace(
            problem=problem or self._plain_mapping({"file": file.name}, file),
            config=self._plain_mapping(run.config, file),
            extra_cells=self._plain_mapping(extra_cells, file),
        )

    def _plain_mapping(self, values: Mapping[str, Any], file: TunerFile) -> Mapping[str, Value]:
        """Return the values as plain ones, without those that are missing or have no name."""
        kept = {}
        for name, given in values.items():
            if name and (value := _plain_value(name, given, file)) is not None:
                kept[name] = value
        if len(kept) > MAX_NAMED_COLUMNS:
            raise file.error(f"a problem or configuration has over {MAX_NAMED_COLUMNS} values")
        return self._shared.setdefault(frozenset(kept.items()), kept)


_plain_from_text = lru_cache(maxsize=2**12)(plain)


def _plain_value(name: str, given: object, file: TunerFile) -> Value:
    value = _plain_from_text(given) if type(given) is str else plain(given)
    if isinstance(value, int | float) and abs(value) > MAX_NUMBER:
        raise file.error(f"{brief(name)} is {brief(value)}, beyond the limit of 2^63")
    text_length = len(value) if isinstance(value, str) else 0
    if len(name) + text_length > MAX_TEXT_CHARS:
        raise file.error(f"{brief(name)} is longer than {MAX_TEXT_CHARS} characters")
    return value


def _distinct_names(paths: Sequence[str]) -> list[str]:
    """Name each file by its stem, or by its relative path if the stems are not all different."""
    stems = [Path(re.sub(r"\.(gz|bz2|xz)$", "", path)).stem for path in paths]
    if len(set(stems)) == len(stems):
        return stems
    common_folder = os.path.commonpath(map(os.path.abspath, paths))
    return [os.path.relpath(path, common_folder) for path in paths]


def _describe_empty_file(file: TunerFile, tuner: Tuner) -> str:
    text = f"{label(file.path)} ({tuner.name}) holds no times{_describe_skipped(file.skipped)}"
    if file.skipped[UNREADABLE_TIME]:
        return "\n  ".join([text, *sorted(file.notes)])
    return f"{text}. {tuner.remedy}." if tuner.remedy else text


def _describe_skipped(skipped: Counter[str]) -> str:
    """Return a clause such as "; skipped 2 repeated", or nothing if nothing was skipped."""
    listed = ", ".join(f"{count} {cause}" for cause, count in skipped.most_common() if count)
    return f"; skipped {listed}" if listed else ""
