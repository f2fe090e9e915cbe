"""How a configuration's tile fits a convolution's implied GEMM, as ONNX nodes.

Training runs these same nodes, so what a model learns from is exactly what it is served.
"""

from collections.abc import Callable, Sequence

import numpy as np

from heurcache.families.conv.convolution import ROW_FIELDS
from heurcache.families.conv.form import FLAG_FIELDS
from heurcache.model.graph import Floats
from heurcache.model.graph_builder import GraphBuilder
from heurcache.model.recipes.instance import PARAMS
from heurcache.model.session import Session

# A problem's sizes are M, N, K, the channels summed over, and groups a compute unit.
SIZES_WIDTH = 5
_TILE_PARAMS = ("tile_m", "tile_n", "tile_k", "split_k", "merged_groups")
TILE_WIDTH = len(_TILE_PARAMS)

_LARGEST = 2.0**36  # Keeps every product of sizes finite.
_BLOCKS_A_UNIT = [1, 2, 4]
_ADDRESSABLE_BYTES = 2.0**31  # Many kernels index with 32 bits.

_OUT, _IN, _FILTER = (f"{name}_d {name}_h {name}_w" for name in ("out", "in", "fil"))
_FORWARD = (f"batch {_OUT}", "out_per_group", f"in_per_group {_FILTER}", "in_per_group")
_DATA = (f"batch {_IN}", "in_per_group", f"out_per_group {_FILTER}", "out_per_group")
_WEIGHTS = ("out_per_group", f"in_per_group {_FILTER}", f"batch {_OUT}", f"batch {_OUT}")
_TENSORS = (f"batch in_channels {_IN}", f"batch out_channels {_OUT}")


def gemm_sizes(graph: GraphBuilder, row: str, compute_units: int) -> str:
    """Turn rows of `ROW_FIELDS` into `SIZES_WIDTH` positive sizes."""
    sizes = _products(graph, row, _FORWARD)
    for flag, products in (("is_backward_data", _DATA), ("is_backward_weights", _WEIGHTS)):
        chosen = graph.node("Greater", _fields(graph, row, flag), 0.5)
        sizes = graph.node("Where", chosen, _products(graph, row, products), sizes)
    share = graph.node("Div", _products(graph, row, ["groups"]), compute_units)
    return graph.node("Concat", sizes, share, axis=1)


def outline(graph: GraphBuilder, row: str, sizes: str) -> str:
    """Describe the GEMM: its sides, its work, which of its operands pass 2 GiB, and its form."""
    logs = graph.node("Log", sizes)
    sums = np.array([[1, 1, 0, 0, 1], [1, 1, 1, 0, 1], [1, 0, 1, 0, 0]]).T
    operand = graph.node("Mul", columns(graph, sizes, [0]), columns(graph, sizes, [2]))
    elements = graph.node("Concat", operand, _products(graph, row, _TENSORS), axis=1)
    width = graph.dense(_fields(graph, row, "is_fp32 is_int8"), [[2], [-1]], [2])
    too_large = graph.node("Greater", graph.node("Mul", elements, width), _ADDRESSABLE_BYTES)
    flags = graph.node("Cast", too_large, to=1)
    form = graph.node("Clip", _fields(graph, row, " ".join(FLAG_FIELDS)), 0, 1)
    return graph.node("Concat", logs, graph.node("MatMul", logs, sums), flags, form, axis=1)


def tile_sizes(graph: GraphBuilder, row: str) -> str:
    """Turn rows of the recipe's `PARAMS` into `TILE_WIDTH` positive sizes."""
    chosen = columns(graph, row, [PARAMS.index(name) for name in _TILE_PARAMS])
    return graph.node("Clip", chosen, 1, 2.0**16)


def fit_features(graph: GraphBuilder, sizes: str, tile: str) -> str:
    """Describe each pair's padding waste, loop length and waves, all of about unit size."""
    node = graph.node
    # M, N, and one split's share of K and of the channels, against the tile's m, n, k and k.
    splits = node("Pow", columns(graph, tile, [3]), [0, 0, 1, 1])
    share = node("Max", node("Floor", node("Div", columns(graph, sizes, range(4)), splits)), 1)
    exact = node("Div", share, columns(graph, tile, [0, 1, 2, 2]))
    counts = node("Ceil", exact)
    waste = node("Log", node("Div", counts, exact))
    ragged = node("Sign", node("Sub", counts, exact))
    factors = (
        columns(graph, counts, [0, 1]),
        columns(graph, sizes, [4]),
        columns(graph, tile, [3]),
    )
    blocks = node("ReduceProd", node("Concat", *factors, axis=1), axes=[1])
    load = node("Clip", node("Div", blocks, columns(graph, tile, [4])), 2.0**-12, 2.0**12)
    rounds = node("Div", load, _BLOCKS_A_UNIT)
    idle = node("Log", node("Div", node("Ceil", rounds), rounds))
    scale = node("Log", node("Concat", load, columns(graph, counts, [1, 2]), axis=1))
    # Small losses decide between good tiles, so they get a steep copy that soon levels off.
    losses = node("Concat", waste, idle, axis=1)
    steep = node("Tanh", node("Mul", losses, 4))
    return node("Concat", losses, steep, ragged, node("Mul", scale, 0.5), axis=1)


def runner(build: Callable[..., str], *widths: int) -> Callable[..., Floats]:
    """Return `build(graph, *inputs)` as a function of matrices of these widths."""
    graph = GraphBuilder()
    inputs = [graph.input(f"input{number}", width) for number, width in enumerate(widths)]
    session = Session(graph.finish([build(graph, *inputs)]), "features")
    return lambda *matrices: session.run(*matrices)[0]


def columns(graph: GraphBuilder, matrix: str, places: Sequence[int]) -> str:
    return graph.node("Gather", matrix, graph.constant(list(places), dtype=np.int64), axis=1)


def _fields(graph: GraphBuilder, row: str, names: str) -> str:
    return columns(graph, row, [ROW_FIELDS.index(name) for name in names.split()])


def _products(graph: GraphBuilder, row: str, products: Sequence[str]) -> str:
    factors = (graph.node("Clip", _fields(graph, row, names), 1) for names in products)
    parts = [graph.node("ReduceProd", one, axes=[1]) for one in factors]
    return graph.node("Clip", graph.node("Concat", *parts, axis=1), 1, _LARGEST)
