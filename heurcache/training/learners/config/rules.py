"""Which configurations a model offers, and to which problems."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from heurcache.devices.names import Arch
from heurcache.families.conditions import Conditions, Facts, holds
from heurcache.families.conv.convolution import form_of, kind_of
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.metadata import Known
from heurcache.model.recipes.instance import read_instance

# With this many, a file is about 1 MB. The rarest winners are left out past it.
MAX_CONFIGURATIONS = 1000

_SOLVERS_OF_ONE_DIMENSION = ("ConvHipImplicitGemm", "ConvBinWinograd", "ConvAsm")
_SIXTEEN_BITS = {"fp16", "bf16"}


class Win(NamedTuple):
    """A tuned winner. `is_guess` marks a starting model's pick, which nobody measured."""

    problem: ConvProblem
    name: str
    solver: str
    device: Arch
    is_guess: bool = False

    @property
    def group(self) -> tuple[str, str, bool]:
        """What it competed within."""
        return self.device.name, self.solver, self.is_guess


def are_twins(solver: str, other: str) -> bool:
    """Say whether two solvers are one, or the 2D and 3D builds of the same kernels."""
    return solver.replace("3D", "") == other.replace("3D", "")


def solver_requires(solver: str) -> Conditions:
    if solver.startswith(_SOLVERS_OF_ONE_DIMENSION):
        return {"spatial_dim": 3 if "3D" in solver else 2}
    return {}


def known_configurations(group: tuple[str, str, bool], wins: Sequence[Win]) -> list[Known]:
    """Return what to offer within `group`, the most frequent winner first.

    Another arch's winners may not be built for this one, and are left out. A twin solver's are
    offered if their family and specialization also won here, and so are a starting model's picks.
    """
    arch, solver, _ = group
    counts = Counter(win.name for win in wins if win.group == group)
    variants = set(map(_variant, counts))
    twins = Counter(win.name for win in wins if win.device.name == arch and not win.is_guess)
    borrowed = [name for name, _ in twins.most_common() if _variant(name) in variants]
    guessed = Counter(win.name for win in wins if win.is_guess and win.solver == solver)
    names = [name for name, _ in counts.most_common()] + borrowed
    names += [name for name, _ in guessed.most_common()]

    served: dict[str, dict[int, Facts]] = defaultdict(dict)
    dtypes: dict[str, set[str]] = defaultdict(set)
    for win in wins:
        if win.group == group and kind_of(win.problem) not in served[win.name]:
            served[win.name][kind_of(win.problem)] = win.problem.facts()
        dtypes[win.name].add(form_of(win.problem).facts()["dtype"])
    return [
        _known(name, solver, list(served[name].values()), dtypes[name])
        for name in list(dict.fromkeys(names))[:MAX_CONFIGURATIONS]
    ]


def _known(name: str, solver: str, served: Sequence[Facts], dtypes: set[str]) -> Known:
    instance = read_instance(name)
    # A recorded win overrules our reading of the name, which another version may not share.
    requires = {
        fact: condition
        for fact, condition in {**solver_requires(solver), **instance.requires}.items()
        if all(holds(condition, facts[fact]) for facts in served)
    }
    if not name.startswith("Device"):
        return Known(name, requires)
    # CK's names leave out the type, though each width of type has instances of its own.
    widened = dtypes | _SIXTEEN_BITS if dtypes & _SIXTEEN_BITS else dtypes
    return Known(name, requires, {"dtype": sorted(widened)})


def _variant(name: str) -> tuple[str | None, int]:
    family, fields, _ = read_instance(name)
    return family, fields.get("specialization", 0)
