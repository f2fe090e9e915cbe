"""Score LightGBM and MIOpen's TunaNet on the layers that the shipped solver models held out.

    python tools/bench/baselines.py --data DIR [gfx942 ...]

This prints the tables of docs/reference/accuracy.md. heurcache's own figures are those stored in
the model files. It needs lightgbm, and reads TunaNet from DIR/miopen-models.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.cli._output import BAD_INPUT, complain
from heurcache.errors import HeurcacheError, InvalidInput
from heurcache.evaluation.judging import Outcome, judge, outcome
from heurcache.evaluation.scoring import Figures, summarise
from heurcache.families.base import Record
from heurcache.families.conv.convolution import conv_rows
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.miopen.models import load_any
from heurcache.formats.records import is_usable
from heurcache.model.model import load_model, network_of
from heurcache.ranking.ranker import Ranker
from heurcache.training.folds import folds_for, split
from heurcache.training.learners.conv_features import GEMM_TERMS, ConvFeatures
from heurcache.training.learners.solver import SolverLearner
from heurcache.training.manifest import Entry, read_manifest
from tools.bench.doc_tables import database_label, say_markdown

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
_MAX_REGRET = 1.0  # Regrets are cut off here, since it matters little how slow a loser is.


class Comparison(NamedTuple):
    """The figures on one database's held-out records. TunaNet's cover only those it applies to."""

    database: str
    ours: Figures
    fixed_order: Figures
    lightgbm: Figures
    tunanet: Figures | None


class BoostedTrees:
    """Predicts the regret, log(time / best time), from our networks' features and the solver."""

    def __init__(self, records: Sequence[Record]) -> None:
        import lightgbm

        self._features = ConvFeatures.fit(_rows(records), GEMM_TERMS)
        solvers = sorted({str(name) for record in records for name in record.candidates})
        self._solver_numbers = {solver: number for number, solver in enumerate(solvers)}
        log_times = [np.log(np.array(record.times_ms)) for record in records]
        regrets = np.concatenate([times - times.min() for times in log_times])
        data = lightgbm.Dataset(
            self._inputs(records), np.minimum(regrets, _MAX_REGRET), categorical_feature=[0]
        )
        self._booster = lightgbm.train(_LIGHTGBM, data, _TREES)

    def judge(self, records: Sequence[Record]) -> list[Outcome]:
        regrets = iter(np.asarray(self._booster.predict(self._inputs(records), num_threads=1)))
        outcomes = []
        for record in records:
            # Ties are broken by name, because the files list the fastest solver first.
            ranked = sorted((next(regrets), str(name)) for name in record.candidates)
            outcomes.append(outcome(record, [name for _, name in ranked]))
        return outcomes

    def _inputs(self, records: Sequence[Record]) -> Floats:
        """Return a row for each solver of each record: its number, then the problem's features."""
        solvers = [str(name) for record in records for name in record.candidates]
        numbers = [self._solver_numbers.get(solver, np.nan) for solver in solvers]
        counts = [len(record.candidates) for record in records]
        problems = np.repeat(self._features(_rows(records)), counts, axis=0)
        return np.column_stack([np.array(numbers, np.float32), problems])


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
        entries = _solver_models(read_manifest(options.manifest, options.data), options.archs)
        comparisons = [row for entry in entries for row in _compare(entry, options.models)]
    except (HeurcacheError, ImportError) as error:
        complain(f"error: {error}")
        return BAD_INPUT
    for to_row in (_slowdown_row, _open_row, _worst_picks_row):
        say_markdown([{"Database": result.database} | to_row(result) for result in comparisons])
    return 0


def _solver_models(entries: Sequence[Entry], archs: Sequence[str]) -> list[Entry]:
    """Return the entries of the solver models of `archs`, or of all archs if none is given."""
    by_arch = {str(entry.arch): entry for entry in entries if entry.solver is None}
    if unknown := set(archs) - by_arch.keys():
        raise InvalidInput(f"the manifest has no solver model of {', '.join(sorted(unknown))}")
    return [by_arch[arch] for arch in archs or by_arch]


