"""A framework's convolution calls, as the problems that MIOpen is asked to solve."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from heurcache._runtime.text import counted
from heurcache.errors import InvalidProblem
from heurcache.families.conv.convolution import form_of
from heurcache.families.conv.form import DIRECTIONS
from heurcache.families.conv.keys import smallest_input
from heurcache.families.conv.layouts import with_miopens_layouts
from heurcache.families.conv.problem import ConvProblem
from heurcache.workload.pytorch import NHWC_SWITCH, sends_channels_last

FORWARD, BACKWARD_DATA, BACKWARD_WEIGHTS = DIRECTIONS

# MIOpen gets a transposed layer as the plain convolution from its output back to its input.
_TRANSPOSED = {FORWARD: BACKWARD_DATA, BACKWARD_DATA: FORWARD, BACKWARD_WEIGHTS: BACKWARD_WEIGHTS}
_DTYPES = ("float32", "float16", "bfloat16")
_MOST_NOTES = 32
_SENT_CHANNELS_FIRST = (
    "on channels-last tensors taken for channels-first, as PyTorch gives them to MIOpen. If your "
    f"job sets {NHWC_SWITCH}=1 or runs PyTorch 2.9 or 2.10, set that variable here."
)


class Call(NamedTuple):
    """A layer, in the terms of PyTorch's `aten::convolution`. One number serves every axis."""

    input_shape: Sequence[int]
    weight_shape: Sequence[int]
    dtype: str
    channels_last: Sequence[bool]  # Of the input and of the weights. Either decides.
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def problem(self, direction: str) -> ConvProblem:
        """Return what the layer runs in its own `direction`. Raises `InvalidProblem`."""
        if self.dtype not in _DTYPES:
            raise InvalidProblem(f"MIOpen does not run {self.dtype}")
        batch, channels, *sizes = self.input_shape
        filters = list(self.weight_shape[2:])
        if not 1 <= len(sizes) == len(filters) <= 3:
            raise InvalidProblem("MIOpen runs 1D, 2D and 3D convolutions")
        stride, padding, dilation, extra = (
            list(axes) * (len(sizes) if len(axes) == 1 else 1)
            for axes in (self.stride, self.padding, self.dilation, self.output_padding)
        )
        if self.transposed:
            if any(more >= step for more, step in zip(extra, stride, strict=True)):
                raise InvalidProblem("MIOpen needs an output padding below the stride")
            least = map(smallest_input, sizes, filters, padding, stride, dilation)
            sizes = [size + more for size, more in zip(least, extra, strict=True)]
            channels, direction = self.weight_shape[1] * self.groups, _TRANSPOSED[direction]
        if self.groups > 1 and max(dilation) > 1:
            raise InvalidProblem("PyTorch gives MIOpen no layer that is both grouped and dilated")
        height = [1] * (len(sizes) == 1)  # A 1D layer runs as 2D, and never channels-last.
        return ConvProblem(
            (batch, channels, *height, *sizes),
            (*self.weight_shape[:2], *height, *filters),
            height + stride,
            [0] * len(height) + padding,
            height + dilation,
            self.groups,
            dtype=self.dtype,
            layout="NHWC" if any(self.channels_last) and not height else "NCHW",
            direction=direction,
        )


class Tally:
    """Counts calls, and all that is said about them."""

    def __init__(self) -> None:
        self._counts: Counter[ConvProblem] = Counter()
        self._remarks: Counter[str] = Counter()

    def add(self, call: Call, gradients: Sequence[bool] | None = None) -> None:
        """Count a forward call, or a backward one for these of the (input, weight) gradients."""
        wanted = (True, False, False) if gradients is None else (False, *gradients[:2])
        for direction, asked in zip(DIRECTIONS, wanted, strict=True):
            try:
                if asked:
                    self._counts[call.problem(direction)] += 1
            except InvalidProblem as error:
                self.remark(f"passed over, since {error}")

    def remark(self, text: str) -> None:
        """Say something of one call."""
        listed = text in self._remarks or len(self._remarks) < _MOST_NOTES
        self._remarks[text if listed else "passed over for other causes"] += 1

    def result(self, source: str) -> tuple[Counter[ConvProblem], list[str]]:
        """Return each problem's calls, and the notes on them."""
        counts: Counter[ConvProblem] = Counter()
        remarks = self._remarks.copy()
        keeps_layout = {spatial_dim: sends_channels_last(spatial_dim) for spatial_dim in (2, 3)}
        for problem, calls in self._counts.items():
            sent = problem if keeps_layout[problem.spatial_dim] else changed(problem, layout="NCHW")
            counts[with_miopens_layouts(sent)] += calls
            if sent != problem:
                remarks[_SENT_CHANNELS_FIRST] += calls
        return counts, [
            f"{source}: {counted(count, 'call')} {text}" for text, count in remarks.items()
        ]


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Say whether PyTorch takes a tensor for channels-last. It decides by strides alone."""
    if len(shape) not in (4, 5) or 0 in shape or not strides[1]:
        return False
    extent = 0
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        # With one channel and one pixel, the strides fit either layout.
        if strides[axis] < extent or (axis == 0 and extent == strides[1]):
            return False
        extent = strides[axis] * shape[axis]
    return True


def changed(
    problem: ConvProblem,
    *,
    batch: int | None = None,
    dtype: str | None = None,
    layout: str | None = None,
) -> ConvProblem:
    """Return the same layer with another batch size, type or layout."""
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
