"""`Advisor`: the one place that decides whether a problem gets a guess or is left to Find."""

import re
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from heurcache._runtime.files import StrPath
from heurcache._runtime.forking import renew_after_fork
from heurcache.cache.model_cache import ModelCache
from heurcache.errors import InvalidProblem, ModelCorrupt
from heurcache.families.conv import CONV, solvers
from heurcache.families.conv.keys import format_perf_key
from heurcache.families.conv.problem import ConvProblem, from_key
from heurcache.families.conv.solvers.table import SOLVERS
from heurcache.formats.miopen.databases import parse_timing
from heurcache.formats.miopen.perf_db import perf_db_lines
from heurcache.miopen.adaptation import cache_for, read_adaptation
from heurcache.miopen.decision import Decider
from heurcache.miopen.installation import Installation
from heurcache.miopen.live_db import LiveDatabases
from heurcache.miopen.measurements import Measurements
from heurcache.miopen.neighbours import locate
from heurcache.miopen.records import Guess, NoSafeGuess, Policy
from heurcache.miopen.user_db import UserDatabase, locked_folder

IN_USER_FIND_DB = "the user find-db has it"
IN_SYSTEM_FIND_DB = "the system find-db has it"
NOT_DETERMINISTIC = "the job is deterministic, and MIOpen may refuse the pick for that"


@dataclass(frozen=True)
class Advice:
    """What becomes of one problem, and the `reason` in words.

    | `action` | Meaning |
    |---|---|
    | `measured` | One of MIOpen's databases has timings for it, so Find does not run |
    | `guessed` | It gets a predicted record, so Find does not run |
    | `find` | No guess is safe, so MIOpen times its solvers as usual |
    """

    problem: ConvProblem
    action: Literal["measured", "guessed", "find"]
    reason: str
    guess: Guess | None = field(default=None, repr=False)
    configuration: str | None = field(default=None, repr=False)  # That of the guess's solver.


class Written(NamedTuple):
    """The advice as it stood under MIOpen's lock, and the user find-db as it was before."""

    advice: list[Advice]
    find_db_before: UserDatabase


