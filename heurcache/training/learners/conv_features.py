"""The features that a solver model computes, inside its graph, from a convolution's `ROW_FIELDS`.

Training that starts from a stored model recognises its set of terms by their number, and relies on
their order. So a released set of terms never changes.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.families.conv.convolution import ROW_FIELDS, SIZE_FIELDS
from heurcache.families.conv.form import FLAG_FIELDS
from heurcache.onnx_graph.builder import GraphBuilder
from heurcache.training.learners.log_terms import Feature, FieldSum, LogTerms, difference, sum_of
from heurcache.training.terms import Doubles

# A feature that barely varies in training must not be magnified when it does vary later.
_MIN_DEVIATION = 0.25

_OUTPUT = ("out_d", "out_h", "out_w")
_INPUT = ("in_d", "in_h", "in_w")
_FILTER = ("fil_d", "fil_h", "fil_w")
# The logarithm of each of these products of sizes is a feature.
_PRODUCTS = (
    _OUTPUT,
    _INPUT,
    _FILTER,
    ("batch", *_OUTPUT),
    ("batch", *_INPUT),
    ("in_per_group", *_FILTER),
    ("out_per_group", *_FILTER),
    ("batch", "in_channels", *_INPUT),
    ("batch", "out_channels", *_OUTPUT),
    ("out_channels", "in_per_group", *_FILTER),
    ("batch", "out_channels", "in_per_group", *_OUTPUT, *_FILTER),
)
# So is the logarithm of each of these ratios.
_RATIOS = (
    ("in_channels", "out_channels"),
    ("in_h", "out_h"),
    ("in_w", "out_w"),
    ("in_h", "in_w"),
    ("fil_h", "fil_w"),
)
# A feature tells how much padding each of these tiles would add to a size.
_TILES = {
    "in_per_group": (16, 32, 64, 128, 256),
    "out_per_group": (16, 32, 64, 128, 256),
}
# A flag tells whether a size exceeds each of these bounds.
_BOUNDS = {
    "groups": (1,),
    "in_per_group": (1,),
    "batch": (1,),
    "out_h": (1,),
    "stride_w": (1,),
    "dilation_w": (1,),
    "fil_h": (1, 3),
    "fil_w": (1, 3),
    "pad_w": (0,),
}
# A flag tells whether each of these powers of two divides a size.
_DIVISORS = {
    "in_per_group": (2, 4, 8, 16, 32, 64, 128),
    "out_per_group": (2, 4, 8, 16, 32, 64, 128),
    "batch": (2, 4, 8, 16, 32, 64),
    "out_h": (2, 4, 8),
    "out_w": (2, 4, 8),
    "in_h": (2,),
    "in_w": (2,),
    "out_d": (2,),
    "fil_w": (2,),
}

# `_gemm_terms` adds these sides of the implied GEMM, and further tiles, divisors and bounds.
_GEMM_SIDES = {
    "image": ("out_d", "out_h", "out_w"),
    "pixels": ("batch", "out_h", "out_w"),
    "patch": ("in_per_group", "fil_h", "fil_w"),
}
_GEMM_TILES = {"pixels": (64, 256), "image": (32, 128), "out_h": (2, 3), "out_w": (3, 8)}
_GEMM_DIVISORS = {"pixels": (4, 8, 16, 32, 64, 128, 256), "image": (4, 16), "patch": (8, 32, 64)}
_GEMM_BOUNDS = {"in_per_group": (4,), "out_per_group": (4,), "fil_w": (5,)}

# Solvers switch kernels at round sizes, and their times jump there.
_STEP_BOUNDS = {
    "batch": (2, 4, 8, 16, 32, 64, 128, 256),
    "in_per_group": (2, 3, 8, 16, 32, 64),
    "out_per_group": (1, 2, 8, 16, 32, 64),
}


def _conv_terms(
    products: Mapping[str, Sequence[FieldSum]], replaced_sizes: Mapping[str, FieldSum]
) -> LogTerms:
    """Return the terms that all sets share. Each of `replaced_sizes` is read from its sum.

    The first features are the logarithms of `SIZE_FIELDS`, in that order.
    """
    terms = LogTerms(ROW_FIELDS, products)
    sizes = {name: replaced_sizes.get(name, {name: 1}) for name in SIZE_FIELDS}
    logs = {}
    for name, size in sizes.items():
        logs[name] = terms.log(size, plus=1 if name.startswith("pad") else 0)  # Padding may be 0.

    features = terms.features
    features += logs.values()
    features += [terms.flag(name) for name in FLAG_FIELDS]
    features += [sum_of(*(logs[name] for name in product)) for product in _PRODUCTS]
    features += [difference(logs[top], logs[bottom]) for top, bottom in _RATIOS]
    for name, tiles in _TILES.items():
        features += [difference(terms.log_tiles(sizes[name], tile), logs[name]) for tile in tiles]
    for name, bounds in _BOUNDS.items():
        features += [terms.exceeds(sizes[name], bound) for bound in bounds]
    remainders: dict[str, list[Feature]] = {}
    for name, divisors in _DIVISORS.items():
        remainders[name] = [terms.has_remainder(sizes[name], divisor) for divisor in divisors]
        features += remainders[name]
    # Which kernels apply depends on how many factors of two the implied GEMM's longest side has.
    # That side is the batch times the output's sizes, so the sum of their flags counts them.
    longest_side = [flag for name in ("batch", *_OUTPUT) for flag in remainders[name]]
    features.append(sum_of(*longest_side))
    return terms


def _mirrored_terms(products: Mapping[str, Sequence[FieldSum]]) -> LogTerms:
    """Return the common terms, with the two channel counts swapped in a backward-data problem.

    Such a problem is a forward convolution from the outputs to the inputs. With the swap, what the
    network learns about one of the two directions carries over to the other.
    """
    swaps: dict[str, Sequence[FieldSum]] = {}
    replaced_sizes: dict[str, FieldSum] = {}
    for name in ("per_group", "channels"):
        inputs, outputs, swap = f"in_{name}", f"out_{name}", f"swap_{name}"
        # swap = is_backward_data * (outputs - inputs)
        swaps[swap] = [{"is_backward_data": 1}, {outputs: 1, inputs: -1}]
        replaced_sizes[inputs] = {inputs: 1, swap: 1}
        replaced_sizes[outputs] = {outputs: 1, swap: -1}
    return _conv_terms({**swaps, **products}, replaced_sizes)


def _gemm_terms(further_bounds: Mapping[str, Sequence[int]]) -> LogTerms:
    """Return the mirrored terms, and also how the sides of the implied GEMM divide into tiles.

    It takes a large database to learn from these.
    """
    terms = _mirrored_terms(
        {side: [{name: 1} for name in factors] for side, factors in _GEMM_SIDES.items()}
    )
    features = terms.features
    logs = dict(zip(SIZE_FIELDS, features, strict=False))
    for side in ("image", "pixels"):
        logs[side] = sum_of(*(logs[name] for name in _GEMM_SIDES[side]))
    for name, tiles in _GEMM_TILES.items():
        features += [difference(terms.log_tiles(name, tile), logs[name]) for tile in tiles]
    for name, divisors in _GEMM_DIVISORS.items():
        features += [terms.has_remainder(name, divisor) for divisor in divisors]
    for name, bounds in (*_GEMM_BOUNDS.items(), *further_bounds.items()):
        features += [terms.exceeds(name, bound) for bound in bounds]
    return terms


PLAIN_TERMS = _conv_terms({}, {})
MIRRORED_TERMS = _mirrored_terms({})
GEMM_TERMS = _gemm_terms({})
STEPPED_TERMS = _gemm_terms(_STEP_BOUNDS)


class ConvFeatures(NamedTuple):
    """Standardised features of convolutions.

    Training calls this object on rows. `emit` then writes the same features into the model's graph,
    folded into the network's first layer.
    """

    terms: LogTerms
    mean: Doubles
    deviation: Doubles

    @classmethod
    def fit(
        cls, rows: Floats, terms: LogTerms = PLAIN_TERMS, max_deviation: float = math.inf
    ) -> "ConvFeatures":
        """Measure each feature's mean and standard deviation on `rows`."""
        features = terms(rows) @ terms.feature_matrix
        deviation = np.clip(features.std(axis=0), _MIN_DEVIATION, max_deviation)
        return cls(terms, features.mean(axis=0), deviation)

    def __call__(self, rows: Floats) -> Floats:
        """Return the features of each row of `ROW_FIELDS`."""
        features = self.terms(rows) @ self.terms.feature_matrix
        return ((features - self.mean) / self.deviation).astype(np.float32)

    def emit(self, graph: GraphBuilder, row: str, weight: Floats, bias: Floats) -> str:
        """Add nodes for `self(row) @ weight + bias`. Their result is finite for any valid row.

        The folded layer is stored as the constants `first.weight` and `first.bias`.
        """
        scaled_weight = weight / self.deviation[:, None]
        folded_weight = self.terms.feature_matrix @ scaled_weight
        folded_bias = bias - self.mean @ scaled_weight
        return graph.dense(self.terms.emit(graph, row), folded_weight, folded_bias, "first")

    def unfold(self, folded_weight: Floats, folded_bias: Floats) -> tuple[Floats, Floats]:
        """Turn the constants `first.weight` and `first.bias` back into what `emit` takes."""
        weight = np.linalg.pinv(self.terms.feature_matrix / self.deviation) @ folded_weight
        bias = folded_bias + self.mean / self.deviation @ weight
        return weight.astype(np.float32), bias.astype(np.float32)
