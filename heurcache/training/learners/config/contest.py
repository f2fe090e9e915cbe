"""Which configurations a model offers to which problems, and so what each winner has beaten."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from heurcache.devices.names import Arch
from heurcache.families.conditions import Conditions, Facts, holds
from heurcache.families.conv.convolution import kind_of
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.catalog import Catalog
from heurcache.model.metadata import Known
from heurcache.model.recipes.instance import demands, read_instance

# With this many, a file is about 1 MB. The rarest winners are left out past it.
MAX_CONFIGURATIONS = 2000
# A type with this many wins has shown its own kernels, and is lent none.
_PLENTY = 1000

_SOLVERS_OF_ONE_DIMENSION = ("ConvHipImplicitGemm", "ConvBinWinograd", "ConvAsm")
_SIXTEEN_BITS = {"fp16", "bf16"}
# Their databases give each assembly kernel the same number in MIOpen's list.
_SHARE_ASSEMBLY = {"gfx942", "gfx950"}

_Group = tuple[str, str, bool]


class Settings(NamedTuple):
    """`detail` scales a convolution's fine features; at 0 only its GEMM's outline is seen."""

    steps: int
    batch: int
    width: int
    rank: int
    pair_width: int
    detail: float
    weight_decay: float
    dropout: float = 0.2
    learning_rate: float = 0.01


class Win(NamedTuple):
    """A tuned winner. `is_guess` marks a starting model's pick, which nobody measured."""

    problem: ConvProblem
    name: str
    solver: str
    device: Arch
    weight: float = 1.0
    is_guess: bool = False

    @property
    def group(self) -> _Group:
        """What it competed within."""
        return self.device.name, self.solver, self.is_guess


class Contest:
    """The wins of every group at once. `offers[offer[i]]` marks the `names` that win i beat."""

    def __init__(self, wins: Sequence[Win]) -> None:
        facts = {_likeness(win): win.problem for win in wins}
        self._facts = {likeness: problem.facts() for likeness, problem in facts.items()}
        self._wins: dict[_Group, Counter[str]] = defaultdict(Counter)
        self._served: dict[_Group, dict[str, set[Hashable]]] = defaultdict(lambda: defaultdict(set))
        self._dtypes: dict[_Group, Counter[str]] = defaultdict(Counter)
        for win in wins:
            group, likeness = win.group, _likeness(win)
            self._wins[group][win.name] += 1
            self._served[group][win.name].add(likeness)
            self._dtypes[group][self._facts[likeness]["dtype"]] += 1
        self.known = {group: self._known(group) for group in self._wins}
        self.names = sorted({str(one.name) for known in self.known.values() for one in known})

        place = {name: index for index, name in enumerate(self.names)}
        catalogs = {group: Catalog(known) for group, known in self.known.items()}
        self.wins = [win for win in wins if win.name in catalogs[win.group].index]
        self.winner = np.array([place[win.name] for win in self.wins])
        kinds: dict[tuple[_Group, Hashable], int] = {}
        self.offer = np.array(
            [kinds.setdefault((win.group, _likeness(win)), len(kinds)) for win in self.wins]
        )
        self.offers = np.zeros((len(kinds), len(self.names)), bool)
        places = {g: np.array([place[str(n)] for n in one.names]) for g, one in catalogs.items()}
        for offer, (group, likeness) in zip(self.offers, kinds, strict=True):
            offer[places[group][catalogs[group].offered(self._facts[likeness])]] = True

    def _known(self, group: _Group) -> list[Known]:
        """Return what `group` offers: its winners, most frequent first, then those lent."""
        own = self._served[group]
        plentiful = {dtype for dtype, wins in self._dtypes[group].items() if wins >= _PLENTY}
        variants = set(map(_variant, own))
        dtypes: dict[str, set[str]] = defaultdict(set)
        for other in sorted(self._wins, key=lambda other: other != group):
            for name, _ in self._wins[other].most_common():
                served = {facts["dtype"] for facts in self._each(self._served[other][name])}
                if other == group:
                    dtypes[name] |= served
                elif served - plentiful and _lends(other, group, _variant(name) in variants):
                    dtypes[name] |= served - plentiful
        known = []
        for name, served in list(dtypes.items())[:MAX_CONFIGURATIONS]:
            won = self._each(own.get(name, ()))
            # A recorded win overrules our reading of the name, which another version may not share.
            requires = {
                fact: condition
                for fact, condition in {**solver_requires(group[1]), **demands(name)}.items()
                if all(holds(condition, facts[fact]) for facts in won)
            }
            # CK's names leave out the type, though each type has instances of its own.
            alike = _SIXTEEN_BITS - plentiful if served & _SIXTEEN_BITS else set()
            seen = {"dtype": sorted(served | alike)} if name.startswith("Device") else {}
            known.append(Known(name, requires, seen))
        return known

    def _each(self, likenesses: Iterable[Hashable]) -> list[Facts]:
        return [self._facts[likeness] for likeness in likenesses]


def are_twins(solver: str, other: str) -> bool:
    """Say whether two solvers are one, or the 2D and 3D builds of the same kernels."""
    return solver.replace("3D", "") == other.replace("3D", "")


def solver_requires(solver: str) -> Conditions:
    if solver.startswith(_SOLVERS_OF_ONE_DIMENSION):
        return {"spatial_dim": 3 if "3D" in solver else 2}
    return {}


def _lends(lender: _Group, group: _Group, is_familiar: bool) -> bool:
    """Say whether there is reason to think that `group` has a kernel that won in `lender`.

    CK leaves some instances out on each arch. Its 2D and 3D lists differ only by whole variants.
    """
    arch, solver, is_guess = lender
    if is_guess:
        return solver == group[1]
    if solver.startswith("ConvAsmImplicitGemmGTC"):
        return {arch, group[0]} <= _SHARE_ASSEMBLY
    return arch == group[0] and is_familiar


def _variant(name: str) -> Hashable:
    family, fields, _ = read_instance(name)
    merges = fields.get("merged_groups", 1) > 1
    return family, fields.get("specialization"), merges, "+" in name.rpartition(">")[2]


def _likeness(win: Win) -> Hashable:
    """Return all that a configuration's rules can test of the win's problem."""
    return kind_of(win.problem), win.problem.weight_shape[:2], win.problem.groups
