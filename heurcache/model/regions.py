"""Finding the regions that contain a problem, without working out all of the problem's facts.

A region is a set of conditions, such as one item of a model's domain. It contains the problems that
meet all of its conditions.
"""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

from heurcache._runtime.sharing import remember
from heurcache.families.conditions import Conditions, all_hold, holds
from heurcache.model.recipes.base import InputRecipe

_MAX_CACHED_KINDS = 1024
_FLOPS = "flops"

# A size's position among a problem's sizes, its minimum and its maximum.
_SizeBound = tuple[int, float, float]
# What is left to test of a region once a problem's kind is known to fit it: the region's index,
# its bounds on sizes, and its other conditions. Plain tuples unpack faster than named ones.
_RemainingTests = tuple[int, list[_SizeBound], Conditions]


class Regions:
    """A list of regions, whose conditions may test a problem's facts and its `flops`.

    A packed problem (see `Packing`) has a kind, which determines facts such as its data type and
    direction. The conditions on those facts are tested once for each kind, and that rules out most
    regions. What is left to test for each problem is mostly bounds on its sizes.

    Threads share this object without a lock. Two of them may both work out the tests for a kind.
    """

    def __init__(self, regions: Sequence[Conditions], recipe: InputRecipe) -> None:
        self._regions = regions
        self._recipe = recipe
        self._packing = recipe.family.packing
        self._tests_by_kind: dict[int, list[_RemainingTests]] = {}
        tested_facts = {fact for region in regions for fact in region}
        self._tests_flops = _FLOPS in tested_facts
        # Kinds that differ only in bits that no region tests share one entry of `_tests_by_kind`.
        self._tested_bits = 0
        if self._packing is not None:
            for fact in tested_facts:
                self._tested_bits |= self._packing.kind_bits.get(fact, 0)

    def first(self, problem: Any) -> int | None:
        """Return the index of the first region that contains an accepted problem."""
        found = self.containing(problem, 1)
        return found[0] if found else None

    def containing(self, problem: Any, limit: int | None = None) -> list[int]:
        """Return the indexes of the regions that contain an accepted problem, up to `limit`."""
        packing = self._packing
        if packing is None:
            facts = self._recipe.facts(problem)
            indexes = (i for i, region in enumerate(self._regions) if all_hold(region, facts))
            return list(islice(indexes, limit))

        kind = packing.kind(problem) & self._tested_bits
        tests = self._tests_by_kind.get(kind)
        if tests is None:
            tests = self._remaining_tests(problem)
            remember(self._tests_by_kind, kind, tests, _MAX_CACHED_KINDS)
        sizes = packing.sizes(problem)
        flops = 0
        if self._tests_flops:
            flops = self._recipe.family.flops(problem)
            sizes += (flops,)

        found = []
        for region_index, size_bounds, others in tests:
            # This is a plain loop because `all` with a generator takes several times as long.
            for position, low, high in size_bounds:
                if not low <= sizes[position] <= high:
                    break
            else:
                if not others or all_hold(others, {**self._recipe.facts(problem), _FLOPS: flops}):
                    found.append(region_index)
                    if len(found) == limit:
                        break
        return found

    def _remaining_tests(self, problem: Any) -> list[_RemainingTests]:
        """Return the remaining tests of each region that the kind of this problem fits."""
        assert self._packing is not None
        facts, kind_facts = self._recipe.facts(problem), self._packing.kind_bits
        size_positions = {name: i for i, name in enumerate((*self._packing.size_fields, _FLOPS))}
        tests: list[_RemainingTests] = []
        for region_index, region in enumerate(self._regions):
            if not all(holds(region[fact], facts[fact]) for fact in region if fact in kind_facts):
                continue
            size_bounds, others = [], {}
            for fact, condition in region.items():
                is_range = isinstance(condition, dict) and condition.keys() <= {"min", "max"}
                if fact in size_positions and is_range:
                    low, high = condition.get("min", 0), condition.get("max", math.inf)
                    size_bounds.append((size_positions[fact], low, high))
                elif fact not in kind_facts:
                    others[fact] = condition
            tests.append((region_index, size_bounds, others))
        return tests
