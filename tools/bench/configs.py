"""Score the configuration models on unseen layers beside two rivals, and check what they offer.

    python tools/bench/configs.py --data DIR [--train] [PATTERN ...]

It reads the held-out scores that are stored in models/. With --train, it trains each model anew
and holds out each fifth of the layers in turn. Then it ranks every recorded winner's problem with
the shipped model. The exit status is 1 if a winner breaks a rule that is read from its name, or if
it is not ranked first, and 2 for bad input.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.cli._output import BAD_INPUT, CHECK_FAILED, complain, say
from heurcache.errors import HeurcacheError, InvalidInput
from heurcache.evaluation.judging import rank_each
from heurcache.families.base import Candidate, Record
from heurcache.families.conditions import all_hold
from heurcache.families.conv.convolution import conv_rows, form_of
from heurcache.formats.base import Dataset
from heurcache.model.model import load_model
from heurcache.model.package import unpack
from heurcache.model.recipes.instance import demands
from heurcache.ranking.ranker import Ranker
from heurcache.training.folds import folds_for, split
from heurcache.training.learners.config import ConfigLearner
from heurcache.training.learners.config.winner_table import solver_requires
from heurcache.training.manifest import Entry, build, read_manifest
from tools.bench.doc_tables import database_label, say_markdown

ROOT = Path(__file__).resolve().parents[2]

_NEIGHBOURS = 100
_PROBLEMS_PER_BATCH = 512
_PLACES = 5  # The baseline names this many configurations.


def nearest_winners(
    training: Sequence[Record], tested: Sequence[Record]
) -> Iterator[list[Candidate]]:
    """For each tested problem, yield the winners of the nearest problems, the nearest first."""
    known, wanted = _log_sizes(training), _log_sizes(tested)
    squared_norms = np.square(known).sum(axis=1)
    count = min(_NEIGHBOURS, len(training))
    for start in range(0, len(wanted), _PROBLEMS_PER_BATCH):
        # These are squared distances, less a term that is the same along each row.
        for distances in squared_norms - 2 * wanted[start : start + _PROBLEMS_PER_BATCH] @ known.T:
            nearest = np.argpartition(distances, count - 1)[:count]
            nearest = nearest[np.argsort(distances[nearest])]
            yield [training[index].candidates[0] for index in nearest.tolist()]


def nearest_places(
    ranker: Ranker, training: Sequence[Record], tested: Sequence[Record]
) -> list[int]:
    """Return each tested winner's place among its neighbours' winners, or 6 if it is not in five.

    Only configurations that the model offers count. Neighbours have the same direction and data
    type, unless no training problem has those.
    """
    training_by_form = _by_form(training)
    places = []
    for form, records in _by_form(tested).items():
        rankings = rank_each(ranker, [record.problem for record in records])
        neighbours = nearest_winners(training_by_form.get(form) or training, records)
        for record, ranking, winners in zip(records, rankings, neighbours, strict=True):
            offered = set(ranking.names if ranking else ())
            picks = [name for name in dict.fromkeys(winners) if name in offered][:_PLACES]
            winner = record.candidates[0]
            places.append(picks.index(winner) + 1 if winner in picks else _PLACES + 1)
    return places


def count_broken_rules(solver: str, records: Iterable[Record]) -> int:
    """Count the winners that our rules, as read from their names, forbid for their problem."""
    required_by_solver, required_by_name = solver_requires(solver), cache(demands)
    return sum(
        not all_hold({**required_by_solver, **required_by_name(winners[0])}, problem.facts())
        for problem, winners, _ in records
    )


def count_forgotten_winners(ranker: Ranker, records: Iterable[Record]) -> int:
    """Count the problems that do not get their winner first. The first record of each counts."""
    winners: dict[object, Candidate] = {}
    for record in records:
        winners.setdefault(record.problem, record.candidates[0])
    rankings = rank_each(ranker, list(winners))
    return sum(
        not (ranking and ranking.measured and ranking.best == winner)
        for winner, ranking in zip(winners.values(), rankings, strict=True)
    )


def report(entries: Sequence[Entry], retrain: bool) -> int:
    """Print the table and the checks' results, and return the exit status."""
    rows = []
    winners = broken = forgotten = 0
    for entry in entries:
        ranker = Ranker(load_model(ROOT / "models" / entry.name))
        datasets = [dataset for dataset in entry.read(entry.data) if dataset.solver == entry.solver]
        places = _held_out_nearest_places(entry, ranker, datasets)
        metadata = unpack(build(entry)).metadata if retrain else ranker.network.metadata
        rows += [_row(entry, score, places[score["data"]]) for score in metadata.held_out]

        records = [record for dataset in datasets for record in dataset.records]
        winners += len(records)
        broken += count_broken_rules(str(entry.solver), records)
        forgotten += count_forgotten_winners(ranker, records)
    say_markdown(rows, text_columns=2)
    say(f"Of {winners:,} winners, {broken} break a rule read from their name.")
    say(f"{forgotten} measured problems do not get their newest winner first.")
    return CHECK_FAILED if broken or forgotten else 0


def _held_out_nearest_places(
    entry: Entry, ranker: Ranker, datasets: Sequence[Dataset]
) -> dict[str, list[int]]:
    """Return the baseline's places by database, on the folds that training holds out."""
    places: dict[str, list[int]] = defaultdict(list)
    for fold in folds_for(entry.job, datasets, ConfigLearner):
        training, held_out = split(datasets, fold)
        records = [record for dataset in training for record in dataset.records]
        for dataset in held_out:
            places[dataset.name] += nearest_places(ranker, records, dataset.records)
    return places


def _row(entry: Entry, score: Mapping[str, Any], nearest: Sequence[int]) -> dict[str, str]:
    ours, popular = score["model"], score["fixed_order"]
    row = {
        "Arch and solver": f"{entry.arch} {entry.solver}",
        "Database": database_label(score["data"]),
        "Winners": f"{ours['records']:,}",
    }
    for top in (1, _PLACES):
        row[f"Top-{top}, model"] = f"{ours[f'top{top}']:.1%}"
        row[f"Top-{top}, nearest"] = f"{np.mean(np.less_equal(nearest, top)):.1%}"
        row[f"Top-{top}, popular"] = f"{popular[f'top{top}']:.1%}"
    return row | {"In domain": f"{ours['in_domain']:.0%}"}


def _log_sizes(records: Sequence[Record]) -> Floats:
    sizes = conv_rows([record.problem for record in records])
    return np.log2(np.maximum(sizes, 0.5))  # A padding may be 0.


def _by_form(records: Iterable[Record]) -> dict[object, list[Record]]:
    groups: dict[object, list[Record]] = defaultdict(list)
    for record in records:
        form = form_of(record.problem)
        groups[form.direction, form.dtypes].append(record)
    return groups


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="as in 'gfx950.*Fwd*'")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--train", action="store_true", help="takes minutes a model")
    options = parser.parse_args(arguments)
    if options.train:
        ConfigLearner.cross_validate_below = sys.maxsize
    try:
        entries = [
            entry
            for entry in read_manifest(ROOT / "tools" / "models.toml", options.data)
            if entry.solver
            and entry.solver.startswith("Conv")
            and any(fnmatchcase(entry.name, f"*{glob}*") for glob in options.patterns or [""])
        ]
        if not entries:
            raise InvalidInput(f"no configuration model matches {' or '.join(options.patterns)}")
        return report(entries, options.train)
    except HeurcacheError as error:
        complain(f"error: {error}")
        return BAD_INPUT


if __name__ == "__main__":
    sys.exit(main())
