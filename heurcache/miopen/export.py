"""Writing a whole workload's picks into MIOpen's user databases, before the job starts."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from heurcache._runtime.partial_files import remove_abandoned_partials
from heurcache.families.conv import CONV
from heurcache.families.conv.problem import ConvProblem
from heurcache.miopen.advisor import Advice, Advisor
from heurcache.miopen.splitting import smaller_batches
from heurcache.miopen.switches import is_fast_find_mode, setting_that_ignores_records
from heurcache.miopen.user_db import UserDatabase, UserFolder
from heurcache.workload.pytorch import NHWC_SWITCH, sends_channels_last

NOT_EXPORTED = "it has no record yet, and an export would write one"
HARMFUL = "its record from an earlier export may crash the job or slow it badly; export again"


@dataclass(frozen=True)
class Export:
    """What an export did, or what a check found.

    `advice` has an entry for each problem. Of the guesses, `new` were not in the find-db before.
    `withdrawn` counts the earlier guesses of problems that now get none. `finds` lists the problems
    for which MIOpen will run Find, by reason and with the commonest reason first.
    """

    advice: list[Advice]
    new: int
    withdrawn: int
    finds: dict[str, list[ConvProblem]]
    notes: list[str]

    def having(self, action: str) -> list[Advice]:
        return [entry for entry in self.advice if entry.action == action]


def export(problems: Iterable[ConvProblem], advisor: Advisor) -> Export:
    """Write the guesses that are safe. Raises `InvalidInput`, and the cache's errors."""
    wanted, notes = _as_sent_to_miopen(problems, advisor)
    remove_abandoned_partials(advisor.installation.user_folder)  # Even if nothing is written.
    others = [problem for problem in advisor.harmful_guesses() if problem not in wanted]
    if others:
        notes.append(
            f"also replaced or withdrew {len(others):,} harmful records of earlier exports"
        )
    advice, find_db_before = advisor.write(list(map(advisor.advise, [*wanted, *others])))
    advice = advice[: len(wanted)]
    finds = {entry.problem: entry.reason for entry in advice if entry.action == "find"}
    if setting := setting_that_ignores_records():
        notes.append(f"{setting} is set, with which MIOpen runs Find whatever its databases hold")
    return _summary(advice, find_db_before, finds, notes + _notes_on(advice, advisor))


def check(problems: Iterable[ConvProblem], advisor: Advisor) -> Export:
    """Say which problems would run Find with the databases as they are. Nothing is written."""
    wanted, notes = _as_sent_to_miopen(problems, advisor)
    advice = [advisor.advise(problem, needs_model=False) for problem in wanted]
    find_db, installation = advisor.user_find_db, advisor.installation
    perf_db = UserFolder(installation.user_folder).database(installation.perf_db.name)
    advice = advisor.reconcile(advice, find_db, perf_db)
    finds = {
        entry.problem: NOT_EXPORTED if entry.guess else entry.reason
        for entry in advice
        if entry.action != "measured"
        and (entry.problem.key not in find_db.guessed or find_db.is_damaged(entry.problem.key))
    }
    if harmful := advisor.harmful_guesses():
        notes.append(f"{len(harmful):,} records of earlier exports are harmful; export again")
        finds |= {problem: HARMFUL for problem in harmful if problem in wanted}
    if is_fast_find_mode():
        notes.append("with MIOPEN_FIND_MODE=FAST, MIOpen makes its own guess in place of a Find")
    if setting := setting_that_ignores_records():
        finds = {entry.problem: f"{setting} makes MIOpen ignore its records" for entry in advice}
    return _summary(advice, find_db, finds, notes + _notes_on(advice, advisor))


def _as_sent_to_miopen(
    problems: Iterable[ConvProblem], advisor: Advisor
) -> tuple[Collection[ConvProblem], list[str]]:
    """Return the distinct problems that MIOpen will be asked for, and notes on them."""
    arch = advisor.installation.device.name
    given = dict.fromkeys(CONV.as_run_on(arch, problem) for problem in problems)
    wanted = given | dict.fromkeys(part for problem in given for part in smaller_batches(problem))
    notes = []
    if len(wanted) > len(given):
        notes.append(
            f"added {len(wanted) - len(given)} problems: the smaller batches in which PyTorch runs "
            "a tensor of 2^31 elements or more"
        )
    return wanted, notes


def _summary(
    advice: list[Advice],
    find_db_before: UserDatabase,
    finds: dict[ConvProblem, str],
    notes: list[str],
) -> Export:
    new = sum(not find_db_before.has_guess(entry.guess.record) for entry in advice if entry.guess)
    unguessed = [entry.problem for entry in advice if entry.guess is None]
    withdrawn = sum(problem.key in find_db_before.guessed for problem in unguessed)
    by_reason = defaultdict(list)
    for problem, reason in finds.items():
        by_reason[reason].append(problem)
    commonest_first = dict(sorted(by_reason.items(), key=lambda group: -len(group[1])))
    return Export(advice, new, withdrawn, commonest_first, notes)


def _notes_on(advice: list[Advice], advisor: Advisor) -> list[str]:
    notes = []
    if not advisor.installation.reads_text_perf_db():
        notes.append("this MIOpen's perf-db is SQLite, so no configuration is written")
    guessed = [entry.problem for entry in advice if entry.guess]
    dims = {problem.spatial_dim for problem in guessed if problem.layout in ("NHWC", "NDHWC")}
    if not all(sends_channels_last(dim, advisor.installation.version) for dim in dims):
        notes.append(
            "some records are for channels-last tensors, which most versions of PyTorch give to "
            f"MIOpen only with {NHWC_SWITCH}=1"
        )
    return notes
