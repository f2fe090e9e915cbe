"""Giving an ONNX graph's dynamic sizes the values that the user chose."""

import operator
from collections.abc import Mapping
from typing import Any

import onnx

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.conv.sizes import MAX_SIZE


def set_input_sizes(graph: onnx.GraphProto, sizes: Mapping[str, Any]) -> dict[str, int]:
    """Write the given shapes into the graph's inputs, and return the size of each named axis.

    A key of `sizes` is either the name of a dynamic axis, with one number, or the name of an input,
    with its whole shape. Raises `InvalidInput` if an entry does not fit the graph.
    """
    weight_names = {tensor.name for tensor in graph.initializer}
    input_shapes = {
        info.name: info.type.tensor_type.shape
        for info in graph.input
        if info.name not in weight_names
    }
    axis_names = {axis.dim_param for shape in input_shapes.values() for axis in shape.dim} - {""}
    axis_sizes: dict[str, int] = {}
    for name, given in sizes.items():
        if name not in axis_names and name not in input_shapes:
            known = brief([*sorted(axis_names), *input_shapes])
            raise InvalidInput(f"no dynamic size or input is named {brief(name)}; it has {known}")
        numbers = _positive_integers(name, given)
        if name in axis_names and len(numbers) == 1:
            axis_sizes[name] = numbers[0]
            continue
        if name not in input_shapes:
            raise InvalidInput(f"the size {brief(name)} is one number, not {brief(given)}")
        axes = input_shapes[name].dim
        if not axes:  # The file does not even say how many axes the input has.
            for _ in numbers:
                axes.add()
        elif not _fits(axes, numbers):
            declared = describe_shape(axes)
            raise InvalidInput(f"the input {brief(name)} is {declared}, not {brief(given)}")
        for axis, number in zip(axes, numbers, strict=True):
            if axis.dim_param:
                axis_sizes[axis.dim_param] = number
            axis.dim_value = number
    return axis_sizes


def describe_shape(axes: Any) -> str:
    """Describe a declared shape, as in `batch x 3 x 224 x 224`."""
    sizes = (str(axis.dim_value) if axis.dim_value > 0 else axis.dim_param or "?" for axis in axes)
    return " x ".join(sizes) or "of any shape"


def _fits(axes: Any, numbers: list[int]) -> bool:
    """Say whether there is a number for each axis, and each fixed axis keeps its size."""
    return len(axes) == len(numbers) and all(
        axis.dim_value <= 0 or axis.dim_value == number
        for axis, number in zip(axes, numbers, strict=True)
    )


def _positive_integers(name: str, given: Any) -> list[int]:
    values = given if hasattr(given, "__len__") else [given]
    try:
        numbers = [operator.index(value) for value in values]
    except TypeError:
        numbers = []
    if not numbers or not all(1 <= number <= MAX_SIZE for number in numbers):
        raise InvalidInput(f"{brief(name)} must be whole numbers from 1, not {brief(given)}")
    return numbers
