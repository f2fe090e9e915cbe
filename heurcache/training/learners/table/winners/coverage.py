"""How each tile that ever won would cover a problem: its padding, and its waves of blocks."""

from collections.abc import Mapping

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.training.learners.table.discovery import UNITS, Half, size_params
from heurcache.training.terms import Term

_MOST_TILES = 256
_WAVES = (0.5, 1, 2, 4)


def coverage(row: Term, problem: Half, tiles: Mapping[str, Floats], units: int) -> list[Term]:
    """Return features with a column a tile; none unless both sides name an m and an n.

    `tiles` has each axis's sizes. `units` counts where no column states the compute units.
    """
    places = size_params(problem)
    axes = [axis for axis in "mnk" if axis in places and axis in tiles]
    if axes[:2] != ["m", "n"] or len(tiles["m"]) > _MOST_TILES:
        return []
    sizes = row.at_least(1).at_most(2.0**31)
    ratios = [sizes[places[axis]] / np.maximum(tiles[axis], 1) for axis in axes]
    rows, columns = ratios[0].ceil(), ratios[1].ceil()
    stated = problem.named(UNITS)
    share = rows * columns / (units if stated is None else sizes[stated])
    if "batch" in places:
        share *= sizes[places["batch"]]
    fills = [(ratio / ratio.ceil()).log2() for ratio in ratios]
    return [
        fills[0],
        *(fill * 4 for fill in fills[1:]),
        share.at_most(1).log2(),
        (share.at_least(1) / share.ceil()).log2() * 4,
        rows.log2() / 2,
        *(ratios[0].exceeds(bound) * -1 + 1 for bound in _WAVES[:2]),
        *(share.exceeds(bound) * -1 + 1 for bound in _WAVES),
    ]
