"""Check the export and the table of solvers against a real MIOpen, which runs with no GPU.

    python tools/real_miopen/build.py FOLDER
    HEURCACHE_REAL_MIOPEN=FOLDER python tools/check/miopen.py --data DIR

The problems are seeded random layers and, with --data, the workloads in DIR/workloads. No kernel is
compiled or run. This build of MIOpen lacks the CK, MLIR and Rage solvers, which are not counted.
"""

import argparse
import logging
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import heurcache
from heurcache import ConvProblem
from heurcache._runtime.text import aligned
from heurcache.errors import NothingToRank
from heurcache.families.conv import CONV, solvers
from heurcache.families.conv.solvers.table import FLOATS, FUSION_ID, SOLVERS
from heurcache.miopen import Advisor
from heurcache.miopen.export import export
from heurcache.miopen.records import Policy
from tools.real_miopen.layers import random_layers
from tools.real_miopen.process import CARDS, FOLDER_VARIABLE, Card, MIOpenProcess, built_folder

_ABSENT_SOLVERS = re.compile(r"Mlir|Rage|Group|ConvHipImplicitGemm(Fwd|Bwd)Xdlops")
_TINY = ConvProblem((1, 3, 9, 11), (5, 3, 3, 3))


@dataclass
class ExportResult:
    """What MIOpen did with the exported records, in one mode. The lists hold keys, with details.

    `with_a_pick_that_it_has` counts the records whose first solver exists in this build of MIOpen.
    """

    records: int = 0
    with_a_pick_that_it_has: int = 0
    configurations_loaded: int = 0
    failed: list[str] = field(default_factory=list)
    rejected: list[str] = field(default_factory=list)
    ran_another_solver: list[str] = field(default_factory=list)
    ran_naive: list[str] = field(default_factory=list)


@dataclass
class RulesResult:
    """How the solvers that `rank` offers compare with those that MIOpen accepts.

    `refused` counts, by solver, the offers that MIOpen does not accept. `not_offered` lists the
    problems and solvers that MIOpen accepts and `rank` leaves out.
    """

    offered: int = 0
    refused: Counter[str] = field(default_factory=Counter)
    not_offered: list[str] = field(default_factory=list)


def has_solver(solver: str) -> bool:
    """Say whether Debian's build of MIOpen has the solver."""
    return _ABSENT_SOLVERS.search(solver) is None


def workload_problems(data: Path) -> list[ConvProblem]:
    """Return the problems of the real workloads, of the types and layouts that PyTorch sends."""
    paths = sorted((data / "workloads").iterdir())
    problems = dict.fromkeys(problem for path in paths for problem in heurcache.read_problems(path))
    return [
        problem
        for problem in problems
        if problem.dtype in FLOATS and isinstance(problem.layout, str)
    ]


def empty_database(miopen: Path, card: Card, folder: Path) -> Path:
    """Have MIOpen name its user find-db in the folder, and empty that file."""
    with MIOpenProcess(miopen, card, folder) as process:
        process.run(_TINY, "find")
    (find_db,) = folder.glob("*.ufdb.txt")
    find_db.write_text("")
    return find_db


