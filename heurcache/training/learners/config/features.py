"""What the network sees of a configuration, computed in its graph from the recipe's row."""

from typing import NamedTuple

import numpy as np

from heurcache.model.graph import Floats
from heurcache.model.graph_builder import GraphBuilder
from heurcache.model.recipes.instance import PARAMS
from heurcache.training.learners.config.geometry import columns, runner

_CODES = ("name", "family", "specialization", "scheduler", "dtype")
_MOST_VALUES = 24  # A parameter with more is a quantity, and is cut into this many bands.
_LEAST_SPREAD = 0.25
# Where there are tiles, a name counts for little, so that what is learnt rests on the parameters.
_NAME_GAIN = 0.3


class ConfigFeatures(NamedTuple):
    """Each varying quantity's logarithm, and whether parameters lie in each of some ranges."""

    logged: list[int]
    mean: Floats
    spread: Floats
    tested: list[int]
    low: Floats
    high: Floats
    gain: Floats

    @classmethod
    def fit(cls, rows: Floats) -> "ConfigFeatures":
        """`rows` are the distinct configurations."""
        ranges = [(0, -1.0, -1.0)]  # Never met: a graph needs at least one test.
        logged = []
        for place, name in enumerate(PARAMS):
            values = np.unique(rows[:, place])
            if len(values) > 1 and name not in _CODES:
                logged.append(place)
            if len(values) > _MOST_VALUES and name not in _CODES:
                edges = np.quantile(values, np.linspace(0, 1, _MOST_VALUES + 1) ** 1.5)
                ranges += [(place, *band) for band in zip(edges, edges[2:], strict=False)]
            elif len(values) > 1:
                ranges += [(place, value, value) for value in values]
        logged = logged or [PARAMS.index("tile_m")]
        logs = np.log(np.maximum(rows[:, logged], 1))
        tested, low, high = zip(*ranges, strict=True)
        is_name = np.array(tested) == PARAMS.index("name")
        return cls(
            logged,
            logs.mean(axis=0),
            np.maximum(logs.std(axis=0), _LEAST_SPREAD),
            list(tested),
            np.array(low, np.float32),
            np.array(high, np.float32),
            np.where(is_name & rows[:, PARAMS.index("tile_m")].any(), _NAME_GAIN, 1).astype(
                np.float32
            ),
        )

    def emit(self, graph: GraphBuilder, row: str) -> str:
        node = graph.node
        logs = node("Log", node("Clip", columns(graph, row, self.logged), 1))
        scaled = node("Div", node("Sub", logs, self.mean), self.spread)
        values = columns(graph, row, self.tested)
        bounds = node("GreaterOrEqual", values, self.low), node("LessOrEqual", values, self.high)
        return node("Concat", scaled, node("Where", node("And", *bounds), self.gain, 0), axis=1)

    def __call__(self, rows: Floats) -> Floats:
        return runner(self.emit, len(PARAMS))(rows)
