"""Where a workload's time is predicted to go, and what would change it."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from heurcache.cache.model_cache import ModelCache
from heurcache.devices.names import parse_arch
from heurcache.errors import InvalidInput, NothingToRank
from heurcache.families.conv import CONV
from heurcache.families.conv.problem import ConvProblem
from heurcache.workload import Workload
from heurcache.workload.calls import changed

_CHANGES = {
    "channels-last": (None, "NHWC"),
    "channels-first": (None, "NCHW"),
    **{dtype: (dtype, None) for dtype in ("fp16", "bf16", "fp32")},
}


class Step(NamedTuple):
    """One problem and its first pick. `time_ms` is of one call.

    Where the model cannot score the pick, the time `is_upper_bound`: it is the next solver's.
    """

    problem: ConvProblem
    calls: int
    pick: str
    time_ms: float
    workspace_bytes: int | None
    expected_slowdown: float | None
    measured: bool
    caveats: list[str]
    is_upper_bound: bool

    @property
    def total_ms(self) -> float:
        return self.calls * self.time_ms

    @property
    def saving_ms(self) -> float:
        """What tuning is expected to save. Where the model cannot say, all is at stake."""
        slowdown = self.expected_slowdown
        return self.total_ms * (1 if slowdown is None else slowdown / (1 + slowdown))


class Change(NamedTuple):
    """Of the `affected` problems, `known` are in domain both ways; the times are theirs."""

    name: str
    affected: int
    known: int
    before_ms: float
    after_ms: float


class Plan:
    """`steps` go from the largest share of the time down. `unranked` says why others have none."""

    def __init__(
        self, workload: Workload, cache: ModelCache, arch: str, borrow: str | None = None
    ) -> None:
        self._cache, self._arch, self._borrow = cache, arch, borrow
        self.model = cache.get_model(arch, borrow=borrow)
        self.steps: list[Step] = []
        self.unranked: dict[ConvProblem, str] = {}
        counts: Counter[ConvProblem] = Counter()
        for problem, calls in workload.counts.items():
            counts[CONV.as_run_on(parse_arch(arch).name, problem)] += calls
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
        """Return the problems whose real tuning is expected to save most, the first foremost."""
        return sorted(self.steps, key=lambda step: -step.saving_ms)[:budget]

    def changes(self) -> Iterator[Change]:
        """Yield what each other layout and type would do to the problems that it changes."""
        for name, (dtype, layout) in _CHANGES.items():
            affected, pairs = 0, []
            for step in self.steps:
                other = changed(step.problem, dtype=dtype, layout=layout)
                if other != step.problem:
                    affected += 1
                    if not step.caveats and (after_ms := self._known_ms(other, step.calls)):
                        pairs.append((step.total_ms, after_ms))
            if affected:
                before_ms, after_ms = (math.fsum(pair[i] for pair in pairs) for i in (0, 1))
                yield Change(name, affected, len(pairs), before_ms, after_ms)

    def _known_ms(self, problem: ConvProblem, calls: int) -> float | None:
        try:
            step = self._step(problem, calls)
        except NothingToRank:
            return None
        return None if step.caveats else step.total_ms

    def _step(self, problem: ConvProblem, calls: int) -> Step:
        ranking = self._cache.rank(self._arch, problem, borrow=self._borrow)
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
