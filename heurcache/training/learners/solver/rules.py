"""Working out, from the records, which problems a model should offer each solver for.

MIOpen's own rules decide for the solvers that `families.conv.solvers` lists. For any other solver,
we go by what its name says and by the problems on which it was timed.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

from heurcache.families.base import Record
from heurcache.families.conditions import Conditions, Facts, holds
from heurcache.families.conv import CONV, solvers
from heurcache.families.conv.convolution import TRAIT_BITS, form_of
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.records import is_usable, winner_of
from heurcache.model.metadata import KnownCandidate
from heurcache.training.learners.solver.screen import Screen, rule_kind

# What the name of one of MIOpen's solvers says that it requires, as (fact, pattern, condition). For
# each fact, the first pattern that matches decides. A condition is dropped if a record breaks it.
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

# The facts that `KnownCandidate.seen` can hold, in the order in which they narrow a ranking.
_FORM_FACTS = ("direction", "spatial_dim", "dtype", "layout")
_SHAPE_FACTS = ("filter_1x1", "filter_3x3", "grouped", "strided", "dilated")
# A solver's absence from the records of some shape is taken as a limit of the solver only if, at
# its usual rate, it would have been listed at least this many times in those records.
_MIN_EXPECTED_LISTINGS = 8
# Some of MIOpen's solvers have further conditions that our rules do not reproduce. Such a solver is
# not offered for a type or layout if this many records of it could have listed it, and none did.
_MIN_MISSED_CHANCES = 30
# The naive solver may be ranked first up to the largest amount of work at which it won at least
# this many times. Amounts of work are grouped by their power of two.
_MIN_NAIVE_WINS = 2
# With at most this many channels in a group, the tiles of a matrix kernel are mostly empty.
_MAX_NARROW_CHANNELS = 8

# For each kind of problem: the facts of that kind, and a number of records.
_Tally = Sequence[tuple[Facts, int]]


class _NaiveKind(NamedTuple):
    """The traits that decide whether the naive solver can win, apart from the amount of work."""

    layout: str
    filter_1x1: bool
    grouped: bool
    narrow_side: str | None  # The fact that holds the smaller channel count, if that is narrow.


def last_resort_wins(records: Iterable[Record]) -> list[Conditions]:
    """Return conditions that describe the problems on which the naive solver wins."""
    wins: Counter[tuple[_NaiveKind, int]] = Counter()
    for record in records:
        if solvers.is_naive(str(winner_of(record))) and is_usable(record):
            flops_bits = CONV.flops(record.problem).bit_length()
            wins[_naive_kind(record.problem), flops_bits] += 1

    max_flops: dict[_NaiveKind, int] = {}
    for (kind, flops_bits), count in wins.items():
        if count >= _MIN_NAIVE_WINS:
            max_flops[kind] = max(max_flops.get(kind, 0), 2**flops_bits)

    regions: list[Conditions] = []
    for kind, flops in max_flops.items():
        region: dict[str, Any] = {
            "layout": kind.layout,
            "filter_1x1": kind.filter_1x1,
            "grouped": kind.grouped,
            "flops": {"max": flops},
        }
        if kind.narrow_side is not None:
            region[kind.narrow_side] = {"max": _MAX_NARROW_CHANNELS}
        regions.append(region)
    return regions


def _naive_kind(problem: ConvProblem) -> _NaiveKind:
    facts = problem.facts()
    smaller_side = min("in_per_group", "out_per_group", key=facts.__getitem__)
    is_narrow = facts[smaller_side] <= _MAX_NARROW_CHANNELS
    return _NaiveKind(
        layout=form_of(problem).layouts[0],
        filter_1x1=facts["filter_1x1"],
        grouped=facts["grouped"],
        narrow_side=smaller_side if is_narrow else None,
    )


def known_solvers(records: Iterable[Record], screen: Screen) -> list[KnownCandidate]:
    """Return every solver that the records list, sorted by name, with the problems it serves."""
    example_by_kind: dict[int, ConvProblem] = {}
    records_by_kind: Counter[int] = Counter()
    listings_by_solver: dict[str, Counter[int]] = defaultdict(Counter)
    for record in records:
        problem = cast(ConvProblem, record.problem)
        kind = rule_kind(problem)
        example_by_kind.setdefault(kind, problem)
        records_by_kind[kind] += 1
        for candidate in record.candidates:
            listings_by_solver[cast(str, candidate)][kind] += 1
    facts_by_kind = {kind: problem.facts() for kind, problem in example_by_kind.items()}

    known = []
    for name, listings_by_kind in sorted(listings_by_solver.items()):
        listings = [(facts_by_kind[kind], count) for kind, count in listings_by_kind.items()]
        # The records that could have listed the solver, as far as the rules tell.
        chances = [
            (facts_by_kind[kind], count)
            for kind, count in records_by_kind.items()
            if not isinstance(screen.for_kind(name, example_by_kind[kind]), str)
        ]
        if screen.has_rules(name):
            known.append(_solver_with_rules(name, listings, chances))
        else:
            known.append(_solver_without_rules(name, listings, chances))
    # Metadata is slow to load, so redundant conditions are left out. The first entry stays whole,
    # because it sets the order in which the facts narrow a ranking.
    first, *rest = known
    return [first, *map(_without_redundant_conditions, rest)]


def _without_redundant_conditions(known: KnownCandidate) -> KnownCandidate:
    """Drop each condition in `seen` that only repeats one in `requires`."""
    seen = {}
    for fact, condition in known.seen.items():
        required = known.requires.get(fact)
        if condition not in (required, [required]):
            seen[fact] = condition
    return known._replace(seen=seen)


def _solver_with_rules(name: str, listings: _Tally, chances: _Tally) -> KnownCandidate:
    """Describe a solver that MIOpen's rules cover, noting any type or layout it never ran on."""
    if solvers.is_sure(name):
        return KnownCandidate(name, seen={})
    seen = {}
    for fact in ("dtype", "layout"):
        listed = {facts[fact] for facts, _ in listings}
        missed: Counter[str] = Counter()
        for facts, count in chances:
            if facts[fact] not in listed:
                missed[facts[fact]] += count
        if never := [value for value, count in missed.items() if count >= _MIN_MISSED_CHANCES]:
            seen[fact] = {"not": sorted(never)}
    return KnownCandidate(name, seen=seen)


