"""The family of convolutions, as MIOpen knows them.

- `problem` has the public class, `ConvProblem`. It builds on `convolution`, `sizes`, `form`,
  `traits` and `validation`.
- `keys` and `driver` read and write MIOpen's database keys and MIOpenDriver commands.
- `scan` finds those in logs and pasted text. It hands each line to `lines`, which hands each
  command to `commands` and `arguments`.
- `solvers` has MIOpen's rules for which solver runs what, and `rules` offers them to the ranker.
"""

import math
import re
from functools import cache

from heurcache._runtime.text import brief
from heurcache.errors import InvalidProblem
from heurcache.families.base import Family, Packing
from heurcache.families.conditions import Facts
from heurcache.families.conv.convolution import form_of, kind_of, row_of, sizes_of, token_of
from heurcache.families.conv.form import Form
from heurcache.families.conv.layouts import with_miopens_layouts
from heurcache.families.conv.problem import ConvProblem
from heurcache.families.conv.rules import ConvRules
from heurcache.families.conv.sizes import (
    BATCH,
    IN_PER_GROUP,
    OUT_CHANNELS,
    SIZE_FIELDS,
    size_slice,
)
from heurcache.families.conv.solvers.needs import RULE_BITS
from heurcache.families.conv.solvers.versions import ANY_BUILD, Build
from heurcache.families.conv.traits import TRAIT_BITS

_CHANNELS_AND_GROUPS = size_slice("in_channels", "groups")
_INPUT_AND_FILTER = size_slice("in_d", "fil_w")
_FILTER_AND_OUTPUT = size_slice("fil_d", "out_w")
_PADDING_STRIDE_AND_DILATION = size_slice("pad_d", "dilation_w")
# An address's stem has three sizes for the channels and groups, six for the input and the filter,
# and nine for the padding, stride and dilation.
_STEM_FORMAT = " ".join(["%d"] * (3 + 6 + 9))

_ARCHS_WITH_TF32 = "gfx9[45]"


class ConvFamily(Family):
    """Convolutions. `build` is the MIOpen whose rules say which solvers can run."""

    name = "conv"
    group_noun = "layer"
    errata_key = "when"
    headings = ("direction", "dtype", "layout")
    packing = Packing(
        type=ConvProblem,
        token=token_of,
        recipe="conv-1",
        row=row_of,
        kind=kind_of,
        kind_bits=TRAIT_BITS,
        rule_bits=RULE_BITS,
        sizes=sizes_of,
        size_fields=SIZE_FIELDS,
    )

    def __init__(self, build: Build = ANY_BUILD) -> None:
        self.rules = ConvRules(build)

    def accept(self, given: object) -> ConvProblem:
        if isinstance(given, ConvProblem):
            return given
        if isinstance(given, str):
            return ConvProblem.parse(given)
        raise InvalidProblem(f"this model ranks a ConvProblem, not {brief(given)}")

    def parse(self, text: str) -> list[ConvProblem]:
        return ConvProblem.parse_all(text)

    def to_json(self, problem: ConvProblem) -> str:
        return problem.key

    def facts(self, problem: ConvProblem) -> Facts:
        return problem.facts()

    def flops(self, problem: ConvProblem) -> int:
        sizes = sizes_of(problem)
        channel_pairs = sizes[OUT_CHANNELS] * sizes[IN_PER_GROUP]
        return 2 * sizes[BATCH] * channel_pairs * math.prod(sizes[_FILTER_AND_OUTPUT])

    def as_run_on(self, arch: str, problem: ConvProblem) -> ConvProblem:
        """Give the problem the layouts that MIOpen infers, and drop TF32 if the GPU lacks it."""
        if not arch.startswith("gfx"):
            return problem
        if form_of(problem).tf32 and not re.match(_ARCHS_WITH_TF32, arch):
            problem = ConvProblem.parse(problem.key.removesuffix("_cxTF32"))
        return with_miopens_layouts(problem)

    def group(self, problem: ConvProblem) -> str:
        """Group by layer, because databases repeat a layer at many batch and image sizes."""
        return repr((problem.weight_shape, problem.stride, problem.groups))

    def labels(self, problem: ConvProblem) -> dict[str, str]:
        facts = form_of(problem).facts()
        return {fact: facts[fact] for fact in self.headings}

    def address(self, problem: ConvProblem) -> tuple[str, str]:
        """Return the problem's shape as the stem, and its form and batch size as the rest.

        Databases repeat a shape at many batch sizes, in each direction and data type.
        """
        sizes = sizes_of(problem)
        stem = _STEM_FORMAT % (
            sizes[_CHANNELS_AND_GROUPS]
            + sizes[_INPUT_AND_FILTER]
            + sizes[_PADDING_STRIDE_AND_DILATION]
        )
        return stem, f"{_form_text(form_of(problem))} {sizes[BATCH]}"


@cache
def _form_text(form: Form) -> str:
    extras = map(str, (*form.casts, form.tf32, form.bias))
    return " ".join((form.direction, *form.dtypes, *form.layouts, *extras))


CONV = ConvFamily()
