"""Check `expected_slowdown` and `in_domain` against what picks on an MI300X really lose.

    python tools/bench/calibration.py --data DIR [--keep FOLDER] [--versions-only]

First it measures what the winners of one version of MIOpen lose in the next. Then it trains two
models, which needs PyTorch, and scores them on the database of November 2024. One model has seen
none of that database. The other has seen all but a fifth of its layers, and that is not the fifth
on which it was calibrated. This prints the tables of docs/reference/accuracy.md.
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from heurcache.devices.names import Arch
from heurcache.evaluation.judging import Outcome, judge
from heurcache.evaluation.scoring import summarise
from heurcache.formats.base import Dataset
from heurcache.model.build import open_package
from heurcache.model.model import load_model
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.verification import save
from heurcache.training.folds import split
from heurcache.training.learners.solver.sources import compare_devices
from heurcache.training.manifest import Entry
from heurcache.training.pipeline import train
from tools.bench.doc_tables import say_markdown

_USER = "user-db/gfx942130.*.ufdb.txt"
_OCTOBER = "system-db/gfx942130.HIP.fdb.txt*"
_NOVEMBER = "system-db-2024-11/gfx942130.HIP.fdb.txt*"
_TESTED_FOLD = 2

# For each update of MIOpen: the database before it, and the database after it.
_UPDATES = {
    "gfx942, 3.5.0 to 3.5.2": ("user-db-2025/gfx942130.*.ufdb.txt", _USER),
    "gfx950, 3.5.0 to 3.5.2": ("user-db-2025/gfx950100.*.ufdb.txt", "user-db/gfx950100.*.ufdb.txt"),
    "gfx942, October to November 2024": (_OCTOBER, _NOVEMBER),
}
_GROUPS = ("Lowest group", "Second", "Third", "Fourth", "Highest group")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="save the models, or reuse them"
    )
    parser.add_argument("--versions-only", action="store_true", help="train no model")
    options = parser.parse_args()
    entry = Entry(options.data, Arch("gfx942"), ())
    say_markdown([_update_row(entry, update) for update in _UPDATES])
    if options.versions_only:
        return
    tests = _run_tests(entry, options.keep)
    say_markdown([_overall_row(test, outcomes) for test, outcomes in tests.items()])
    rows = [row for test, outcomes in tests.items() for row in _group_rows(test, outcomes)]
    say_markdown(rows, text_columns=2)


def _update_row(entry: Entry, update: str) -> dict[str, str]:
    (before,), (after,) = (entry.read([pattern]) for pattern in _UPDATES[update])
    earlier_problems = {record.problem for record in before.records}
    shared = [record for record in after.records if record.problem in earlier_problems]
    loss = compare_devices(shared, before.records).loss
    return {
        "Update": update,
        "Problems in both": f"{len(shared):,}",
        "Slowdown of the old winners": "" if loss is None else f"{math.expm1(loss):.1%}",
    }


def _run_tests(entry: Entry, keep: Path | None) -> dict[str, list[Outcome]]:
    """Return the outcomes of each test, by its name."""
    user, october, november = entry.read([_USER, _OCTOBER, _NOVEMBER])
    training, (_, held_out) = split([user, november], _TESTED_FOLD)
    tests = {"Same version": judge(_ranker(entry, training, keep, "november"), held_out.records)}

    known, in_domain, out_of_domain = [], [], []
    october_problems = {record.problem for record in october.records}
    for outcome in judge(_ranker(entry, [user, october], keep, "october"), november.records):
        if outcome.record.problem in october_problems:
            known.append(outcome)
        elif outcome.in_domain:
            in_domain.append(outcome)
        else:
            out_of_domain.append(outcome)
    return tests | {
        "Known problems": known,
        "New, in domain": in_domain,
        "New, out of domain": out_of_domain,
    }


def _ranker(entry: Entry, datasets: Sequence[Dataset], keep: Path | None, name: str) -> Ranker:
    """Train a model, unless the folder `keep` has it from an earlier run."""
    if keep is None:
        return Ranker(open_package(train(entry.job, datasets)))
    path = keep / name / entry.name
    if not path.exists():
        save(train(entry.job, datasets), path.parent)
    return Ranker(load_model(path))


def _overall_row(test: str, outcomes: Sequence[Outcome]) -> dict[str, str]:
    slowdown = summarise(outcomes).slowdown
    return {"Test": test, "Records": f"{len(outcomes):,}", "Slowdown": f"{slowdown:.1%}"}


def _group_rows(test: str, outcomes: Sequence[Outcome]) -> list[dict[str, str]]:
    """Sort the picks into equal groups by their expected slowdown, and average each group."""
    estimated = [outcome for outcome in outcomes if outcome.expected_slowdown is not None]
    expected = np.array([outcome.expected_slowdown for outcome in estimated], float)
    real = np.array([outcome.slowdown for outcome in estimated], float)
    groups = np.array_split(expected.argsort(kind="stable"), len(_GROUPS))
    rows = []
    for kind, slowdowns in (("Expected", expected), ("Real", real)):
        row = {"Test": test, "Slowdown": kind}
        for heading, members in zip(_GROUPS, groups, strict=True):
            row[heading] = f"{math.expm1(np.log1p(slowdowns[members]).mean()):.1%}"
        rows.append(row)
    return rows


if __name__ == "__main__":
    main()
