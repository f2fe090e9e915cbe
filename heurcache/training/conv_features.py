"""What a network sees of a convolution, computed in its graph from the raw `ROW_FIELDS`.

Five nodes give every term: `log(max(ceil(row @ A + a) + row @ B, tiny))`. That covers a size's
logarithm, its count of tiles, and whether a power of two divides it. Features are sums of terms
(GEMM sizes, padding waste), so they and their standardisation fold into the first layer for free.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heurcache.conv.form import FLAG_FIELDS
from heurcache.conv.problem import ROW_FIELDS, SIZE_FIELDS
from heurcache.model.graph import Floats
from heurcache.model.onnx_graph import GraphBuilder

Doubles = NDArray[np.float64]

# Stands for zero under the logarithm: so far below any remainder that the term acts as a flag.
_TINY = 2.0**-100
_PER_FLAG = -1 / math.log(_TINY)
# A feature that barely varies in training must not be blown up when it does vary later.
_LEAST_SPREAD = 0.25

_DIVISORS = {
    **dict.fromkeys(("in_per_group", "out_per_group"), (2, 4, 8, 16, 32, 64, 128)),
    "batch": (2, 4, 8, 16, 32, 64),
    **dict.fromkeys(("out_h", "out_w"), (2, 4, 8)),
    **dict.fromkeys(("in_h", "in_w", "out_d", "fil_w"), (2,)),
}
_TILES = dict.fromkeys(("in_per_group", "out_per_group"), (16, 32, 64, 128, 256))
_THRESHOLDS = {
    **dict.fromkeys(("groups", "in_per_group", "batch", "out_h", "stride_w", "dilation_w"), (1,)),
    **dict.fromkeys(("fil_h", "fil_w"), (1, 3)),
    "pad_w": (0,),
}
_OUTPUT, _INPUT, _FILTER = (f"{name}_d {name}_h {name}_w" for name in ("out", "in", "fil"))
_PRODUCTS = (
    *(_OUTPUT, _INPUT, _FILTER, f"batch {_OUTPUT}", f"batch {_INPUT}"),
    *(f"in_per_group {_FILTER}", f"out_per_group {_FILTER}"),
    f"batch in_channels {_INPUT}",
    f"batch out_channels {_OUTPUT}",
    f"out_channels in_per_group {_FILTER}",
    f"batch out_channels in_per_group {_OUTPUT} {_FILTER}",
)


class _Terms:
    """The matrices of the terms, and `mix`, which sums terms into features."""

    def __init__(self) -> None:
        self._inner: list[Doubles] = []
        self._shift: list[float] = []
        self._outer: list[Doubles] = []
        features: list[Mapping[int, float]] = []
        logs = {name: self._add(name, 1, name.startswith("pad")) for name in SIZE_FIELDS}
        features += [{term: 1} for term in logs.values()]
        features += [{self._add(name, 1): _PER_FLAG} for name in FLAG_FIELDS]
        features += [{logs[name]: 1 for name in names.split()} for names in _PRODUCTS]
        features.append({logs["in_channels"]: 1, logs["out_channels"]: -1})
        for axis in "hw":
            features.append({logs[f"in_{axis}"]: 1, logs[f"out_{axis}"]: -1})
        for name in ("in", "fil"):
            features.append({logs[f"{name}_h"]: 1, logs[f"{name}_w"]: -1})
        for name, tiles in _TILES.items():
            features += [{self._add(name, 1 / tile): 1, logs[name]: -1} for tile in tiles]
        for name, bounds in _THRESHOLDS.items():
            features += [{self._add(name, 2**-31, -b * 2**-31): _PER_FLAG} for b in bounds]
        twos = {
            name: {self._add(name, 1 / one, outer=-1 / one): _PER_FLAG for one in divisors}
            for name, divisors in _DIVISORS.items()
        }
        features += [{term: _PER_FLAG} for terms in twos.values() for term in terms]
        # How many twos divide the implied GEMM's longest side decides which kernels apply.
        features.append(twos["batch"] | twos["out_h"] | twos["out_w"] | twos["out_d"])
        self.inner = np.array(self._inner, np.float32).T
        self.shift = np.array(self._shift, np.float32)
        self.outer = np.array(self._outer, np.float32).T
        self.mix = np.zeros((len(self._shift), len(features)))
        for column, feature in enumerate(features):
            self.mix[list(feature), column] = list(feature.values())

    def _add(self, field: str, scale: float, shift: float = 0, outer: float = 0) -> int:
        unit = np.eye(len(ROW_FIELDS))[ROW_FIELDS.index(field)]
        self._inner.append(scale * unit)
        self._shift.append(shift)
        self._outer.append(outer * unit)
        return len(self._shift) - 1

    def __call__(self, rows: Floats) -> Floats:
        counts = np.ceil(rows @ self.inner + self.shift) + rows @ self.outer
        terms: Floats = np.log(np.maximum(counts, np.float32(_TINY)))
        return terms


_TERMS = _Terms()
WIDTH = _TERMS.mix.shape[1]


class ConvFeatures(NamedTuple):
    """Standardised features: call it on rows to train, and `emit` the first layer to serve."""

    mean: Doubles
    spread: Doubles

    @classmethod
    def fit(cls, rows: Floats) -> "ConvFeatures":
        features = _TERMS(rows) @ _TERMS.mix
        return cls(features.mean(axis=0), np.maximum(features.std(axis=0), _LEAST_SPREAD))

    def __call__(self, rows: Floats) -> Floats:
        """Return `WIDTH` features for each row of `ROW_FIELDS`."""
        return ((_TERMS(rows) @ _TERMS.mix - self.mean) / self.spread).astype(np.float32)

    def emit(self, graph: GraphBuilder, row: str, weight: Floats, bias: Floats) -> str:
        """Add nodes for `self(row) @ weight + bias`. Their result is finite for any valid row."""
        whole = graph.node("Ceil", graph.dense(row, _TERMS.inner, _TERMS.shift))
        counts = graph.node("Gemm", row, _TERMS.outer, whole)
        terms = graph.node("Log", graph.node("Clip", counts, _TINY))
        scaled = weight / self.spread[:, None]
        return graph.dense(terms, _TERMS.mix @ scaled, bias - self.mean @ scaled, "first")

    def unfold(self, weight: Floats, bias: Floats) -> tuple[Floats, Floats]:
        """Turn the constants `first.weight` and `first.bias` back into what `emit` takes."""
        scaled = np.linalg.pinv(_TERMS.mix / self.spread) @ weight
        shift = self.mean / self.spread @ scaled
        return scaled.astype(np.float32), (bias + shift).astype(np.float32)
