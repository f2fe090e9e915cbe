"""The recipes `instance-1` and `instance-2`: the parameters of a MIOpen perf-db configuration.

They read Composable Kernel (CK) instance strings, the comma lists of the assembly implicit-GEMM
solvers, and short lists of numbers. Any other text is only a name, which a model either knows or
does not. Both recipes give the same rows, but the second knows more of what a configuration
requires of a problem. The text itself is parsed in `instance_text.py`.
"""

from collections.abc import Sequence

from heurcache._runtime.text import brief
from heurcache.errors import ModelCorrupt
from heurcache.families.base import Candidate
from heurcache.families.conditions import Conditions, check_conditions
from heurcache.model.metadata import RecipeSpec
from heurcache.model.recipes.base import ConfigRecipe, Unencodable
from heurcache.model.recipes.instance_text import (
    CK_LAYOUTS,
    MAX_NUMBERS,
    demands,
    plain_name,
    read_instance,
)

__all__ = [
    "PARAMS",
    "InstanceConfig",
    "StrictInstanceConfig",
    "demands",
    "instance_side",
    "read_instance",
]

# The parameters that are read from the text. One that the text does not state is 0.
FIELDS = (
    *("block_size", "tile_m", "tile_n", "tile_k", "instruction_m", "repeat_m", "repeat_n"),
    *("vector_a", "vector_b", "vector_c", "shuffle_m", "shuffle_n", "specialization"),
    *("scheduler", "pipeline", "merged_groups", "split_k", "pads_k", "merges_filter", "dtype"),
    *(f"number_{place}" for place in range(MAX_NUMBERS)),
)
# `name` and `family` are places in the recipe's options `names` and `families`, counting from 1.
# They are 0 for a name or a family that the model has not seen.
PARAMS = ("name", "family", *FIELDS)


class InstanceConfig(ConfigRecipe):
    """The recipe `instance-1`."""

    def __init__(self, side: RecipeSpec) -> None:
        super().__init__(side)
        if self.params != PARAMS:
            raise ModelCorrupt(f"the recipe {side.recipe} has the params {', '.join(PARAMS)}")
        self._name_numbers = _number_from_1(side.options["names"])
        self._family_numbers = _number_from_1(side.options["families"])
        self._known_layouts = set(map(_layout_name, self._family_numbers))
        self._solver_requires = check_conditions(side.options["requires"])

    def row(self, candidate: Candidate) -> list[float]:
        if not isinstance(candidate, str):
            raise Unencodable(f"expected a configuration's text, not {brief(candidate)}")
        family, fields, _ = read_instance(candidate)
        name_number = self._name_numbers.get(plain_name(candidate), 0)
        if not name_number:
            if family is None:
                raise Unencodable("the model does not know it, and cannot read parameters from it")
            if _layout_name(family) not in self._known_layouts:
                raise Unencodable(
                    f"the model learnt from no configuration like this one ({family})"
                )
        family_number = self._family_numbers.get(family or "", 0)
        return [name_number, family_number, *(fields.get(field, 0) for field in FIELDS)]

    def requires(self, candidate: Candidate) -> Conditions:
        return {**self._solver_requires, **read_instance(str(candidate)).requires}


class StrictInstanceConfig(InstanceConfig):
    """The recipe `instance-2`."""

    def requires(self, candidate: Candidate) -> Conditions:
        return {**self._solver_requires, **demands(str(candidate))}


def instance_side(candidates: Sequence[str], requires: Conditions) -> RecipeSpec:
    """Return the recipe of a model that learns from `candidates`, whose solver has `requires`."""
    families = {read_instance(candidate).family for candidate in candidates}
    names = sorted(set(map(plain_name, candidates)))
    options = {"names": names, "families": sorted(filter(None, families)), "requires": requires}
    return RecipeSpec("instance-2", PARAMS, options)


def _layout_name(family: str) -> str:
    """Give one name to the families whose parameters mean the same.

    A model that learnt from one of them can score another that it has never seen.
    """
    return next((start for start in CK_LAYOUTS if family.startswith(start)), family)


def _number_from_1(names: Sequence[str]) -> dict[str, int]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise TypeError("names and families must be lists of text")
    return {name: number for number, name in enumerate(names, 1)}
