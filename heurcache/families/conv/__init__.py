"""Convolutions, as MIOpen knows them."""

import math
import re
from collections.abc import Sequence
from functools import cache

from heurcache._runtime.files import StrPath
from heurcache._runtime.text import brief
from heurcache.devices import gpus
from heurcache.errors import InvalidProblem
from heurcache.families.base import Family, Packing, Rules, Test
from heurcache.families.conditions import Facts
from heurcache.families.conv import solvers
from heurcache.families.conv.convolution import (
    SIZE_FIELDS,
    TRAIT_BITS,
    form_of,
    kind_of,
    row_of,
    sizes_of,
    token_of,
)
from heurcache.families.conv.form import Form
from heurcache.families.conv.layouts import with_miopens_layouts
from heurcache.families.conv.problem import ConvProblem, read_log
from heurcache.families.conv.solvers.needs import RULE_BITS
from heurcache.families.conv.solvers.shape import ELEMENT_BYTES
from heurcache.families.conv.solvers.table import SOLVERS
from heurcache.families.conv.solvers.versions import ANY_BUILD, Build

_STEM = " ".join(["%d"] * 18)


@cache
def _form_words(form: Form) -> str:
    extras = map(str, (*form.casts, form.tf32, form.bias))
    return " ".join((form.direction, *form.dtypes, *form.layouts, *extras))


class ConvRules(Rules):
    def __init__(self, build: Build) -> None:
        self.build = build

    def screen(self, arch: str, candidate: str, problem: ConvProblem) -> str | Test | None:
        return solvers.screen(arch, candidate, problem, self.build)

    def kernels_for(self, arch: str, problem: ConvProblem, known: Sequence[str]) -> list[str]:
        """A model of someone's own kernels is not offered MIOpen's solvers."""
        is_miopens = arch.startswith("gfx") and 2 * len(SOLVERS.keys() & known) > len(known)
        return solvers.solvers_for(arch, problem, self.build) if is_miopens else []

    def with_memory(self, memory_bytes: int) -> "ConvRules":
        return ConvRules(self.build._replace(memory_bytes=memory_bytes))

    def workspace_bytes(self, kernel: str, problem: ConvProblem) -> int | None:
        return solvers.workspace_bytes(kernel, problem)

    def over_workspace(self, kernel: str, problem: ConvProblem, limit: float) -> str | None:
        return solvers.over_workspace(kernel, problem, limit)

    def is_last_resort(self, kernel: str) -> bool:
        return solvers.is_naive(kernel)

    def min_times_ms(self, arch: str, kernels: Sequence[str], problem: ConvProblem) -> list[float]:
        s, form = sizes_of(problem), form_of(problem)
        flop_ms, byte_ms = gpus.least_costs_ms(arch, "tf32" if form.tf32 else form.dtypes[0])
        read, window, written = s[6] * s[7] * s[8], s[9] * s[10] * s[11], s[12] * s[13] * s[14]
        # A stride wider than the filter skips part of the input, but its gradient is all written.
        if written * window < read and form.direction != "backward_data":
            read = written * window
        weights = s[2] * s[4] * window
        elements = s[0] * (s[1] * read + s[2] * written) + weights
        moving = byte_ms * ELEMENT_BYTES[form.dtypes[0]] * elements
        direct = flop_ms * 2 * s[0] * written * weights
        if direct <= moving:
            return [moving] * len(kernels)
        savings = map(solvers.saving, kernels)
        return [cost if (cost := direct / saving) > moving else moving for saving in savings]


class ConvFamily(Family):
    """`build` is the MIOpen by whose rules it tells what can run."""

    name = "conv"
    group_noun = "layer"
    errata_key = "when"
    headings = ("direction", "dtype", "layout")
    packing = Packing(
        ConvProblem,
        token_of,
        "conv-1",
        row_of,
        kind_of,
        TRAIT_BITS,
        RULE_BITS,
        sizes_of,
        SIZE_FIELDS,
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

    def scan(self, path: StrPath) -> tuple[list[ConvProblem], list[str]]:
        log = read_log(path)
        return log.problems, log.notes

    def as_run_on(self, arch: str, problem: ConvProblem) -> ConvProblem:
        """MIOpen names the layouts itself, and uses TF32 only on a GPU that has it."""
        if not arch.startswith("gfx"):
            return problem
        if form_of(problem).tf32 and not re.match("gfx9[45]", arch):
            problem = ConvProblem.parse(problem.key.removesuffix("_cxTF32"))
        return with_miopens_layouts(problem)

    def group(self, problem: ConvProblem) -> str:
        """Databases repeat a layer at many batch and image sizes."""
        return repr((problem.weight_shape, problem.stride, problem.groups))

    def labels(self, problem: ConvProblem) -> dict[str, str]:
        facts = form_of(problem).facts()
        return {fact: facts[fact] for fact in self.headings}

    def address(self, problem: ConvProblem) -> tuple[str, str]:
        """Databases repeat a shape at many batch sizes, in each direction and type."""
        s, form = sizes_of(problem), form_of(problem)
        stem = _STEM % (s[1:4] + s[6:12] + s[15:])
        return stem, f"{_form_words(form)} {s[0]}"

    def flops(self, problem: ConvProblem) -> int:
        s = sizes_of(problem)
        return 2 * s[0] * s[2] * s[4] * math.prod(s[9:15])


CONV = ConvFamily()
