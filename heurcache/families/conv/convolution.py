"""`Convolution`: a problem that has been checked, and packed so that it can be ranked quickly."""

import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from heurcache.families.conv.form import FLAG_FIELDS, FORMS_BY_SPELLING, Form, Triple, make_form
from heurcache.families.conv.sizes import (
    BATCH,
    DILATION_AXES,
    FILTER_AXES,
    GROUPS,
    IN_CHANNELS,
    IN_PER_GROUP,
    INPUT_AXES,
    MAX_SIZE,
    OUT_CHANNELS,
    OUTPUT_AXES,
    PADDING_AXES,
    SIZE_FIELDS,
    STRIDE_AXES,
    Sizes,
    derive_sizes,
)
from heurcache.families.conv.traits import ALIGNMENTS, BOOLEAN_TRAITS, MAX_ALIGNMENT, TRAIT_BITS
from heurcache.families.conv.validation import check_shape

__all__ = [
    "MAX_SIZE",
    "ROW_FIELDS",
    "SIZE_FIELDS",
    "TRAIT_BITS",
    "Convolution",
    "conv_rows",
    "form_of",
    "kind_of",
    "named_sizes",
    "recast",
    "row_of",
    "sizes_of",
    "token_of",
]

# The features that the recipe `conv-1` feeds a model. Stored models depend on this order.
ROW_FIELDS = SIZE_FIELDS + FLAG_FIELDS

_pack_sizes = struct.Struct(f"{len(SIZE_FIELDS)}f").pack

# One number for all spatial axes, or one number for each.
_PerAxis = int | Sequence[int]


class Convolution:
    """The base class of `ConvProblem`, with everything except reading and writing text.

    The modules that parse keys and commands construct this class, and `ConvProblem` calls those
    modules. Keeping the two classes apart avoids an import cycle.
    """

    __slots__ = ("_form", "_kind", "_row", "_sizes", "_token")
    _form: Form
    _kind: int  # The bit field that `traits.py` describes.
    _row: bytes  # The values of ROW_FIELDS, as float32.
    _sizes: tuple[int, ...]  # The values of SIZE_FIELDS.
    _token: bytes  # Identifies the problem. It is bytes because bytes cache their hash.

    def __init__(
        self,
        input_shape: Sequence[int],
        weight_shape: Sequence[int],
        stride: _PerAxis = 1,
        padding: _PerAxis = 0,
        dilation: _PerAxis = 1,
        groups: int = 1,
        *,
        dtype: str | Sequence[str] = "fp32",
        layout: str | Sequence[str] | None = None,
        direction: str = "forward",
        casts: Sequence[str | None] | None = None,
        tf32: bool = False,
        bias: bool = False,
    ) -> None:
        # This runs on the launch path, so valid plain integers pass in a few comparisons.
        # Anything else goes to `check_shape`, which converts it or names the fault.
        try:
            derived = derive_sizes(input_shape, weight_shape, stride, padding, dilation, groups)
        except (TypeError, ValueError, ArithmeticError):
            checked = check_shape(input_shape, weight_shape, stride, padding, dilation, groups)
            derived = derive_sizes(*checked)
        spatial_dim, sizes, traits, row_is_exact = derived

        spelling = (spatial_dim, dtype, layout, direction, casts, tf32, bias)
        try:
            form = FORMS_BY_SPELLING[spelling]
        except (KeyError, TypeError):  # The spelling is new, or it holds a list.
            form = None
        # This is outside the handler so that its errors are not chained to the `KeyError`.
        if form is None:
            form = make_form(*spelling)

        self._form = form
        self._sizes = sizes
        self._kind = form.kind | traits
        self._row = row = _pack_sizes(*sizes) + form.flags
        if row_is_exact:
            self._token = row + form.identity
        else:  # Different sizes may have been rounded to the same row.
            self._token = row + form.identity + repr(sizes).encode()

    @property
    def spatial_dim(self) -> int:
        return self._form.spatial_dim

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self._sizes[BATCH], self._sizes[IN_CHANNELS], *self._spatial(INPUT_AXES))

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self._sizes[OUT_CHANNELS], self._sizes[IN_PER_GROUP], *self._spatial(FILTER_AXES))

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self._sizes[BATCH], self._sizes[OUT_CHANNELS], *self._spatial(OUTPUT_AXES))

    @property
    def padding(self) -> tuple[int, ...]:
        return self._spatial(PADDING_AXES)

    @property
    def stride(self) -> tuple[int, ...]:
        return self._spatial(STRIDE_AXES)

    @property
    def dilation(self) -> tuple[int, ...]:
        return self._spatial(DILATION_AXES)

    @property
    def groups(self) -> int:
        return self._sizes[GROUPS]

    @property
    def dtype(self) -> str | Triple:
        """The data type's name, or the names for (input, weight, output) if they differ."""
        return _one_or_three(self._form.dtypes)

    @property
    def layout(self) -> str | Triple:
        """The layout's name, or the names for (input, weight, output) if they differ."""
        return _one_or_three(self._form.layouts)

    @property
    def direction(self) -> str:
        return self._form.direction

    def facts(self) -> dict[str, Any]:
        """Return every named value that errata and a model's rules can test."""
        facts: dict[str, Any] = dict(zip(SIZE_FIELDS, self._sizes, strict=True))
        facts.update(self._form.facts())
        for trait, bit in BOOLEAN_TRAITS.items():
            facts[trait] = bool(self._kind & bit)
        facts["in_alignment"] = ALIGNMENTS[facts["in_per_group"] % MAX_ALIGNMENT]
        facts["out_alignment"] = ALIGNMENTS[facts["out_per_group"] % MAX_ALIGNMENT]
        return facts

    def _spatial(self, axes: slice) -> tuple[int, ...]:
        """Return the sizes in a (depth, height, width) slice, without the depth if this is 2D."""
        return self._sizes[axes][-self._form.spatial_dim :]

    def __eq__(self, other: object) -> bool:
        return self._token == other._token if isinstance(other, Convolution) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._token)


_Subclass = TypeVar("_Subclass", bound=Convolution)

# The rest of the package reads a problem's internals through these functions. They are not
# attributes of the class, so that users do not come to rely on them.
form_of: Callable[[Convolution], Form] = operator.attrgetter("_form")
kind_of: Callable[[Convolution], int] = operator.attrgetter("_kind")
row_of: Callable[[Convolution], bytes] = operator.attrgetter("_row")
sizes_of: Callable[[Convolution], tuple[int, ...]] = operator.attrgetter("_sizes")
token_of: Callable[[Convolution], bytes] = operator.attrgetter("_token")


def named_sizes(problem: Convolution) -> Sizes:
    """Return the problem's sizes by name. `sizes_of` is faster, but gives a plain tuple."""
    return tuple.__new__(Sizes, sizes_of(problem))


def conv_rows(problems: Iterable[Convolution]) -> NDArray[np.float32]:
    """Return a read-only matrix with one row of `ROW_FIELDS` for each problem."""
    packed = b"".join([problem._row for problem in problems])  # noqa: SLF001
    return np.frombuffer(packed, np.float32).reshape(-1, len(ROW_FIELDS))


def recast(convolution: Convolution, subclass: type[_Subclass]) -> _Subclass:
    """Return the same convolution as an instance of `subclass`, without checking it again."""
    copy = object.__new__(subclass)
    for name in Convolution.__slots__:
        setattr(copy, name, getattr(convolution, name))
    return copy


def _one_or_three(triple: Triple) -> str | Triple:
    return triple[0] if triple[0] == triple[1] == triple[2] else triple
