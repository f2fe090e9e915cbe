"""The layouts that MIOpen infers for a convolution, which may differ from those that were named.

MIOpen goes by the tensors' strides. Where an axis has a size of 1, the same strides fit several
layouts, and MIOpen takes the first layout that fits all three tensors. So a 1x1 filter that is
called NCHW counts as NHWC beside channels-last images.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

from heurcache.families.conv.convolution import Convolution, form_of
from heurcache.families.conv.form import LAYOUTS

_Problem = TypeVar("_Problem", bound=Convolution)

# The layouts for each number of spatial dimensions, in the order in which MIOpen tries them. The
# first one also names the axes in the order in which a shape lists them.
_INFERRED_LAYOUTS = {2: ("NCHW", "NHWC", "CHWN"), 3: ("NCDHW", "NDHWC")}


def with_miopens_layouts(problem: _Problem) -> _Problem:
    """Return the problem with the layouts that MIOpen's key for it has."""
    form = form_of(problem)
    tried = _INFERRED_LAYOUTS[form.spatial_dim]
    is_vectorised = any(layout.endswith("c") for layout in form.layouts)
    if problem.layout == tried[0] or is_vectorised:
        return problem
    shapes = (problem.input_shape, problem.weight_shape, problem.output_shape)
    tensor_strides = list(map(strides_by_axis, shapes, form.layouts))
    for layout in tried:
        if all(_fits(strides, layout) for strides in tensor_strides):
            layouts = [layout] * 3
            break
    else:
        layouts = list(map(_layout_of_tensor, shapes, tensor_strides))
    if tuple(layouts) == form.layouts or not set(layouts) <= set(LAYOUTS[form.spatial_dim]):
        return problem
    return type(problem)(
        problem.input_shape,
        problem.weight_shape,
        problem.stride,
        problem.padding,
        problem.dilation,
        problem.groups,
        dtype=form.dtypes,
        layout=layouts,
        direction=form.direction,
        casts=form.casts,
        tf32=form.tf32,
        bias=form.bias,
    )


def strides_by_axis(shape: Sequence[int], layout: str) -> dict[str, int]:
    """Return a packed tensor's strides by the letters of its axes, in the order of its shape."""
    axis_letters = _INFERRED_LAYOUTS[len(shape) - 2][0]
    sizes = dict(zip(axis_letters, shape, strict=True))
    strides = dict.fromkeys(sizes, 0)
    stride = 1
    for axis in reversed(layout):
        strides[axis] = stride
        stride *= sizes[axis]
    return strides


def _layout_of_tensor(shape: Sequence[int], strides: dict[str, int]) -> str:
    """Order one tensor's axes by falling stride, and those of equal stride by falling size."""
    sizes = dict(zip(strides, shape, strict=True))
    return "".join(sorted(strides, key=lambda axis: (-strides[axis], -sizes[axis])))


def _fits(strides: dict[str, int], layout: str) -> bool:
    return all(strides[outer] >= strides[inner] for outer, inner in pairwise(layout))
