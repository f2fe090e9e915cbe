"""Score LightGBM and MIOpen's TunaNet on the layers that the shipped solver models held out.

    python tools/bench/baselines.py --data DIR [gfx942 ...]

Prints the tables of docs/reference/accuracy.md.
Our own figures are those stored in the model files. Needs
lightgbm; TunaNet is read from DIR/miopen-models.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.cli._output import BAD_INPUT, complain, say
from heurcache.errors import HeurcacheError, InvalidInput
from heurcache.evaluation.judging import Outcome, judge, outcome
from heurcache.evaluation.scoring import summarise
from heurcache.families.base import Record
from heurcache.families.conv.convolution import conv_rows
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.miopen.models import load_any
from heurcache.formats.records import is_usable
from heurcache.model.model import load_model, metadata_of
from heurcache.training.folds import folds_for, split
from heurcache.training.learners.conv_features import GEMM_TERMS, ConvFeatures
from heurcache.training.learners.solver import SolverLearner
from heurcache.training.manifest import Entry, read_manifest

TOOLS = Path(__file__).resolve().parents[1]

_TREES = 400
_LIGHTGBM = {
    "objective": "l2",
    "learning_rate": 0.06,
    "num_leaves": 127,
    "min_data_in_leaf": 10,
    "feature_fraction": 0.5,
    "max_bin": 63,
    "num_threads": 1,
    "deterministic": True,
    "force_row_wise": True,
    "verbose": -1,
}
_MOST_REGRET = 1.0  # In log time: how slow a loser is matters little.


class Boosted:
    """Predicts log(time / best time) from the networks' features and the solver's number."""

    def __init__(self, records: Sequence[Record]) -> None:
        import lightgbm

        self._features = ConvFeatures.fit(_rows(records), GEMM_TERMS)
        names = sorted({str(name) for record in records for name in record.candidates})
        self._numbers = {name: number for number, name in enumerate(names)}
        regrets = np.concatenate([np.log(t) - np.log(min(t)) for r in records if (t := r.times_ms)])
        data = lightgbm.Dataset(
            self._pairs(records), np.minimum(regrets, _MOST_REGRET), categorical_feature=[0]
        )
        self._booster = lightgbm.train(_LIGHTGBM, data, _TREES)

    def judge(self, records: Sequence[Record]) -> list[Outcome]:
        regrets = iter(np.asarray(self._booster.predict(self._pairs(records), num_threads=1)))
        outcomes = []
        for record in records:
            # Ties go by name: the files list the fastest first.
            ranked = sorted((next(regrets), str(name)) for name in record.candidates)
            outcomes.append(outcome(record, [name for _, name in ranked]))
        return outcomes

    def _pairs(self, records: Sequence[Record]) -> Floats:
        counts = [len(record.candidates) for record in records]
        solvers = [self._numbers.get(str(name), np.nan) for r in records for name in r.candidates]
        problems = np.repeat(self._features(_rows(records)), counts, axis=0)
        return np.column_stack([np.array(solvers, np.float32), problems])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("archs", nargs="*", metavar="ARCH", help="only these")
    add("--data", type=Path, required=True, metavar="DIR", help="see docs/reference/models.md")
    add("--manifest", type=Path, default=TOOLS / "models.toml", metavar="FILE")
    add("--models", type=Path, default=TOOLS.parent / "models", metavar="DIR")
    options = parser.parse_args(arguments)
    try:
        entries = [e for e in read_manifest(options.manifest, options.data) if e.solver is None]
        if unknown := set(options.archs) - {str(entry.arch) for entry in entries}:
            raise InvalidInput(f"the manifest has no solver model of {', '.join(sorted(unknown))}")
        chosen = [e for e in entries if not options.archs or str(e.arch) in options.archs]
        rows = [row for entry in chosen for row in _compare(entry, options.models)]
    except (HeurcacheError, ImportError) as error:
        complain(f"error: {error}")
        return BAD_INPUT
    for table in zip(*rows, strict=True):
        lines = [list(table[0]), ["---"] * len(table[0]), *(row.values() for row in table)]
        say("".join(f"| {' | '.join(line)} |\n" for line in lines))
    return 0


def _compare(entry: Entry, models: Path) -> Iterator[tuple[dict[str, str], dict[str, str]]]:
    """Yield each database's row of the two tables."""
    stored = {one["data"]: one for one in metadata_of(load_model(models / entry.name)).held_out}
    datasets = entry.read(entry.data)
    boosted: dict[str, list[Outcome]] = {one.name: [] for one in datasets}
    for held in folds_for(entry.job, datasets, SolverLearner):
        complain(f"{entry.arch}: fitting LightGBM without fold {held}")
        kept, tests = split(datasets, held)
        trees = Boosted([record for one in kept for record in one.records if is_usable(record)])
        for test in tests:
            if records := list(filter(is_usable, test.records)):
                boosted[test.name] += trees.judge(records)
    for name, outcomes in boosted.items():
        if stored.get(name, {}).get("model", {}).get("records") != len(outcomes):
            raise InvalidInput(f"{models / entry.name} was scored on other records of {name}")
        ours, fixed = stored[name]["model"], stored[name]["fixed_order"]
        theirs = summarise(outcomes)._asdict()
        label = f"{name.partition('.')[0]}{' user' * ('.ufdb' in name)}"
        yield (
            {
                "database": label,
                "records": f"{len(outcomes):,}",
                "slowdown": f"**{ours['slowdown']:.2%}**",
                "LightGBM": f"{theirs['slowdown']:.2%}",
                "TunaNet": _tunanet(entry, [one.record for one in outcomes]),
                "fixed order": f"{fixed['slowdown']:.1%}",
                "open": f"**{ours['open']:.3f}**",
                "fixed order's open": f"{fixed['open']:.3f}",
            },
            {
                "database": label,
                "top-1": _beside(ours, theirs, "top1", ".1%"),
                "99th percentile": _beside(ours, theirs, "p99_slowdown", ".0%"),
                "over 2x": _beside(ours, theirs, "twice_as_slow", ".2%"),
                "time error": f"{ours['time_error']:.1%}",
                "in domain": f"{ours['in_domain']:.1%}",
            },
        )


def _tunanet(entry: Entry, records: list[Record]) -> str:
    """Give its slowdown on the records that it applies to, and what share those are."""
    path = entry.folder / "miopen-models" / f"{entry.arch.name}.tn.model"
    judged = judge(load_any(path), records) if path.exists() else []
    outcomes = [one for one in judged if one.in_domain]
    if not outcomes:
        return "-"
    return f"{summarise(outcomes).slowdown:.1%} (on {len(outcomes) / len(records):.0%})"


def _beside(ours: dict[str, Any], theirs: dict[str, Any], field: str, spec: str) -> str:
    return f"{ours[field]:{spec}} ({theirs[field]:{spec}})"


def _rows(records: Sequence[Record]) -> Floats:
    return conv_rows([cast(ConvProblem, record.problem) for record in records])


if __name__ == "__main__":
    sys.exit(main())
