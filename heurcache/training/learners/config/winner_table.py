"""The tuned winners, and the configurations that each one is taken to have beaten.

A perf-db records only the winner for each problem. To learn from that, we need to know what else
could have won. We take it to be every configuration that the model would offer for the problem.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from heurcache.devices.names import Arch
from heurcache.families.conditions import Conditions, Facts, holds
from heurcache.families.conv.convolution import kind_of
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.catalog import Catalog
from heurcache.model.metadata import KnownCandidate
from heurcache.model.recipes.instance import demands, read_instance

# With this many configurations, a model's file is about 1 MB. Beyond it, the rarest are left out.
MAX_CONFIGURATIONS = 2000
# If a data type has fewer recorded winners than this, the model also offers for it the kernels that
# won on related devices or solvers. With more, the type has shown which kernels it has.
_ENOUGH_WINS_PER_DTYPE = 1000

# Each solver whose name starts like this serves either 2D or 3D problems, never both.
_SOLVERS_OF_ONE_DIMENSION = ("ConvHipImplicitGemm", "ConvBinWinograd", "ConvAsm")
_16_BIT_DTYPES = {"fp16", "bf16"}
# These archs have the same assembly kernels: their databases give each kernel the same number in
# MIOpen's list.
_ARCHS_SHARING_ASSEMBLY = {"gfx942", "gfx950"}


class WinGroup(NamedTuple):
    """Wins that were chosen from the same set of configurations."""

    arch: str
    solver: str
    is_guess: bool


class Win(NamedTuple):
    """The configuration `name` won on `problem`.

    `weight` is its relative chance of being drawn into a batch. `is_guess` marks the pick of a
    starting model, which nobody has measured.
    """

    problem: ConvProblem
    name: str
    solver: str
    device: Arch
    weight: float = 1.0
    is_guess: bool = False

    @property
    def group(self) -> WinGroup:
        return WinGroup(self.device.name, self.solver, self.is_guess)


class WinnerTable:
    """The wins of all groups, as the arrays that the network is trained on.

    Attributes:
        known: For each group, the configurations that its model offers, with their conditions.
        names: The configurations of all groups, sorted. The arrays refer to them by index.
        wins: The given wins, without those whose configuration was too rare to keep.
        winner: For each win, the index of its configuration.
        offers: Masks over `names`. Each marks what is offered for one class of problem in a group.
        offer: For each win, its row of `offers`. Win i has beaten the rest of `offers[offer[i]]`.
    """

    def __init__(self, wins: Sequence[Win]) -> None:
        examples = {_problem_class(win): win.problem for win in wins}
        self._facts_by_class = {key: problem.facts() for key, problem in examples.items()}
        self._wins_by_name: dict[WinGroup, Counter[str]] = defaultdict(Counter)
        self._wins_by_dtype: dict[WinGroup, Counter[str]] = defaultdict(Counter)
        self._classes_won: dict[tuple[WinGroup, str], set[Hashable]] = defaultdict(set)
        for win in wins:
            group, problem_class = win.group, _problem_class(win)
            self._wins_by_name[group][win.name] += 1
            self._wins_by_dtype[group][self._facts_by_class[problem_class]["dtype"]] += 1
            self._classes_won[group, win.name].add(problem_class)

        self.known = {group: self._known_in(group) for group in self._wins_by_name}
        self.names = sorted({str(config.name) for known in self.known.values() for config in known})
        index_of = {name: index for index, name in enumerate(self.names)}
        catalogs = {group: Catalog(known) for group, known in self.known.items()}
        self.wins = [win for win in wins if win.name in catalogs[win.group].index]
        self.winner = np.array([index_of[win.name] for win in self.wins])

        offer_keys = [(win.group, _problem_class(win)) for win in self.wins]
        row_of = {key: row for row, key in enumerate(dict.fromkeys(offer_keys))}
        self.offer = np.array([row_of[key] for key in offer_keys])
        self.offers = np.zeros((len(row_of), len(self.names)), bool)
        # A catalog numbers its own configurations. These arrays turn those numbers into ours.
        indexes = {
            group: np.array([index_of[str(name)] for name in catalog.names])
            for group, catalog in catalogs.items()
        }
        for (group, problem_class), row in row_of.items():
            offered = catalogs[group].offered(self._facts_by_class[problem_class])
            self.offers[row, indexes[group][offered]] = True

    def _known_in(self, group: WinGroup) -> list[KnownCandidate]:
        """Return the configurations that the group's model offers, with their conditions."""
        well_covered = {
            dtype
            for dtype, count in self._wins_by_dtype[group].items()
            if count >= _ENOUGH_WINS_PER_DTYPE
        }
        known = []
        dtypes_by_name = self._dtypes_by_name(group, well_covered)
        for name, dtypes in islice(dtypes_by_name.items(), MAX_CONFIGURATIONS):
            # A recorded win overrules our reading of the name, since another version of MIOpen may
            # mean something else by it.
            won = self._facts_won(group, name)
            requires = {
                fact: condition
                for fact, condition in {**solver_requires(group.solver), **demands(name)}.items()
                if all(holds(condition, facts[fact]) for facts in won)
            }
            seen = {}
            if name.startswith("Device"):
                # CK has separate instances for each data type, but its names leave the type out. A
                # kernel that won in one 16-bit type is assumed to exist in the other.
                if dtypes & _16_BIT_DTYPES:
                    dtypes = dtypes | (_16_BIT_DTYPES - well_covered)
                seen["dtype"] = sorted(dtypes)
            known.append(KnownCandidate(name, requires, seen))
        return known

    def _dtypes_by_name(self, group: WinGroup, well_covered: set[str]) -> dict[str, set[str]]:
        """Return each configuration that the group offers, with the data types it is offered for.

        The group's own winners come first, the most frequent first. Then come winners borrowed from
        other groups, which are offered only for data types that are not `well_covered`.
        """
        dtypes_by_name = {
            name: _dtypes(self._facts_won(group, name))
            for name, _ in self._wins_by_name[group].most_common()
        }
        own_variants = set(map(_variant, dtypes_by_name))
        for other, wins in self._wins_by_name.items():
            if other == group:
                continue
            for name, _ in wins.most_common():
                dtypes = _dtypes(self._facts_won(other, name)) - well_covered
                if dtypes and _can_borrow(group, other, _variant(name) in own_variants):
                    dtypes_by_name.setdefault(name, set()).update(dtypes)
        return dtypes_by_name

    def _facts_won(self, group: WinGroup, name: str) -> list[Facts]:
        """Return the facts of each class of problem on which `name` won within the group."""
        return [self._facts_by_class[key] for key in self._classes_won.get((group, name), ())]


