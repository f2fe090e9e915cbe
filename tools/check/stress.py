"""Test the stress runner. It must catch each broken cache and advisor, and pass the real ones.

A broken class gets only the scenario that exposes its bug. Each run has its own seed. Example:

    python tools/check/stress.py --runs 20
"""

import argparse
import pkgutil
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from heurcache.cache.locate import Key, locate
from heurcache.cache.settings import SHIPPED
from heurcache.devices.names import Arch
from heurcache.stress.report import SCENARIOS, StressOptions
from heurcache.stress.runner import run
from heurcache.stress.targets import ModelFiles

BROKEN_CACHES = "tests.stress.broken"
BROKEN_ADVISORS = "tests.stress.broken_advisors"


class Bug(NamedTuple):
    """A broken class, the options that test it, and a pattern for the message of its finding."""

    name: str
    options: StressOptions
    pattern: str


def planted_bugs(options: StressOptions) -> Iterator[Bug]:
    """Yield the bugs that the scenarios in `options` should find."""
    for name, (scenario, cause) in pkgutil.resolve_name(f"{BROKEN_CACHES}:CAUGHT_BY").items():
        if scenario in options.scenarios:
            broken = options._replace(scenarios=(scenario,), cache=f"{BROKEN_CACHES}:{name}")
            yield Bug(name, broken, re.escape(cause))
    if "advisor" in options.scenarios:
        for name, pattern in pkgutil.resolve_name(f"{BROKEN_ADVISORS}:CAUGHT_FOR").items():
            broken = options._replace(scenarios=("advisor",), advisor=f"{BROKEN_ADVISORS}:{name}")
            yield Bug(name, broken, pattern)


def is_always_caught(bug: Bug, models: ModelFiles, seeds: Sequence[int]) -> bool:
    caught = 0
    for seed in seeds:
        findings = run(bug.options._replace(seed=seed), models).findings
        caught += any(re.search(bug.pattern, finding.message) for finding in findings)
    (scenario,) = bug.options.scenarios
    print(f"{bug.name}: caught by {scenario} in {caught} of {len(seeds)} runs", flush=True)
    return caught == len(seeds)


def always_passes(options: StressOptions, models: ModelFiles, seeds: Sequence[int]) -> bool:
    passed = 0
    for seed in seeds:
        findings = run(options._replace(seed=seed), models).findings
        passed += not findings
        for finding in findings:
            print(f"seed {seed}, {finding.scenario}: {finding.message}\n{finding.stacks}")
    print(f"the real classes: passed every scenario in {passed} of {len(seeds)} runs")
    return passed == len(seeds)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=2, help="as for heurcache stress")
    parser.add_argument("--scenario", choices=SCENARIOS, action="append", help="default: all")
    arguments = parser.parse_args()
    sys.path.append(str(Path(__file__).resolve().parents[2]))
    # These two models are the quickest to load.
    keys = [Key(Arch(name), None) for name in ("gfx942", "gfx950")]
    models = {key: locate([SHIPPED], key) for key in keys}
    options = StressOptions(tuple(arguments.scenario or SCENARIOS), rounds=arguments.rounds)
    seeds = range(arguments.runs)
    verdicts = [is_always_caught(bug, models, seeds) for bug in planted_bugs(options)]
    verdicts.append(always_passes(options, models, seeds))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