def runnable(miopen: Path, problems: Sequence[ConvProblem]) -> list[ConvProblem]:
    """Leave out what MIOpen 3.4 fails on even with no record.

    Those are 3D channels-last problems with a tensor whose strides also fit another layout.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        MIOpenProcess(miopen, CARDS["gfx942"], Path(folder)) as process,
    ):
        return [
            CONV.as_run_on("gfx942", problem)
            for problem in problems
            if problem.layout != "NDHWC" or not process.run(problem, "list").failure
        ]


def check_export(
    miopen: Path, card: Card, problems: Sequence[ConvProblem], mode: str, policy: Policy
) -> ExportResult:
    """Export the problems, and then run each that got a record."""
    result = ExportResult()
    with tempfile.TemporaryDirectory() as name:
        folder = empty_database(miopen, card, Path(name)).parent
        guessed = export(problems, Advisor(folder, policy=policy)).having("guessed")
        with MIOpenProcess(miopen, card, folder) as process:
            for advice in guessed:
                assert advice.guess is not None
                key, pick = advice.problem.key, advice.guess.solver
                result.records += 1
                if mode == "find" and not _lists_a_solver_that_it_has(advice.guess.record):
                    continue  # Find would run, which is slow and shows nothing of the record.
                outcome = process.run(advice.problem, mode)
                if outcome.failure:
                    result.failed.append(f"{key}: {outcome.failure}")
                if outcome.rejected_configuration:
                    result.rejected.append(f"{key}: {advice.configuration}")
                if has_solver(pick):
                    result.with_a_pick_that_it_has += 1
                    if outcome.loaded_configuration:
                        result.configurations_loaded += 1
                    if outcome.ran_find or outcome.solver != pick:
                        result.ran_another_solver.append(f"{key}: {pick}")
                    if solvers.is_naive(outcome.solver or "") and not outcome.ran_find:
                        result.ran_naive.append(key)
    return result


def _lists_a_solver_that_it_has(record: str) -> bool:
    return any(has_solver(item) for item in record.partition("=")[2].split(";"))


def accepted_solvers(
    miopen: Path, card: Card, problems: Sequence[ConvProblem]
) -> dict[ConvProblem, set[str]]:
    """List every solver in each problem's record, and see which ones immediate mode keeps."""

    def record(problem: ConvProblem) -> str:
        left_out = {FUSION_ID}  # MIOpen crashes on it.
        if problem.direction == "backward_weights":
            left_out.add("fft")  # MIOpen has no name for its algorithm in this direction.
        algorithms = {name: solvers.algorithm(name, problem) for name in SOLVERS.keys() - left_out}
        items = [f"{name}:1,0,{algorithm}" for name, algorithm in algorithms.items() if algorithm]
        return f"{problem.key}={';'.join(items)}\n"

    variables = {"MIOPEN_DEBUG_CONV_IMMED_FALLBACK": "0", "MIOPEN_LOG_LEVEL": "3"}
    accepted = {}
    with tempfile.TemporaryDirectory() as name:
        empty_database(miopen, card, Path(name)).write_text("".join(map(record, problems)))
        with MIOpenProcess(miopen, card, Path(name), variables) as process:
            for problem in problems:
                outcome = process.run(problem, "list")
                if outcome.failure:
                    raise RuntimeError(f"{problem}: {outcome.failure}")
                accepted[problem] = set(outcome.offered)
    return accepted


def check_rules(miopen: Path, arch: str, problems: Sequence[ConvProblem]) -> RulesResult:
    result = RulesResult()
    for problem, accepted in accepted_solvers(miopen, CARDS[arch], problems).items():
        try:
            offered = set(filter(has_solver, heurcache.rank(arch, problem).names))
        except NothingToRank:
            offered = set()
        result.offered += len(offered)
        result.refused.update(offered - accepted)
        for solver in accepted - offered:
            reason = solvers.why_not(arch, solver, problem)
            # We leave out on purpose a solver that MIOpen accepts but that gives wrong results.
            if not (reason and reason.endswith("comes out wrong")):
                result.not_offered.append(f"{problem}: {solver} {reason}")
    return result


def _export_cells(result: ExportResult) -> tuple[object, ...]:
    picks = result.with_a_pick_that_it_has
    share_that_ran = f"{1 - len(result.ran_another_solver) / picks:.2%}" if picks else "-"
    faults = len(result.failed), len(result.rejected)
    return result.records, *faults, result.configurations_loaded, picks, share_that_ran


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, metavar="DIR")
    parser.add_argument("--layers", type=int, default=3000, help="how many random layers")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out-of-domain", action="store_true", help="as for export miopen")
    parser.add_argument("--verbose", action="store_true", help="list each disagreement")
    arguments = parser.parse_args()
    logging.getLogger("heurcache").setLevel(logging.ERROR)
    if (miopen := built_folder()) is None:
        parser.error(f"{FOLDER_VARIABLE} is not set")
    problems = random_layers(arguments.layers, arguments.seed)
    if arguments.data:
        problems += workload_problems(arguments.data)
    problems = runnable(miopen, list(dict.fromkeys(problems)))
    policy = Policy(out_of_domain=arguments.out_of_domain)
    export_rows: list[tuple[object, ...]] = []
    rules_rows: list[tuple[object, ...]] = []
    for arch, card in CARDS.items():
        for mode in ("find", "immediate"):
            result = check_export(miopen, card, problems, mode, policy)
            export_rows.append((arch, mode, *_export_cells(result)))
            if arguments.verbose:
                print(arch, mode, *result.failed, *result.rejected, sep="\n  ")
                print("", *result.ran_another_solver, *result.ran_naive, sep="\n  ")
        rules = check_rules(miopen, arch, problems)
        refused = f"{rules.refused.total() / rules.offered:.2%}"
        rules_rows.append((arch, rules.offered, refused, len(rules.not_offered)))
        if arguments.verbose:
            print(arch, dict(rules.refused), *rules.not_offered, sep="\n  ")
    print(f"{len(problems):,} problems\n")
    header = ["arch", "mode", "records", "failed", "rejected", "configurations loaded"]
    print(aligned([*header, "picks that it has", "the pick ran"], export_rows), end="\n\n")
    print(aligned(("arch", "offered by rank", "refused", "accepted, not offered"), rules_rows))


if __name__ == "__main__":
    main()
