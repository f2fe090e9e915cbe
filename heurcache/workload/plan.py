"""Where a workload's time is predicted to go, and how other layouts or types would do."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from heurcache.errors import InvalidInput, NothingToRank
from heurcache.families.conv import CONV, solvers
from heurcache.families.conv.problem import ConvProblem
from heurcache.ranking.ranker import Ranker
from heurcache.workload import Workload
from heurcache.workload.calls import with_changes

# The changes that a plan considers: the name of each, with its data type and its layout.
_CHANGES = {
    "channels-last": (None, "NHWC"),
    "channels-first": (None, "NCHW"),
    **{dtype: (dtype, None) for dtype in ("fp16", "bf16", "fp32")},
}


class Step(NamedTuple):
    """One problem of a workload, and the solver that is ranked first for it."""

    problem: ConvProblem
    calls: int
    pick: str
    # The predicted time of one call.
    time_ms: float
    workspace_bytes: int | None
    expected_slowdown: float | None
    measured: bool
    caveats: list[str]
    # True if the model cannot score the pick. `time_ms` is then the next solver's time.
    is_upper_bound: bool

    @property
    def total_ms(self) -> float:
        return self.calls * self.time_ms

    @property
    def is_naive(self) -> bool:
        return solvers.is_naive(self.pick)

    @property
    def saving_ms(self) -> float:
        """The time that tuning is expected to save, or all of it if the model cannot say."""
        slowdown = self.expected_slowdown
        if slowdown is None:
            return self.total_ms
        return self.total_ms * (slowdown / (1 + slowdown))


class Change(NamedTuple):
    """The predicted effect of running a workload in another layout or data type.

    The change alters `affected` problems. Of these, `known` are in the model's domain both before
    and after the change, and the two times are the totals of just those.
    """

    name: str
    affected: int
    known: int
    before_ms: float
    after_ms: float


class Plan:
    """The pick and the predicted time for each problem of a workload.

    `steps` are sorted by their total time, longest first. `unranked` gives the reason for each
    problem that has no step.
    """

    def __init__(self, workload: Workload, ranker: Ranker) -> None:
        self._ranker = ranker
        self.model = ranker.model
        self.steps: list[Step] = []
        self.unranked: dict[ConvProblem, str] = {}
        counts: Counter[ConvProblem] = Counter()
        for problem, calls in workload.counts.items():
            counts[CONV.as_run_on(ranker.device.arch.name, problem)] += calls
        for problem, calls in counts.items():
            try:
                self.steps.append(self._step(problem, calls))
            except NothingToRank as error:
                self.unranked[problem] = str(error)
        if not self.steps:
            raise NothingToRank(next(iter(self.unranked.values()), "the workload is empty"))
        self.steps.sort(key=lambda step: -step.total_ms)
        self.total_ms = math.fsum(step.total_ms for step in self.steps)

    def worth_tuning(self, budget: int) -> list[Step]:
        """Return up to `budget` problems, in order of the time that tuning is expected to save."""
        return sorted(self.steps, key=lambda step: -step.saving_ms)[:budget]

    def changes(self) -> Iterator[Change]:
        """Yield what each other layout and type would do to the problems that it changes."""
        for name, (dtype, layout) in _CHANGES.items():
            affected = 0
            before_ms, after_ms = [], []
            for step in self.steps:
                altered = with_changes(step.problem, dtype=dtype, layout=layout)
                if altered == step.problem:
                    continue
                affected += 1
                if not step.caveats and (total_ms := self._total_ms_in_domain(altered, step.calls)):
                    before_ms.append(step.total_ms)
                    after_ms.append(total_ms)
            if affected:
                known = len(before_ms)
                yield Change(name, affected, known, math.fsum(before_ms), math.fsum(after_ms))

    def _total_ms_in_domain(self, problem: ConvProblem, calls: int) -> float | None:
        """Return the total time of these calls, or `None` if they are outside the domain."""
        try:
            step = self._step(problem, calls)
        except NothingToRank:
            return None
        return None if step.caveats else step.total_ms

    def _step(self, problem: ConvProblem, calls: int) -> Step:
        ranking = self._ranker.rank(problem)
        times_ms = ranking.times_ms
        if times_ms is None:
            raise InvalidInput(f"{self.model.path} predicts no times, which a plan needs")
        time_ms = next(filter(None, times_ms), None)
        if time_ms is None:
            raise NothingToRank(f"every solver is ruled out: {ranking.reasons[0]}")
        return Step(
            problem,
            calls,
            ranking.best,
            time_ms,
            ranking.workspace_bytes[0],
            ranking.expected_slowdown,
            ranking.measured,
            ranking.caveats,
            is_upper_bound=times_ms[0] is None,
        )
