"""`table-1`: a mapping of numbers, booleans and text, as in a row of a table.

A number is one param. Text is several: a flag for each value and word that training saw, and each
number embedded in it, so that `t32x64_v3` is close to `t32x128_v3`. The graphs derive the rest.
"""

from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache._runtime.sharing import remember
from heurcache._runtime.text import brief, pattern
from heurcache.errors import HeurcacheError, InvalidProblem
from heurcache.families.base import Candidate
from heurcache.families.conditions import Facts
from heurcache.families.table.values import Value, element_bits, folded, meaning, plain
from heurcache.model.metadata import Side
from heurcache.model.recipes.base import ConfigRecipe, InputRecipe, Recipe, Unencodable

RECIPE = "table-1"

_LARGEST = 2**63
_LONGEST_TEXT = 4096
_SHORT_TEXT, _MOST_TEXTS = 256, 32
_WORD = pattern(r"[^\W_]+")
_DIGITS = pattern(r"[0-9]{1,18}")


def parts_of(value: Value) -> Iterator[tuple[str, float]]:
    """Name each part of a text column's value, with its amount.

    `t32x64_v3` has `=t32x64_v3`, the words `~t32x64` and `~v3`, their forms `~t#x#` and `~v#`,
    and the numbers `:t#x#.0`, `:t#x#.1` and `:v#.0`. A repeated form gets `@2`, `@3` and so on.
    """
    meant = meaning(value)
    yield f"={meant}", 1
    if bits := element_bits(value):
        yield ":bits", bits
    forms: Counter[str] = Counter()
    for word in _WORD.findall(str(meant)[:_LONGEST_TEXT].casefold()):
        form = _DIGITS.sub("#", word)
        forms[form] += 1
        repeat = f"@{forms[form]}" if forms[form] > 1 else ""
        yield f"~{form}{repeat}", 1
        if form != word:
            yield f"~{word}{repeat}", 1
            for place, digits in enumerate(_DIGITS.findall(word)):
                yield f":{form}{repeat}.{place}", int(digits)


class Field:
    """One column. `parts` is `None` for numbers; `texts` are the spellings that training saw.

    An `optional` column may be absent or `None`. Among numbers, a second param then says so.
    """

    def __init__(
        self,
        name: str,
        optional: bool = False,
        parts: Sequence[str] | None = None,
        texts: Sequence[Value] = (),
    ) -> None:
        self.name, self.optional = name, optional
        self.lower_name = name.casefold()
        self.places = None if parts is None else {part: i for i, part in enumerate(parts)}
        suffixes = ["", "=None"][: 1 + optional] if parts is None else parts
        self.params = [name + suffix for suffix in suffixes]
        self._spellings = {folded(text): text for text in texts} | {meaning(t): t for t in texts}
        # Text is slow to take apart, and callers keep passing the same few values.
        self._read: dict[str, Value] = {}
        self._rows: dict[str, list[float]] = {}

    def read(self, given: object, error: type[HeurcacheError]) -> Value:
        """Return the value as training spelt it, or raise `error`."""
        if type(given) is int and self.places is None and abs(given) <= _LARGEST:
            return given
        if type(given) is not str or len(given) > _SHORT_TEXT:
            return self._read_anew(given, error)
        if (value := self._read.get(given)) is None:
            value = remember(self._read, given, self._read_anew(given, error), _MOST_TEXTS)
        return value

    def _read_anew(self, given: object, error: type[HeurcacheError]) -> Value:
        value = plain(given)
        if isinstance(value, (int, float)) and abs(value) > _LARGEST:
            raise error(f"{self.name} is {brief(given)}, beyond the limit of 2^63")
        if self.places is not None:
            return self.respelt(value)
        if isinstance(value, (int, float)):
            return value
        if self.optional and meaning(value) is None:
            return None
        raise error(f"{self.name} must be a finite number, not {brief(given)}")

    def respelt(self, value: Value) -> Value:
        return self._spellings.get(meaning(value), self._spellings.get(folded(value), value))

    def row(self, value: Any) -> list[float]:
        if self.places is None:
            return [value or 0, value is None] if self.optional else [value]
        if found := self._rows.get(value):
            return found
        row = [0.0] * len(self.places)
        for part, amount in parts_of(value):
            if part in self.places:
                row[self.places[part]] = amount
        if type(value) is str and len(value) <= _SHORT_TEXT:
            remember(self._rows, value, row, _MOST_TEXTS)
        return row

    def knows(self, value: Value) -> bool:
        """Say whether training saw this text, or any part of it."""
        places = self.places
        if places is None or meaning(value) in self._spellings:
            return True
        return any(part in places for part, _ in parts_of(value))


class _TableRecipe(Recipe):
    def __init__(self, side: Side) -> None:
        super().__init__(side)
        self.fields = [Field(**column) for column in side.options["columns"]]
        self.columns = tuple(field.name for field in self.fields)
        if self.params != tuple(param for field in self.fields for param in field.params):
            raise ValueError("the params are not those of the columns")

    def read(self, given: object, error: type[HeurcacheError]) -> dict[str, Value]:
        """Return the columns' values. A key's case matters only where two would match."""
        if not isinstance(given, (dict, Mapping)):
            raise error(f"expected a mapping with {self._names()}, not {brief(given)}")
        values: dict[str, Value] = {}
        missing = []
        for field in self.fields:
            name = field.name
            if name in given:
                values[name] = field.read(given[name], error)
            elif len(keys := self._alike(field, given)) == 1 or (field.optional and not keys):
                values[name] = field.read(given[keys[0]] if keys else None, error)
            else:
                missing.append(name)
        if missing:
            raise error(f"no value for {', '.join(missing)}; the model reads {self._names()}")
        return values

    def row_of(self, values: Mapping[str, Value]) -> list[float]:
        row: list[float] = []
        for field in self.fields:
            row += field.row(values[field.name])
        return row

    def _alike(self, field: Field, given: Mapping[Any, Any]) -> list[Any]:
        taken = {other.name for other in self.fields}
        return [k for k in given if str(k).casefold() == field.lower_name and k not in taken]

    def _names(self) -> str:
        return ", ".join(field.name for field in self.fields)


class TableInput(_TableRecipe, InputRecipe):
    def accept(self, problem: object) -> dict[str, Value]:
        return self.read(problem, InvalidProblem)

    def rows(self, problems: Sequence[Mapping[str, Value]]) -> Floats:
        return np.array([self.row_of(problem) for problem in problems], np.float32)

    def row(self, problem: Mapping[str, Value]) -> bytes:
        return array("f", self.row_of(problem)).tobytes()

    def facts(self, problem: Any) -> Facts:
        if None not in problem.values():
            return dict(problem)
        return {name: fact_of(value) for name, value in problem.items()}


class TableConfig(_TableRecipe, ConfigRecipe):
    reads_text = False

    def row(self, candidate: Candidate) -> list[float]:
        if isinstance(candidate, str) and len(self.fields) == 1:
            candidate = {self.fields[0].name: candidate}
        values = self.read(candidate, Unencodable)
        for field in self.fields:
            if not field.knows(value := values[field.name]):
                raise Unencodable(f"{field.name} is {brief(value)}, like nothing in training")
        return self.row_of(values)

    def respelt(self, candidate: Candidate) -> Candidate:
        if isinstance(candidate, str) or candidate.keys() != set(self.columns):
            return candidate
        return {field.name: field.respelt(candidate[field.name]) for field in self.fields}


def fact_of(value: Value) -> bool | int | float | str:
    """Return `value` as conditions test it. They cannot name `None`."""
    return "None" if value is None else value
