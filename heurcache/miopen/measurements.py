"""What one build of MIOpen has measured, in its system databases and in the user's."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from heurcache.errors import InvalidProblem
from heurcache.families.conv import CONV, solvers
from heurcache.families.conv.convolution import kind_of
from heurcache.families.conv.keys import format_perf_key
from heurcache.families.conv.problem import ConvProblem, from_key
from heurcache.families.conv.solvers.needs import RULE_BITS
from heurcache.families.conv.solvers.shape import Conv
from heurcache.formats.miopen.databases import parse_timing, records_in
from heurcache.miopen.adaptation import Adaptation
from heurcache.miopen.installation import Installation
from heurcache.miopen.neighbours import NeighbourIndex
from heurcache.miopen.solver_traits import SolverTraits, Witness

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
    """It grows as MIOpen runs Find. It is not thread-safe.

    A problem's form is its layout, type and direction, spelt as in its key: `NCHW-FP16-F`. Its
    layer is all but its batch and image sizes. `build` is the installation's, with the objections
    to solvers that the measurements disprove. `neighbours` holds the user's own records alone,
    since a system database may have been measured with an older MIOpen than it ships with.
    `witnesses` holds one item for each of our table's mistakes about this build.
    """

    def __init__(self, installation: Installation, adaptation: Adaptation | None) -> None:
        self.has_system_find_db = False
        self.build, self._arch = installation.build, installation.device.name
        self.neighbours = NeighbourIndex()
        self._traits = adaptation.traits if adaptation else SolverTraits()
        self.witnesses: list[Witness] = []
        self._system_keys: set[str] = set()
        self._tuned: set[str] = set()  # Each is `perf-db key=solver`.
        self._forms: set[str] = set()
        self._timings: dict[str, Counter[str]] = defaultdict(Counter)  # By solver, then by form.
        self._clear_losses: Counter[tuple[str, str]] = Counter()  # By solver and form.
        self._winners: dict[tuple[str, ...], list[tuple[str, str]]] = defaultdict(list)  # By layer.
        self._needs_more_workspace: set[str] = set()
        # For each solver and kind of shape, the largest workspace that it took, and for which key.
        # Only these samples are compared with our table, since parsing every key takes too long.
        self._unchecked_samples: dict[tuple[str, str, str, str, bool], tuple[int, str]] = {}
        # What our rules say of each solver, by the bits of a problem's kind that the rules read.
        self._screens: dict[tuple[int, str], str | Callable[[Any], str | None] | None] = {}
        self._table_solvers: dict[int, list[str]] = {}
        for path in installation.system_databases:
            for key, items in records_in(path):
                if "-" not in key:
                    self._tuned.update(f"{key}={item.partition(':')[0].strip()}" for item in items)
                    continue
                self.has_system_find_db = True
                if any(map(str.strip, items)):
                    self._system_keys.add(key)
                    self._add_record(key, items)
        self._check_rules(adaptation.witnesses if adaptation else ())

    def add_user_records(self, records: Mapping[str, Sequence[str]]) -> None:
        """Learn from records that Find has written, given as their items by key."""
        for key, items in records.items():
            self._add_record(key, items)
            if (problem := _problem_or_none(key)) is None:
                continue
            conv, times_ms = Conv(problem), dict[str, float]()
            for item in items:
                if (timing := parse_timing(item)) and timing.is_measured:
                    times_ms.setdefault(timing.solver, timing.time_ms)
                    self._traits.add(conv, timing.solver, timing.workspace_bytes, item)
            if times_ms:
                self.neighbours.add(problem, times_ms)
        self._check_rules()

    def can_run(self, solver: str, problem: ConvProblem) -> bool:
        """Say false if a rule keeps the solver from running the problem in this build."""
        key = kind_of(problem) & RULE_BITS, solver
        if key not in self._screens:
            self._screens[key] = solvers.screen(self._arch, solver, problem, self.build)
        screen = self._screens[key]
        return not (screen(problem) if callable(screen) else screen)

    def possible_solvers(self, problem: ConvProblem) -> list[str]:
        """Name the solvers that our table gives the build for such a problem, or that it has timed.

        `can_run` may still rule some of them out.
        """
        kind = kind_of(problem) & RULE_BITS
        if kind not in self._table_solvers:
            self._table_solvers[kind] = solvers.solvers_for(self._arch, problem, self.build)
        timed = self._solvers_timed_on_similar_problems(problem)
        return list(dict.fromkeys([*self._table_solvers[kind], *timed]))

    def has_timed(self, solver: str) -> bool:
        return solver in self._traits or bool(self._timings.get(solver))

    def algorithm(self, solver: str, problem: ConvProblem) -> str | None:
        """Return the algorithm that a record must name beside the solver, if it is known."""
        return self._traits.algorithm(solver, problem) or solvers.algorithm(solver, problem)

    def is_in_system_find_db(self, problem: ConvProblem) -> bool:
        return problem.key in self._system_keys

    def is_in_system_perf_db(self, problem: ConvProblem, solver: str) -> bool:
        return f"{format_perf_key(problem)}={solver}" in self._tuned

    def workspace_bytes(self, solver: str, problem: ConvProblem) -> int | None:
        """Return the exact workspace, or `None` if it is unknown.

        Our table's formula holds unless this build has ever needed more.
        """
        if solver not in self._needs_more_workspace:
            workspace_bytes = solvers.workspace_bytes(solver, problem)
            if workspace_bytes is not None:
                return workspace_bytes
        return self._traits.workspace_bytes(solver, problem)

    def _solvers_timed_on_similar_problems(self, problem: ConvProblem) -> list[str]:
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
        samples = self._unchecked_samples
        for solver, time_ms, workspace_bytes, _ in timings:
            self._timings[solver][form] += 1
            if time_ms >= CLEAR_LOSS * best.time_ms:
                self._clear_losses[solver, form] += 1
            kind = (solver, filters, steps, form, "_g" in suffixes)
            if kind not in samples or workspace_bytes > samples[kind][0]:
                samples[kind] = workspace_bytes, key

    def _check_rules(self, earlier: Iterable[Witness] = ()) -> None:
        """Compare our table of solvers with what this build really ran."""
        samples = [Witness(kind[0], *sample) for kind, sample in self._unchecked_samples.items()]
        self._unchecked_samples.clear()
        disproved = set(self.build.disproved)
        for sample in (*earlier, *samples):
            solver, problem = sample.solver, _problem_or_none(sample.key)
            if problem is None:
                continue
            known_mistakes = len(disproved) + len(self._needs_more_workspace)
            objections = solvers.disproved_by_timing(self._arch, solver, problem, self.build)
            disproved.update((solver, objection) for objection in objections)
            expected_bytes = solvers.workspace_bytes(solver, problem)
            if expected_bytes is not None and sample.workspace_bytes > expected_bytes:
                self._needs_more_workspace.add(solver)
            if len(disproved) + len(self._needs_more_workspace) > known_mistakes:
                self.witnesses.append(sample)
        if disproved != self.build.disproved:
            self.build = self.build._replace(disproved=frozenset(disproved))
            self._screens.clear()
            self._table_solvers.clear()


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
