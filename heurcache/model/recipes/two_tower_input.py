"""`miopen-two-tower-1`, for problems: what MIOpen feeds the input encoder of a two-tower set.

There are two generations of set. A "raw" set takes its params as they are. An "engineered" set
takes one-hot categories, some sizes, and features that are derived from the sizes.

The params are the set's `input_params`. The recipe has these options:

- `engineered` says which generation the set is of.
- `constants` lists the params that never varied in training, which a raw set leaves out.
- `encodings` gives the categories of the layouts and of the precision.
- `compute_units` is the count of the GPU that the set was trained on.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache._runtime.text import brief
from heurcache.errors import ModelCorrupt
from heurcache.families.conditions import Facts
from heurcache.families.conv.convolution import SIZE_FIELDS, form_of, sizes_of
from heurcache.families.conv.form import DIRECTIONS
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.metadata import RecipeSpec
from heurcache.model.recipes.plain import ConvRecipe

LAYOUT_PARAMS = ("in_layout", "fil_layout", "out_layout")

_LAYOUT_CODES = {"NCHW": 0, "NCDHW": 0, "NHWC": 1, "NDHWC": 1}
# The values of miopenDataType_t. A raw set is given these, whatever its own encodings say.
_TYPE_CODES = {"FP16": 0, "FP32": 1, "INT32": 2, "INT8": 3, "BF16": 5, "FP8": 7, "BF8": 8}
_FORWARD = DIRECTIONS.index("forward")
_BACKWARD_DATA = DIRECTIONS.index("backward_data")
# How many categories each one-hot has if the set's metadata does not list them.
_DEFAULT_CATEGORY_COUNTS = {"in_layout": 2, "fil_layout": 2, "out_layout": 2, "precision": 3}

# After its one-hots, an engineered set takes the sizes of the two tensors, the copied params, and
# the derived features.
_TENSOR_SIZES = ("channels", "h", "w")
_COPIED_PARAMS = (
    "fil_h",
    "fil_w",
    "pad_h",
    "pad_w",
    "conv_stride_h",
    "conv_stride_w",
    "dilation_h",
    "dilation_w",
    "batchsize",
    "group_count",
)
_PLAIN_WIDTH = 2 * len(_TENSOR_SIZES) + len(_COPIED_PARAMS)
_DERIVED_WIDTH = 18


def engineered_input_width(encodings: Mapping[str, Any]) -> int:
    """Return the width of an engineered set's input encoder, given its `encodings.inputs`."""
    return sum(_category_counts(encodings).values()) + _PLAIN_WIDTH + _DERIVED_WIDTH


class TwoTowerInput(ConvRecipe):
    """Gives a set's input encoder the same numbers that MIOpen gives it."""

    def __init__(self, side: RecipeSpec) -> None:
        super().__init__(side)
        options = side.options
        self._engineered = bool(options["engineered"])
        constants = set(options["constants"])
        self._varying_columns = [i for i, name in enumerate(self.params) if name not in constants]
        supported = set(_miopen_values(ConvProblem((1, 1, 1, 1), (1, 1, 1, 1))))
        for name in self.params:
            if name not in supported and name not in constants:
                raise ModelCorrupt(f"the input param {brief(name)} is not one that MIOpen has")
        self._compute_units = float(options["compute_units"])
        # For each one-hot param, the value that sets each of its columns. NaN never sets one.
        counts = _category_counts(options["encodings"])
        self._one_hot_values = {name: np.arange(counts[name], dtype=float) for name in counts}
        if self._engineered:
            precisions = self._one_hot_values["precision"]
            precisions[:] = np.nan
            for name, column in options["encodings"]["precision"].items():
                precisions[column] = _TYPE_CODES.get(name, np.nan)
            sizes = [f"{tensor}_{size}" for tensor in ("in", "out") for size in _TENSOR_SIZES]
            missing = {*counts, *sizes, *_COPIED_PARAMS, "direction"} - set(self.params)
            if missing:
                raise ModelCorrupt(f"an engineered set needs the input params {sorted(missing)}")

    def rows(self, problems: Sequence[ConvProblem]) -> Floats:
        rows = []
        for problem in problems:
            values = _miopen_values(problem)
            rows.append([values.get(name, 0) for name in self.params])
        return np.array(rows, np.float32)

    def features(self, rows: Floats) -> Floats:
        if not self._engineered:
            return rows.take(self._varying_columns, axis=1)
        columns = dict(zip(self.params, rows.astype(np.float64).T, strict=True))
        one_hots = [
            columns[name][:, None] == values for name, values in self._one_hot_values.items()
        ]
        with np.errstate(all="ignore"):
            numbers = np.stack(_engineered_columns(columns, self._compute_units), axis=1)
            return np.concatenate([*one_hots, numbers], axis=1, dtype=np.float32)

    def facts(self, problem: ConvProblem) -> Facts:
        """Add MIOpen's own names, since the set's domain is stated in them."""
        form = form_of(problem)
        categories = dict(zip(LAYOUT_PARAMS, form.layouts, strict=True))
        categories["precision"] = form.dtypes[1].upper()
        return _miopen_values(problem) | problem.facts() | categories


