"""Check the table of MIOpen's solvers against every item of some find-dbs.

    python tools/check/solvers.py DIR/*/*fdb.txt*

Exit status: 1 if an item is ruled out, but by a limit that MIOpen added later, or if its algorithm
or workspace is not the table's.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from heurcache._runtime.files import open_text
from heurcache.devices.names import arch_of_database
from heurcache.errors import InvalidProblem
from heurcache.families.conv import solvers
from heurcache.families.conv.problem import from_key

_ROUNDING = 256  # Older builds did not round a workspace's last part up.
_HARMLESS = {"items", "workspace unknown", "ruled out by a later limit"}


def faults_in(path: Path) -> Counter[str]:
    """Count the file's items, and those that differ from the table, by how."""
    device, counts = arch_of_database(path), Counter[str]()
    with open_text(path) as lines:
        for line in lines:
            key, _, items = line.strip().partition("=")
            try:
                problem = from_key(key)
            except InvalidProblem:
                continue
            for item in items.split(";"):
                name, _, size, algorithm, *_ = fields = item.replace(":", ",").split(",")
                if name.startswith("miopenConvolution"):  # The old form, keyed by algorithm.
                    algorithm, name, _, size, *_ = fields
                counts["items"] += 1
                ours = solvers.workspace_bytes(name, problem)
                if why := solvers.why_not(device.name if device else "", name, problem):
                    is_later = solvers.old_records_may_break(why)
                    counts["ruled out by a later limit" if is_later else "ruled out"] += 1
                if algorithm != solvers.algorithm(name, problem):
                    counts["another algorithm"] += 1
                if ours is None:
                    counts["workspace unknown"] += 1
                elif not 0 <= ours - int(size) < _ROUNDING:
                    counts["another workspace"] += 1
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("paths", nargs="+", type=Path, metavar="FILE")
    failed = False
    for path in parser.parse_args().paths:
        counts = faults_in(path)
        print(f"{path}: {', '.join(f'{count:,} {what}' for what, count in counts.items())}")
        failed |= not counts.keys() <= _HARMLESS
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
