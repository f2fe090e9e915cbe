"""`tunanet-1`: the standardised features of MIOpen's solver classifier, TunaNet.

The recipe has these options:

- `mean` and `std` each hold one number for each param.
- `codes` is for the categorical params `Direction`, `Precision` and `Layout`. For each of them it
  maps every category's name to the number that the network is given.
"""

from collections.abc import Sequence

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache._runtime.text import brief
from heurcache.errors import ModelCorrupt
from heurcache.families.conditions import Facts
from heurcache.families.conv.convolution import SIZE_FIELDS, conv_rows, form_of
from heurcache.families.conv.keys import DIRECTION_LETTERS, in_key_order
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.metadata import RecipeSpec
from heurcache.model.recipes.plain import ConvRecipe

# MIOpen's names for each size, which differ between the generations of TunaNet. The sizes are
# always those of the forward convolution.
_NAMES_OF_SIZE = {
    "batch": ["BatchSize"],
    "groups": ["GroupSize"],
    "in_channels": ["InChannels", "Inp_0"],
    "in_d": ["InDepth", "Inp_1"],
    "in_h": ["InHeight", "Inp_2"],
    "in_w": ["InWidth", "Inp_3"],
    "out_channels": ["OutChannels", "Out_0"],
    "out_d": ["OutDepth", "Out_1"],
    "out_h": ["OutHeight", "Out_2"],
    "out_w": ["OutWidth", "Out_3"],
    "fil_d": ["FilterDim0", "Fil_0"],
    "fil_h": ["FilterDim1", "Fil_1"],
    "fil_w": ["FilterDim2", "Fil_2"],
    "pad_d": ["Pad_0"],
    "pad_h": ["Padding1", "Pad_1"],
    "pad_w": ["Padding2", "Pad_2"],
    "stride_d": ["Str_0"],
    "stride_h": ["Stride1", "Str_1"],
    "stride_w": ["Stride2", "Str_2"],
    "dilation_d": ["Dil_0"],
    "dilation_h": ["Dilation1", "Dil_1"],
    "dilation_w": ["Dilation2", "Dil_2"],
}
_COLUMN_OF_NAME = {
    name: SIZE_FIELDS.index(field) for field, names in _NAMES_OF_SIZE.items() for name in names
}
# The padding and the stride in depth. MIOpen always feeds 1 for both, because gfx908's training
# data had a depth padding of 1 by mistake.
_ALWAYS_ONE = ("Padding0", "Stride0")
# The category that is used in place of one that the model has no code for. A problem with such a
# category is outside the model's domain.
_DEFAULT_CATEGORIES = {"Direction": "F", "Precision": "FP16", "Layout": "NCHW"}


class TunaNetInput(ConvRecipe):
    """Gives TunaNet the same numbers that MIOpen gives it."""

    def __init__(self, side: RecipeSpec) -> None:
        super().__init__(side)
        for name in self.params:
            if name not in (*_COLUMN_OF_NAME, *_ALWAYS_ONE, *_DEFAULT_CATEGORIES):
                raise ModelCorrupt(
                    f"the feature {brief(name)} is not one that TunaNet is known for"
                )
        # A param that is not a size takes column 0 at first, and `rows` then overwrites it.
        self._source_columns = [_COLUMN_OF_NAME.get(name, 0) for name in self.params]
        self._columns_of_ones = [i for i, name in enumerate(self.params) if name in _ALWAYS_ONE]
        self._categorical: list[tuple[int, str, dict[str, float]]] = []
        for column, name in enumerate(self.params):
            if name in _DEFAULT_CATEGORIES:
                codes = {text: float(code) for text, code in side.options["codes"][name].items()}
                self._categorical.append((column, name, codes))
        with np.errstate(all="ignore"):
            self._mean, self._std = (
                np.array(side.options[name], np.float32).reshape(len(self.params))
                for name in ("mean", "std")
            )
        self.scaling = self._mean, self._std
        for name, mean, std in zip(self.params, self._mean, self._std, strict=True):
            if not (np.isfinite(mean) and 0 < std < np.inf):
                raise ModelCorrupt(f"{name} cannot have a mean of {mean} and a deviation of {std}")

    def rows(self, problems: Sequence[ConvProblem]) -> Floats:
        rows = conv_rows(problems).take(self._source_columns, axis=1)
        rows[:, self._columns_of_ones] = 1
        categories = [_categories_of(problem) for problem in problems]
        for column, param, codes in self._categorical:
            default = codes.get(_DEFAULT_CATEGORIES[param], 0.0)
            rows[:, column] = [codes.get(category[param], default) for category in categories]
        return rows

    def features(self, rows: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return (rows - self._mean) / self._std

    def facts(self, problem: ConvProblem) -> Facts:
        """Add the facts on which MIOpen decides whether to consult TunaNet at all."""
        facts = problem.facts()
        for size in ("fil", "pad", "stride", "dilation"):
            facts[f"{size}_h - {size}_w"] = facts[f"{size}_h"] - facts[f"{size}_w"]
        return facts | {
            "first_layout": _categories_of(problem)["Layout"],
            "bias": int(form_of(problem).bias),
        }


def _categories_of(problem: ConvProblem) -> dict[str, str]:
    """Return the problem's direction, data type and first layout, as MIOpen spells them."""
    form = form_of(problem)
    return {
        "Direction": DIRECTION_LETTERS[form.direction],
        "Precision": form.dtypes[1].upper(),
        "Layout": in_key_order(form.layouts, form.direction)[0],
    }
