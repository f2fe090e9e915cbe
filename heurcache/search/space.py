"""The candidates of a search: checking them, finding one by its values, and their features."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence, Sized
from itertools import count, islice
from typing import Any

import numpy as np

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.search.features import Parameter, describe
from heurcache.search.scores import Indexes

MAX_CANDIDATES = 500_000
MAX_PARAMETERS = 64

# The value of a parameter in a candidate that lacks it. That is not the same candidate as one
# that has `None` there.
_ABSENT = object()
_UNSEEN_CODE = -1

# A number for each distinct value of one parameter.
_Codebook = dict[Hashable, int]


class Space:
    """A list of candidates, which the rest of the search names by index. It is never changed.

    Equal candidates count as one, for which the first of them stands.
    """

    def __init__(self, candidates: Iterable[Mapping[str, Any]]) -> None:
        self.candidates = _checked_list(candidates)
        size = len(self.candidates)
        names = dict.fromkeys(name for candidate in self.candidates for name in candidate)
        if len(names) > MAX_PARAMETERS:
            raise InvalidInput(f"a search takes {MAX_PARAMETERS} parameters, not {len(names)}")

        # A candidate is identified by its row of codes, which has a code for each parameter.
        self._codebooks: dict[str, _Codebook] = {}
        codes = np.zeros((size, len(names)), np.int32)
        parameters = []
        for column, name in enumerate(names):
            values = [candidate.get(name, _ABSENT) for candidate in self.candidates]
            self._codebooks[name], codes[:, column] = _encode(values)
            distinct = [None if value is _ABSENT else value for value in self._codebooks[name]]
            parameters.append(Parameter(distinct, codes[:, column]))
        self._index_by_codes: dict[bytes, int] = {}
        first_equal = [
            self._index_by_codes.setdefault(row.tobytes(), index) for index, row in enumerate(codes)
        ]
        # For each candidate, the index of the first candidate that equals it.
        self.first_equal: Indexes = np.array(first_equal, np.intp)
        self.is_first = self.first_equal == np.arange(size)
        self.features, self.prior_mean = describe(parameters, size)

    def __len__(self) -> int:
        return len(self.candidates)

    def index(self, candidate: object) -> int | None:
        """Return the index of the first candidate that equals this one, if there is any."""
        if not isinstance(candidate, Mapping) or not candidate.keys() <= self._codebooks.keys():
            return None
        codes = [
            codebook.get(_hashable(candidate.get(name, _ABSENT)), _UNSEEN_CODE)
            for name, codebook in self._codebooks.items()
        ]
        return self._index_by_codes.get(np.array(codes, np.int32).tobytes())


def _checked_list(candidates: Any) -> list[Mapping[str, Any]]:
    if isinstance(candidates, (str, bytes, Mapping)) or not isinstance(candidates, Iterable):
        raise InvalidInput(f"candidates must be a list of mappings, not {brief(candidates)}")
    too_many = f"a search takes at most {MAX_CANDIDATES:,} candidates. Restrict or sample them."
    if isinstance(candidates, Sized) and len(candidates) > MAX_CANDIDATES:
        raise InvalidInput(too_many)
    listed = list(islice(candidates, MAX_CANDIDATES + 1))  # An iterator may never end.
    if len(listed) > MAX_CANDIDATES:
        raise InvalidInput(too_many)
    for index, candidate in enumerate(listed):
        # `dict` is listed first because testing for it is much faster than testing for `Mapping`.
        if not isinstance(candidate, (dict, Mapping)):
            raise InvalidInput(f"candidate {index} must be a mapping, not {brief(candidate)}")
    return listed


def _encode(values: Sequence[Any]) -> tuple[_Codebook, list[int]]:
    """Number the distinct values in the order in which they occur, and return each one's code."""
    codebook: _Codebook = defaultdict(count().__next__)
    try:
        codes = [codebook[value] for value in values]
    except TypeError:  # Values that cannot be hashed are rare, so only they pay for the check.
        codes = [codebook[_hashable(value)] for value in values]
    return dict(codebook), codes


def _hashable(value: Any) -> Any:
    """Return the value itself, or a stand-in for a value such as a list."""
    try:
        hash(value)
    except TypeError:
        return type(value), repr(value)
    return value
