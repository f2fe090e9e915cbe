"""What a table's columns stand for, judged by their names: sizes, tiles, stages and so on."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.arrays import Floats
from heurcache.model.metadata import RecipeSpec
from heurcache.training.learners.table import columns
from heurcache.training.learners.table.tiling import Cut

Doubles = NDArray[np.float64]

# Patterns for `Columns.find`.
STAGES = "(num|n|pipeline)?stages?"
WARPS = "(num|n)?warps?"
COMPUTE_UNITS = "(num|n)?(cu|sm|computeunit)s?(num|count)?"
SPLIT_K = "splitk(slices|factor)?|ksplits?|(num)?splits"
ELEMENT_BITS = ".+bits"
_BATCH = "b|l|batch(es|count)?"

# Words that may stand before or after a name without changing what it means.
_CONFIG_WORDS = "config|cfg"
_SIZE_WORDS = "size|dim|len|problem|shape"
_TILE_WORDS = "block|tile|blk|cta|threadblock|tb|size|shape|macro|per|config|cfg"

# The param for one of the numbers in a tile that is given as text, such as 128x64x32 or 128,64.
_NUMBER_IN_TILE = r"tile.*:(#x#(x#)?\.\d|#(@[23])?\.0)$"


class Columns(NamedTuple):
    """The params of a table's problems or of its configurations, with some rows of them."""

    params: Sequence[str]
    amounts: Sequence[int]  # The indexes of the params that are quantities, and not flags.
    rows: Floats

    @classmethod
    def of(cls, side: RecipeSpec, rows: Floats | None = None) -> "Columns":
        """Return the columns of a recipe. Questions about names need no `rows`."""
        if rows is None:
            rows = np.zeros((0, len(side.params)), np.float32)
        return cls(side.params, columns.amounts(side), rows)

    def find(self, pattern: str, fillers: str = _CONFIG_WORDS) -> int | None:
        """Find the first quantity whose name, without `fillers` and punctuation, is `pattern`."""
        for index in self.amounts:
            name = _bare(self.params[index])
            if re.fullmatch(f"(?:{fillers})*(?:{pattern})(?:{fillers})*", name):
                return index
        return None

    def whole_numbers(self, min_values: int) -> list[int]:
        """Return the quantities that are whole numbers and have this many positive values."""
        found = []
        for index in self.amounts:
            values = np.unique(self.rows[:, index])
            if (values > 0).sum() >= min_values and (values % 1 == 0).all():
                found.append(index)
        return found

    def positive(self, index: int) -> Doubles:
        """Return a param's values, raised to at least 1."""
        return np.maximum(self.rows[:, index], 1).astype(np.float64)


def size_params(problem: Columns) -> dict[str, int]:
    """Return the params that are a GEMM's m, n, k and batch. `gemm_m` is preferred to `m`."""
    found = {}
    for role, pattern in {"m": "m", "n": "n", "k": "k", "batch": _BATCH}.items():
        index = problem.find(f"gemm(?:{pattern})")
        if index is None:
            index = problem.find(pattern, _SIZE_WORDS)
        if index is not None:
            found[role] = index
    return found


def batch_param(problem: Columns) -> int | None:
    """Return the param that is named as a batch size."""
    return problem.find(_BATCH, _SIZE_WORDS)


def tile_params(config: Columns) -> dict[str, int]:
    """Return the params that are named as a tile's m, n and k."""
    found = {axis: _tile_param(config, axis) for axis in "mnk"}
    return {axis: index for axis, index in found.items() if index is not None}


def pingpong_param(config: Columns) -> int | None:
    """Return the flag that says that a kernel has CUTLASS's pingpong schedule."""
    for index, param in enumerate(config.params):
        # A param with "=" flags one whole value, and not every value that has the word.
        if "pingpong" in param.lower() and "=" not in param:
            return index
    return None


def cuts_by_name(problem: Columns, config: Columns) -> Iterator[tuple[str, Cut]]:
    """Yield each axis that names both a size of the problem and a tile of the configuration."""
    for size in problem.amounts:
        name = _bare(problem.params[size])
        axis = re.sub(f"^(?:{_SIZE_WORDS})|(?:{_SIZE_WORDS})$", "", name) or name
        if (tile := _tile_param(config, axis)) is not None:
            yield axis, Cut(size, tile)


def _tile_param(config: Columns, axis: str) -> int | None:
    """Match `m` with `BLOCK_SIZE_M`, `tile_m`, `bm`, `MPerBlock`, or a `tile` such as 128x64x32."""
    tile = config.find(f"[bt]?{re.escape(axis)}", _TILE_WORDS)
    if tile is not None:
        return tile
    numbers = [i for i in config.amounts if re.search(_NUMBER_IN_TILE, config.params[i].lower())]
    return dict(zip("mnk", numbers, strict=False)).get(axis)


def _bare(param: str) -> str:
    return re.sub(r"[\W_]", "", param.lower())
