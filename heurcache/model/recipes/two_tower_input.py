"""`miopen-two-tower-1`, for problems: what MIOpen feeds the input encoder of a two-tower set.

The params are the set's `input_params`. Options: `engineered`; `constants`, the params that a raw
set leaves out; `encodings`, the classes of the layouts and the precision; `compute_units`.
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
from heurcache.model.metadata import Side
from heurcache.model.recipes.plain import ConvRecipe

LAYOUT_PARAMS = ("in_layout", "fil_layout", "out_layout")

_LAYOUT_CODES = {"NCHW": 0, "NCDHW": 0, "NHWC": 1, "NDHWC": 1}
# MIOpen's miopenDataType_t. A raw set gets these, whatever its own encodings say.
_TYPE_CODES = {"FP16": 0, "FP32": 1, "INT32": 2, "INT8": 3, "BF16": 5, "FP8": 7, "BF8": 8}
_TENSOR = ("channels", "h", "w")
_COPIED = (
    *("fil_h", "fil_w", "pad_h", "pad_w", "conv_stride_h", "conv_stride_w"),
    *("dilation_h", "dilation_w", "batchsize", "group_count"),
)
_PLAIN_WIDTH = 2 * len(_TENSOR) + len(_COPIED)
_DERIVED_WIDTH = 18


def engineered_input_width(encodings: Mapping[str, Any]) -> int:
    """Return the width of an engineered set's input encoder, given its `encodings.inputs`."""
    return sum(_class_counts(encodings).values()) + _PLAIN_WIDTH + _DERIVED_WIDTH


class TwoTowerInput(ConvRecipe):
    def __init__(self, side: Side) -> None:
        super().__init__(side)
        options = side.options
        self._engineered = bool(options["engineered"])
        constants = set(options["constants"])
        self._active = [i for i, name in enumerate(self.params) if name not in constants]
        known = _numbers(ConvProblem((1, 1, 1, 1), (1, 1, 1, 1)))
        if unknown := [name for name in self.params if name not in {*known, *constants}]:
            raise ModelCorrupt(f"the input param {brief(unknown[0])} is not one that MIOpen has")
        self._compute_units = float(options["compute_units"])
        # For each one-hot, the value that sets each of its places.
        counts = _class_counts(options["encodings"])
        self._classes = {name: np.arange(count, dtype=float) for name, count in counts.items()}
        if self._engineered:
            self._classes["precision"][:] = np.nan
            for name, index in options["encodings"]["precision"].items():
                self._classes["precision"][index] = _TYPE_CODES.get(name, np.nan)
            sizes = [f"{tensor}_{size}" for tensor in ("in", "out") for size in _TENSOR]
            if missing := {*counts, *sizes, *_COPIED, "direction"} - set(self.params):
                raise ModelCorrupt(f"an engineered set needs the input params {sorted(missing)}")

    def rows(self, problems: Sequence[ConvProblem]) -> Floats:
        named = map(_numbers, problems)
        return np.array([[one.get(name, 0) for name in self.params] for one in named], np.float32)

    def features(self, rows: Floats) -> Floats:
        if not self._engineered:
            return rows.take(self._active, axis=1)
        given = dict(zip(self.params, rows.astype(np.float64).T, strict=True))
        hot = [given[name][:, None] == values for name, values in self._classes.items()]
        with np.errstate(all="ignore"):
            numbers = np.stack(_engineer(given, self._compute_units), axis=1)
            return np.concatenate([*hot, numbers], axis=1, dtype=np.float32)

    def facts(self, problem: ConvProblem) -> Facts:
        form = form_of(problem)
        names = dict(zip(LAYOUT_PARAMS, form.layouts, strict=True))
        return _numbers(problem) | problem.facts() | names | {"precision": form.dtypes[1].upper()}


def _class_counts(encodings: Mapping[str, Any]) -> dict[str, int]:
    defaults = dict.fromkeys(LAYOUT_PARAMS, 2) | {"precision": 3}
    return {name: len(encodings.get(name, ())) or count for name, count in defaults.items()}


def _numbers(problem: ConvProblem) -> dict[str, Any]:
    """Return MIOpen's named features. `in_*` is the forward input in every direction."""
    form = form_of(problem)
    numbers = dict(zip(SIZE_FIELDS, sizes_of(problem), strict=True))
    for axis in "dhw":
        stride = numbers.pop(f"stride_{axis}")
        numbers[f"conv_stride_{axis}"] = 1 if numbers[f"out_{axis}"] == 1 else stride
    for name, layout in zip(LAYOUT_PARAMS, form.layouts, strict=True):
        numbers[name] = _LAYOUT_CODES.get(layout, -1)
    return numbers | {
        "batchsize": numbers["batch"],
        "group_count": numbers["groups"],
        "spatial_dim": form.spatial_dim,
        "bias": int(form.bias),
        "precision": _TYPE_CODES[form.dtypes[1].upper()],
        "direction": DIRECTIONS.index(form.direction),
    }


def _engineer(given: Mapping[str, Any], compute_units: float) -> list[Any]:
    """Return the plain and the derived columns. M, N and K are MIOpen's, not the textbook's."""
    forward, backward_data = given["direction"] == 0, given["direction"] == 1
    ci, hi, wi = (np.where(forward, given[f"in_{s}"], given[f"out_{s}"]) for s in _TENSOR)
    co, ho, wo = (np.where(forward, given[f"out_{s}"], given[f"in_{s}"]) for s in _TENSOR)
    batch, groups = given["batchsize"], np.maximum(given["group_count"], 1)
    taps, pixels = given["fil_h"] * given["fil_w"], batch * ho * wo / groups
    m = np.where(backward_data, co / groups, pixels)
    n = np.where(forward, ci / groups, ci * taps)
    k = np.where(forward, co * taps, np.where(backward_data, pixels, co / groups))
    return [
        *(ci, hi, wi, co, ho, wo),
        *(given[name] for name in _COPIED),
        *np.log1p([2 * pixels * co * ci * taps, m, n, k]),
        *(_ratio(m, n), _ratio(m, k), _ratio(n, k)),
        *np.log1p([m * n * k, _ratio(pixels * co, compute_units)]),
        *(_ratio(hi * wi, ho * wo), _ratio(taps, hi * wi), _ratio(ci, co), _ratio(groups, ci)),
        *np.log1p([hi, wi, ci, co, batch]),
    ]


def _ratio(above: Any, below: Any) -> Any:
    return np.where(below == 0, 0, above / below)
