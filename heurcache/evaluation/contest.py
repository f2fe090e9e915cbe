"""Scoring a new model on held-out layers, beside the one in use and two baselines."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from heurcache.evaluation.judging import Outcome, judge
from heurcache.evaluation.nearest import judge_nearest
from heurcache.evaluation.scoring import Figures, judge_held_out, summarise
from heurcache.families.base import Record
from heurcache.families.conv import CONV
from heurcache.formats.base import Dataset
from heurcache.formats.records import is_usable
from heurcache.model.build import open_package
from heurcache.model.metadata import Metadata
from heurcache.model.package import MEASURED, Package
from heurcache.ranking.ranker import Ranker

# Of each database's held-out records, at most this many are scored in each fold. The fixed order is
# fitted to at most the second number.
_MAX_SCORED, _MAX_FITTED = 4000, 20_000


class Scores(NamedTuple):
    """The figures on one database. `incumbent` is `None` if there is no model to replace."""

    data: str
    new: Figures
    incumbent: Figures | None
    fixed_order: Figures
    nearest: Figures


class _Outcomes(NamedTuple):
    new: list[Outcome]
    incumbent: list[Outcome]
    fixed_order: list[Outcome]
    nearest: list[Outcome]


class Contest:
    """Give `judge_fold` to the training pipeline, and then read `scores`."""

    def __init__(self, incumbent: Package | None) -> None:
        self._incumbent = None if incumbent is None else without_stored_winners(incumbent)
        self._outcomes: dict[str, _Outcomes] = defaultdict(lambda: _Outcomes([], [], [], []))

    def judge_fold(
        self, ranker: Ranker, training: Sequence[Dataset], held_out: Sequence[Dataset]
    ) -> None:
        """Score a model that was trained on `training`, and its rivals, on `held_out`."""
        seen = [record for dataset in training for record in dataset.records]
        for dataset in held_out:
            if not (records := _sample(dataset.records, _MAX_SCORED)):
                continue
            outcomes = self._outcomes[dataset.name]
            of_model, of_fixed_order = judge_held_out(ranker, _sample(seen, _MAX_FITTED), records)
            outcomes.new.extend(of_model)
            outcomes.fixed_order.extend(of_fixed_order)
            outcomes.nearest.extend(_judge_nearest_of_same_form(seen, records))
            if self._incumbent is not None:
                outcomes.incumbent.extend(judge(self._incumbent, records))

    def scores(self) -> list[Scores]:
        return [
            Scores(
                data,
                summarise(outcomes.new),
                summarise(outcomes.incumbent) if outcomes.incumbent else None,
                summarise(outcomes.fixed_order),
                summarise(outcomes.nearest),
            )
            for data, outcomes in self._outcomes.items()
        ]


def without_stored_winners(package: Package) -> Ranker:
    """Open a model so that it answers by its network alone.

    A model is needed only for problems that no database has, so the winners that it remembers from
    its own training must not count in a comparison.
    """
    members = {name: data for name, data in package.members.items() if name != MEASURED}
    return Ranker(open_package(package._replace(members=members)))


def overall_loss(figures: Sequence[Figures]) -> float:
    """Average the losses on several databases. Lower is better.

    Each counts by the square root of its size, so that a large system database does not drown the
    user's own records, and a handful of those do not decide alone.
    """
    weights = [math.sqrt(entry.records) for entry in figures]
    return sum(w * entry.loss for w, entry in zip(weights, figures, strict=True)) / sum(weights)


def gain_over_start(metadata: Metadata) -> float | None:
    """Return by how much a model's held-out loss is below its starting model's, if it had one."""
    scores = [score for score in metadata.held_out if "start" in score]
    if not scores:
        return None
    before = overall_loss([Figures(**score["start"]) for score in scores])
    return before - overall_loss([Figures(**score["model"]) for score in scores])


def _sample(records: Sequence[Record], count: int) -> list[Record]:
    usable = list(filter(is_usable, records))
    return usable if len(usable) <= count else random.Random(0).sample(usable, count)


def _judge_nearest_of_same_form(seen: Sequence[Record], records: Sequence[Record]) -> list[Outcome]:
    """Searching each type, layout and direction apart keeps the baseline from being thinned."""

    def by_form(some: Sequence[Record]) -> dict[object, list[Record]]:
        groups: dict[object, list[Record]] = defaultdict(list)
        for record in some:
            problem = record.problem
            groups[problem.dtype, problem.layout, problem.direction].append(record)
        return groups

    measured = by_form(seen)
    return [
        outcome
        for form, group in by_form(records).items()
        for outcome in judge_nearest(CONV, measured.get(form) or _sample(seen, _MAX_SCORED), group)
    ]
