"""What was measured for one problem, whichever kind of file it came from."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from heurcache.families.conv.problem import ConvProblem

Problem = ConvProblem | Mapping[str, Any]
Candidate = str | Mapping[str, Any]


class Record(NamedTuple):
    """One problem and its measured candidates.

    `times_ms` runs parallel to `candidates`, with `inf` for a run that failed. It is `None` where
    only the winner is known, which is then the one candidate. `solver` is `None` when the
    candidates are solvers, and otherwise names the solver whose configurations they are.
    """

    problem: Problem
    candidates: tuple[Candidate, ...]
    times_ms: tuple[float, ...] | None
    solver: str | None = None
