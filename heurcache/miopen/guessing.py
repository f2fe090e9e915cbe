"""Turning a model's ranking into a find-db record that is safe to write, or saying why none is.

A record lists solvers. The first is the pick, and the others are fall-backs.
MIOpen runs the first solver of a record that it accepts, and never times the problem again. If it
accepts none, it runs Find. So a record lists the model's order only as far as each solver can be
vouched for, and it ends before the first that cannot: from there on, Find does better.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from heurcache.cache.model_cache import ModelCache
from heurcache.cache.view import CacheView
from heurcache.errors import ModelNotFound, NothingToRank
from heurcache.families.conditions import all_hold
from heurcache.families.conv import ConvFamily, solvers
from heurcache.families.conv.convolution import SIZE_FIELDS
from heurcache.families.conv.problem import ConvProblem
from heurcache.families.conv.solvers.versions import spell_configuration
from heurcache.formats.miopen.guesses import spell_guess
from heurcache.miopen.installation import Installation
from heurcache.miopen.measurements import CLEAR_LOSS, Measurements
from heurcache.miopen.rivals import Rival, RivalFinder
from heurcache.model.model import network_of
from heurcache.model.recipes.instance import demands
from heurcache.ranking.ranking import Row, rows_of
from heurcache.ranking.reasons import ReasonKind

MAX_ITEMS = 10  # With more, PyTorch's immediate mode raises an error.

# Even where doubtful picks are wanted, none is written that is expected to take this many times as
# long as a rival.
_MAX_LOSS_TO_A_RIVAL = 2.0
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
    """The solver that is expected to run, and the find-db's line that makes it run."""

    solver: str
    record: str


class _WorkspaceLimits(NamedTuple):
    """Up to `spare_bytes` is safe to take, and above `possible_bytes` cannot be had."""

    spare_bytes: float
    possible_bytes: float