def _compare(entry: Entry, models: Path) -> Iterator[Comparison]:
    """Yield the figures for each database that the entry's model learnt from."""
    path = models / entry.name
    stored = {score["data"]: score for score in network_of(load_model(path)).metadata.held_out}
    for database, outcomes in _lightgbm_outcomes(entry).items():
        score = stored.get(database)
        if score is None or score["model"]["records"] != len(outcomes):
            raise InvalidInput(f"{path} was scored on other records of {database}")
        yield Comparison(
            database_label(database),
            ours=Figures(**score["model"]),
            fixed_order=Figures(**score["fixed_order"]),
            lightgbm=summarise(outcomes),
            tunanet=_tunanet_figures(entry, [judged.record for judged in outcomes]),
        )


def _lightgbm_outcomes(entry: Entry) -> dict[str, list[Outcome]]:
    """Fit LightGBM on the folds that the model used, and return its outcomes by database."""
    datasets = entry.read(entry.data)
    outcomes: dict[str, list[Outcome]] = {dataset.name: [] for dataset in datasets}
    for fold in folds_for(entry.job, datasets, SolverLearner):
        complain(f"{entry.arch}: fitting LightGBM without fold {fold}")
        training, held_out = split(datasets, fold)
        records = [record for dataset in training for record in dataset.records]
        trees = BoostedTrees(list(filter(is_usable, records)))
        for dataset in held_out:
            if usable := list(filter(is_usable, dataset.records)):
                outcomes[dataset.name] += trees.judge(usable)
    return outcomes


def _tunanet_figures(entry: Entry, records: list[Record]) -> Figures | None:
    path = entry.folder / "miopen-models" / f"{entry.arch.name}.tn.model"
    if not path.exists():
        return None
    in_domain = [judged for judged in judge(Ranker(load_any(path)), records) if judged.in_domain]
    return summarise(in_domain) if in_domain else None


def _slowdown_row(result: Comparison) -> dict[str, str]:
    ours, tunanet = result.ours, result.tunanet
    return {
        "Records": f"{ours.records:,}",
        "heurcache": f"{ours.slowdown:.2%}",
        "LightGBM": f"{result.lightgbm.slowdown:.2%}",
        "Fixed order": f"{result.fixed_order.slowdown:.1%}",
        "TunaNet": f"{tunanet.slowdown:.1%}" if tunanet else "",
        "Records that TunaNet covers": f"{tunanet.records / ours.records:.0%}" if tunanet else "",
    }


def _open_row(result: Comparison) -> dict[str, str]:
    return {
        "`open`, heurcache": f"{result.ours.open:.3f}",
        "`open`, fixed order": f"{result.fixed_order.open:.3f}",
        "Error of the predicted time": f"{result.ours.time_error:.1%}",
        "In domain": f"{result.ours.in_domain:.1%}",
    }


def _worst_picks_row(result: Comparison) -> dict[str, str]:
    ours, lightgbm = result.ours, result.lightgbm
    return {
        "Top-1, heurcache": f"{ours.top1:.1%}",
        "Top-1, LightGBM": f"{lightgbm.top1:.1%}",
        "99th percentile of slowdown, heurcache": f"{ours.p99_slowdown:.0%}",
        "99th percentile of slowdown, LightGBM": f"{lightgbm.p99_slowdown:.0%}",
        "Over twice as slow, heurcache": f"{ours.twice_as_slow:.2%}",
        "Over twice as slow, LightGBM": f"{lightgbm.twice_as_slow:.2%}",
    }


def _rows(records: Sequence[Record]) -> Floats:
    return conv_rows([cast(ConvProblem, record.problem) for record in records])


if __name__ == "__main__":
    sys.exit(main())
