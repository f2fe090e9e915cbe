"""Rankings that were computed before, so that repeating a call costs one dictionary look-up."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from heurcache.families.base import Candidate, Packing
from heurcache.ranking.eligibility import Eligibility
from heurcache.ranking.eligibility_cache import EligibilityCache
from heurcache.ranking.ranking import Ranking

# The limits of one memo. Its entries are rankings and callers' lists, and its bytes are estimated.
MAX_ENTRIES = 8192
MAX_BYTES = 16 * 2**20
# A full memo forgets its oldest entries until it is within this share of both limits.
_SHARE_KEPT = 0.75
# A caller's list is made the youngest entry again after this many new rankings of it.
_RANKINGS_PER_RENEWAL = 8

_BYTES_PER_ENTRY = 1000
_BYTES_PER_NAME = 64
_BYTES_PER_FIELD = 100  # For one item of a dict, which may be a problem or a candidate.
_FIELDS_PER_EMPTY_DICT = 4
_BYTES_PER_PLACE = 8  # For one place in the final order.
_BYTES_PER_TIME = 32  # For one predicted time, as a Python float in a list.

# A dict with more fields than this is not worth a key.
_MAX_FIELDS = 64
_IMMUTABLE_TYPES = frozenset([bool, int, float, str, type(None)])


class PassedList:
    """A list of candidates that a caller passed, with what is needed to recognise it again."""

    __slots__ = (
        "contents",
        "eligibility",
        "identities",
        "names",
        "ranking_count",
        "size_bytes",
        "token",
    )

    def __init__(self, names: tuple[Candidate, ...], eligibility: EligibilityCache) -> None:
        # The caller's own objects, which a ranking hands back. While they are held here, no other
        # object can get the same `id`.
        self.names = names
        self.identities = tuple(map(id, names))
        # A copy, which tells later whether the caller has changed a mapping in place.
        self.contents = tuple(name if isinstance(name, str) else dict(name) for name in names)
        self.eligibility = eligibility
        # It stands for the list in its rankings' keys, so that they do not keep the copy alive.
        self.token = object()
        self.ranking_count = 0
        if isinstance(names[0], str):
            bytes_each = _BYTES_PER_NAME
        else:
            bytes_each = _BYTES_PER_FIELD * (_FIELDS_PER_EMPTY_DICT + len(names[0]))
        self.size_bytes = _BYTES_PER_ENTRY + bytes_each * len(names)


class Memo:
    """One ranker's rankings and callers' lists. When it is full, it forgets the oldest quarter.

    Threads share it without a lock, so that a hit never waits and a fork cannot inherit a held
    lock. That is safe, with or without the GIL, for these reasons:

    - Each access is one operation on a dict, and only a copy of a dict is iterated over.
    - `_values` is written before `_sizes` and deleted after it. However threads interleave, a
      value therefore ends up with a size, through which it is evicted.
    - `_total_bytes` can lose an update in a race, but each eviction counts it afresh.
    - A lost update of a list's `ranking_count` only shifts when the list is next stored.

    Nothing in the memo refers to the ranker, so dropping a ranker frees all of it at once.
    """

    def __init__(self, packing: Packing | None) -> None:
        self._packed_type = packing.type if packing else None
        self._token_of: Callable[[Any], Hashable] = packing.token if packing else id
        self._values: dict[Hashable, Any] = {}
        self._sizes: dict[Hashable, int] = {}  # The oldest entry comes first.
        self._total_bytes = 0
        # Returns the ranking that was remembered under a key, or `None`.
        self.get: Callable[[Hashable], Ranking | None] = self._values.get

    def __len__(self) -> int:
        return len(self._values)

    def key(self, problem: Any, passed: PassedList | None, max_workspace: float | None) -> Hashable:
        """Return the key of a call, or `None` if its problem could change without our noticing."""
        key: Hashable
        if type(problem) is self._packed_type:
            token_of = self._token_of
            key = token_of(problem)
        elif (key := _key_of_dict(problem)) is None:
            return None
        if passed is not None:
            return key, passed.token, max_workspace
        return key if max_workspace is None else (key, None, max_workspace)

    def find_list(self, names: tuple[Candidate, ...]) -> PassedList | None:
        """Return the list that has these very objects, unless one of them has been changed."""
        passed: PassedList | None = self._values.get(tuple(map(id, names)))
        try:
            return passed if passed is not None and passed.contents == names else None
        except (RuntimeError, ValueError):  # A value was changed to an array or a tensor.
            return None

    def remember(
        self, key: Hashable, ranking: Ranking, size_bytes: int, passed: PassedList | None
    ) -> None:
        """Store a ranking, unless its key is `None`, and the list that it was made for."""
        if passed is not None:
            # A list that is still in use is stored again from time to time, as the youngest entry.
            # Otherwise it would be evicted before its rankings, which could then not be found.
            is_due = passed.ranking_count % _RANKINGS_PER_RENEWAL == 0
            if is_due and not self._store(passed.identities, passed, passed.size_bytes):
                return
            passed.ranking_count += 1
        if key is not None:
            self._store(key, ranking, size_bytes)

    def _store(self, key: Hashable, value: object, size_bytes: int) -> bool:
        """Store a value as the youngest entry. Return `False` if it is too large to keep."""
        if 2 * size_bytes > MAX_BYTES:
            return False
        replaced_bytes = self._sizes.pop(key, 0)
        self._values[key] = value
        self._sizes[key] = size_bytes
        self._total_bytes += size_bytes - replaced_bytes
        if self._total_bytes > MAX_BYTES or len(self._sizes) > MAX_ENTRIES:
            self._evict_oldest()
        return True

    def _evict_oldest(self) -> None:
        sizes = self._sizes.copy()
        total_bytes, count = sum(sizes.values()), len(sizes)
        bytes_kept, count_kept = int(_SHARE_KEPT * MAX_BYTES), int(_SHARE_KEPT * MAX_ENTRIES)
        for key, size_bytes in sizes.items():
            if total_bytes <= bytes_kept and count <= count_kept:
                break
            self._sizes.pop(key, None)
            self._values.pop(key, None)
            total_bytes -= size_bytes
            count -= 1
        self._total_bytes = total_bytes


def ranking_bytes(problem: Any, eligibility: Eligibility, values: bytes) -> int:
    """Estimate the memory that a ranking and its key take once all its details have been read."""
    bytes_per_place = _BYTES_PER_PLACE
    if eligibility.candidates.network.has_times:
        bytes_per_place += _BYTES_PER_TIME
    # The values are held twice: as the model gave them, and as the final order changed them.
    size_bytes = _BYTES_PER_ENTRY + 2 * len(values) + bytes_per_place * len(eligibility.shown)
    if isinstance(problem, dict):
        size_bytes += _BYTES_PER_FIELD * len(problem)
    return size_bytes


def _key_of_dict(problem: object) -> Hashable:
    """Return a key for a dict whose values cannot change, or else `None`."""
    if type(problem) is not dict or len(problem) > _MAX_FIELDS:
        return None
    fields = problem.copy()  # Another thread may be changing the original.
    types = tuple(map(type, fields.values()))
    if not (_IMMUTABLE_TYPES.issuperset(types) or all(map(_is_immutable, types))):
        return None
    # The types are part of the key because 1, 1.0 and True are equal.
    return tuple(fields), tuple(fields.values()), types


def _is_immutable(value_type: type) -> bool:
    """Accept plain values, numpy's numbers, and the element types of torch, Triton and numpy."""
    return (
        value_type in _IMMUTABLE_TYPES
        or value_type is type
        or value_type.__name__ == "dtype"
        or issubclass(value_type, (np.dtype, np.number))
    )
