"""A long stress run that also watches resident memory. It runs `latch`, and then `churn`.

The models are chosen as for `heurcache stress`. The exit status is 1 if there is a finding, or if
memory grows after the warm-up. Example:

    python tools/check/soak.py --cold-rounds 10000 --churn-seconds 600
"""

import argparse
import math
import secrets
import sys
from pathlib import Path
from statistics import median

import heurcache
from heurcache.stress.report import StressOptions, Tally
from heurcache.stress.runner import run
from heurcache.stress.targets import ModelFiles, choose, with_second_model

MAX_MEMORY_GROWTH = 0.10
# The deadline of a round is generous, since a soak shares its machine with other work for long.
DEADLINE_S = 300


def growth(resident: list[int]) -> tuple[float, float, float]:
    """Return the memory after the warm-up, and by what shares the end and peak exceed it.

    `resident` has the bytes in use after each round. The first tenth of the rounds is the warm-up.
    The level after it is the median of the second tenth, and the end is the median of the last.
    """
    tenth = max(1, len(resident) // 10)
    settled = resident[tenth:] or resident
    level = median(settled[:tenth])
    return level, median(settled[-tenth:]) / level - 1, max(settled) / level - 1


def soak(options: StressOptions, models: ModelFiles) -> bool:
    """Run one scenario, print its figures, and return whether it passed."""
    resident: list[int] = []

    def watch(tally: Tally) -> None:
        if tally.resident_bytes is not None:
            resident.append(tally.resident_bytes)
        if tally.rounds and tally.rounds % 500 == 0:
            print(f"{tally.name}: round {tally.rounds}", file=sys.stderr)

    report = run(options, models, watch)
    (tally,) = report.tallies
    figures = ", ".join(f"{name} {value}" for name, value in tally.figures().items())
    print(f"{tally.name}: {figures}, findings {len(report.findings)}")
    for finding in report.findings:
        print(f"round {finding.round}: {finding.message}\n{finding.stacks}")
    if not resident:
        print("  resident memory was not measured")
        return not report.findings
    level, end, peak = growth(resident)
    print(f"  resident {level / 2**20:.1f} MiB after warm-up; end {end:+.1%}, peak {peak:+.1%}")
    return not report.findings and peak <= MAX_MEMORY_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cold-rounds", type=int, default=10_000)
    parser.add_argument("--churn-seconds", type=float, default=600)
    parser.add_argument("--models", type=Path, action="append", default=[])
    parser.add_argument("--arch", action="append", default=[])
    parser.add_argument("--solver")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    arguments = parser.parse_args()
    folders = [*arguments.models, *heurcache.default_cache().folders]
    models = with_second_model(
        choose(folders, arguments.arch, arguments.solver, own=arguments.models)
    )
    options = StressOptions(seed=arguments.seed, deadline_s=DEADLINE_S)
    print(f"seed {options.seed}, {options.threads} threads, {', '.join(map(str, models))}")
    runs = []
    if arguments.cold_rounds > 0:
        rounds_per_model = math.ceil(arguments.cold_rounds / len(models))
        runs.append(options._replace(scenarios=("latch",), rounds=rounds_per_model))
    if arguments.churn_seconds > 0:
        seconds = arguments.churn_seconds
        runs.append(options._replace(scenarios=("churn",), rounds=None, duration_s=seconds))
    passed = [soak(run_options, models) for run_options in runs]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except heurcache.HeurcacheError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
