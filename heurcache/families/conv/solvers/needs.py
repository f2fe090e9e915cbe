"""`Need`: one thing that a solver requires of a problem. Here are the needs that solvers share."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import NamedTuple

from heurcache.families.conv.form import BACKWARD_DATA
from heurcache.families.conv.solvers.shape import Conv
from heurcache.families.conv.traits import EXTREME_BIT, HUGE_IMAGE_BIT, TRAIT_BITS

# The bits of a problem's kind that `screen` depends on: all but those of the channels' alignments.
RULE_BITS = reduce(
    or_,
    (bits for fact, bits in TRAIT_BITS.items() if "alignment" not in fact),
    HUGE_IMAGE_BIT | EXTREME_BIT,
)

# A refusal ends in these words if its rule is newer than AMD's databases of 2024, some of whose
# records break the rule.
SINCE_2024 = ", since 2024"


def always(conv: Conv) -> bool:
    return True


def never(conv: Conv) -> bool:
    return False


class Need(NamedTuple):
    """One requirement of a solver."""

    # Completes the refusal "needs ...".
    description: str
    # Says whether a problem meets the requirement.
    is_met: Callable[[Conv], bool]
    # Says whether `is_met` gives the same answer for every problem of this one's kind. If it does,
    # `is_met` runs once for the kind, and not for each pick. The default is always safe.
    is_same_for_kind: Callable[[Conv], bool] = never

    @property
    def refusal(self) -> str:
        return f"needs {self.description}"


def has_no_huge_image(conv: Conv) -> bool:
    return not conv.kind & HUGE_IMAGE_BIT


def is_ordinary(conv: Conv) -> bool:
    """Say whether the problem's kind shows that no size is near a solver's limit."""
    return not conv.kind & EXTREME_BIT


def filter_of(height: int, width: int) -> Need:
    """Require a filter of exactly this size."""
    return Need(f"a {height}x{width} filter", lambda conv: conv.filter == (height, width))


def stride_of(*allowed: int) -> Need:
    """Require one of these strides, the same on both axes."""
    pairs = [(stride, stride) for stride in allowed]
    return Need(
        f"stride {' or '.join(map(str, allowed))}",
        lambda conv: conv.stride in pairs,
        is_same_for_kind=lambda conv: not conv.is_strided,
    )


def whole_tiles(sizes: str, is_met: Callable[[Conv], bool]) -> Need:
    """Require that the named sizes leave no tile of the kernel partly empty."""
    return Need(f"{sizes} to fill whole tiles", is_met)


def _padding_is_inside_filter(conv: Conv) -> bool:
    if conv.direction != BACKWARD_DATA:
        return True
    (pad_h, pad_w), (filter_h, filter_w) = conv.padding, conv.filter
    return pad_h < filter_h and pad_w < filter_w


# The filter sizes that have a bit of their own in a problem's kind.
COMMON_FILTERS = ((1, 1), (3, 3))

ONE_GROUP = Need("one group", lambda conv: conv.groups == 1, always)
UNDILATED = Need("dilation 1", lambda conv: not conv.is_dilated, always)
UNSTRIDED = Need("stride 1", lambda conv: not conv.is_strided, always)
POINTWISE = Need("a 1x1 filter without padding", lambda conv: conv.is_pointwise, always)
FILTER_1X1 = Need("a 1x1 filter", lambda conv: conv.filter_pixels == 1, always)
PADDED_3X3 = Need(
    "a 3x3 filter with padding 1", lambda conv: conv.filter == (3, 3) and conv.padding == (1, 1)
)
PADDING_INSIDE_FILTER = Need(
    "padding smaller than the filter, for backward data",
    _padding_is_inside_filter,
    is_same_for_kind=lambda conv: conv.direction != BACKWARD_DATA or conv.padding == (0, 0),
)
IMAGES_FIT_INT32 = Need(
    "under 2^31 elements in an image",
    lambda conv: conv.max_image_elements < 2**31,
    is_same_for_kind=has_no_huge_image,
)
TENSORS_UNDER_2_GIB = Need(
    "each tensor under 2 GiB",
    lambda conv: conv.element_bytes * conv.max_tensor_elements < 2**31,
    is_same_for_kind=is_ordinary,
)

# MIOpen does not refuse such a problem: every version that runs it returns a wrong gradient. The
# fault is reported in ROCm/rocm-libraries#11805.
CORRECT_GRADIENT = TENSORS_UNDER_2_GIB._replace(
    description="each tensor under 2 GiB, or the gradient comes out wrong"
)
