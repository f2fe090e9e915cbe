"""Named ways to turn problems and candidates into rows of numbers.

Stored models depend on a recipe's exact output, so a released recipe never changes: a different
result needs a new name.
"""

import importlib
from collections.abc import Sequence
from typing import Any

from heurcache._runtime.text import brief
from heurcache.errors import HeurcacheError, ModelCorrupt
from heurcache.families.conditions import Conditions, Facts
from heurcache.model.graph import Floats
from heurcache.model.metadata import Candidate, Side

# A file can only choose from these; each module is imported when a model first needs it.
_INPUT_RECIPES = {
    "conv-1": "conv.ConvInput",
    "fields-1": "fields.FieldsInput",
    "table-1": "table.TableInput",
    "tunanet-1": "tunanet.TunaNetInput",
    "miopen-two-tower-1": "two_tower_input.TwoTowerInput",
}
_CONFIG_RECIPES = {
    "one-hot-1": "one_hot.OneHotConfig",
    "fields-1": "fields.FieldsConfig",
    "instance-1": "instance.InstanceConfig",
    "table-1": "table.TableConfig",
    "miopen-two-tower-1": "two_tower_config.TwoTowerConfig",
}


class Unencodable(HeurcacheError):
    """A candidate cannot be turned into a row. The message is the reason shown to users."""


class Recipe:
    """Built once at load, which is when it checks `side.options`; then shared and never changed."""

    def __init__(self, side: Side) -> None:
        self.params = tuple(side.params)

    def features(self, rows: Floats) -> Floats:
        """Derive what the graph takes from rows of `params`. Most graphs take the rows."""
        return rows


class InputRecipe(Recipe):
    """Reads problems."""

    def accept(self, problem: object) -> Any:
        """Return a form of `problem` that the caller cannot change, or raise `InvalidProblem`."""
        raise NotImplementedError

    def rows(self, problems: Sequence[Any]) -> Floats:
        """Return one row of `params` for each accepted problem."""
        raise NotImplementedError

    def facts(self, problem: Any) -> Facts:
        """Return the values that conditions can test."""
        raise NotImplementedError


class ConfigRecipe(Recipe):
    """Reads candidates."""

    def row(self, candidate: Candidate) -> Sequence[float]:
        """Return the candidate's `params`, or raise `Unencodable`."""
        raise NotImplementedError

    def requires(self, candidate: Candidate) -> Conditions:
        """Return what a candidate that the model does not hold demands of a problem."""
        return {}


def input_recipe(side: Side) -> InputRecipe:
    recipe: InputRecipe = _build(side, _INPUT_RECIPES)
    return recipe


def config_recipe(side: Side) -> ConfigRecipe:
    recipe: ConfigRecipe = _build(side, _CONFIG_RECIPES)
    return recipe


def _build(side: Side, recipes: dict[str, str]) -> Any:
    if side.recipe not in recipes:
        raise ModelCorrupt(
            f"it needs the recipe {brief(side.recipe)}; this heurcache has {', '.join(recipes)}"
        )
    module, name = recipes[side.recipe].split(".")
    build = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    try:
        return build(side)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelCorrupt(f"the options of its recipe {side.recipe} are bad: {error!r}") from error
