"""Test the stress runner: it must catch each broken cache, and pass the real one, on every run.

A broken cache gets only the scenario that forces its fault. Each run has its own seed. Example:

    python tools/check/stress.py --runs 20
"""

import argparse
import pkgutil
import sys
from pathlib import Path

from heurcache.cache.locate import Key, locate
from heurcache.cache.settings import SHIPPED
from heurcache.devices.names import Arch
from heurcache.stress.report import StressOptions
from heurcache.stress.runner import run

BROKEN = "tests.stress.broken"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=2, help="as for heurcache stress")
    arguments = parser.parse_args()
    sys.path.append(str(Path(__file__).resolve().parents[2]))
    keys = [Key(Arch(name), None) for name in ("gfx942", "gfx950")]  # The quickest to load.
    models = {key: locate([SHIPPED], key) for key in keys}
    runs = [StressOptions(rounds=arguments.rounds, seed=seed) for seed in range(arguments.runs)]
    misses = 0
    for name, (scenario, cause) in pkgutil.resolve_name(f"{BROKEN}:CAUGHT_BY").items():
        caught = 0
        for options in runs:
            report = run(options._replace(scenarios=(scenario,), cache=f"{BROKEN}:{name}"), models)
            caught += any(cause in finding.message for finding in report.findings)
        print(f"{name}: caught by {scenario} in {caught} of {len(runs)} runs", flush=True)
        misses += len(runs) - caught
    passed = 0
    for options in runs:
        findings = run(options, models).findings
        passed += not findings
        for finding in findings:
            print(f"seed {options.seed}, {finding.scenario}: {finding.message}\n{finding.stacks}")
    print(f"the real cache: passed every scenario in {passed} of {len(runs)} runs")
    return 1 if misses or passed < len(runs) else 0


if __name__ == "__main__":
    sys.exit(main())
