"""Which of several sets of conditions a problem meets, without working out all its facts."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import islice
from operator import or_
from typing import Any

from heurcache._runtime.sharing import remember
from heurcache.families.conditions import Conditions, all_hold, holds
from heurcache.model.recipes.base import InputRecipe

_MOST_KINDS = 1024
_FLOPS = "flops"

# A region's number, the (place, least, most) of each size that it bounds, and its other conditions.
_Open = tuple[int, list[tuple[int, float, float]], Conditions]


class Regions:
    """Threads share it. Conditions may test a problem's facts, and its `flops`.

    Most regions are settled by a packed problem's kind, once for each kind. What is left is mostly
    bounds on sizes.
    """

    def __init__(self, regions: Sequence[Conditions], recipe: InputRecipe) -> None:
        self._regions, self._recipe, self._packing = regions, recipe, recipe.family.packing
        self._by_kind: dict[int, list[_Open]] = {}
        tested = {fact for region in regions for fact in region}
        bits = self._packing.kind_bits if self._packing else {}
        self._mask = reduce(or_, (bits.get(fact, 0) for fact in tested), 0)
        self._tests_flops = _FLOPS in tested and self._packing is not None

    def first(self, problem: Any) -> int | None:
        """Return the number of the first region that holds an accepted problem."""
        found = self.holding(problem, 1)
        return found[0] if found else None

    def holding(self, problem: Any, most: int | None = None) -> list[int]:
        """Return the numbers of the regions that hold an accepted problem, or the first `most`."""
        packing, found = self._packing, []
        if packing is None:
            facts = self._recipe.facts(problem)
            held = (i for i, region in enumerate(self._regions) if all_hold(region, facts))
            return list(islice(held, most))
        kind = packing.kind(problem) & self._mask
        still_open = self._by_kind.get(kind)
        if still_open is None:
            still_open = remember(self._by_kind, kind, self._open_for(problem), _MOST_KINDS)
        sizes = packing.sizes(problem)
        if self._tests_flops:
            sizes += (self._recipe.family.flops(problem),)
        for number, bounds, rest in still_open:
            for place, low, high in bounds:
                if not low <= sizes[place] <= high:
                    break
            else:
                if not rest or all_hold(rest, {**self._recipe.facts(problem), _FLOPS: sizes[-1]}):
                    found.append(number)
                    if len(found) == most:
                        break
        return found

    def _open_for(self, problem: Any) -> list[_Open]:
        assert self._packing is not None
        facts, traits = self._recipe.facts(problem), self._packing.kind_bits
        places = {name: i for i, name in enumerate((*self._packing.size_fields, _FLOPS))}
        found: list[_Open] = []
        for number, region in enumerate(self._regions):
            if all(holds(one, facts[fact]) for fact, one in region.items() if fact in traits):
                bounds, rest = [], {}
                for fact, one in region.items():
                    if fact in places and isinstance(one, dict) and one.keys() <= {"min", "max"}:
                        bounds.append((places[fact], one.get("min", 0), one.get("max", math.inf)))
                    elif fact not in traits:
                        rest[fact] = one
                found.append((number, bounds, rest))
        return found
