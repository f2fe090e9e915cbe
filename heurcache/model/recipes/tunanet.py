"""`tunanet-1`: the standardised features of MIOpen's solver classifier, TunaNet.

Options: `mean` and `std`, a number for each param; `codes`, which for the params `Direction`,
`Precision` and `Layout` maps each name to its number.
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
from heurcache.model.metadata import Side
from heurcache.model.recipes.plain import ConvRecipe

# Each size, under the names that the generations give it. Always of the forward convolution.
_SIZES = {
    name: SIZE_FIELDS.index(field)
    for field, names in {
        "batch": "BatchSize",
        "groups": "GroupSize",
        "in_channels": "InChannels Inp_0",
        "in_d": "InDepth Inp_1",
        "in_h": "InHeight Inp_2",
        "in_w": "InWidth Inp_3",
        "out_channels": "OutChannels Out_0",
        "out_d": "OutDepth Out_1",
        "out_h": "OutHeight Out_2",
        "out_w": "OutWidth Out_3",
        "fil_d": "FilterDim0 Fil_0",
        "fil_h": "FilterDim1 Fil_1",
        "fil_w": "FilterDim2 Fil_2",
        "pad_d": "Pad_0",
        "pad_h": "Padding1 Pad_1",
        "pad_w": "Padding2 Pad_2",
        "stride_d": "Str_0",
        "stride_h": "Stride1 Str_1",
        "stride_w": "Stride2 Str_2",
        "dilation_d": "Dil_0",
        "dilation_h": "Dilation1 Dil_1",
        "dilation_w": "Dilation2 Dil_2",
    }.items()
    for name in names.split()
}
# MIOpen feeds 1 for both, since gfx908's training data had a depth padding of 1 by mistake.
_ALWAYS_ONE = ("Padding0", "Stride0")
# What stands in for a name that the model has no code for. Such a problem is out of its domain.
_STAND_INS = {"Direction": "F", "Precision": "FP16", "Layout": "NCHW"}


class TunaNetInput(ConvRecipe):
    def __init__(self, side: Side) -> None:
        super().__init__(side)
        for name in self.params:
            if name not in (*_SIZES, *_ALWAYS_ONE, *_STAND_INS):
                raise ModelCorrupt(
                    f"the feature {brief(name)} is not one that TunaNet is known for"
                )
        self._columns = [_SIZES.get(name, 0) for name in self.params]
        self._ones = [i for i, name in enumerate(self.params) if name in _ALWAYS_ONE]
        self._coded = [
            (i, name, {text: float(code) for text, code in side.options["codes"][name].items()})
            for i, name in enumerate(self.params)
            if name in _STAND_INS
        ]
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
        rows = conv_rows(problems).take(self._columns, axis=1)
        rows[:, self._ones] = 1
        names = [_names(problem) for problem in problems]
        for column, param, codes in self._coded:
            stand_in = codes.get(_STAND_INS[param], 0.0)
            rows[:, column] = [codes.get(one[param], stand_in) for one in names]
        return rows

    def features(self, rows: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return (rows - self._mean) / self._std

    def facts(self, problem: ConvProblem) -> Facts:
        facts = problem.facts()
        for size in ("fil", "pad", "stride", "dilation"):
            facts[f"{size}_h - {size}_w"] = facts[f"{size}_h"] - facts[f"{size}_w"]
        return facts | {
            "first_layout": _names(problem)["Layout"],
            "bias": int(form_of(problem).bias),
        }


def _names(problem: ConvProblem) -> dict[str, str]:
    form = form_of(problem)
    return {
        "Direction": DIRECTION_LETTERS[form.direction],
        "Precision": form.dtypes[1].upper(),
        "Layout": in_key_order(form.layouts, form.direction)[0],
    }
