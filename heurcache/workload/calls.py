"""Turning a framework's convolution calls into the problems that MIOpen is asked to solve."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from heurcache._runtime.text import counted
from heurcache.errors import InvalidProblem
from heurcache.families.conv.convolution import form_of
from heurcache.families.conv.form import (
    BACKWARD_DATA,
    BACKWARD_WEIGHTS,
    FORWARD,
    TRANSPOSED_DIRECTIONS,
)
from heurcache.families.conv.keys import smallest_input
from heurcache.families.conv.layouts import with_miopens_layouts
from heurcache.families.conv.problem import ConvProblem
from heurcache.workload.pytorch import NHWC_SWITCH, sends_channels_last

_MIOPEN_DTYPES = ("float32", "float16", "bfloat16")
_MAX_REMARKS = 32
_SENT_CHANNELS_FIRST = (
    "on channels-last tensors taken for channels-first, as PyTorch gives them to MIOpen. If your "
    f"job sets {NHWC_SWITCH}=1 or runs PyTorch 2.9 or 2.10, set that variable here."
)


class Call(NamedTuple):
    """One call of a layer, in the terms of PyTorch's `aten::convolution`.

    Where a field has a number for each spatial axis, a single number stands for all of them.
    """

    input_shape: Sequence[int]
    weight_shape: Sequence[int]
    dtype: str
    # Whether the input and the weights are channels-last. If either is, the layer runs that way.
    channels_last: Sequence[bool]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def problem(self, direction: str) -> ConvProblem:
        """Return the problem that MIOpen gets when the layer runs in `direction`.

        Raises `InvalidProblem` if PyTorch would not give the call to MIOpen.
        """
        if self.dtype not in _MIOPEN_DTYPES:
            raise InvalidProblem(f"MIOpen does not run {self.dtype}")
        batch, channels, *sizes = self.input_shape
        filters = list(self.weight_shape[2:])
        spatial_dim = len(sizes)
        if spatial_dim not in (1, 2, 3) or len(filters) != spatial_dim:
            raise InvalidProblem("MIOpen runs 1D, 2D and 3D convolutions")
        stride = _per_axis(self.stride, spatial_dim)
        padding = _per_axis(self.padding, spatial_dim)
        dilation = _per_axis(self.dilation, spatial_dim)
        if self.transposed:
            # MIOpen gets the plain convolution from the layer's output back to its input.
            output_padding = _per_axis(self.output_padding, spatial_dim)
            if any(pad >= step for pad, step in zip(output_padding, stride, strict=True)):
                raise InvalidProblem("MIOpen needs an output padding below the stride")
            smallest = map(smallest_input, sizes, filters, padding, stride, dilation)
            sizes = [size + pad for size, pad in zip(smallest, output_padding, strict=True)]
            channels = self.weight_shape[1] * self.groups
            direction = TRANSPOSED_DIRECTIONS[direction]
        if self.groups > 1 and max(dilation) > 1:
            raise InvalidProblem("PyTorch gives MIOpen no layer that is both grouped and dilated")
        layout = "NHWC" if any(self.channels_last) else "NCHW"
        if spatial_dim == 1:
            # A 1D layer runs as a 2D layer with a height of 1, and never channels-last.
            sizes, filters = [1, *sizes], [1, *filters]
            stride, padding, dilation = [1, *stride], [0, *padding], [1, *dilation]
            layout = "NCHW"
        return ConvProblem(
            (batch, channels, *sizes),
            (*self.weight_shape[:2], *filters),
            stride,
            padding,
            dilation,
            self.groups,
            dtype=self.dtype,
            layout=layout,
            direction=direction,
        )


def _per_axis(numbers: Sequence[int], spatial_dim: int) -> list[int]:
    return list(numbers) * spatial_dim if len(numbers) == 1 else list(numbers)


class Tally:
    """Counts the calls of each problem, and the calls to which each remark applies."""

    def __init__(self) -> None:
        self._counts: Counter[ConvProblem] = Counter()
        self._remarks: Counter[str] = Counter()

    def add(self, call: Call, gradients: Sequence[bool] | None = None) -> None:
        """Count a forward call, or a backward call if `gradients` is given.

        `gradients` says whether the gradients of the input and of the weights are computed.
        """
        if gradients is None:
            directions = [FORWARD]
        else:
            wanted = zip((BACKWARD_DATA, BACKWARD_WEIGHTS), gradients[:2], strict=True)
            directions = [direction for direction, is_wanted in wanted if is_wanted]
        for direction in directions:
            try:
                self._counts[call.problem(direction)] += 1
            except InvalidProblem as error:
                self.remark(f"passed over, since {error}")

    def remark(self, text: str) -> None:
        """Record a remark on one call. The text completes a note such as "3 calls ..."."""
        is_listed = text in self._remarks or len(self._remarks) < _MAX_REMARKS
        self._remarks[text if is_listed else "passed over for other causes"] += 1

    def result(self, source: str) -> tuple[Counter[ConvProblem], list[str]]:
        """Return the number of calls of each problem as MIOpen gets it, and notes on them."""
        counts: Counter[ConvProblem] = Counter()
        remarks = self._remarks.copy()
        keeps_layout = {spatial_dim: sends_channels_last(spatial_dim) for spatial_dim in (2, 3)}
        for problem, calls in self._counts.items():
            sent = (
                problem
                if keeps_layout[problem.spatial_dim]
                else with_changes(problem, layout="NCHW")
            )
            counts[with_miopens_layouts(sent)] += calls
            if sent != problem:
                remarks[_SENT_CHANNELS_FIRST] += calls
        notes = [f"{source}: {counted(count, 'call')} {text}" for text, count in remarks.items()]
        return counts, notes


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Say whether PyTorch treats a tensor as channels-last. It decides by the strides alone."""
    batch_axis, channel_axis = 0, 1
    if len(shape) not in (4, 5) or 0 in shape or not strides[channel_axis]:
        return False
    spatial_axes = range(2, len(shape))
    # From the innermost axis outwards, each stride must step over all the axes inside it.
    inner_extent = 0
    for axis in (channel_axis, *reversed(spatial_axes), batch_axis):
        if strides[axis] < inner_extent:
            return False
        # With one channel and one pixel, the strides fit either layout, and channels-first wins.
        if axis == batch_axis and inner_extent == strides[channel_axis]:
            return False
        inner_extent = strides[axis] * shape[axis]
    return True


def with_changes(
    problem: ConvProblem,
    *,
    batch: int | None = None,
    dtype: str | None = None,
    layout: str | None = None,
) -> ConvProblem:
    """Return the same layer with another batch size, data type or layout."""
    form = form_of(problem)
    return ConvProblem(
        (batch or problem.input_shape[0], *problem.input_shape[1:]),
        problem.weight_shape,
        problem.stride,
        problem.padding,
        problem.dilation,
        problem.groups,
        dtype=dtype or form.dtypes,
        layout=layout or form.layouts,
        direction=form.direction,
        casts=form.casts,
        tf32=form.tf32 and dtype in (None, "fp32"),
        bias=form.bias,
    )
