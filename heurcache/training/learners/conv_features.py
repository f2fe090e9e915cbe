"""What a network sees of a convolution, computed in its graph from the raw `ROW_FIELDS`."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.families.conv.convolution import ROW_FIELDS, SIZE_FIELDS
from heurcache.families.conv.form import FLAG_FIELDS
from heurcache.onnx_graph.builder import GraphBuilder
from heurcache.training.learners.log_terms import Doubles, Feature, Sum, Terms, total

# A feature that barely varies in training must not be blown up when it does vary later.
_LEAST_SPREAD = 0.25

_CHANNELS = ("in_per_group", "out_per_group")
_DIVISORS = {
    **dict.fromkeys(_CHANNELS, (2, 4, 8, 16, 32, 64, 128)),
    "batch": (2, 4, 8, 16, 32, 64),
    **dict.fromkeys(("out_h", "out_w"), (2, 4, 8)),
    **dict.fromkeys(("in_h", "in_w", "out_d", "fil_w"), (2,)),
}
_TILES = dict.fromkeys(_CHANNELS, (16, 32, 64, 128, 256))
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


def _conv_terms(products: Mapping[str, Sequence[Sum]], restated: Mapping[str, Sum]) -> Terms:
    """Collect the common features, with the sizes in `restated` read from those sums instead."""
    terms = Terms(ROW_FIELDS, products)
    sizes = {name: restated.get(name, {name: 1}) for name in SIZE_FIELDS}
    logs = {name: terms.log(size, name.startswith("pad")) for name, size in sizes.items()}
    features = terms.features
    features += [*logs.values(), *map(terms.flag, FLAG_FIELDS)]
    features += [total(*(logs[name] for name in names.split())) for names in _PRODUCTS]
    ratios = "in_channels out_channels", "in_h out_h", "in_w out_w", "in_h in_w", "fil_h fil_w"
    features += [total(logs[over], less=[logs[under]]) for over, under in map(str.split, ratios)]
    for name, tiles in _TILES.items():
        features += [total(terms.log_tiles(sizes[name], tile), less=[logs[name]]) for tile in tiles]
    for name, bounds in _THRESHOLDS.items():
        features += [terms.exceeds(sizes[name], bound) for bound in bounds]
    twos: dict[str, list[Feature]] = {
        name: [terms.has_remainder(sizes[name], divisor) for divisor in divisors]
        for name, divisors in _DIVISORS.items()
    }
    features += [feature for group in twos.values() for feature in group]
    # How many twos divide the implied GEMM's longest side decides which kernels apply.
    features.append(total(*twos["batch"], *twos["out_h"], *twos["out_w"], *twos["out_d"]))
    return terms


def _mirrored_terms(products: Mapping[str, Sequence[Sum]]) -> Terms:
    """Swap the channels of a backward-data problem.

    That is a forward convolution from outputs to inputs, so the two directions then share lessons.
    """
    swaps: dict[str, Sequence[Sum]] = {}
    restated: dict[str, Sum] = {}
    for name in ("per_group", "channels"):
        inputs, outputs, swap = f"in_{name}", f"out_{name}", f"swap_{name}"
        swaps[swap] = [{"is_backward_data": 1}, {outputs: 1, inputs: -1}]
        restated |= {inputs: {inputs: 1, swap: 1}, outputs: {outputs: 1, swap: -1}}
    return _conv_terms({**swaps, **products}, restated)


def _gemm_terms(steps: Mapping[str, Sequence[int]]) -> Terms:
    """Add how the implied GEMM's sides divide, which takes a large database to learn from."""
    terms = _mirrored_terms(
        {
            "image": [{"out_d": 1}, {"out_h": 1}, {"out_w": 1}],
            "pixels": [{"batch": 1}, {"out_h": 1}, {"out_w": 1}],
            "patch": [{"in_per_group": 1}, {"fil_h": 1}, {"fil_w": 1}],
        }
    )
    logs = dict(zip(SIZE_FIELDS, terms.features, strict=False))
    logs["image"] = total(logs["out_d"], logs["out_h"], logs["out_w"])
    logs["pixels"] = total(logs["batch"], logs["out_h"], logs["out_w"])
    tilings = {"pixels": (64, 256), "image": (32, 128), "out_h": (2, 3), "out_w": (3, 8)}
    for name, tiles in tilings.items():
        terms.features += [total(terms.log_tiles(name, one), less=[logs[name]]) for one in tiles]
    sides = {"pixels": (4, 8, 16, 32, 64, 128, 256), "image": (4, 16), "patch": (8, 32, 64)}
    for name, divisors in sides.items():
        terms.features += [terms.has_remainder(name, divisor) for divisor in divisors]
    first_steps = {"in_per_group": (4,), "out_per_group": (4,), "fil_w": (5,)}
    for name, bounds in (*first_steps.items(), *steps.items()):
        terms.features += [terms.exceeds(name, bound) for bound in bounds]
    return terms


PLAIN_TERMS = _conv_terms({}, {})
MIRRORED_TERMS = _mirrored_terms({})
GEMM_TERMS = _gemm_terms({})
# Solvers change kernels at round sizes, and their times jump there.
STEPPED_TERMS = _gemm_terms(
    {
        "batch": (2, 4, 8, 16, 32, 64, 128, 256),
        "in_per_group": (2, 3, 8, 16, 32, 64),
        "out_per_group": (1, 2, 8, 16, 32, 64),
    }
)
WIDTH = len(PLAIN_TERMS.features)


class ConvFeatures(NamedTuple):
    """Standardised features: call it on rows to train, and `emit` the first layer to serve."""

    terms: Terms
    mean: Doubles
    spread: Doubles

    @classmethod
    def fit(
        cls, rows: Floats, terms: Terms = PLAIN_TERMS, most_spread: float = math.inf
    ) -> "ConvFeatures":
        features = terms(rows) @ terms.mix
        spread = np.clip(features.std(axis=0), _LEAST_SPREAD, most_spread)
        return cls(terms, features.mean(axis=0), spread)

    def __call__(self, rows: Floats) -> Floats:
        """Return the features of each row of `ROW_FIELDS`."""
        return ((self.terms(rows) @ self.terms.mix - self.mean) / self.spread).astype(np.float32)

    def emit(self, graph: GraphBuilder, row: str, weight: Floats, bias: Floats) -> str:
        """Add nodes for `self(row) @ weight + bias`. Their result is finite for any valid row."""
        scaled = weight / self.spread[:, None]
        folded = self.terms.mix @ scaled, bias - self.mean @ scaled
        return graph.dense(self.terms.emit(graph, row), *folded, "first")

    def unfold(self, weight: Floats, bias: Floats) -> tuple[Floats, Floats]:
        """Turn the constants `first.weight` and `first.bias` back into what `emit` takes."""
        scaled = np.linalg.pinv(self.terms.mix / self.spread) @ weight
        shift = self.mean / self.spread @ scaled
        return scaled.astype(np.float32), (bias + shift).astype(np.float32)
