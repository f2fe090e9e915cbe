"""Score the configuration models on unseen layers, and test the rules read from their names.

    python tools/bench_configs.py --data DIR [--stored] [SOLVER ...]

It cross-validates each model of tools/models.toml afresh, or with --stored reads the scores that
the packaging run left in models/. Exit status: 0 done, 1 a recorded winner breaks a rule, 2 bad
input.
"""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from heurcache.cli._output import BAD_INPUT, CHECK_FAILED, complain, say
from heurcache.errors import HeurcacheError, InvalidInput
from heurcache.families.conditions import all_hold
from heurcache.model.package import read_file, unpack
from heurcache.model.recipes.instance import read_instance
from heurcache.training.learners.config.rules import solver_requires
from heurcache.training.manifest import Entry, build, read_manifest

ROOT = Path(__file__).resolve().parents[1]
CK_FORWARD = ("ConvHipImplicitGemmGroupFwdXdlops", "ConvHipImplicitGemm3DGroupFwdXdlops")

_COLUMNS = [("model", "top1"), ("model", "top5"), ("fixed_order", "top1"), ("fixed_order", "top5")]


def line(label: str, scores: Sequence[Mapping[str, Any]]) -> str:
    """Pool held-out entries by their records, as a row of a Markdown table."""
    records = sum(score["model"]["records"] for score in scores)
    shares = (
        sum(score[who][figure] * score[who]["records"] for score in scores) / records
        for who, figure in [*_COLUMNS, ("model", "in_domain")]
    )
    return f"| {label} | {records:,} | {' | '.join(f'{share:.1%}' for share in shares)} |"


def broken_rules(entry: Entry) -> list[bool]:
    """Say for each recorded winner whether its own name would have ruled its problem out."""
    return [
        not all_hold(
            {**solver_requires(solver), **read_instance(str(names[0])).requires}, problem.facts()
        )
        for dataset in entry.read(entry.data)
        if (solver := dataset.solver) and solver == entry.solver
        for problem, names, _ in dataset.records
    ]


def report(entries: Sequence[Entry], stored: bool) -> int:
    say("| model | winners | top-1 | top-5 | fixed top-1 | fixed top-5 | in domain |")
    say("|---|--:|--:|--:|--:|--:|--:|")
    pooled: list[Mapping[str, Any]] = []
    broken: list[bool] = []
    for entry in entries:
        broken += broken_rules(entry)
        data = read_file(ROOT / "models" / entry.name) if stored else build(entry)
        scores = unpack(data).metadata.held_out
        say(line(f"{entry.arch} {entry.solver}", scores))
        if entry.solver in CK_FORWARD:
            pooled += scores
    if pooled:
        say(line("CK forward, pooled", pooled))
    say(f"\n{sum(broken)} of {len(broken):,} recorded winners break a rule read from their name")
    return CHECK_FAILED if any(broken) else 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("solvers", nargs="*", metavar="SOLVER", help="only these solvers' models")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--stored", action="store_true", help="do not train")
    options = parser.parse_args(arguments)
    try:
        entries = read_manifest(ROOT / "tools" / "models.toml", options.data)
        solvers = sorted({entry.solver for entry in entries if entry.solver})
        if unknown := set(options.solvers) - set(solvers):
            raise InvalidInput(f"no model of {min(unknown)}; there are {', '.join(solvers)}")
        chosen = [entry for entry in entries if entry.solver in (options.solvers or solvers)]
        return report(chosen, options.stored)
    except HeurcacheError as error:
        complain(f"error: {error}")
        return BAD_INPUT


if __name__ == "__main__":
    sys.exit(main())
