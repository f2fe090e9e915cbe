"""What a run is asked to do, and what it found and measured."""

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
}
DEFAULT_ROUNDS = 4

# A round's default deadline: far above a healthy round on a busy machine.
_BASE_DEADLINE_S = 30.0
_DEADLINE_A_CALL_S = 0.01

# Latencies are counted in steps of 2%, so a run of any length reports in fixed memory.
_STEPS_A_DOUBLING = 32


class StressOptions(NamedTuple):
    """A scenario ends after `rounds` or its share of `duration_s`, whichever is given and first.

    `cache` names what is under test, as `module:class`, built as `ModelCache` is.
    """

    scenarios: tuple[str, ...] = tuple(SCENARIOS)
    threads: int = 32
    iterations: int = 8
    rounds: int | None = DEFAULT_ROUNDS
    duration_s: float | None = None
    seed: int = 0
    deadline_s: float | None = None
    cache: str = "heurcache:ModelCache"

    @property
    def round_deadline_s(self) -> float:
        calls = self.threads * self.iterations
        return self.deadline_s or _BASE_DEADLINE_S + _DEADLINE_A_CALL_S * calls


def histogram(latencies_ns: Iterable[int]) -> list[tuple[int, int]]:
    """Return (step, count) pairs."""
    steps = (round(math.log2(max(one, 1)) * _STEPS_A_DOUBLING) for one in latencies_ns)
    return list(Counter(steps).items())


class Finding(NamedTuple):
    """`kind` is "broken", "hang" or "crash". `round` counts from 1 within the scenario."""

    scenario: str
    round: int
    kind: str
    message: str
    stacks: str


@dataclass
class Tally:
    """The completed rounds of one scenario, or of all."""

    name: str
    rounds: int = 0
    loads: int = 0
    seconds: float = 0.0
    latencies: Counter[int] = field(default_factory=Counter)
    resident_bytes: int | None = None  # After the latest round, where the system tells.
    skipped: str | None = None

    @property
    def calls(self) -> int:
        return self.latencies.total()

    @property
    def calls_per_s(self) -> float | None:
        return round(self.calls / self.seconds, 1) if self.seconds else None

    def percentile_us(self, percent: float) -> float | None:
        left = self.calls * percent / 100
        for step, count in sorted(self.latencies.items()):
            left -= count
            if left <= 0:
                return float(f"{2 ** (step / _STEPS_A_DOUBLING) / 1000:.3g}")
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
    options: StressOptions
    targets: tuple[Target, ...]
    tallies: list[Tally] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def total(self) -> Tally:
        return Tally(
            "all",
            sum(one.rounds for one in self.tallies),
            sum(one.loads for one in self.tallies),
            sum(one.seconds for one in self.tallies),
            sum((one.latencies for one in self.tallies), Counter()),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": not self.findings,
            "seed": self.options.seed,
            "threads": self.options.threads,
            "iterations": self.options.iterations,
            "models": [
                {"arch": one.arch, "solver": one.solver, "folder": one.origin}
                for one in self.targets
            ],
            **self.total().figures(),
            "scenarios": [
                {"name": one.name, **one.figures(), "skipped": one.skipped} for one in self.tallies
            ],
            "findings": [one._asdict() for one in self.findings],
        }
