"""Candidates as points: which are the same, and features by which like ones lie close."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from enum import Enum
from itertools import count, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.table.values import plain
from heurcache.model.recipes.table import parts_of
from heurcache.search.surrogate import Block, Indexes, Reals

MAX_CANDIDATES = 500_000
MAX_PARAMETERS = 64

# Features past these bounds are left out, the least telling first.
_MOST_FEATURES, _MOST_CELLS = 192, 2**26
_MOST_FLAGS = 24  # For one parameter's values, or its words.
_MOST_TEXTS = 20_000  # Of one parameter, that are taken apart into words and numbers.

_SLOPE = 0.2
# GPUs favour sizes that are powers of two. This head start, in standard deviations of merit,
# has a slope beside it that can undo it.
_POWER_LEAN = 0.4

_ABSENT = object()


class _Kind(Enum):
    """How far apart a feature sets two candidates at first, in a space of seven parameters."""

    SIZE = 0.7
    CHOICE = 0.6
    POWER_OF_TWO = 0.3
    ONE_SIZE = 0.08


class Space:
    """Never changed. Of equal candidates, only the first is `distinct`."""

    def __init__(self, candidates: Iterable[Mapping[str, Any]]) -> None:
        self.candidates = listed = _listed(candidates)
        names = dict.fromkeys(name for one in listed for name in one)
        if len(names) > MAX_PARAMETERS:
            raise InvalidInput(f"a search takes {MAX_PARAMETERS} parameters, not {len(names)}")
        self._books: dict[str, dict[Hashable, int]] = {}
        codes = np.zeros((len(listed), len(names)), np.int32)
        for place, name in enumerate(names):
            book: dict[Hashable, int] = defaultdict(count().__next__)
            values = [one.get(name, _ABSENT) for one in listed]
            try:
                codes[:, place] = [book[value] for value in values]
            except TypeError:
                codes[:, place] = [book[_hashable(value)] for value in values]
            self._books[name] = dict(book)
        self._indexes: dict[bytes, int] = {}
        first = [self._indexes.setdefault(row.tobytes(), i) for i, row in enumerate(codes)]
        self.first_equal: Indexes = np.array(first, np.intp)
        self.distinct = self.first_equal == np.arange(len(listed))
        self.blocks, self.lean = _features(self._books.values(), codes)

    def index(self, candidate: object) -> int | None:
        """Return the place of the first candidate that equals this one."""
        if not isinstance(candidate, Mapping) or not candidate.keys() <= self._books.keys():
            return None
        books = self._books.items()
        codes = [book.get(_hashable(candidate.get(name, _ABSENT)), -1) for name, book in books]
        return self._indexes.get(np.array(codes, np.int32).tobytes())


def _listed(candidates: Any) -> list[Mapping[str, Any]]:
    if isinstance(candidates, (str, bytes, Mapping)) or not isinstance(candidates, Iterable):
        raise InvalidInput(f"candidates must be a list of mappings, not {brief(candidates)}")
    is_too_long = isinstance(candidates, Sized) and len(candidates) > MAX_CANDIDATES
    listed = [] if is_too_long else list(islice(candidates, MAX_CANDIDATES + 1))
    if is_too_long or len(listed) > MAX_CANDIDATES:
        raise InvalidInput(
            f"a search takes at most {MAX_CANDIDATES:,} candidates. Restrict or sample them."
        )
    for place, one in enumerate(listed):
        if not isinstance(one, (dict, Mapping)):
            raise InvalidInput(f"candidate {place} must be a mapping, not {brief(one)}")
    return listed


def _hashable(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return type(value), repr(value)
    return value


def _features(
    books: Iterable[Mapping[Hashable, int]], codes: NDArray[np.int32]
) -> tuple[list[Block], Reals]:
    """Return the features, and how promising each candidate is before anything is known."""
    found = [
        (kind, table, column)
        for book, column in zip(books, codes.T, strict=True)
        if len(book) > 1
        for kind, table in _tables(list(book), np.bincount(column))
        if np.ptp(table, axis=0).any()
    ]
    found.sort(key=lambda one: -one[0].value)
    room = min(_MOST_FEATURES, _MOST_CELLS // max(1, len(codes)))
    widths = np.cumsum([table.shape[1] for _, table, _ in found])
    found = found[: np.searchsorted(widths, room, "right")]
    scale = 7 / max(4, sum(kind in (_Kind.SIZE, _Kind.CHOICE) for kind, _, _ in found))
    blocks = [
        Block(table.astype(np.float32)[column], kind.value * scale, _SLOPE * scale)
        for kind, table, column in found
    ]
    lean = np.zeros(len(codes))
    for kind, table, column in found:
        if kind is _Kind.POWER_OF_TWO:
            lean += _POWER_LEAN * table[column, 0]
    return blocks, lean


def _tables(given: Sequence[Any], counts: Indexes) -> Iterator[tuple[_Kind, Reals]]:
    """Give features of one parameter, each with a row for each of its values."""
    if len(given) == 2:
        yield _Kind.CHOICE, np.array([[0.0], [1.0]])
        return
    values = [None if one is _ABSENT else plain(one) for one in given]
    numbers = np.array([_number(one) for one in values])
    yield from _of_numbers(numbers)
    known = numbers[~np.isnan(numbers)]
    if len(known) and known.max() > 8 and (known % 1 == 0).all():
        is_power = (np.frexp(numbers)[0] == 0.5) | ~(numbers > 0)
        yield _Kind.POWER_OF_TWO, is_power[:, None].astype(float)
    commonest = np.argsort(-counts, kind="stable")
    if counts.max() > 1:
        flags = np.arange(len(values))[:, None] == commonest[:_MOST_FLAGS]
        # Text has no order to go by.
        yield _Kind.ONE_SIZE if len(known) else _Kind.CHOICE, flags * 0.5**0.5
    texts = {i: values[i] for i in commonest[:_MOST_TEXTS].tolist() if isinstance(values[i], str)}
    if len(texts) > 2:
        yield from _of_texts(texts, len(values))


def _number(value: object) -> float:
    return float(value) if isinstance(value, (int, float)) and abs(value) < 1e300 else np.nan


def _of_numbers(numbers: Reals) -> Iterator[tuple[_Kind, Reals]]:
    """Sizes act by their ratios. Where some are not positive, only their order is used."""
    known = ~np.isnan(numbers)
    levels, places = np.unique(numbers[known], return_inverse=True)
    if len(levels) > 1:
        steps = np.log(levels) if levels[0] > 0 else np.arange(len(levels), dtype=float)
        scaled = np.full(len(numbers), 0.5)
        scaled[known] = ((steps - steps[0]) / (np.ptp(steps) or 1))[places]
        yield _Kind.SIZE, scaled[:, None]
    if len(levels) and not known.all():
        yield _Kind.CHOICE, known[:, None].astype(float)


def _of_texts(texts: Mapping[int, Any], size: int) -> Iterator[tuple[_Kind, Reals]]:
    """A name such as `tile_64x128_async` is a configuration in itself."""
    parts: dict[str, dict[int, float]] = defaultdict(dict)
    for row, text in texts.items():
        for part, amount in parts_of(text):
            parts[part][row] = amount
    shared = sorted((p for p in parts if len(parts[p]) > 1), key=lambda p: -len(parts[p]))
    for part in [one for one in shared if one.startswith(":")][:_MOST_FLAGS]:
        numbers = np.full(size, np.nan)
        numbers[list(parts[part])] = list(parts[part].values())
        yield from islice((one for one in _of_numbers(numbers) if one[0] is _Kind.SIZE), 1)
    words = [one for one in shared if one.startswith("~") and len(parts[one]) < size]
    flags = np.zeros((size, min(len(words), _MOST_FLAGS)))
    for column, word in enumerate(words[:_MOST_FLAGS]):
        flags[list(parts[word]), column] = 0.5
    yield _Kind.CHOICE, flags
