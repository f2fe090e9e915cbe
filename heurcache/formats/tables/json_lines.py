"""Reading JSON Lines as a table, with a row for each object and a column for each key."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.formats.tables.header import (
    MAX_COLUMNS,
    find_column,
    missing_column_error,
    normalise_name,
)

JSON_NULL = "null"  # The text of a cell whose value is null. A cell whose key is absent is empty.

_NumberedObject = tuple[int, dict[str, Any]]

_log = logging.getLogger(__name__)


def read_json_rows(
    lines: Iterable[str], source: str, wanted: Sequence[str] | None, optional: Sequence[str]
) -> tuple[list[str], Iterator[tuple[int, Sequence[str]]]]:
    """Return the columns' names, and each row's line number and cells. See `rows.read_rows`."""
    objects: Iterable[_NumberedObject] = _parse_objects(lines, source)
    if wanted is None:
        objects = list(objects)
        names = list(dict.fromkeys(key for _, row in objects for key in row))
        if len(names) > MAX_COLUMNS:
            raise InvalidInput(f"{source}: it has more than {MAX_COLUMNS} columns")
    else:
        names = [*wanted, *optional]
    return names, _select_cells(objects, names, wanted or (), source)


def is_blank_or_comment(line: str) -> bool:
    """Say whether a line is blank, a comment, or a code fence that was pasted from Markdown."""
    return not line.strip() or line.lstrip().startswith(("#", "//", "```"))


def _select_cells(
    objects: Iterable[_NumberedObject], names: Sequence[str], required: Sequence[str], source: str
) -> Iterator[tuple[int, Sequence[str]]]:
    """Yield each object's cells. At the end, raise if no object had one of the required keys."""
    seen_keys: dict[str, None] = {}
    previous_keys: tuple[str, ...] | None = None
    indexes: list[int | None] = []
    for line_number, row in objects:
        keys = tuple(row)
        if keys != previous_keys:  # Most objects have the same keys as the one before.
            previous_keys = keys
            indexes = [find_column(name, keys, f"{source}, line {line_number}") for name in names]
            seen_keys.update(dict.fromkeys(keys[: MAX_COLUMNS - len(seen_keys)]))
        values = list(row.values())
        yield line_number, ["" if index is None else _as_text(values[index]) for index in indexes]
    seen_names = set(map(normalise_name, seen_keys))
    for name in required:
        if normalise_name(name) not in seen_names:
            raise missing_column_error(name, list(seen_keys), source)


def _parse_objects(lines: Iterable[str], source: str) -> Iterator[_NumberedObject]:
    for line_number, line in enumerate(lines, 1):
        if is_blank_or_comment(line):
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            if line_number > 1 and not line.endswith("\n"):
                _log.warning(
                    "%s, line %d: skipped the last row, which is cut short", source, line_number
                )
                return
            cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
            raise InvalidInput(
                f"{source}, line {line_number}: not one whole JSON object ({cause})"
            ) from None
        if not isinstance(value, dict):
            raise InvalidInput(f"{source}, line {line_number}: {brief(value)} is not a JSON object")
        yield line_number, _flatten(value)


def _flatten(row: dict[str, Any]) -> dict[str, Any]:
    """Lift the members of nested objects to the top level.

    `{"config": {"stages": 2}}` gives the column `stages`, or `config.stages` if that name is taken.
    """
    if dict not in map(type, row.values()):
        return row
    nested = {key: value for key, value in row.items() if type(value) is dict}
    flat = {key: value for key, value in row.items() if key not in nested}
    name_counts = Counter(chain(flat, *nested.values()))
    for key, members in nested.items():
        for name, value in members.items():
            flat[name if name_counts[name] == 1 else f"{key}.{name}"] = value
    return flat


def _as_text(value: object) -> str:
    return JSON_NULL if value is None else str(value)
