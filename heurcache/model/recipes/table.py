"""The recipe `table-1`: a mapping of numbers, booleans and text, as in a row of a table.

A number is one param. Text becomes several params: a flag for each value and each word that
training saw, and each number that is embedded in the text, so that `t32x64_v3` is close to
`t32x128_v3`. The model's graphs derive all further features.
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
from heurcache.model.metadata import RecipeSpec
from heurcache.model.recipes.base import ConfigRecipe, InputRecipe, Recipe, Unencodable

RECIPE = "table-1"

_MAX_MAGNITUDE = 2**63
_MAX_TEXT_CHARS = 4096  # Only this much of a text is split into words.
# Each column remembers how it read this many texts, of up to this length.
_MAX_CACHED_TEXTS = 32
_MAX_CACHED_CHARS = 256

_WORD = pattern(r"[^\W_]+")
_DIGITS = pattern(r"[0-9]{1,18}")


def parts_of(value: Value) -> Iterator[tuple[str, float]]:
    """Yield the name and the amount of each part of a text column's value.

    `t32x64_v3` has the whole value `=t32x64_v3`, the words `~t32x64` and `~v3`, their forms
    `~t#x#` and `~v#`, and the numbers `:t#x#.0`, `:t#x#.1` and `:v#.0`. A form that occurs again
    gets the suffix `@2`, `@3` and so on. The name of an element type also has the number `:bits`.
    """
    canonical = meaning(value)
    yield f"={canonical}", 1
    if bits := element_bits(value):
        yield ":bits", bits
    form_counts: Counter[str] = Counter()
    for word in _WORD.findall(str(canonical)[:_MAX_TEXT_CHARS].casefold()):
        form = _DIGITS.sub("#", word)
        form_counts[form] += 1
        suffix = f"@{form_counts[form]}" if form_counts[form] > 1 else ""
        yield f"~{form}{suffix}", 1
        if form != word:
            yield f"~{word}{suffix}", 1
            for position, digits in enumerate(_DIGITS.findall(word)):
                yield f":{form}{suffix}.{position}", int(digits)


def fact_of(value: Value) -> bool | int | float | str:
    """Return `value` as conditions test it. They cannot hold `None`, so they use its name."""
    return "None" if value is None else value


class Field:
    """One column of a table. The arguments are stored in the model's file.

    `parts` names the parts of a text that are params, and is `None` for a column of numbers.
    `texts` are the spellings that training saw. An `optional` column may be absent or `None`. If
    it holds numbers, a second param then says so.
    """

    def __init__(
        self,
        name: str,
        optional: bool = False,
        parts: Sequence[str] | None = None,
        texts: Sequence[Value] = (),
    ) -> None:
        self.name, self.optional = name, optional
        self.folded_name = name.casefold()
        self.is_numeric = parts is None
        self._part_index = {part: index for index, part in enumerate(parts or ())}
        if parts is not None:
            self.params = [name + part for part in parts]
        elif optional:
            self.params = [name, f"{name}=None"]
        else:
            self.params = [name]
        # A spelling that differs from a text only in letter case yields to an exact match.
        self._spellings = {folded(text): text for text in texts}
        self._spellings |= {meaning(text): text for text in texts}
        # Text is slow to take apart, and callers keep passing the same few values.
        self._cached_values: dict[str, Value] = {}
        self._cached_rows: dict[str, list[float]] = {}

    @property
    def is_amount(self) -> list[bool]:
        """For each param, whether it is a quantity and not a flag."""
        if self.is_numeric:
            return [param == self.name for param in self.params]
        return [param.startswith(f"{self.name}:") for param in self.params]

    def read(self, given: object, error: type[HeurcacheError]) -> Value:
        """Return the value as training spelt it, or raise `error`."""
        if self.is_numeric:  # The commonest cases need no conversion.
            if type(given) is int and abs(given) <= _MAX_MAGNITUDE:
                return given
            if type(given) is bool:
                return given
            if type(given) is float and abs(given) <= _MAX_MAGNITUDE and not given.is_integer():
                return given
        if type(given) is not str or len(given) > _MAX_CACHED_CHARS:
            return self._read_uncached(given, error)
        value = self._cached_values.get(given)
        if value is None:
            value = self._read_uncached(given, error)
            remember(self._cached_values, given, value, _MAX_CACHED_TEXTS)
        return value

    def respelt(self, value: Value) -> Value:
        """Return training's spelling of a value with the same meaning, or else the value itself."""
        return self._spellings.get(meaning(value), self._spellings.get(folded(value), value))

    def row(self, value: Any) -> list[float]:
        """Return the params of a value that `read` returned."""
        if self.is_numeric:
            return [value or 0, value is None] if self.optional else [value]
        if cached := self._cached_rows.get(value):
            return cached
        row = [0.0] * len(self._part_index)
        for part, amount in parts_of(value):
            if part in self._part_index:
                row[self._part_index[part]] = amount
        if type(value) is str and len(value) <= _MAX_CACHED_CHARS:
            remember(self._cached_rows, value, row, _MAX_CACHED_TEXTS)
        return row

    def knows(self, value: Value) -> bool:
        """Say whether the value is a number, or training saw this text or any part of it."""
        if self.is_numeric or meaning(value) in self._spellings:
            return True
        return any(part in self._part_index for part, _ in parts_of(value))

    def _read_uncached(self, given: object, error: type[HeurcacheError]) -> Value:
        value = plain(given)
        if isinstance(value, (int, float)) and abs(value) > _MAX_MAGNITUDE:
            raise error(f"{self.name} is {brief(given)}, beyond the limit of 2^63")
        if not self.is_numeric:
            return self.respelt(value)
        if isinstance(value, (int, float)):
            return value
        if self.optional and meaning(value) is None:
            return None
        raise error(f"{self.name} must be a finite number, not {brief(given)}")


