"""Which problems each solver is offered for: what its name demands, and where it was timed."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, cast

from heurcache.families.base import Record
from heurcache.families.conditions import Facts, holds
from heurcache.families.conv.convolution import TRAIT_BITS, kind_of
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.metadata import Known

# What MIOpen's solver names say. For each fact the first pattern that matches decides, and a rule
# that any record contradicts is dropped.
_BY_NAME: tuple[tuple[str, str, Any], ...] = (
    ("direction", "Wr[wW]", "backward_weights"),
    ("direction", "OclDirectFwd(1x1|Fused)?$", ["forward", "backward_data"]),
    ("direction", r"Asm(1x1|3x3)U|Winograd3x3U|^fft$", ["forward", "backward_data"]),
    ("direction", r"Fwd|Forward|^ConvAsm\d.*f1$", "forward"),
    ("direction", r"Bwd|^ConvAsm\d.*b1$", "backward_data"),
    ("spatial_dim", "3D", 3),
    ("spatial_dim", "Wino|Asm|Ocl|Mlir|Dlops|GemmGroup|V4R[45]Xdlops|V4R1(Fwd|WrW)|^fft$", 2),
    ("dtype", "BinWinograd", ["fp16", "fp32"]),
    ("filter_1x1", r"(?<!1)1x1(?!1)", True),
    ("filter_3x3", "3x3U|WrW3x3", True),
    ("strided", "1x1_(0_1|stride1)", False),
    ("strided", "1x1_(0_2|stride2)", True),
    ("padded", "^Gemm.*1x1", False),
    ("dilated", "Wino", False),
)
_MIOPEN_NAME = re.compile("Conv|Gemm|fft$")

# In the order in which they narrow a ranking.
_FORM_FACTS = ("direction", "spatial_dim", "dtype", "layout")
_SHAPE_FACTS = ("filter_1x1", "filter_3x3", "grouped", "strided", "dilated")
# A solver's absence from a kind of shape counts once chance alone would have listed it this often.
_LEAST_EXPECTED = 8

KIND_MASK = 0
for _fact in _FORM_FACTS + _SHAPE_FACTS + tuple(rule[0] for rule in _BY_NAME):
    KIND_MASK |= TRAIT_BITS[_fact]


def family(name: str) -> str:
    """Return a name that a forward solver and its backward-data twin share."""
    return re.sub("Fwd|Forward|Bwd", "", name).replace("_stride", "_0_")


def known_solvers(records: Iterable[Record]) -> list[Known]:
    """Return the solvers that ran at least once, by name, each with its rules."""
    facts: dict[int, Facts] = {}
    totals: Counter[int] = Counter()
    listed: dict[str, Counter[int]] = defaultdict(Counter)
    for record in records:
        problem = cast(ConvProblem, record.problem)
        kind = kind_of(problem) & KIND_MASK
        if kind not in facts:
            facts[kind] = problem.facts()
        totals[kind] += 1
        for name in record.candidates:
            listed[cast(str, name)][kind] += 1
    everything = [(facts[kind], count) for kind, count in totals.items()]
    first, *rest = (
        _known(name, [(facts[kind], count) for kind, count in kinds.items()], everything)
        for name, kinds in sorted(listed.items())
    )
    # Metadata is slow to load, so repeats go; but the first entry sets the order of the facts.
    return [first, *map(_without_repeats, rest)]


def _without_repeats(known: Known) -> Known:
    requires = known.requires
    seen = {k: v for k, v in known.seen.items() if v not in (requires.get(k), [requires.get(k)])}
    return known._replace(seen=seen)


def _known(name: str, own: list[tuple[Facts, int]], everything: list[tuple[Facts, int]]) -> Known:
    values = {fact: sorted({facts[fact] for facts, _ in own}) for fact in TRAIT_BITS}
    claims: dict[str, Any] = {}
    if _MIOPEN_NAME.match(name):
        for fact, pattern, condition in _BY_NAME:
            if re.search(pattern, name):
                claims.setdefault(fact, condition)
    requires = {
        fact: condition
        for fact, condition in claims.items()
        if all(holds(condition, value) for value in values[fact])
    }
    seen: dict[str, Any] = {fact: values[fact] for fact in _FORM_FACTS}
    chances = [
        (facts, count)
        for facts, count in everything
        if all(facts[fact] in values[fact] for fact in _FORM_FACTS)
    ]
    rate = sum(count for _, count in own) / sum(count for _, count in chances)
    for fact in _SHAPE_FACTS:
        missed = sum(count for facts, count in chances if facts[fact] not in values[fact])
        if fact not in requires and missed * rate >= _LEAST_EXPECTED:
            seen[fact] = values[fact]
    return Known(name, requires, seen)
