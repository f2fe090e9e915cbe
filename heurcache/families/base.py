"""`Family`: what a kind of problem means. The rest of the package asks it, and knows no kind."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from heurcache._runtime.files import StrPath
from heurcache.devices.names import Arch
from heurcache.families.conditions import Facts

Problem = Any  # Whatever its family accepts.
Candidate = str | Mapping[str, Any]
Test = Callable[[Problem], str | None]  # Says why a kernel cannot run a problem.


class Record(NamedTuple):
    """One problem and its measured candidates.

    `times_ms` runs parallel to `candidates`, with `inf` for a run that failed. It is `None` where
    only the winner is known, which is then the one candidate, or the first of several that tied.
    """

    problem: Problem
    candidates: tuple[Candidate, ...]
    times_ms: tuple[float, ...] | None


class Packing(NamedTuple):
    """How to read problems that were worked out in advance, which are then ranked fastest.

    A problem's `token` identifies it, and its `row` is what the recipe `recipe` makes of it. Its
    `kind` settles the facts in `kind_bits`, each in the bits given there. `Family.screen` goes by
    its `rule_bits` alone. Its `sizes` are the facts named in `size_fields`.
    """

    type: type
    token: Callable[[Any], bytes]
    recipe: str
    row: Callable[[Any], bytes]
    kind: Callable[[Any], int]
    kind_bits: Mapping[str, int]
    rule_bits: int
    sizes: Callable[[Any], tuple[int, ...]]
    size_fields: Sequence[str]


class Family(ABC):
    """It holds no state, so threads share it. A model's file names it by `name`."""

    name: str
    group_noun = "problem"  # What to call a `group` in messages.
    errata_key = "when_fields"  # Where an erratum states its conditions on such problems.
    headings: tuple[str, ...] = ()  # Facts by which scores are always broken down.
    packing: Packing | None = None
    misfit_features: tuple[str, ...] = ()  # All that `misfit` reads; without any it is not asked.
    is_tabular = False  # Whether problems with like facts are near, so that one can copy another.

    @abstractmethod
    def accept(self, given: object) -> Problem:
        """Take a problem, or what `to_json` made of one. Raises `InvalidProblem`."""

    @abstractmethod
    def parse(self, text: str) -> Sequence[Problem]:
        """Read the problems that someone typed or pasted. Raises `InvalidProblem`."""

    @abstractmethod
    def to_json(self, problem: Problem) -> str | Mapping[str, Any]:
        """Spell a problem for files and output."""

    @abstractmethod
    def facts(self, problem: Problem) -> Facts:
        """Return the named values that conditions test, and that any learner can learn from."""

    def features(self, problem: Problem) -> Facts:
        """Return what a table model reads: the facts, or more telling ones derived from them."""
        return self.facts(problem)

    def on(self, device: Arch, given: object) -> object:
        """Complete what a caller gave with the device, if problems name theirs."""
        return given

    def misfit(self, features: Facts, candidate: Candidate) -> str | None:
        """Say why a configuration's own values keep it from running such a problem."""
        return None

    def scan(self, path: StrPath) -> tuple[Sequence[Problem], Sequence[str]] | None:
        """Read a workload, with notes on what was passed over; `None` if workloads are tables."""
        return None

    def as_run_on(self, arch: str, problem: Problem) -> Problem:
        """Return the problem that this arch really runs when asked for `problem`."""
        return problem

    def group(self, problem: Problem) -> str:
        """Name what is held out together, so that no near twin of a test is trained on."""
        facts = self.facts(problem).items()
        return repr(
            sorted((k, float(v) if isinstance(v, (int, float)) else str(v)) for k, v in facts)
        )

    def labels(self, problem: Problem) -> Mapping[str, str]:
        """Return the problem's heading under each fact by which scores are broken down."""
        facts = self.facts(problem).items()
        return {name: f"{name}={value}" for name, value in facts if isinstance(value, (str, bool))}

    def text(self, problem: Problem) -> str:
        """Spell a problem on one line."""
        return candidate_text(self.to_json(problem))

    def address(self, problem: Problem) -> tuple[str, str]:
        """Tell a problem from all others, for ever: by a stem that many may share, and the rest."""
        facts: Mapping[str, Any] = self.facts(problem)
        values = {
            name: int(value) if isinstance(value, (int, float)) and value % 1 == 0 else str(value)
            for name, value in facts.items()
        }
        return json.dumps(values, sort_keys=True), ""

    # What is known of kernels, by name, without timing them. By default, nothing.

    def screen(self, arch: str, kernel: str, problem: Problem) -> str | Test | None:
        """Say why a kernel runs no problem of this one's kind, or return the test that each needs.

        Without a `packing`, all problems are of one kind.
        """
        return None

    def kernels_for(self, arch: str, problem: Problem, known: Sequence[str]) -> Sequence[str]:
        """Name all kernels of the `known` ones' library that may run problems of this kind."""
        return ()

    def with_memory(self, memory_bytes: int) -> "Family":
        """Return this family with a `screen` that also refuses what so much memory cannot hold."""
        return self

    def workspace_bytes(self, kernel: str, problem: Problem) -> int | None:
        """Return the workspace of a kernel that can run the problem, or `None` if unknown."""
        return None

    def over_workspace(self, kernel: str, problem: Problem, limit: float) -> str | None:
        """Say why a kernel does not fit in `limit` bytes of workspace."""
        return None

    def is_last_resort(self, kernel: str) -> bool:
        """Say whether a kernel should lead only where it is known to win."""
        return False

    def flops(self, problem: Problem) -> int:
        """Return the problem's arithmetic, or 0 if unknown."""
        return 0

    def least_ms(self, arch: str, kernels: Sequence[str], problem: Problem) -> list[float]:
        """Return for each kernel a time that the device's peak rates do not let it beat."""
        return [0.0] * len(kernels)


def candidate_text(candidate: Candidate) -> str:
    """Spell a candidate on one line."""
    return candidate if isinstance(candidate, str) else json.dumps(dict(candidate), default=str)


def candidate_key(candidate: object) -> Hashable:
    """Return what identifies a candidate. Raises `TypeError` for anything that is not one."""
    if isinstance(candidate, str):
        return candidate
    if isinstance(candidate, (dict, Mapping)):
        return frozenset(candidate.items())
    raise TypeError