class Advisor:
    """Advises on convolutions for one build of MIOpen on one kind of GPU.

    `db` is MIOpen's user folder, `system_db` holds its system databases, and `arch` names the GPU.
    Each default is what MIOpen would use. Building an advisor reads the databases, which blocks for
    some seconds if a system database is installed, and raises `InvalidInput` if one is unusable.

    Threads may share an advisor, and processes may share a folder. `_lock` guards all the state of
    the advisor and of its parts. It is taken before MIOpen's locks, never after them.
    """

    def __init__(
        self,
        db: StrPath | Installation | None = None,
        system_db: StrPath | Iterable[StrPath] = (),
        arch: str | None = None,
        *,
        policy: Policy | None = None,
        cache: ModelCache | None = None,
    ) -> None:
        if not isinstance(db, Installation):
            db = Installation.find(db, system_db, arch)
        self.installation = db
        self.adaptation = read_adaptation(self.installation)
        self.databases = LiveDatabases(self.installation)
        self.measurements = Measurements(self.installation, self.adaptation)
        self._policy = policy or Policy()
        self.decider = Decider(
            self.installation, self.measurements, cache or cache_for(self.adaptation), self._policy
        )
        self._writes_configurations = self.installation.reads_text_perf_db()
        # Guesses of earlier jobs are judged again, by what has been measured since. Those that
        # appear later are by a job that may be about to use them, and an export's are the user's.
        self._earlier_guesses = self.user_find_db.guessed.keys() - self.user_find_db.exported_keys
        self._lock = threading.RLock()
        renew_after_fork(self)
        self.measurements.add_user_records(self.user_find_db.measured)

    @property
    def user_find_db(self) -> UserDatabase:
        return self.databases.find_db

    def renew(self) -> None:
        """Replace the lock in a forked child, where its holder may not exist."""
        self._lock = threading.RLock()

    def prepare(
        self,
        problem: ConvProblem | str,
        *,
        immediate: bool | None = None,
        deterministic: bool = False,
        runs_find: bool = True,
    ) -> Advice:
        """Advise on a problem that MIOpen is about to run, and write its record if it gets one.

        On return, any record is in the file and a running MIOpen will see it. This waits for
        MIOpen's lock, and raises `InvalidInput` if the databases cannot be read or written.

        `immediate` says whether the job uses MIOpen's immediate mode, which needs a record's exact
        workspace; `None` allows for both. `deterministic` says that MIOpen will refuse solvers
        whose results vary. `runs_find` is false if a problem without a record will not be measured.
        """
        problem = CONV.as_run_on(self.installation.device.name, CONV.accept(problem))
        policy = self._policy
        if immediate is not None:
            policy = replace(policy, no_immediate=not immediate)
        with self._lock:
            self._learn()
            advice = self._already_settled(problem) or self._standing_guess(problem, policy)
            if advice is None:
                advice = self._decide(problem, policy, can_learn=runs_find and not immediate)
                if deterministic and not _runs_deterministically(advice):
                    advice = Advice(problem, "find", NOT_DETERMINISTIC)
                advice = self._store(advice, policy)
        is_refused = deterministic and not _runs_deterministically(advice)
        return Advice(problem, "find", NOT_DETERMINISTIC) if is_refused else advice

    def advise(self, problem: ConvProblem, *, needs_model: bool = True) -> Advice:
        """Decide for an export, and write nothing. Raises the cache's errors for the model.

        A GPU that has no model is no error if the user has measurements, or without `needs_model`.
        """
        with self._lock:
            if settled := self._already_settled(problem):
                return settled
            advice = self._decide(problem, self._policy, can_learn=False)
            fault = self.decider.model_fault
            has_no_source = needs_model and not self.measurements.neighbours
            if fault is not None and (has_no_source or isinstance(fault, ModelCorrupt)):
                raise fault
            return advice

    def harmful_guesses(self) -> list[ConvProblem]:
        """Return the problems whose guess in the user find-db may crash a job or slow it badly."""
        harmful = []
        for key, items in self.user_find_db.guessed.items():
            with suppress(InvalidProblem):
                if self._is_harmful(problem := from_key(key), _solvers_in(items)):
                    harmful.append(problem)
        return harmful

    def withdraw_inexact_guesses(self, problems: Iterable[ConvProblem]) -> None:
        """Remove those of these problems' running guesses on which immediate mode could fail."""
        with self._lock:
            self._learn()
            keys = [problem.key for problem in problems if not self._has_exact_workspaces(problem)]
            if keys := [key for key in keys if key not in self.user_find_db.exported_keys]:
                with self.databases.locked():
                    self.databases.withdraw_locked(keys)

    def _learn(self) -> None:
        if records := self.databases.new_measurements():
            self.measurements.add_user_records(records)

    def _already_settled(self, problem: ConvProblem) -> Advice | None:
        """Return the advice for a problem that one of MIOpen's own records decides."""
        if settled := _settled_by(self.user_find_db, problem):
            return settled
        if self.measurements.is_in_system_find_db(problem):
            return Advice(problem, "measured", IN_SYSTEM_FIND_DB)
        return None

    def _standing_guess(self, problem: ConvProblem, policy: Policy) -> Advice | None:
        """Return the advice for a problem that has a guess which is to stay as it is."""
        key = problem.key
        items = self.user_find_db.guessed.get(key)
        if not items or self._is_harmful(problem, listed := _solvers_in(items)):
            return None
        if not (policy.no_immediate or self._has_exact_workspaces(problem)):
            return None
        if key in self._earlier_guesses and self.measurements.neighbours.nearest(locate(problem)):
            return None
        guess = Guess(listed[0], f"{key}={';'.join(items)}", f"it has a guess of {listed[0]}")
        return Advice(problem, "guessed", guess.grounds, guess)

    def _decide(self, problem: ConvProblem, policy: Policy, *, can_learn: bool) -> Advice:
        try:
            guess = self.decider.guess(
                problem, no_immediate=policy.no_immediate, can_learn=can_learn
            )
        except NoSafeGuess as cause:
            return Advice(problem, "find", str(cause))
        configuration = None
        if self._writes_configurations:
            configuration = self.decider.configuration(problem, guess.solver)
        return Advice(problem, "guessed", guess.grounds, guess, configuration)

    def _store(self, advice: Advice, policy: Policy) -> Advice:
        """Make the databases agree with the advice, unless MIOpen or another job was quicker."""
        problem, guess, key = advice.problem, advice.guess, advice.problem.key
        self._earlier_guesses.discard(key)
        outdated = self.user_find_db.guessed.get(key)
        if guess is None and outdated is None:
            return advice
        if guess is not None and outdated and _are_alike(guess.record, outdated):
            return advice
        with self.databases.locked():
            if settled := _settled_by(self.user_find_db, problem):
                return settled
            present = self.user_find_db.guessed.get(key)
            if present != outdated and (standing := self._standing_guess(problem, policy)):
                return standing
            if present is not None:
                self.databases.withdraw_locked([key])
            if guess is not None and key not in self.user_find_db.guessed:
                perf_record = _perf_db_records([advice])[format_perf_key(problem)]
                self.databases.add_locked(guess.record, perf_record)
        return advice

    def _is_harmful(self, problem: ConvProblem, listed: Sequence[str]) -> bool:
        pick, *fall_backs = listed
        return (
            any(solvers.does_harm(solver, problem) for solver in listed)
            or any(map(solvers.is_naive, fall_backs))
            or (solvers.is_naive(pick) and not self.measurements.naive_wins(problem))
        )

    def _has_exact_workspaces(self, problem: ConvProblem) -> bool:
        """Say whether each item of the problem's guess states the workspace that we know."""
        timings = map(parse_timing, self.user_find_db.guessed.get(problem.key, ()))
        return all(
            timing.workspace_bytes == self.measurements.workspace_bytes(timing.solver, problem)
            for timing in filter(None, timings)
        )

    def write(self, advice: Sequence[Advice]) -> Written:
        """Export the guesses, and withdraw earlier ones of the problems that now get none."""
        installation = self.installation
        names = [installation.find_db.name, installation.perf_db.name]
        with locked_folder(installation.user_folder, names) as folder:
            find_db, perf_db = map(folder.database, names)
            advice = self.reconcile(advice, find_db, perf_db)
            records = {
                entry.problem.key: entry.guess.record if entry.guess else None for entry in advice
            }
            # The configurations go first, so that MIOpen finds them as soon as it sees a record.
            edits = {perf_db: _perf_db_records(advice), find_db: records}
            folder.write(edits, for_running_job=False)
        return Written(advice, find_db)

    def reconcile(
        self, advice: Iterable[Advice], find_db: UserDatabase, perf_db: UserDatabase
    ) -> list[Advice]:
        """Give way to whatever MIOpen has measured or tuned in these databases."""
        reconciled = []
        for entry in advice:
            problem = entry.problem
            if settled := _settled_by(find_db, problem):
                entry = settled
            elif format_perf_key(problem) in perf_db.measured:
                entry = Advice(problem, entry.action, entry.reason, entry.guess)
            reconciled.append(entry)
        return reconciled


