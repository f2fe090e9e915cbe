"""`Family`: what one kind of problem means, such as convolutions or the rows of a tuner's table.

The rest of the package knows no particular kind of problem. It asks the problem's family.
"""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from heurcache.devices.names import Arch
from heurcache.families.conditions import Facts

# A problem is whatever its family accepts.
Problem = Any
# A candidate is a kernel's name, or a configuration given as text or as named values.
Candidate = str | Mapping[str, Any]
# A function that says why one kernel cannot run a problem, or returns `None` if it can.
Test = Callable[[Problem], str | None]


class Record(NamedTuple):
    """One problem and the candidates that were measured on it.

    `times_ms` has one time for each of `candidates`, with `inf` for a run that failed. It is
    `None` if only the winner is known. `candidates` then holds just the winner, or several
    candidates that tied, of which the first counts as the winner.
    """

    problem: Problem
    candidates: tuple[Candidate, ...]
    times_ms: tuple[float, ...] | None


class Packing(NamedTuple):
    """Accessors for problems that precompute what a ranking needs when they are constructed.

    Such problems are ranked fastest, because the ranker does not have to build their facts.
    """

    # The class of the packed problems.
    type: type
    # Returns bytes that identify the problem, for use as a dictionary key.
    token: Callable[[Any], bytes]
    # The name of the recipe whose features `row` returns.
    recipe: str
    # Returns the problem's features, as float32 bytes.
    row: Callable[[Any], bytes]
    # Returns the problem's kind: a bit field that determines some of its facts.
    kind: Callable[[Any], int]
    # For each fact that the kind determines, the mask of the bits that hold it.
    kind_bits: Mapping[str, int]
    # The bits of the kind that `Rules.screen` depends on. Problems that agree in these bits
    # get the same answer from it.
    rule_bits: int
    # Returns the values of the facts that `size_fields` names, in that order.
    sizes: Callable[[Any], tuple[int, ...]]
    size_fields: Sequence[str]


class Rules:
    """What is known about a family's candidates without timing them.

    This base class knows nothing, so it rules nothing out. A family that knows more subclasses
    it. Rules never change after construction, so threads share them.
    """

    # Rules that judge configurations by their values list here every feature of the problem
    # that `screen` reads. If the list is empty, `screen` is only asked about kernels, by name.
    config_features: tuple[str, ...] = ()
    # The version of the library that will run the problems, if the rules are made for one.
    library_version: tuple[int, ...] | None = None

    def screen(self, arch: str, candidate: Any, problem: Problem) -> str | Test | None:
        """Say whether a candidate can run the problems that are of the same kind as `problem`.

        The answer is the reason if it can run none of them, `None` if no rule objects to any
        of them, and otherwise a test to apply to each problem. The caller reuses the answer for
        all problems that agree in `Packing.rule_bits` and in `config_features`.

        Rules that have `config_features` are given a configuration and the problem's features.
        Other rules are given a kernel's name and the problem itself.
        """
        return None

    def kernels_for(self, arch: str, problem: Problem, known: Sequence[str]) -> Sequence[str]:
        """Name every kernel that may run problems of this kind, in the library of `known`."""
        return ()

    def workspace_bytes(self, kernel: str, problem: Problem) -> int | None:
        """Return the workspace that a kernel needs for a problem it can run, or `None`.

        `None` means that the size is not known.
        """
        return None

    def over_workspace(self, kernel: str, problem: Problem, limit: float) -> str | None:
        """Say why a kernel does not fit in `limit` bytes of workspace, or return `None`."""
        return None

    def is_last_resort(self, kernel: str) -> bool:
        """Say whether a kernel should be ranked first only where it is known to win."""
        return False

    def min_times_ms(self, arch: str, kernels: Sequence[str], problem: Problem) -> list[float]:
        """Return a lower bound on each kernel's time, from the device's peak rates."""
        return [0.0] * len(kernels)

    def with_memory(self, memory_bytes: int) -> "Rules":
        """Return rules whose `screen` also refuses kernels that need more memory than this."""
        return self