def _category_counts(encodings: Mapping[str, Any]) -> dict[str, int]:
    return {
        name: len(encodings.get(name, ())) or default
        for name, default in _DEFAULT_CATEGORY_COUNTS.items()
    }


def _miopen_values(problem: ConvProblem) -> dict[str, Any]:
    """Return the problem's values under MIOpen's names. `in_*` is always the forward input."""
    form = form_of(problem)
    values = dict(zip(SIZE_FIELDS, sizes_of(problem), strict=True))
    for axis in "dhw":
        stride = values.pop(f"stride_{axis}")
        values[f"conv_stride_{axis}"] = 1 if values[f"out_{axis}"] == 1 else stride
    for name, layout in zip(LAYOUT_PARAMS, form.layouts, strict=True):
        values[name] = _LAYOUT_CODES.get(layout, -1)
    return values | {
        "batchsize": values["batch"],
        "group_count": values["groups"],
        "spatial_dim": form.spatial_dim,
        "bias": int(form.bias),
        "precision": _TYPE_CODES[form.dtypes[1].upper()],
        "direction": DIRECTIONS.index(form.direction),
    }


def _engineered_columns(columns: Mapping[str, Any], compute_units: float) -> list[Any]:
    """Return the columns of an engineered set that follow its one-hots."""
    is_forward = columns["direction"] == _FORWARD
    is_backward_data = columns["direction"] == _BACKWARD_DATA

    def tensor_sizes(if_forward: str, if_backward: str) -> list[Any]:
        return [
            np.where(is_forward, columns[f"{if_forward}_{size}"], columns[f"{if_backward}_{size}"])
            for size in _TENSOR_SIZES
        ]

    # In both backward directions, MIOpen swaps the input and the output.
    in_channels, in_h, in_w = tensor_sizes("in", "out")
    out_channels, out_h, out_w = tensor_sizes("out", "in")
    batch = columns["batchsize"]
    groups = np.maximum(columns["group_count"], 1)
    taps = columns["fil_h"] * columns["fil_w"]
    pixels = batch * out_h * out_w / groups
    flops = 2 * pixels * out_channels * in_channels * taps

    # These are the sides of the implied GEMM as MIOpen computes them, which is not the usual way.
    m = np.where(is_backward_data, out_channels / groups, pixels)
    n = np.where(is_forward, in_channels / groups, in_channels * taps)
    backward_k = np.where(is_backward_data, pixels, out_channels / groups)
    k = np.where(is_forward, out_channels * taps, backward_k)

    plain = [in_channels, in_h, in_w, out_channels, out_h, out_w]
    plain += [columns[name] for name in _COPIED_PARAMS]
    derived = [
        *np.log1p([flops, m, n, k]),
        _ratio(m, n),
        _ratio(m, k),
        _ratio(n, k),
        *np.log1p([m * n * k, _ratio(pixels * out_channels, compute_units)]),
        _ratio(in_h * in_w, out_h * out_w),
        _ratio(taps, in_h * in_w),
        _ratio(in_channels, out_channels),
        _ratio(groups, in_channels),
        *np.log1p([in_h, in_w, in_channels, out_channels, batch]),
    ]
    return plain + derived


def _ratio(numerator: Any, denominator: Any) -> Any:
    return np.where(denominator == 0, 0, numerator / denominator)
