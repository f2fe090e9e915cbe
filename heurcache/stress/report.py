"""The options of a stress run, and the report of what it found and measured."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from heurcache.stress.targets import Target

SCENARIOS = {
    "latch": "threads released together on a cold cache",
    "mixed": "several archs at once, one load held open",
    "churn": "calls during eviction, clear and swap",
    "damaged": "damaged files, cold and under refresh",
    "preempt": "one thread stopped at each line while another runs",
    "fork": "forks at each line of a load, then at random",
    "exit": "interpreter exit with threads in the encoders",
    "advisor": "advisors in several processes, kills, and MIOpen writing",
}
DEFAULT_ROUNDS = 4

# The parts of a round's default deadline. It is far longer than a healthy round takes, even on a
# busy machine.
_BASE_DEADLINE_S = 30.0
_DEADLINE_PER_CALL_S = 0.01

# Latencies are counted in buckets that are 2% wide, so a run of any length needs fixed memory.
_BUCKETS_PER_DOUBLING = 32


class StressOptions(NamedTuple):
    """The options of a stress run.

    A scenario ends after `rounds` rounds or after its share of `duration_s`, whichever comes first.
    Either may be None. `cache` names the class under test as `module:class`. Its constructor must
    take the same arguments as that of `ModelCache`. In the same way, `advisor` names the class that
    the scenario of that name tests.
    """

    scenarios: tuple[str, ...] = tuple(SCENARIOS)
    threads: int = 32
    iterations: int = 8
    rounds: int | None = DEFAULT_ROUNDS
    duration_s: float | None = None
    seed: int = 0
    deadline_s: float | None = None
    cache: str = "heurcache:ModelCache"
    advisor: str = "heurcache.miopen:Advisor"

    @property
    def round_deadline_s(self) -> float:
        calls = self.threads * self.iterations
        return self.deadline_s or _BASE_DEADLINE_S + _DEADLINE_PER_CALL_S * calls


def histogram(latencies_ns: Iterable[int]) -> list[tuple[int, int]]:
    """Return the latencies as pairs of a bucket's number and its count."""
    buckets = (
        round(math.log2(max(latency_ns, 1)) * _BUCKETS_PER_DOUBLING) for latency_ns in latencies_ns
    )
    return list(Counter(buckets).items())


class Finding(NamedTuple):
    """A failure of the cache or the advisor.

    `kind` is "broken", "hang" or "crash". `round` counts from 1 within the scenario.
    """

    scenario: str
    round: int
    kind: str
    message: str
    stacks: str


@dataclass
class Tally:
    """The totals of the completed rounds of one scenario, or of all scenarios."""

    name: str
    rounds: int = 0
    loads: int = 0
    seconds: float = 0.0
    latencies: Counter[int] = field(default_factory=Counter)
    # The child's memory use after the latest round, if the system reports it.
    resident_bytes: int | None = None
    skipped: str | None = None  # The reason, if the scenario could not run on this system.

    @property
    def calls(self) -> int:
        return self.latencies.total()

    @property
    def calls_per_s(self) -> float | None:
        return round(self.calls / self.seconds, 1) if self.seconds else None

    def percentile_us(self, percent: float) -> float | None:
        remaining = self.calls * percent / 100
        for bucket, count in sorted(self.latencies.items()):
            remaining -= count
            if remaining <= 0:
                return float(f"{2 ** (bucket / _BUCKETS_PER_DOUBLING) / 1000:.3g}")
        return None

    def figures(self) -> dict[str, Any]:
        return {
            "rounds": self.rounds,
            "loads": self.loads,
            "calls": self.calls,
            "seconds": round(self.seconds, 3),
            "calls_per_s": self.calls_per_s,
            "p50_us": self.percentile_us(50),
            "p99_us": self.percentile_us(99),
        }


@dataclass
class Report:
    """The outcome of a stress run. It passed if there are no findings."""

    options: StressOptions
    targets: tuple[Target, ...]
    tallies: list[Tally] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def total(self) -> Tally:
        return Tally(
            "all",
            sum(tally.rounds for tally in self.tallies),
            sum(tally.loads for tally in self.tallies),
            sum(tally.seconds for tally in self.tallies),
            sum((tally.latencies for tally in self.tallies), Counter()),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": not self.findings,
            "seed": self.options.seed,
            "threads": self.options.threads,
            "iterations": self.options.iterations,
            "models": [
                {"arch": target.arch, "solver": target.solver, "folder": target.origin}
                for target in self.targets
            ],
            **self.total().figures(),
            "scenarios": [
                {"name": tally.name, **tally.figures(), "skipped": tally.skipped}
                for tally in self.tallies
            ],
            "findings": [finding._asdict() for finding in self.findings],
        }
