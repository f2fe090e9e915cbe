"""`Advisor`: the one place that decides whether a problem gets a guess or is left to Find."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from heurcache._runtime.files import StrPath
from heurcache.cache.model_cache import ModelCache, default_cache
from heurcache.errors import InvalidProblem, ModelNotFound
from heurcache.families.conv import CONV, solvers
from heurcache.families.conv.keys import format_perf_key
from heurcache.families.conv.problem import ConvProblem, from_key
from heurcache.formats.miopen.perf_db import perf_db_lines
from heurcache.miopen.guessing import Guess, Guesser, NoSafeGuess, Policy
from heurcache.miopen.installation import Installation
from heurcache.miopen.measurements import Measurements
from heurcache.miopen.user_db import UserDatabase, UserFolder, locked_folder

IN_USER_FIND_DB = "the user find-db has it"
IN_SYSTEM_FIND_DB = "the system find-db has it"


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
    """Advises on convolutions for one build of MIOpen on one kind of GPU. Threads may share it.

    `db` is MIOpen's user folder, `system_db` holds its system databases, and `arch` names the GPU.
    Each default is what MIOpen would use. Building an advisor reads the databases, which blocks for
    some seconds if a system database is installed, and raises `InvalidInput` if one is unusable.
    """

    def __init__(
        self,
        db: StrPath | None = None,
        system_db: StrPath | Iterable[StrPath] = (),
        arch: str | None = None,
        *,
        name: str | None = None,
        policy: Policy | None = None,
        cache: ModelCache | None = None,
    ) -> None:
        self.installation = installation = Installation.find(db, system_db, arch, name)
        self._policy, self._cache = policy or Policy(), cache or default_cache()
        folder = UserFolder(installation.user_folder)
        self.user_find_db = folder.database(installation.find_db.name)  # As it is at the start.
        self.measurements = Measurements(installation, self.user_find_db)

    def prepare(self, problem: ConvProblem | str) -> Advice:
        """Advise on a problem, and write its record if it gets one.

        On return, any record is in the file and a running MIOpen will see it. This waits for
        MIOpen's lock, and raises `InvalidInput` if the databases cannot be read or written.
        """
        problem = CONV.as_run_on(self.installation.device.name, CONV.accept(problem))
        advice = self.advise(problem, needs_model=False)
        return self.write([advice], for_running_job=True).advice[0]

    def advise(self, problem: ConvProblem, *, needs_model: bool = True) -> Advice:
        """Decide, and write nothing. Raises the cache's errors if the model cannot be loaded.

        Unless it `needs_model`, a GPU that has no model is no error, and is left to Find.
        """
        if settled := _settled_by(self.user_find_db, problem):
            return settled
        if self.measurements.is_in_system_find_db(problem):
            return Advice(problem, "measured", IN_SYSTEM_FIND_DB)
        try:
            guess = self._guesser.guess(problem)
        except NoSafeGuess as cause:
            return Advice(problem, "find", str(cause))
        except ModelNotFound:
            if needs_model:
                raise
            return Advice(problem, "find", f"{self.installation.device} has no model")
        configuration = None
        if not self.measurements.is_in_system_perf_db(problem, guess.solver):
            configuration = self._guesser.configuration(problem, guess.solver)
        return Advice(problem, "guessed", f"the model picks {guess.solver}", guess, configuration)

    def harmful_guesses(self) -> list[ConvProblem]:
        """Return the problems whose guess in the user find-db may crash a job or slow it badly."""
        harmful = []
        for key, items in self.user_find_db.guessed.items():
            try:
                problem = from_key(key)
            except InvalidProblem:
                continue
            pick, *fall_backs = listed = [item.partition(":")[0] for item in items]
            if (
                any(solvers.does_harm(solver, problem) for solver in listed)
                or any(map(solvers.is_naive, fall_backs))
                or (solvers.is_naive(pick) and not self.measurements.naive_wins(problem))
            ):
                harmful.append(problem)
        return harmful

    def write(self, advice: Sequence[Advice], *, for_running_job: bool = False) -> Written:
        """Write the guesses, and withdraw earlier ones of the problems that now get none."""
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
            folder.write(edits, for_running_job=for_running_job)
        return Written(advice, find_db)

    def reconcile(
        self, advice: Iterable[Advice], find_db: UserDatabase, perf_db: UserDatabase
    ) -> list[Advice]:
        """Give way to whatever MIOpen has measured or tuned in these databases."""
        reads_perf_db = self.installation.reads_text_perf_db()
        reconciled = []
        for entry in advice:
            problem = entry.problem
            if settled := _settled_by(find_db, problem):
                entry = settled
            elif not reads_perf_db or format_perf_key(problem) in perf_db.measured:
                entry = Advice(problem, entry.action, entry.reason, entry.guess)
            reconciled.append(entry)
        return reconciled

    @cached_property
    def _guesser(self) -> Guesser:
        """Two threads may both build it at first, to the same effect."""
        return Guesser(self.installation, self.measurements, self._cache, self._policy)


def _settled_by(find_db: UserDatabase, problem: ConvProblem) -> Advice | None:
    """Return the advice for a problem that has a line in the user find-db that is not ours."""
    if find_db.is_damaged(problem.key):
        return Advice(problem, "find", "its line in the user find-db is damaged; delete that line")
    return Advice(problem, "measured", IN_USER_FIND_DB) if problem.key in find_db.measured else None


def _perf_db_records(advice: Sequence[Advice]) -> dict[str, str | None]:
    lines = perf_db_lines(
        (entry.problem, entry.guess.solver, entry.configuration)
        for entry in advice
        if entry.guess and entry.configuration
    )
    no_guesses = dict.fromkeys(format_perf_key(entry.problem) for entry in advice)
    return no_guesses | {line.partition("=")[0]: line for line in lines}
