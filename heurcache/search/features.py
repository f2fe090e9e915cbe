"""Numeric features of the candidates, under which similar configurations lie close together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heurcache.families.table.values import Value, plain
from heurcache.model.recipes.table import parts_of
from heurcache.search.scores import Indexes, Reals
from heurcache.search.surrogate import FeatureGroup

# Features beyond these limits are left out, starting with those of the lowest weight.
_MAX_FEATURES = 192
_MAX_CELLS = 2**26  # The number of features times the number of candidates.
# One parameter gets flags for at most this many of its values, and as many of its words.
_MAX_FLAGS = 24
# At most this many of one parameter's texts are split into words and numbers.
_MAX_TEXTS = 20_000
_MAX_MAGNITUDE = 1e300

# The initial weights suit a space of this many parameters, and are scaled for any other space.
_TYPICAL_PARAMETER_COUNT = 7
_MIN_PARAMETER_COUNT = 4
_LINEAR_WEIGHT = 0.2
# Two values that have different flags are then at a distance of 1.
_VALUE_FLAG = 0.5**0.5
_WORD_FLAG = 0.5

# GPUs favour sizes that are powers of two, so each such size adds this to a candidate's expected
# score. The linear term of the same feature lets the timings overrule that.
_POWER_OF_TWO_BONUS = 0.4
# A parameter whose values are all this small is a count, such as stages, and gets no bonus.
_MAX_SMALL_COUNT = 8

# How `parts_of` marks the numbers and the words of a text.
_NUMBER_PREFIX = ":"
_WORD_PREFIX = "~"


class _Kind(Enum):
    """The kinds of feature. The value is the kind's initial weight in the distance."""

    MAGNITUDE = 0.7
    CATEGORY = 0.6
    POWER_OF_TWO = 0.3
    EXACT_NUMBER = 0.08  # Lets one number be better or worse than both of its neighbours.


class _Feature(NamedTuple):
    """One or more columns that describe a parameter, with a row for each of its values."""

    kind: _Kind
    by_value: Reals


class Parameter(NamedTuple):
    """The distinct values of one parameter, and for each candidate the index of its value."""

    values: Sequence[object]
    codes: NDArray[np.int32]


def describe(
    parameters: Iterable[Parameter], candidate_count: int
) -> tuple[list[FeatureGroup], Reals]:
    """Return the candidates' features, and the score expected of each before any is timed."""
    features = [
        (feature, parameter.codes)
        for parameter in parameters
        if len(parameter.values) > 1
        for feature in _features_of(parameter.values, np.bincount(parameter.codes))
        if np.ptp(feature.by_value, axis=0).any()
    ]
    features.sort(key=lambda pair: -pair[0].kind.value)
    max_columns = min(_MAX_FEATURES, _MAX_CELLS // max(1, candidate_count))
    columns_so_far = np.cumsum([feature.by_value.shape[1] for feature, _ in features])
    features = features[: np.searchsorted(columns_so_far, max_columns, "right")]

    main_count = sum(feature.kind in (_Kind.MAGNITUDE, _Kind.CATEGORY) for feature, _ in features)
    scale = _TYPICAL_PARAMETER_COUNT / max(_MIN_PARAMETER_COUNT, main_count)
    groups = []
    prior_mean = np.zeros(candidate_count)
    for (kind, by_value), codes in features:
        columns = by_value.astype(np.float32)[codes]
        groups.append(FeatureGroup(columns, kind.value * scale, _LINEAR_WEIGHT * scale))
        if kind is _Kind.POWER_OF_TWO:
            prior_mean += _POWER_OF_TWO_BONUS * by_value[codes, 0]
    return groups, prior_mean


def _features_of(given: Sequence[object], counts: Indexes) -> Iterator[_Feature]:
    """Yield the features of one parameter, given its values and how often each occurs."""
    if len(given) == 2:
        yield _Feature(_Kind.CATEGORY, np.array([[0.0], [1.0]]))
        return
    values = list(map(plain, given))
    numbers = np.array(list(map(_number_or_nan, values)))
    is_number = ~np.isnan(numbers)
    has_numbers = is_number.any()

    if magnitude := _magnitude(numbers):
        yield magnitude
    if has_numbers and not is_number.all():
        yield _Feature(_Kind.CATEGORY, is_number[:, None].astype(float))
    if has_numbers and _look_like_sizes(numbers[is_number]):
        # A value that is no size, such as 0 or an absent one, is not held against a candidate.
        mantissas, _ = np.frexp(numbers)
        is_favoured = (mantissas == 0.5) | ~(numbers > 0)
        yield _Feature(_Kind.POWER_OF_TWO, is_favoured[:, None].astype(float))

    commonest = np.argsort(-counts, kind="stable")
    if counts.max() > 1:  # A flag for a value that only one candidate has would teach nothing.
        flags = np.arange(len(values))[:, None] == commonest[:_MAX_FLAGS]
        yield _Feature(_Kind.EXACT_NUMBER if has_numbers else _Kind.CATEGORY, flags * _VALUE_FLAG)
    texts = {
        row: text for row in commonest[:_MAX_TEXTS].tolist() if isinstance(text := values[row], str)
    }
    if len(texts) > 2:
        yield from _features_of_texts(texts, len(values))


def _number_or_nan(value: Value) -> float:
    if isinstance(value, (int, float)) and abs(value) < _MAX_MAGNITUDE:
        return float(value)
    return np.nan


def _look_like_sizes(numbers: Reals) -> bool:
    return bool(numbers.max() > _MAX_SMALL_COUNT and (numbers % 1 == 0).all())


def _magnitude(numbers: Reals) -> _Feature | None:
    """Scale numbers to the range from 0 to 1, or return `None` if they do not differ.

    Sizes matter by their ratios, so the scale is logarithmic. If any number is not positive, only
    their order is used. A NaN is put in the middle.
    """
    is_number = ~np.isnan(numbers)
    distinct, distinct_index = np.unique(numbers[is_number], return_inverse=True)
    if len(distinct) < 2:
        return None
    levels = np.log(distinct) if distinct[0] > 0 else np.arange(len(distinct), dtype=float)
    scaled = np.full(len(numbers), 0.5)
    scaled[is_number] = ((levels - levels[0]) / (np.ptp(levels) or 1))[distinct_index]
    return _Feature(_Kind.MAGNITUDE, scaled[:, None])


def _features_of_texts(texts: Mapping[int, str], row_count: int) -> Iterator[_Feature]:
    """Yield the numbers and the words that names such as `tile_64x128_async` have in common."""
    amounts: dict[str, dict[int, float]] = defaultdict(dict)  # By part, and then by row.
    for row, text in texts.items():
        for part, amount in parts_of(text):
            amounts[part][row] = amount
    shared_parts = [part for part in amounts if len(amounts[part]) > 1]
    shared_parts.sort(key=lambda part: -len(amounts[part]))

    number_parts = [part for part in shared_parts if part.startswith(_NUMBER_PREFIX)]
    for part in number_parts[:_MAX_FLAGS]:
        numbers = np.full(row_count, np.nan)
        numbers[list(amounts[part])] = list(amounts[part].values())
        if magnitude := _magnitude(numbers):
            yield magnitude

    words = [
        part
        for part in shared_parts
        if part.startswith(_WORD_PREFIX) and len(amounts[part]) < row_count
    ][:_MAX_FLAGS]
    flags = np.zeros((row_count, len(words)))
    for column, word in enumerate(words):
        flags[list(amounts[word]), column] = _WORD_FLAG
    yield _Feature(_Kind.CATEGORY, flags)