class _TableRecipe(Recipe):
    """What the recipes for problems and for configurations share: a `Field` for each column."""

    def __init__(self, side: RecipeSpec) -> None:
        super().__init__(side)
        self.fields = [Field(**column) for column in side.options["columns"]]
        self.columns = tuple(field.name for field in self.fields)
        if self.params != tuple(param for field in self.fields for param in field.params):
            raise ValueError("the params are not those of the columns")
        self._has_only_numbers = all(f.is_numeric and not f.optional for f in self.fields)

    def read(self, given: object, error: type[HeurcacheError]) -> dict[str, Value]:
        """Return the columns' values. A key's letter case matters only where two keys match."""
        # `dict` is listed first because testing for it is much faster than testing for `Mapping`.
        if not isinstance(given, (dict, Mapping)):
            raise error(f"expected a mapping with {', '.join(self.columns)}, not {brief(given)}")
        values: dict[str, Value] = {}
        missing = []
        for field in self.fields:
            name = field.name
            if name in given:
                values[name] = field.read(given[name], error)
                continue
            keys = self._keys_in_other_case(field, given)
            if len(keys) == 1:
                values[name] = field.read(given[keys[0]], error)
            elif field.optional and not keys:
                values[name] = field.read(None, error)
            else:
                missing.append(name)
        if missing:
            raise error(
                f"no value for {', '.join(missing)}; the model reads {', '.join(self.columns)}"
            )
        return values

    def row_of(self, values: Mapping[str, Any]) -> list[float]:
        """Return the params of the values that `read` returned."""
        if self._has_only_numbers:
            return [values[name] for name in self.columns]
        row: list[float] = []
        for field in self.fields:
            row += field.row(values[field.name])
        return row

    def _keys_in_other_case(self, field: Field, given: Mapping[Any, Any]) -> list[Any]:
        """Return the keys that match a field but for letter case, and name no other field."""
        return [
            key
            for key in given
            if str(key).casefold() == field.folded_name and key not in self.columns
        ]


class TableInput(_TableRecipe, InputRecipe):
    """Reads problems."""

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
    """Reads configurations. If they have only one column, its bare value may be given as text."""

    reads_text = False

    def row(self, candidate: Candidate) -> list[float]:
        if isinstance(candidate, str) and len(self.fields) == 1:
            candidate = {self.fields[0].name: candidate}
        values = self.read(candidate, Unencodable)
        for field in self.fields:
            value = values[field.name]
            if not field.knows(value):
                raise Unencodable(f"{field.name} is {brief(value)}, like nothing in training")
        return self.row_of(values)

    def respelt(self, candidate: Candidate) -> Candidate:
        if isinstance(candidate, str) or candidate.keys() != set(self.columns):
            return candidate
        return {field.name: field.respelt(candidate[field.name]) for field in self.fields}