def are_twins(solver: str, other: str) -> bool:
    """Return whether two solvers are the same, or are the 2D and 3D builds of the same kernels."""
    return solver.replace("3D", "") == other.replace("3D", "")


def solver_requires(solver: str) -> Conditions:
    """Return what every configuration of this solver requires of a problem."""
    if solver.startswith(_SOLVERS_OF_ONE_DIMENSION):
        return {"spatial_dim": 3 if "3D" in solver else 2}
    return {}


def _dtypes(all_facts: Iterable[Facts]) -> set[str]:
    return {facts["dtype"] for facts in all_facts}


def _can_borrow(group: WinGroup, source: WinGroup, has_variant: bool) -> bool:
    """Return whether there is reason to think that `group` has a kernel that won in `source`.

    CK leaves some instances out on each arch, so nothing of CK's is borrowed from another arch. Its
    2D and 3D lists differ only by whole variants, so a kernel is borrowed from the twin solver if a
    kernel of the same variant has won in `group`, which `has_variant` says.
    """
    if source.is_guess:
        return source.solver == group.solver
    if source.solver.startswith("ConvAsmImplicitGemmGTC"):
        return {source.arch, group.arch} <= _ARCHS_SHARING_ASSEMBLY
    return source.arch == group.arch and has_variant


def _variant(name: str) -> Hashable:
    """Return what a configuration has in common with those that differ only in their tuning."""
    template, fields, _ = read_instance(name)
    merges_groups = fields.get("merged_groups", 1) > 1
    has_split_k_suffix = "+" in name.rpartition(">")[2]
    return template, fields.get("specialization"), merges_groups, has_split_k_suffix


def _problem_class(win: Win) -> Hashable:
    """Return everything about the win's problem that a configuration's conditions can test."""
    return kind_of(win.problem), win.problem.weight_shape[:2], win.problem.groups