def _solver_without_rules(name: str, listings: _Tally, chances: _Tally) -> KnownCandidate:
    """Describe a solver by what its name says, and by the problems on which it was listed."""
    listed = {fact: sorted({facts[fact] for facts, _ in listings}) for fact in TRAIT_BITS}
    requires = {
        fact: condition
        for fact, condition in _conditions_in_name(name).items()
        if all(holds(condition, value) for value in listed[fact])
    }
    seen: dict[str, Any] = {fact: listed[fact] for fact in _FORM_FACTS}

    comparable = [
        (facts, count)
        for facts, count in chances
        if all(facts[fact] in listed[fact] for fact in _FORM_FACTS)
    ]
    listing_rate = sum(count for _, count in listings) / sum(count for _, count in comparable)
    for fact in _SHAPE_FACTS:
        missed = sum(count for facts, count in comparable if facts[fact] not in listed[fact])
        if fact not in requires and missed * listing_rate >= _MIN_EXPECTED_LISTINGS:
            seen[fact] = listed[fact]
    return KnownCandidate(name, requires, seen)


def _conditions_in_name(name: str) -> dict[str, Any]:
    conditions: dict[str, Any] = {}
    if _MIOPEN_NAME.match(name):
        for fact, pattern, condition in _BY_NAME:
            if re.search(pattern, name):
                conditions.setdefault(fact, condition)
    return conditions
