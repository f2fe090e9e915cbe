"""Which configuration columns tile which problem columns: by their names, and by the timings."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, combinations, islice, product
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.arrays import Floats
from heurcache.devices.gpus import usual_gpu
from heurcache.devices.names import Arch
from heurcache.training.learners.table.tiling import Cut, Grid, Matmul, Tiling

_Option = TypeVar("_Option", Cut, Grid)
Doubles = NDArray[np.float64]

_MOST_CUTS = 6
_LEAST_SIZES = 4  # With fewer values, a column is a kind of problem rather than a size.
_MOST_TRIED = 400
_MOST_SMOOTH_TERMS = 400
# A feature is taken if it explains this share of what smooth features leave unexplained.
# Few problems explain much by chance, so with few it must explain what some of them would.
_LEAST_GAIN = 0.01
_LEAST_GAIN_PROBLEMS = 6
_FAR_BEHIND = 1.5

_OTHER_DEVICE = (128, 64 << 10)  # Compute units and shared memory, where the arch is not known.
_UNIT_COUNTS = (*range(2, 161, 2), 170, 188, 228, 256, 304)

_SIZE_WORDS = "size|dim|len|problem|shape"
_TILE_WORDS = "block|tile|blk|cta|threadblock|tb|size|shape|macro|per|config|cfg"
_BATCH = "b|l|batch(es|count)?"
STAGES, WARPS = "(num|n|pipeline)?stages?", "(num|n)?warps?"
# One of the numbers in a tile that is text: 128x64x32, or 128,64.
_TILE_NUMBER = r"tile.*:(#x#(x#)?\.\d|#(@[23])?\.0)$"
UNITS = "(num|n)?(cu|sm|computeunit)s?(num|count)?"


class Half(NamedTuple):
    """Problems or configurations: their params, the quantities among them, and each pair's row."""

    params: Sequence[str]
    amounts: Sequence[int]
    rows: Floats

    def named(self, pattern: str, fillers: str = "config|cfg") -> int | None:
        """Find the first quantity whose name, bare of `fillers` and punctuation, is `pattern`."""
        for place in self.amounts:
            name = re.sub(r"[\W_]", "", self.params[place].lower())
            if re.fullmatch(f"(?:{fillers})*(?:{pattern})(?:{fillers})*", name):
                return place
        return None

    def counts(self, least: int) -> list[int]:
        """Return the quantities that are whole numbers, with `least` or more positive values."""
        values = {place: np.unique(self.rows[:, place]) for place in self.amounts}
        return [p for p, v in values.items() if (v > 0).sum() >= least and (v % 1 == 0).all()]

    def positive(self, place: int) -> Doubles:
        return np.maximum(self.rows[:, place], 1).astype(np.float64)


def discover(
    problem: Half, config: Half, owners: NDArray[np.intp], losses: Floats, arch: Arch
) -> Tiling:
    """Pair i is of problem `owners[i]`, and falls short of that problem's best by `losses[i]`."""
    units, shared_bytes = limits_of_arch(arch)
    stated = problem.named(UNITS)
    if stated is not None:
        units = int(np.median(problem.positive(stated)))
    units = arch.compute_units or units
    split = config.named("splitk(slices|factor)?|ksplits?|(num)?splits")
    named = dict(_cuts_by_name(problem, config))
    evidence = _Evidence(problem, config, owners, losses)

    cuts = list(dict.fromkeys(named.values()))
    for cut in cuts:
        evidence.take(evidence.of(cut))
    sizes = problem.counts(_LEAST_SIZES)
    possible = [Cut(*both) for both in product(sizes, config.counts(2))][:_MOST_TRIED]
    likely = evidence.ranked([cut for cut in possible if cut not in cuts])[: 2 * _MOST_CUTS]
    while len(cuts) < _MOST_CUTS and (found := evidence.take_best(likely)):
        cuts.append(found)

    matmul = None
    if "m" in named and "n" in named and named["m"] != named["n"]:
        batch = problem.named(_BATCH, _SIZE_WORDS)
        matmul = Matmul(
            Grid((named["m"], named["n"]), units, batch, split),
            named.get("k"),
            bits=problem.named(".+bits"),
            stages=config.named(STAGES),
            warps=config.named(WARPS),
            pingpong=[p for p, name in enumerate(config.params) if _is_pingpong(name)][:1],
            shared_bytes=shared_bytes,
        )
        grids = shapes = [matmul.grid]
        evidence.take(evidence.of(matmul.grid))
    else:  # Waves may show where no single axis's padding does.
        pool = list(dict.fromkeys(cuts + likely))[: _MOST_CUTS + 2]
        grids = []
        shapes = evidence.ranked(islice(_grids(pool, units, sizes, split), _MOST_TRIED))[:1]
    # A stated count is trusted; the arch alone leaves it open, as sm90 has 114 SMs or 132.
    counts = _UNIT_COUNTS if arch.compute_units is None and stated is None else [units]
    if grid := evidence.take_best([one._replace(units=n) for one in shapes for n in counts]):
        grids.append(grid)
    return Tiling(list(dict.fromkeys(chain(cuts, *(one.cuts for one in grids)))), grids, matmul)


def limits_of_arch(arch: Arch) -> tuple[int, int]:
    """Return the compute units and the shared memory of the arch's commonest GPU."""
    gpu = usual_gpu(arch.name)
    return (gpu.compute_units, gpu.shared_bytes) if gpu else _OTHER_DEVICE


def _is_pingpong(param: str) -> bool:
    return "pingpong" in param.lower() and "=" not in param


