"""Check `expected_slowdown` and `in_domain` against what picks on an MI300X really lose.

    python tools/bench/calibration.py --data DIR [--keep FOLDER]

Two models are trained, as `heurcache train` would, and scored on November's database: one without
a fifth of its layers (not the fifth from which the model learns its doubt), and one without any of
it. Prints the tables of docs/reference/accuracy.md. Needs PyTorch.
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from heurcache.devices.names import Arch
from heurcache.evaluation.judging import Outcome, judge
from heurcache.formats.base import Dataset
from heurcache.model.build import open_package
from heurcache.model.model import Model, load_model
from heurcache.ranking.verification import save
from heurcache.training.folds import split
from heurcache.training.manifest import Entry
from heurcache.training.pipeline import train

_USER = "user-db/gfx942130.*.ufdb.txt"
_OCTOBER = "system-db/gfx942130.HIP.fdb.txt*"
_NOVEMBER = "system-db-2024-11/gfx942130.HIP.fdb.txt*"
_TESTED_FOLD = 2


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="save the models, or reuse them"
    )
    options = parser.parse_args()
    entry = Entry(options.data, Arch("gfx942"), ())
    user, october, november = entry.read([_USER, _OCTOBER, _NOVEMBER])
    kept, (_, tested) = split([user, november], _TESTED_FOLD)

    def model(name: str, datasets: Sequence[Dataset]) -> Model:
        if options.keep is None:
            return open_package(train(entry.job, datasets))
        path = options.keep / name / entry.name
        return load_model(path if path.exists() else save(train(entry.job, datasets), path.parent))

    print("| trained | scored on | records | slowdown | expected and real, by fifths |")
    print("|---|---|--:|--:|---|")
    outcomes = judge(model("october", [user, october]), november.records)
    seen = {record.problem for record in october.records}
    _say(
        "without November",
        "October's own problems",
        [o for o in outcomes if o.record.problem in seen],
    )
    outcomes = [one for one in outcomes if one.record.problem not in seen]
    _say("", "all others", outcomes)
    _say("", "in domain", [one for one in outcomes if one.in_domain])
    _say("", "not in domain", [one for one in outcomes if not one.in_domain])
    _say("without a fifth", "that fifth", judge(model("november", kept), tested.records))


def _say(trained: str, scored: str, outcomes: Sequence[Outcome]) -> None:
    pairs = np.log1p(np.array([(one.expected_slowdown, one.slowdown) for one in outcomes], float))
    pairs = pairs[~np.isnan(pairs[:, 0])]
    pairs = pairs[pairs[:, 0].argsort(kind="stable")]
    fifths = (np.expm1(part.mean(axis=0)) for part in np.array_split(pairs, 5))
    slowdown = math.expm1(np.mean([math.log1p(one.slowdown or 0) for one in outcomes]))
    listed = "; ".join(f"{expected:.1%}, {real:.1%}" for expected, real in fifths)
    print(f"| {trained} | {scored} | {len(outcomes):,} | {slowdown:.1%} | {listed} |", flush=True)


if __name__ == "__main__":
    main()