class Family(ABC):
    """One kind of problem. A family never changes after construction, so threads share it.

    A subclass sets `name` and implements the four abstract methods. Every other method has a
    default that is derived from those four. Two optional objects add to this core: `rules` says
    which candidates can run, and `packing` makes ranking faster.
    """

    # The name by which a model's file refers to the family.
    name: str
    rules: Rules = Rules()
    packing: Packing | None = None

    # What messages call the problems that share a `group`.
    group_noun = "problem"
    # The key under which an erratum states its conditions on this family's problems.
    errata_key = "when_fields"
    # The facts by which an evaluation always breaks its scores down.
    headings: tuple[str, ...] = ()
    # Whether problems with similar facts behave alike, so that a problem can copy the winner of
    # its nearest neighbour.
    is_tabular = False

    @abstractmethod
    def accept(self, given: object) -> Problem:
        """Take a problem, or the result of `to_json` on one. Raises `InvalidProblem`."""

    @abstractmethod
    def parse(self, text: str) -> Sequence[Problem]:
        """Read the problems that someone typed or pasted. Raises `InvalidProblem`."""

    @abstractmethod
    def to_json(self, problem: Problem) -> str | Mapping[str, Any]:
        """Return the problem as it is written in files and in JSON output."""

    @abstractmethod
    def facts(self, problem: Problem) -> Facts:
        """Return the problem's named values, which conditions test and learners learn from."""

    def features(self, problem: Problem) -> Facts:
        """Return what a table model reads: the facts, or more useful values derived from them."""
        return self.facts(problem)

    def flops(self, problem: Problem) -> int:
        """Return the number of floating-point operations in the problem, or 0 if unknown."""
        return 0

    def text(self, problem: Problem) -> str:
        """Write the problem on one line."""
        return candidate_text(self.to_json(problem))

    def on(self, device: Arch, given: object) -> object:
        """Add the device to what a caller gave, if this family's problems name their device."""
        return given

    def as_run_on(self, arch: str, problem: Problem) -> Problem:
        """Return the problem that this arch really runs when it is asked for `problem`."""
        return problem

    def group(self, problem: Problem) -> str:
        """Name the group of problems that are held out of training together with this one.

        Holding out whole groups keeps near copies of a test problem out of the training data.
        """
        pairs = [
            (name, float(value) if isinstance(value, (int, float)) else str(value))
            for name, value in self.facts(problem).items()
        ]
        return repr(sorted(pairs))

    def labels(self, problem: Problem) -> Mapping[str, str]:
        """Return the problem's label for each fact by which an evaluation breaks scores down."""
        facts = self.facts(problem).items()
        return {name: f"{name}={value}" for name, value in facts if isinstance(value, (str, bool))}

    def address(self, problem: Problem) -> tuple[str, str]:
        """Return two strings that together identify the problem.

        The first is a stem that many problems may share, and the second is the rest. Model files
        store their measured winners by address, so a problem's address must never change.
        """
        values: dict[str, int | str] = {}
        for name, value in self.facts(problem).items():
            is_whole_number = isinstance(value, (int, float)) and value % 1 == 0
            values[name] = int(value) if is_whole_number else str(value)
        return json.dumps(values, sort_keys=True), ""

    def with_memory(self, memory_bytes: int) -> Self:
        """Return a copy of this family whose rules know how much memory the GPU has."""
        family = copy.copy(self)
        family.rules = self.rules.with_memory(memory_bytes)
        return family


def candidate_text(candidate: Candidate) -> str:
    """Write a candidate on one line."""
    return candidate if isinstance(candidate, str) else json.dumps(dict(candidate), default=str)


def candidate_key(candidate: object) -> Hashable:
    """Return a hashable key for a candidate. Raises `TypeError` if it is not a candidate."""
    if isinstance(candidate, str):
        return candidate
    # `dict` is listed first because testing for it is much faster than testing for `Mapping`.
    if isinstance(candidate, (dict, Mapping)):
        return frozenset(candidate.items())
    raise TypeError
