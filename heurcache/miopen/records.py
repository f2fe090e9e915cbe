"""Turning an order of solvers into a find-db record that is safe to write, or saying why none is.

A record lists solvers. The first is the pick, and the others are fall-backs. MIOpen runs the first
solver of a record that it accepts, and never times the problem again. If it accepts none, it runs
Find. So a record follows the order only as far as each solver can be vouched for, and it ends
before the first that cannot: from there on, Find does better.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from heurcache.families.conv import solvers
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.miopen.guesses import spell_guess
from heurcache.miopen.installation import Installation
from heurcache.miopen.measurements import Measurements

MAX_ITEMS = 10  # With more, PyTorch's immediate mode raises an error.

# A job needs room for its other tensors too, so only this share of a GPU's memory is surely spare.
_SPARE_SHARE = 0.5
# What is assumed of a GPU whose memory is not known, such as an integrated one.
_UNKNOWN_MEMORY_BYTES = (8 << 30, math.inf)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Which guesses are allowed. Each field is the option of `export miopen` of the same name."""

    out_of_domain: bool = False
    no_immediate: bool = False
    max_workspace: int | None = None
    borrow: str | None = None


class NoSafeGuess(Exception):
    """The problem must be left to Find. The message is the same for all problems with one cause."""


class Guess(NamedTuple):
    """The solver that is expected to run, the find-db's line that makes it run, and the grounds."""

    solver: str
    record: str
    grounds: str


class RecordBuilder:
    """Builds the record of one problem."""

    def __init__(
        self,
        problem: ConvProblem,
        installation: Installation,
        measurements: Measurements,
        policy: Policy,
    ) -> None:
        self.problem, self._measurements, self._policy = problem, measurements, policy
        self._workspaces: dict[str, int | None] = {}
        choices = installation.memory_choices_bytes or _UNKNOWN_MEMORY_BYTES
        smallest, largest, tensor_bytes = choices[0], choices[-1], solvers.tensor_bytes(problem)
        # A workspace of up to `_spare_bytes` is safe, and one over `_possible_bytes` cannot fit.
        self._possible_bytes = max(0, largest - tensor_bytes)
        self._spare_bytes = max(0, min(_SPARE_SHARE * smallest, smallest - tensor_bytes))
        if policy.max_workspace is not None:
            self._possible_bytes = min(policy.max_workspace, self._possible_bytes)
            self._spare_bytes = self._possible_bytes

    def may_fit(self, solver: str) -> bool:
        """Say false for a solver whose workspace cannot be had, so that Find would not run it."""
        workspace_bytes = self._known_workspace_bytes(solver)
        if workspace_bytes is None:
            workspace_bytes = solvers.workspace_bytes(solver, self.problem)
        return (workspace_bytes or 0) <= self._possible_bytes

    def build(self, order: Iterable[tuple[str, float]], source: str) -> Guess:
        """`order` gives solvers that may fit with their times in ms, and may raise `NoSafeGuess`.

        `source` completes the grounds, as in "the model picks". Raises `NoSafeGuess` if not even
        the first solver can be vouched for.
        """
        items: dict[str, str] = {}
        time_ns = 0
        try:
            for solver, time_ms in order:
                self._check_naive(solver, is_pick=not items)
                values = f"{self._workspace_bytes(solver)},{self._algorithm(solver)}"
                # MIOpen sorts by time as a 32-bit float, so each time is clearly above the last.
                time_ns = max(round(time_ms * 1e6), time_ns + time_ns // 1000 + 1)
                items[solver] = f"{solver}:{spell_guess(time_ns)},{values}"
                if len(items) == MAX_ITEMS:
                    break
        except NoSafeGuess:
            if not items:
                raise
        if not items:
            raise NoSafeGuess("every solver that the model knows needs too much workspace")
        pick = next(iter(items))
        return Guess(pick, f"{self.problem.key}={';'.join(items.values())}", f"{source} {pick}")

    def _known_workspace_bytes(self, solver: str) -> int | None:
        if solver not in self._workspaces:
            self._workspaces[solver] = self._measurements.workspace_bytes(solver, self.problem)
        return self._workspaces[solver]

    def _check_naive(self, solver: str, *, is_pick: bool) -> None:
        """MIOpen always accepts the naive solver, so listing it keeps Find from ever running."""
        if solvers.is_naive(solver) and not (
            is_pick and self._measurements.naive_wins(self.problem)
        ):
            raise NoSafeGuess(
                "the pick would be the naive solver, and this MIOpen has not measured that it wins"
            )

    def _workspace_bytes(self, solver: str) -> int:
        """The size must be exact.

        With less, immediate mode fails. With more, Find mode skips the solver.
        """
        workspace_bytes = self._known_workspace_bytes(solver)
        if workspace_bytes is not None:
            is_too_large = workspace_bytes > self._spare_bytes
        elif self._policy.no_immediate:
            is_too_large = bool(solvers.over_workspace(solver, self.problem, self._spare_bytes))
        else:
            raise NoSafeGuess(f"the pick, {solver}, has an unknown workspace (see --no-immediate)")
        if is_too_large:
            raise NoSafeGuess(
                f"the pick, {solver}, may need more workspace than the GPU can spare "
                "(see --max-workspace)"
            )
        return workspace_bytes or 0  # Find mode works out the true size itself.

    def _algorithm(self, solver: str) -> str:
        """A wrong algorithm in a record makes the convolution fail."""
        algorithm = self._measurements.algorithm(solver, self.problem)
        if algorithm is None:
            raise NoSafeGuess(f"the pick, {solver}, has an unknown algorithm")
        return algorithm