def _settled_by(find_db: UserDatabase, problem: ConvProblem) -> Advice | None:
    """Return the advice for a problem that has a line in the user find-db that is not ours."""
    if find_db.is_damaged(problem.key):
        return Advice(problem, "find", "its line in the user find-db is damaged; delete that line")
    return Advice(problem, "measured", IN_USER_FIND_DB) if problem.key in find_db.measured else None


def _solvers_in(items: Iterable[str]) -> list[str]:
    return [item.partition(":")[0] for item in items]


def _are_alike(record: str, items: Sequence[str]) -> bool:
    """Say whether a record has the same items but for their predicted times."""

    def without_times(items: Iterable[str]) -> list[str]:
        return [re.sub(":[^,]*", "", item, count=1) for item in items]

    return without_times(record.partition("=")[2].split(";")) == without_times(items)


def _runs_deterministically(advice: Advice) -> bool:
    """Say false for a pick that deterministic mode may refuse: the implicit GEMMs, and unknowns."""
    if advice.guess is None:
        return True
    solver = advice.guess.solver
    return solver in SOLVERS and not re.search("ImplicitGemm|Igemm|HipConv", solver)


def _perf_db_records(advice: Sequence[Advice]) -> dict[str, str | None]:
    lines = perf_db_lines(
        (entry.problem, entry.guess.solver, entry.configuration)
        for entry in advice
        if entry.guess and entry.configuration
    )
    no_guesses = dict.fromkeys(format_perf_key(entry.problem) for entry in advice)
    return no_guesses | {line.partition("=")[0]: line for line in lines}