class Guesser:
    """Guesses for one installation. Threads may share it. Building it loads the model."""

    def __init__(
        self,
        installation: Installation,
        measurements: Measurements,
        cache: ModelCache,
        policy: Policy,
    ) -> None:
        self._installation, self._measurements = installation, measurements
        self._cache, self._policy, self._arch = cache, policy, installation.device.name
        rules = ConvFamily(measurements.build)  # The cache's own ranker knows no version.
        view = CacheView(cache, str(installation.device))
        self._ranker = view.ranker_with_rules(rules, policy.borrow)
        self._rival_finder = RivalFinder(
            self._arch, self._ranker.model, measurements, cache, out_of_domain=policy.out_of_domain
        )

    def guess(self, problem: ConvProblem) -> Guess:
        """Return the record for a problem, or raise `NoSafeGuess`."""
        limits = self._workspace_limits(problem)
        scored, forbidden = self._rank(problem)
        if not self._policy.out_of_domain:
            self._check_domain(problem)
        rivals = [
            rival
            for rival in self._rival_finder.rivals(problem, scored, forbidden)
            if self._may_fit(rival.solver, problem, limits)
        ]
        items: dict[str, str] = {}
        time_ns = 0
        for row in scored:
            if not self._may_fit(row.name, problem, limits):
                continue
            try:
                self._check_rivals(row, rivals)
                self._check_naive(row.name, problem, is_pick=not items)
                workspace_bytes = self._workspace_to_write(row.name, problem, limits)
                algorithm = _algorithm(row.name, problem)
            except NoSafeGuess:
                if not items:
                    raise
                break
            # MIOpen sorts by time as a 32-bit float, so each time is clearly above the last.
            time_ns = max(round((row.time_ms or 0) * 1e6), time_ns + time_ns // 1000 + 1)
            items[row.name] = f"{row.name}:{spell_guess(time_ns)},{workspace_bytes},{algorithm}"
            if len(items) == MAX_ITEMS:
                break
        if not items:
            raise NoSafeGuess("every solver that the model knows needs too much workspace")
        return Guess(next(iter(items)), f"{problem.key}={';'.join(items.values())}")

    def configuration(self, problem: ConvProblem, solver: str) -> str | None:
        """Return the solver's best configuration that this build takes, if a model can tell."""
        device, version = str(self._installation.device), self._installation.version
        try:
            ranking = self._cache.rank(device, problem, solver, borrow=self._policy.borrow)
        except (ModelNotFound, NothingToRank):
            return None
        if not ranking.in_domain:
            return None
        facts = problem.facts()
        for name, reason in zip(ranking.names, ranking.reasons, strict=True):
            # The model's file may be older than our latest rule for what a configuration can run.
            is_usable = isinstance(name, str) and reason is None and all_hold(demands(name), facts)
            if is_usable and (spelt := spell_configuration(solver, name, version)):
                return spelt
        return None

    def _rank(self, problem: ConvProblem) -> tuple[list[Row], set[str]]:
        """Return the scored solvers that can run, best first, and those in the user's errata."""
        try:
            rows = rows_of(self._ranker.rank(problem))
        except NothingToRank:
            rows = []
        # Some models, such as MIOpen's own TunaNet, also rank solvers that cannot run.
        build = self._measurements.build
        rows = [row for row in rows if not solvers.why_not(self._arch, row.name, problem, build)]
        forbidden = {
            row.name: row.reason
            for row in rows
            if row.reason_kind not in (None, ReasonKind.UNSCORED)
        }
        distrusted = self._rival_finder.distrusted_solvers
        scored = [row for row in rows if row.reason is None and row.name not in distrusted]
        if scored:
            return scored, set(forbidden)
        if forbidden:
            raise NoSafeGuess(
                f"every solver that the model knows is ruled out: {next(iter(forbidden.values()))}"
            )
        raise NoSafeGuess("the model knows no solver that can run it")

    def _check_domain(self, problem: ConvProblem) -> None:
        """Refuse a device, or a problem, that is unlike those that the model learnt from."""
        causes = list(self._ranker.device.caveats)
        for fact, miss in network_of(self._ranker.model).misses(problem).items():
            if fact in SIZE_FIELDS:  # Without the size itself, so that problems share the reason.
                causes.append(f"{fact} is unlike the training data")
            elif fact == "grouped" and problem.groups > 1:
                causes.append("the training data has no such problem with groups")
            else:
                causes.append(miss)
        if causes:
            raise NoSafeGuess(f"not in the model's domain (see --out-of-domain): {causes[0]}")

    def _check_rivals(self, row: Row, rivals: Sequence[Rival]) -> None:
        for rival in rivals:
            loss = row.time_ms / rival.time_ms if row.time_ms and rival.time_ms else None
            if self._policy.out_of_domain:
                is_safe = loss is None or loss < _MAX_LOSS_TO_A_RIVAL
            else:
                is_safe = loss is not None and loss <= 1 / CLEAR_LOSS
            if not is_safe:
                raise NoSafeGuess(f"{rival.solver} may win, and the model has not seen it")

    def _check_naive(self, solver: str, problem: ConvProblem, *, is_pick: bool) -> None:
        """MIOpen always accepts the naive solver, so listing it keeps Find from ever running."""
        if solvers.is_naive(solver) and not (is_pick and self._measurements.naive_wins(problem)):
            raise NoSafeGuess(
                "the pick would be the naive solver, and this MIOpen has not measured that it wins"
            )

    def _workspace_limits(self, problem: ConvProblem) -> _WorkspaceLimits:
        choices = self._installation.memory_choices_bytes or _UNKNOWN_MEMORY_BYTES
        least, most, tensors = choices[0], choices[-1], solvers.tensor_bytes(problem)
        possible_bytes = max(0, most - tensors)
        if self._policy.max_workspace is not None:
            stated_bytes = min(self._policy.max_workspace, possible_bytes)
            return _WorkspaceLimits(stated_bytes, stated_bytes)
        return _WorkspaceLimits(max(0, min(_SPARE_SHARE * least, least - tensors)), possible_bytes)

    def _may_fit(self, solver: str, problem: ConvProblem, limits: _WorkspaceLimits) -> bool:
        return (solvers.workspace_bytes(solver, problem) or 0) <= limits.possible_bytes

    def _workspace_to_write(
        self, solver: str, problem: ConvProblem, limits: _WorkspaceLimits
    ) -> int:
        """The size must be exact: immediate mode fails with less, and Find mode skips the solver
        with more.
        """
        workspace_bytes = self._measurements.workspace_bytes(solver, problem)
        if workspace_bytes is None and not self._policy.no_immediate:
            raise NoSafeGuess(f"the pick, {solver}, has an unknown workspace (see --no-immediate)")
        if solvers.over_workspace(solver, problem, limits.spare_bytes):
            raise NoSafeGuess(
                f"the pick, {solver}, may need more workspace than the GPU can spare "
                "(see --max-workspace)"
            )
        return workspace_bytes or 0  # Find mode works out the true size itself.


def _algorithm(solver: str, problem: ConvProblem) -> str:
    """A wrong algorithm in a record makes the convolution fail."""
    algorithm = solvers.algorithm(solver, problem)
    if algorithm is None:
        raise NoSafeGuess(f"the pick, {solver}, has an unknown algorithm")
    return algorithm
