"""The bits of a convolution's kind.

A problem's kind is one integer. Its low bits are traits of the problem's sizes, and the bits above
them hold the number of its `Form`. Problems of one kind can mostly be run by the same solvers, so
the ranker works out who is eligible once for each kind, and not for each problem.
"""

import math

FILTER_1X1_BIT = 1 << 0
FILTER_3X3_BIT = 1 << 1
STRIDED_BIT = 1 << 2
PADDED_BIT = 1 << 3
DILATED_BIT = 1 << 4
GROUPED_BIT = 1 << 5
DEPTHWISE_BIT = 1 << 6

# Two fields of six bits hold the alignments of a group's input channels and output channels.
_ALIGNMENT_FIELD = 0b111111
_IN_ALIGNMENT_SHIFT = 7
_OUT_ALIGNMENT_SHIFT = 13

# Set if an input or output image holds 2^29 elements or more, which few solvers can index.
HUGE_IMAGE_BIT = 1 << 19

# Set if some size may be near a solver's limit. A problem without this bit is called ordinary:
# - each of its sizes is under 2^16,
# - each of its three tensors has under 2^28 elements,
# - a group's filters and the whole batch's output pixels each number under 2^22, and
# - it has more than 4 input channels and more than 4 output channels.
EXTREME_BIT = 1 << 20

# The form's number starts at this bit.
FORM_SHIFT = 21
_FORM_MASK = -1 << FORM_SHIFT

# The facts that are true or false, each with its bit.
BOOLEAN_TRAITS = {
    "filter_1x1": FILTER_1X1_BIT,
    "filter_3x3": FILTER_3X3_BIT,
    "strided": STRIDED_BIT,
    "padded": PADDED_BIT,
    "dilated": DILATED_BIT,
    "grouped": GROUPED_BIT,
    "depthwise": DEPTHWISE_BIT,
}

# Every fact that a problem's kind determines, with the mask of the bits that hold it.
TRAIT_BITS = {
    **dict.fromkeys(("spatial_dim", "direction", "dtype", "layout", "variant"), _FORM_MASK),
    **BOOLEAN_TRAITS,
    "in_alignment": _ALIGNMENT_FIELD << _IN_ALIGNMENT_SHIFT,
    "out_alignment": _ALIGNMENT_FIELD << _OUT_ALIGNMENT_SHIFT,
}

# The alignment of a number of channels is the largest power of two, up to 32, that divides it.
# These three tables are indexed by `channels % MAX_ALIGNMENT`.
MAX_ALIGNMENT = 32
ALIGNMENTS = [math.gcd(remainder, MAX_ALIGNMENT) for remainder in range(MAX_ALIGNMENT)]
IN_ALIGNMENT_BITS = [alignment << _IN_ALIGNMENT_SHIFT for alignment in ALIGNMENTS]
OUT_ALIGNMENT_BITS = [alignment << _OUT_ALIGNMENT_SHIFT for alignment in ALIGNMENTS]
