"""How each tile that ever won would cover a problem: its padding, and its waves of blocks."""

import math
from collections.abc import Mapping

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.training.learners.table.roles import COMPUTE_UNITS, Columns, size_params
from heurcache.training.terms import Term, join

_MAX_TILES = 256
_MAX_SIZE = 2.0**31
# A flag says whether m is at most this many tiles, or the grid at most this many waves.
_ROW_BOUNDS = (0.5, 1)
_WAVE_BOUNDS = (0.5, 1, 2, 4)
# A ramp this steep is an exact step, since no float32 exceeds a bound by less than 2^-24.
_STEP_SLOPE = 2.0**24


class Coverage:
    """`feature_count` features of each tile. There are none unless both sides name an m and an n.

    `tiles` has the tiles' sizes along each axis. `compute_units` is used where no column of the
    problem states them.
    """

    def __init__(self, problem: Columns, tiles: Mapping[str, Floats], compute_units: int) -> None:
        self._size_params = size_params(problem)
        self._units_param = problem.find(COMPUTE_UNITS)
        self._tiles, self._compute_units = tiles, compute_units
        self._axes = [axis for axis in "mnk" if axis in self._size_params and axis in tiles]
        self.tile_count = len(tiles.get("m", ()))
        # The logarithms that `emit` takes, each scaled to about the same spread: the fill of the
        # tiles along each axis, the share of the GPU in use, the fill of the waves, and the rows.
        self._log_scales = [*(1 if axis == "m" else 4 for axis in self._axes), 1, 4, 0.5]
        self.feature_count = 0
        if self._axes[:2] == ["m", "n"] and self.tile_count <= _MAX_TILES:
            self.feature_count = len(self._log_scales) + len(_ROW_BOUNDS) + len(_WAVE_BOUNDS)

    def emit(self, row: Term) -> Term:
        """Return the first feature of every tile, then the second of every tile, and so on."""
        # Starting a node takes longer than running it on so few columns, so like steps share one.
        params, count = self._size_params, self.tile_count
        sizes = row.apply("Clip", 1, _MAX_SIZE)
        extents = sizes[np.repeat([params[axis] for axis in self._axes], count).tolist()]
        ratios = extents / np.maximum(np.concatenate([self._tiles[a] for a in self._axes]), 1)
        tile_counts = ratios.ceil()
        rows, columns, *_ = tile_counts.split([count] * len(self._axes))
        units = self._compute_units if self._units_param is None else sizes[self._units_param]
        waves = rows * columns / units
        if "batch" in params:
            waves *= sizes[params["batch"]]

        wave_fills = waves.at_least(1) / waves.ceil()
        amounts = join([ratios / tile_counts, waves.at_most(1), wave_fills, rows])
        logs = amounts.apply("Log") * (np.repeat(self._log_scales, count) / math.log(2))
        compared = join([ratios.span(0, count)] * len(_ROW_BOUNDS) + [waves] * len(_WAVE_BOUNDS))
        excess = compared - np.repeat([*_ROW_BOUNDS, *_WAVE_BOUNDS], count)
        is_within = excess.apply("HardSigmoid", alpha=-_STEP_SLOPE, beta=1.0)
        return join([logs, is_within])

    def emit_tile_logits(self, row: Term, weights: Term) -> Term:
        """Return each tile's sum of its features times `weights`, which has a column a feature."""
        features = _reshaped(self.emit(row), self.feature_count, self.tile_count)
        products = _reshaped(weights, 1, self.feature_count).apply("MatMul", features)
        return _reshaped(products, self.tile_count)


def _reshaped(term: Term, *row_shape: int) -> Term:
    return term.apply("Reshape", term.graph.integers([-1, *row_shape]))
