"""What one build of MIOpen has measured, in its system databases and in the user's."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from heurcache.errors import InvalidProblem
from heurcache.families.conv import CONV, solvers
from heurcache.families.conv.keys import format_perf_key
from heurcache.families.conv.problem import ConvProblem, from_key
from heurcache.formats.miopen.databases import parse_timing, records_in
from heurcache.miopen.installation import Installation
from heurcache.miopen.user_db import UserDatabase

# A solver that takes this many times as long as another is clearly the slower of the two.
CLEAR_LOSS = 1.25
# A solver cannot win a form of problem on which it has had this many clear losses and nothing else.
_MIN_CLEAR_LOSSES = 20

# A system find-db has up to 231,000 records, too many to parse each key as a problem. This splits a
# key into its channels, filter, channels, steps (padding, stride and dilation), form and suffixes.
_KEY_PARTS = re.compile(
    r"(\d+)(?:-\d+){2,3}-([\dx]+)-(\d+)(?:-\d+){3,4}-([\dx]+-[\dx]+-[\dx]+)-[01]-([^_]+)(.*)"
)


class Measurements:
    """It never changes once built, so threads may share it.

    A problem's form is its layout, type and direction, spelt as in its key: `NCHW-FP16-F`. Its
    layer is all but its batch and image sizes. `build` is the installation's, with the objections
    to solvers that the measurements disprove.
    """

    def __init__(self, installation: Installation, user_find_db: UserDatabase) -> None:
        self.has_system_find_db = False
        self._system_keys: set[str] = set()
        self._tuned: set[str] = set()  # Each is `perf-db key=solver`.
        self._forms: set[str] = set()
        self._timings: dict[str, Counter[str]] = defaultdict(Counter)  # By solver, then by form.
        self._clear_losses: Counter[tuple[str, str]] = Counter()  # By solver and form.
        self._winners: dict[tuple[str, ...], list[tuple[str, str]]] = defaultdict(list)  # By layer.
        # For each solver and kind of shape, the largest workspace that it took, and for which key.
        self._samples: dict[tuple[str, str, str, str, bool], tuple[int, str]] = {}
        for key, items in user_find_db.measured.items():
            self._add_record(key, items)
        for path in installation.system_databases:
            for key, items in records_in(path):
                if "-" not in key:
                    self._tuned.update(f"{key}={item.partition(':')[0].strip()}" for item in items)
                    continue
                self.has_system_find_db = True
                if any(map(str.strip, items)):
                    self._system_keys.add(key)
                    self._add_record(key, items)
        self._check_rules(installation)

    def is_in_system_find_db(self, problem: ConvProblem) -> bool:
        return problem.key in self._system_keys

    def is_in_system_perf_db(self, problem: ConvProblem, solver: str) -> bool:
        return f"{format_perf_key(problem)}={solver}" in self._tuned

    def workspace_bytes(self, solver: str, problem: ConvProblem) -> int | None:
        """Return the workspace by our formula, or `None` if this build has ever needed more."""
        if solver in self._needs_more_workspace:
            return None
        return solvers.workspace_bytes(solver, problem)

    def solvers_timed_on_similar_problems(self, problem: ConvProblem) -> list[str]:
        """Name the solvers that were timed on the problem's form.

        If nothing of that form was measured, any of the same direction and dimension counts.
        """
        form = _form_of(problem.key)
        if form in self._forms:
            like = {form}
        else:
            like = {other for other in self._forms if _outline(other) == _outline(form)}
        return [solver for solver, forms in self._timings.items() if not like.isdisjoint(forms)]

    def always_lost(self, solver: str, problem: ConvProblem) -> bool:
        """Say whether the solver was often timed on the problem's form, and never came close."""
        form = _form_of(problem.key)
        losses = self._clear_losses[solver, form]
        return losses >= _MIN_CLEAR_LOSSES and losses == self._timings[solver][form]

    def naive_wins(self, problem: ConvProblem) -> bool:
        """Say whether the naive solver won this layer at the nearest sizes that were measured.

        One of those must be at least as large, since the naive solver falls behind as work grows.
        """
        parts = _KEY_PARTS.fullmatch(problem.key)
        flops = CONV.flops(problem)
        larger: list[tuple[int, str]] = []
        smaller: list[tuple[int, str]] = []
        for key, winner in self._winners.get(parts.groups() if parts else (), ()):
            if measured := _problem_or_none(key):
                difference = CONV.flops(measured) - flops
                (larger if difference >= 0 else smaller).append((abs(difference), winner))
        nearest_winners = [min(side)[1] for side in (larger, smaller) if side]
        return bool(larger) and all(map(solvers.is_naive, nearest_winners))

    def _add_record(self, key: str, items: Iterable[str]) -> None:
        parts = _KEY_PARTS.fullmatch(key)
        timings = [timing for timing in map(parse_timing, items) if timing and timing.is_measured]
        if parts is None or not timings:
            return
        _, filters, _, steps, form, suffixes = layer = parts.groups()
        best = min(timings, key=lambda timing: timing.time_ms)
        self._forms.add(form)
        self._winners[layer].append((key, best.solver))
        for solver, time_ms, workspace_bytes, _ in timings:
            self._timings[solver][form] += 1
            if time_ms >= CLEAR_LOSS * best.time_ms:
                self._clear_losses[solver, form] += 1
            kind = (solver, filters, steps, form, "_g" in suffixes)
            if kind not in self._samples or workspace_bytes > self._samples[kind][0]:
                self._samples[kind] = workspace_bytes, key

    def _check_rules(self, installation: Installation) -> None:
        """Compare our table of solvers with what this build really ran."""
        build, arch = installation.build, installation.device.name
        disproved: set[tuple[str, str]] = set()
        self._needs_more_workspace: set[str] = set()
        for (solver, *_), (workspace_bytes, key) in self._samples.items():
            if problem := _problem_or_none(key):
                objections = solvers.disproved_by_timing(arch, solver, problem, build)
                disproved.update((solver, objection) for objection in objections)
                expected_bytes = solvers.workspace_bytes(solver, problem)
                if expected_bytes is not None and workspace_bytes > expected_bytes:
                    self._needs_more_workspace.add(solver)
        self.build = build._replace(disproved=frozenset(disproved))


def _form_of(key: str) -> str:
    parts = _KEY_PARTS.fullmatch(key)
    return parts[5] if parts else ""


def _outline(form: str) -> tuple[bool, str]:
    """Return whether a form is 3D, and its direction."""
    return "D" in form.partition("-")[0], form[-1:]


def _problem_or_none(key: str) -> ConvProblem | None:
    try:
        return from_key(key)
    except InvalidProblem:  # Real databases hold a few impossible shapes.
        return None
