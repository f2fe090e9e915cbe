"""Recipes: the named ways to turn problems and candidates into rows of numbers.

A model's file names two recipes from the tables here. It cannot bring code of its own.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

from heurcache._runtime.text import brief
from heurcache.errors import ModelCorrupt
from heurcache.model.metadata import RecipeSpec
from heurcache.model.recipes.base import ConfigRecipe, InputRecipe
from heurcache.model.recipes.instance import InstanceConfig, StrictInstanceConfig
from heurcache.model.recipes.plain import ConvInput, FieldsConfig, FieldsInput, OneHotConfig
from heurcache.model.recipes.table import TableConfig, TableInput
from heurcache.model.recipes.tunanet import TunaNetInput
from heurcache.model.recipes.two_tower_config import TwoTowerConfig
from heurcache.model.recipes.two_tower_input import TwoTowerInput

_RecipeT = TypeVar("_RecipeT")

_INPUT_RECIPES: dict[str, Callable[[RecipeSpec], InputRecipe]] = {
    "conv-1": ConvInput,
    "fields-1": FieldsInput,
    "table-1": TableInput,
    "tunanet-1": TunaNetInput,
    "miopen-two-tower-1": TwoTowerInput,
}
_CONFIG_RECIPES: dict[str, Callable[[RecipeSpec], ConfigRecipe]] = {
    "one-hot-1": OneHotConfig,
    "fields-1": FieldsConfig,
    "instance-1": InstanceConfig,
    "instance-2": StrictInstanceConfig,
    "table-1": TableConfig,
    "miopen-two-tower-1": TwoTowerConfig,
}


def input_recipe(side: RecipeSpec) -> InputRecipe:
    """Build the recipe for a model's problems, or raise `ModelCorrupt`."""
    return _build(side, _INPUT_RECIPES)


def config_recipe(side: RecipeSpec) -> ConfigRecipe:
    """Build the recipe for a model's candidates, or raise `ModelCorrupt`."""
    return _build(side, _CONFIG_RECIPES)


def _build(side: RecipeSpec, recipes: Mapping[str, Callable[[RecipeSpec], _RecipeT]]) -> _RecipeT:
    if side.recipe not in recipes:
        raise ModelCorrupt(
            f"it needs the recipe {brief(side.recipe)}; this heurcache has {', '.join(recipes)}"
        )
    try:
        return recipes[side.recipe](side)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelCorrupt(f"the options of its recipe {side.recipe} are bad: {error!r}") from error
