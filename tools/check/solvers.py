"""Check the table of MIOpen's solvers against every item of some find-dbs.

    python tools/check/solvers.py DIR/*/*fdb.txt*

An item is one solver's timing in a record. The exit status is 1 if the table gives an item another
algorithm or workspace, or rules it out. It is no fault if an item breaks only a limit that MIOpen
added after the item was measured.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from heurcache._runtime.files import open_text
from heurcache.devices.names import arch_of_database
from heurcache.errors import InvalidProblem
from heurcache.families.conv import solvers
from heurcache.families.conv.problem import ConvProblem, from_key

# Older builds did not round the last part of a workspace up to a multiple of this.
_WORKSPACE_ALIGNMENT = 256
_HARMLESS = {"items", "workspace unknown", "ruled out by a later limit"}


def faults_in(path: Path) -> Counter[str]:
    """Count the file's items, and each way in which they differ from the table."""
    device, counts = arch_of_database(path), Counter[str]()
    with open_text(path) as lines:
        for line in lines:
            key, _, items = line.strip().partition("=")
            try:
                problem = from_key(key)
            except InvalidProblem:
                continue
            for item in items.split(";"):
                counts["items"] += 1
                counts.update(_differences(device.name if device else "", problem, item))
    return counts


def _differences(arch: str, problem: ConvProblem, item: str) -> Iterator[str]:
    fields = item.replace(":", ",").split(",")
    if item.startswith("miopenConvolution"):  # In the old form, the algorithm comes first.
        algorithm, solver, _, workspace, *_ = fields
    else:
        solver, _, workspace, algorithm, *_ = fields
    if reason := solvers.why_not(arch, solver, problem):
        is_later_limit = solvers.old_records_may_break(reason)
        yield "ruled out by a later limit" if is_later_limit else "ruled out"
    if algorithm != solvers.algorithm(solver, problem):
        yield "another algorithm"
    expected_bytes = solvers.workspace_bytes(solver, problem)
    if expected_bytes is None:
        yield "workspace unknown"
    elif not 0 <= expected_bytes - int(workspace) < _WORKSPACE_ALIGNMENT:
        yield "another workspace"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("paths", nargs="+", type=Path, metavar="FILE")
    status = 0
    for path in parser.parse_args().paths:
        counts = faults_in(path)
        print(f"{path}: {', '.join(f'{count:,} {what}' for what, count in counts.items())}")
        if counts.keys() - _HARMLESS:
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
