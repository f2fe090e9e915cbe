"""What a run is asked to do, and what the runner tells a child process."""

import json
from typing import NamedTuple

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


class Plan(NamedTuple):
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


class Target(NamedTuple):
    """A model under test: its files' names, and the folder that they were copied from."""

    arch: str
    solver: str | None
    files: tuple[str, ...]
    origin: str

    def __str__(self) -> str:
        return f"{self.arch} {self.solver}" if self.solver else self.arch


class Job(NamedTuple):
    """One child process's work. `until` is a `time.time()`; `stage` is laid out by `stage.py`."""

    plan: Plan
    targets: tuple[Target, ...]
    stage: str
    scenario: str
    number: int
    until: float | None

    def to_json(self) -> str:
        return json.dumps(self)


def job_from_json(text: str) -> Job:
    plan, targets, *rest = json.loads(text)
    listed = tuple(Target(arch, solver, tuple(files), at) for arch, solver, files, at in targets)
    return Job(Plan(*plan), listed, *rest)
