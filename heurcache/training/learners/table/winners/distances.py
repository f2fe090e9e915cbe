"""The squared distance from a problem to every stored problem, without visiting every coordinate.

Tuned problems repeat each other in parts. The 10,322 problems of the shipped MoE model have 292
coordinates each, but 194 of those describe only the layer and the GPU, and they take only 587
different combinations of values. So the coordinates are split into blocks. The graph measures the
distance to each distinct *pattern* of a block, and then looks up and adds one number a block for
each stored problem. The patterns of a block are split again in the same way, where that pays.
The result is the same as that of one large product.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations, permutations

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.formats.tables.table import Indexes
from heurcache.training.learners.table.winners.lookups import VALUES_A_LOOKUP, Lookups
from heurcache.training.terms import Term

# Costs are counted in multiply-adds with stored weights, which are bound by the speed of memory.
_LOOKUP_COST = 10  # Of looking up one number and adding it.
_BLOCK_COST = 10_000  # Of starting the nodes that one more block needs.
# The search for blocks takes time that is quadratic in the groups of coordinates.
_MAX_GROUPS = 64
# With no more blocks than this, the search can afford to move single groups as well.
_FEW_BLOCKS = 5

_Block = frozenset[int]  # The groups of coordinates in it.


def source_params(rows: Floats, points: Floats) -> Indexes:
    """Return, for each coordinate of `points`, a param of `rows` that determines it, or -1."""
    sources = np.full(points.shape[1], -1)
    value_counts = [len(np.unique(column)) for column in rows.T]
    # A param with many values determines much by chance, so the others are tried first.
    for param in np.argsort(value_counts, kind="stable"):
        unassigned = np.flatnonzero(sources < 0)
        _, firsts, value_of = np.unique(rows[:, param], return_index=True, return_inverse=True)
        columns = points[:, unassigned]
        sources[unassigned[(columns == columns[firsts[value_of]]).all(axis=0)]] = param
    return sources


def emit_squared_distances(
    query: Term, points: Floats, sources: Indexes, offset: float, lookups: Lookups, max_values: int
) -> Term:
    """Return `offset` plus the squared distance from `query` to each row of `points`.

    All coordinates are whole numbers. `sources` is what `source_params` returns for them. Splitting
    them into blocks adds at most about `max_values` to the values that the graph computes a row.
    """

    def emit(points: Floats, columns: Indexes, addend: Term | None) -> Term:
        """Return |point|^2 - 2 point . query over these coordinates, plus the column `addend`."""
        nonlocal max_values
        values_a_block = VALUES_A_LOOKUP * len(points)
        blocks = _choose_blocks(points, sources[columns], max_values // values_a_block)
        if len(blocks) == 1:
            products = query[columns.tolist()].dense(-2 * points.T, np.square(points).sum(axis=1))
            return products if addend is None else products + addend
        max_values -= values_a_block * len(blocks)
        parts: list[Term] = []
        for block in blocks:
            patterns, pattern_of = np.unique(points[:, block], axis=0, return_inverse=True)
            max_values -= len(patterns)
            table = emit(patterns, columns[block], None if parts else addend)
            parts.append(lookups.take(table, pattern_of.ravel()))
        return parts[0].apply("Sum", *parts[1:])

    width = points.shape[1]
    query_square = (query * query).dense(np.ones((width, 1)), [offset])
    # Only rounding could give less than the offset.
    return emit(points, np.arange(width), query_square).at_least(offset)


def _choose_blocks(points: Floats, sources: Indexes, max_blocks: int) -> list[Indexes]:
    """Split the coordinates into at most `max_blocks` blocks that are cheap to measure.

    Coordinates with the same source stay together, as a group. Each group starts as a block. The
    search then merges two blocks at a time, for as long as that saves anything. Any split gives
    the same distances.
    """
    unsplit = [np.arange(points.shape[1])]
    if max_blocks < 2 or points.size < 2 * _BLOCK_COST:
        return unsplit
    group_of = np.unique(sources, return_inverse=True)[1] % _MAX_GROUPS
    cost = _block_costs(points, group_of)

    def total_cost(blocks: list[_Block]) -> int:
        return sum(map(cost, blocks))

    def after_moves(blocks: list[_Block]) -> list[_Block]:
        while True:
            best = min(_moves(blocks), key=total_cost, default=blocks)
            if total_cost(best) >= total_cost(blocks):
                return blocks
            blocks = best

    blocks = [frozenset([group]) for group in range(group_of.max() + 1)]
    while len(blocks) > 1:
        options = _merges(blocks)
        if len(blocks) <= _FEW_BLOCKS:  # A merge may pay only once some groups have moved.
            options = map(after_moves, options)
        best = min(options, key=total_cost)
        if total_cost(best) >= total_cost(blocks) and len(blocks) <= max_blocks:
            break
        blocks = best
    if total_cost(blocks) >= points.size:
        return unsplit
    return [np.flatnonzero(np.isin(group_of, list(block))) for block in blocks]


def _merges(blocks: list[_Block]) -> Iterator[list[_Block]]:
    """Yield every split that results from merging two blocks."""
    for first, second in combinations(blocks, 2):
        yield [*(block for block in blocks if block not in (first, second)), first | second]


def _moves(blocks: list[_Block]) -> Iterator[list[_Block]]:
    """Yield every split that results from moving one group, and that leaves no block empty."""
    for source, target in permutations(blocks, 2):
        if len(source) > 1:
            others = [block for block in blocks if block not in (source, target)]
            for group in sorted(source):
                yield [*others, source - {group}, target | {group}]


def _block_costs(points: Floats, group_of: Indexes) -> Callable[[_Block], int]:
    """Return a function that says what it costs to measure a block and to look its result up."""
    # Patterns are counted by hashes that add up over groups. A collision only misjudges a cost.
    multipliers = np.random.default_rng(0).integers(2**63, size=points.shape[1], dtype=np.uint64)
    terms = points.astype(np.int64).astype(np.uint64) * multipliers
    widths = np.bincount(group_of)
    hashes = np.array([terms[:, group_of == group].sum(axis=1) for group in range(len(widths))])

    @cache
    def cost(block: _Block) -> int:
        groups = list(block)
        pattern_count = 1 + np.count_nonzero(np.diff(np.sort(hashes[groups].sum(axis=0))))
        return int(pattern_count * widths[groups].sum()) + len(points) * _LOOKUP_COST + _BLOCK_COST

    return cost