def size_params(problem: Half) -> dict[str, int]:
    """Return the params that are a GEMM's m, n, k and batch. `gemm_m` comes before `m`."""
    patterns = {"m": "m", "n": "n", "k": "k", "batch": _BATCH}
    places = {role: problem.named(one, _SIZE_WORDS) for role, one in patterns.items()}
    stated = {role: problem.named(f"gemm(?:{one})") for role, one in patterns.items()}
    return {role: p for found in (places, stated) for role, p in found.items() if p is not None}


def tile_params(config: Half) -> dict[str, int]:
    """Return the params that their names show to be a tile's m, n and k."""
    found = {axis: _tile_of(config, axis) for axis in "mnk"}
    return {axis: place for axis, place in found.items() if place is not None}


def _tile_of(config: Half, axis: str) -> int | None:
    """Match `m` with `BLOCK_SIZE_M`, `tile_m`, `bm`, `MPerBlock` or `tile` holding 128x64x32."""
    triple = [p for p in config.amounts if re.search(_TILE_NUMBER, config.params[p].lower())]
    tile = config.named(f"[bt]?{re.escape(axis)}", _TILE_WORDS)
    if tile is None and axis in ("m", "n", "k")[: len(triple)]:
        return triple["mnk".index(axis)]
    return tile


def _cuts_by_name(problem: Half, config: Half) -> Iterator[tuple[str, Cut]]:
    for size in problem.amounts:
        name = re.sub(r"[\W_]", "", problem.params[size].lower())
        axis = re.sub(f"^(?:{_SIZE_WORDS})|(?:{_SIZE_WORDS})$", "", name) or name
        if (tile := _tile_of(config, axis)) is not None:
            yield axis, Cut(size, tile)


def _grids(
    cuts: Sequence[Cut], units: int, factors: list[int], split: int | None
) -> Iterator[Grid]:
    for count in (1, 2, 3):
        for some in combinations(cuts, count):
            sizes, tiles = map(set, zip(*some, strict=True))
            if len(sizes) == len(tiles) == count:
                others = [size for size in factors[:_MOST_CUTS] if size not in sizes]
                for factor in (None, *others):
                    yield Grid(some, units, factor, split)


class _Evidence:
    """Forward selection: what a linear fit of the losses gains from a feature that has steps.

    The fit starts with each side's logarithms and their products, which the network has anyway.
    """

    def __init__(self, problem: Half, config: Half, owners: NDArray[np.intp], losses: Floats):
        self._problem, self._config, self._owners = problem, config, owners
        self._sizes = np.maximum(np.bincount(owners), 1)
        self._least_gain = max(_LEAST_GAIN, _LEAST_GAIN_PROBLEMS / len(self._sizes))
        ours, theirs = _components(problem.rows, 8), _components(config.rows, 24)
        ours = np.column_stack([np.ones(len(ours)), ours, ours[:, :4] ** 2])
        smooth = (ours[:, :, None] * theirs[:, None, :]).reshape(len(ours), -1)
        self._basis = np.zeros((len(owners), 0))
        self._left = self._within(np.minimum(losses[:, None], _FAR_BEHIND, dtype=np.float64))[:, 0]
        self.take(smooth[:, : min(_MOST_SMOOTH_TERMS, len(owners) // 10)])

    def of(self, option: Cut | Grid) -> Doubles:
        """Return how full the last tile is, or the last wave."""
        if isinstance(option, Cut):
            ratio = self._ratio(option)
            return np.column_stack([np.log(ratio / np.ceil(ratio)), ratio % 1 == 0])
        share = np.prod([np.ceil(self._ratio(cut)) for cut in option.cuts], axis=0) / option.units
        for half, place in ((self._problem, option.batch), (self._config, option.split)):
            share = share if place is None else share * half.positive(place)
        fill = np.log(share / np.ceil(share))
        return np.column_stack([fill, fill * (share > 1)])

    def ranked(self, options: Iterable[_Option]) -> list[_Option]:
        return sorted(options, key=self._gain, reverse=True)

    def take_best(self, options: Iterable[_Option]) -> _Option | None:
        """Take the option that gains most, if that is enough."""
        best = max(options, key=self._gain, default=None)
        if best is None or self._gain(best) <= self._least_gain * (self._left @ self._left):
            return None
        self.take(self.of(best))
        return best

    def _gain(self, option: Cut | Grid) -> float:
        return float(np.square(self._left @ self._new(self.of(option))).sum())

    def take(self, features: Doubles) -> None:
        new = self._new(features)
        self._basis = np.column_stack([self._basis, new])
        self._left = self._left - new @ (self._left @ new)

    def _ratio(self, cut: Cut) -> Doubles:
        return self._problem.positive(cut.size) / self._config.positive(cut.tile)

    def _new(self, features: Doubles) -> Doubles:
        """Return an orthonormal basis of what `features` add to those taken."""
        rest = self._within(features)
        return _orthonormal(rest - self._basis @ (self._basis.T @ rest))

    def _within(self, features: Doubles) -> Doubles:
        """Take away each problem's mean, which no ranking depends on."""
        means = [np.bincount(self._owners, column) / self._sizes for column in features.T]
        rest: Doubles = features - np.reshape(means, (-1, len(self._sizes))).T[self._owners]
        return rest


def _orthonormal(matrix: Doubles) -> Doubles:
    """Return a basis of the columns' span, the strongest direction first."""
    strengths, directions = np.linalg.eigh(matrix.T @ matrix)
    kept = np.flatnonzero(strengths > 1e-8 * len(matrix))[::-1]
    basis: Doubles = matrix @ (directions[:, kept] / np.sqrt(strengths[kept]))
    return basis


def _components(rows: Floats, most: int) -> Doubles:
    logs = np.log1p(np.abs(rows), dtype=np.float64)
    return _orthonormal(logs - logs.mean(axis=0))[:, :most] * math.sqrt(len(rows))
