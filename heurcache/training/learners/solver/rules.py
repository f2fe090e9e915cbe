"""Which problems each solver is offered for.

MIOpen's own rules decide for the solvers that `families.conv.solvers` lists. For any other, we go
by what its name demands and where it was timed.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from itertools import compress
from typing import Any, cast

from heurcache.evaluation.judging import is_usable, winner_of
from heurcache.families.base import Record, Test
from heurcache.families.conditions import Conditions, Facts, holds
from heurcache.families.conv import CONV, solvers
from heurcache.families.conv.convolution import TRAIT_BITS, kind_of
from heurcache.families.conv.problem import ConvProblem
from heurcache.families.conv.solvers.needs import RULE_BITS
from heurcache.families.conv.solvers.shape import Conv
from heurcache.families.conv.solvers.table import SOLVERS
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
# One of MIOpen's that hides a large test is not offered for a type or layout on which it had this
# many chances, and was never listed.
_LEAST_CHANCES = 30
# The naive solver may lead up to the most work, within a factor of two, at which it won this often.
_LEAST_WINS = 2
_NARROW = 8  # Channels in a group that leave a matrix kernel's tiles mostly empty.

KIND_MASK = RULE_BITS


def family(name: str) -> str:
    """Return a name that a forward solver and its backward-data twin share."""
    return re.sub("Fwd|Forward|Bwd", "", name).replace("_stride", "_0_")


def overruled(arch: str, records: Iterable[Record]) -> list[str]:
    """Return the solvers that ran where MIOpen's rules, as we know them, say that they cannot."""
    screen, found = Screen(arch), set()
    for problem, names, times in records:
        for name, time in zip(map(str, names), times or (), strict=True):
            why = screen.why_not(name, problem)
            if why and time < math.inf and not solvers.old_records_may_break(why):
                found.add(name)
    return sorted(found)


class Screen:
    """`solvers.why_not` for many problems, but for the solvers that are `overruled`."""

    def __init__(self, arch: str, overruled: Collection[str] = ()) -> None:
        self._arch, self._overruled = arch, overruled
        self._found: dict[tuple[int, str], str | Test | None] = {}

    def is_ruled(self, name: str) -> bool:
        return name in SOLVERS and name not in self._overruled

    def for_kind(self, name: str, problem: ConvProblem) -> str | Test | None:
        key = (kind_of(problem) & RULE_BITS, name)
        if key not in self._found:
            ruled = self.is_ruled(name)
            self._found[key] = solvers.screen(self._arch, name, problem) if ruled else None
        return self._found[key]

    def why_not(self, name: str, problem: ConvProblem) -> str | None:
        found = self.for_kind(name, problem)
        return found(problem) if callable(found) else found

    def runnable(self, records: Iterable[Record]) -> list[Record]:
        """Return the records without the solvers that cannot run here, if any other ran."""
        kept = []
        for record in records:
            problem, names, times = record
            can_run = [not self.why_not(str(name), problem) for name in names]
            if not all(can_run):
                times = tuple(compress(times or (), can_run))
                record = Record(problem, tuple(compress(names, can_run)), times)
            if min(times or [math.inf]) < 1e30:
                kept.append(record)
        return kept


def last_resort_wins(records: Iterable[Record]) -> list[Conditions]:
    """Describe the problems on which the naive solver wins: by their kind, and up to what work."""
    wins: Counter[tuple[tuple[Any, ...], int]] = Counter()  # By kind and power of two of the work.
    for record in records:
        if solvers.is_naive(str(winner_of(record))) and is_usable(record):
            p = Conv(record.problem)
            narrow = min(p.cg, p.kg) <= _NARROW
            side = narrow and ("in_per_group" if p.cg <= p.kg else "out_per_group")
            kind = (p.form.layouts[0], p.f == 1, p.g > 1, side)
            wins[kind, CONV.flops(record.problem).bit_length()] += 1
    most: dict[tuple[Any, ...], int] = {}
    for (kind, bits), won in wins.items():
        if won >= _LEAST_WINS:
            most[kind] = max(most.get(kind, 0), bits)
    return [
        {"layout": layout, "filter_1x1": pointwise, "grouped": grouped, "flops": {"max": 2**bits}}
        | ({side: {"max": _NARROW}} if side else {})
        for (layout, pointwise, grouped, side), bits in most.items()
    ]


def known_solvers(records: Iterable[Record], screen: Screen) -> list[Known]:
    """Return the solvers that ran at least once, by name, each with its rules."""
    examples: dict[int, ConvProblem] = {}
    totals: Counter[int] = Counter()
    listed: dict[str, Counter[int]] = defaultdict(Counter)
    for record in records:
        problem = cast(ConvProblem, record.problem)
        kind = kind_of(problem) & KIND_MASK
        examples.setdefault(kind, problem)
        totals[kind] += 1
        for name in record.candidates:
            listed[cast(str, name)][kind] += 1
    facts: dict[int, Facts] = {kind: problem.facts() for kind, problem in examples.items()}
    known = []
    for name, kinds in sorted(listed.items()):
        own = [(facts[kind], count) for kind, count in kinds.items()]
        chances = [
            (facts[kind], count)
            for kind, count in totals.items()
            if not isinstance(screen.for_kind(name, examples[kind]), str)
        ]
        known.append((_ruled if screen.is_ruled(name) else _unruled)(name, own, chances))
    first, *rest = known
    # Metadata is slow to load, so repeats go; but the first entry sets the order of the facts.
    return [first, *map(_without_repeats, rest)]


def _without_repeats(known: Known) -> Known:
    requires = known.requires
    seen = {k: v for k, v in known.seen.items() if v not in (requires.get(k), [requires.get(k)])}
    return known._replace(seen=seen)


def _ruled(name: str, own: list[tuple[Facts, int]], chances: list[tuple[Facts, int]]) -> Known:
    seen = {}
    for fact in () if solvers.is_sure(name) else ("dtype", "layout"):
        missed: Counter[str] = Counter()
        for facts, count in chances:
            missed[facts[fact]] += count
        listed = {facts[fact] for facts, _ in own}
        if never := [one for one in missed.keys() - listed if missed[one] >= _LEAST_CHANCES]:
            seen[fact] = {"not": sorted(never)}
    return Known(name, seen=seen)


def _unruled(name: str, own: list[tuple[Facts, int]], everything: list[tuple[Facts, int]]) -> Known:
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
