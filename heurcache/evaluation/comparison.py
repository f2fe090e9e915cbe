"""Several models judged on the same records, with tables of the results for people to read."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from heurcache.cache.source import device_caveats
from heurcache.devices.names import Arch
from heurcache.evaluation.fixed_order import FIXED_ORDER, best_fixed_order
from heurcache.evaluation.judging import Outcome, judge, judge_order
from heurcache.evaluation.nearest import NEAREST, judge_nearest
from heurcache.evaluation.scoring import Figures, summarise
from heurcache.families.base import Problem, Record, candidate_text
from heurcache.ranking.candidates import Device
from heurcache.ranking.ranker import Ranker

ALL = "all"  # The label of the subset that holds every record.

# The figures are not broken down by a fact that takes more values than this, unless the family
# lists that fact among its headings.
_MAX_SUBSETS_PER_FACT = 8

# The heading and the format of each field of `Figures` that a table shows.
_COLUMNS_WITH_TIMES = {
    "slowdown": ("slowdown", ".2%"),
    "open": ("open", ".3f"),
    "speed": ("speed", ".3f"),
    "speed_of_three": ("best of 3", ".3f"),
    "top1": ("top-1", ".1%"),
    "top3": ("top-3", ".1%"),
    "p99_slowdown": ("p99", ".0%"),
    "twice_as_slow": ("over 2x", ".2%"),
    "time_error": ("time error", ".1%"),
    "in_domain": ("in domain", ".1%"),
}
_COLUMNS_WITHOUT_TIMES = {
    "top1": ("top-1", ".1%"),
    "top3": ("top-3", ".1%"),
    "top5": ("top-5", ".1%"),
    "in_domain": ("in domain", ".1%"),
}


class TextTable(NamedTuple):
    """A table of formatted cells. `numeric` names the columns that are aligned to the right."""

    header: list[str]
    rows: list[list[str]]
    numeric: list[str]


class Evaluation:
    """The models and their baselines, judged on the same records.

    `names` are the models' names, and the first model is the one under study. `outcomes` maps the
    name of a model or a baseline to its outcomes. `figures[subset][name]` sums those up for one
    subset of the records, such as `ALL` or the forward convolutions. The baselines have figures
    only for `ALL`.

    `by_device` holds the records under the device that measured them, which is `None` if unknown.
    `group` names the group that a problem belongs to. If it is given and the problems are a
    table's, the baselines include copying the winner of the nearest problem in another group.
    """

    def __init__(
        self,
        rankers: Sequence[Ranker],
        by_device: Mapping[Arch | None, Sequence[Record]],
        group: Callable[[Problem], str] | None = None,
    ) -> None:
        self._family = rankers[0].network.family
        self.names = _distinct_names(rankers)
        records = [record for measured in by_device.values() for record in measured]
        order = best_fixed_order(records)
        self.outcomes: dict[str, list[Outcome]] = {name: [] for name in (*self.names, FIXED_ORDER)}
        for device, measured in by_device.items():
            on_device = [_on_device(ranker, device) for ranker in rankers]
            for name, ranker in zip(self.names, on_device, strict=True):
                self.outcomes[name] += judge(ranker, measured)
            self.outcomes[FIXED_ORDER] += judge_order(order, on_device[0], measured)
        if group is not None and self._family.is_tabular:
            groups = [group(record.problem) for record in records]
            if len(set(groups)) > 1:
                self.outcomes[NEAREST] = judge_nearest(self._family, records, records, groups)

        self.figures: dict[str, dict[str, Figures]] = {}
        for label, indexes in self._subsets().items():
            names = list(self.outcomes) if label == ALL else self.names
            self.figures[label] = {
                name: summarise([self.outcomes[name][index] for index in indexes]) for name in names
            }

    @property
    def overall(self) -> Figures:
        """The first model's figures on all the records."""
        return self.figures[ALL][self.names[0]]

    def figure_table(self) -> TextTable:
        """Return a row of figures for each subset of the records and each model or baseline."""
        columns = _COLUMNS_WITHOUT_TIMES if self.overall.slowdown is None else _COLUMNS_WITH_TIMES
        rows = []
        for label, by_name in self.figures.items():
            for name, figures in by_name.items():
                values = figures._asdict()
                if name not in self.names:  # A baseline has no domain.
                    values["in_domain"] = None
                cells = [
                    "-" if values[field] is None else format(values[field], spec)
                    for field, (_, spec) in columns.items()
                ]
                rows.append([label, name, str(figures.records), *cells])
        numeric = ["records", *(heading for heading, _ in columns.values())]
        return TextTable(["group", "picked by", *numeric], rows, numeric)

    def worst(self, count: int) -> list[Outcome]:
        """Return the first model's `count` worst picks, the worst first."""
        missed = [outcome for outcome in self.outcomes[self.names[0]] if outcome.winner_place > 1]
        missed.sort(key=lambda outcome: (outcome.speed or 0, -outcome.winner_place))
        return missed[:count]

    def worst_table(self, count: int) -> TextTable:
        """Return `worst(count)` as a table."""
        heading = "winner's place" if self.overall.slowdown is None else "slowdown"
        rows = [
            [
                _cost_text(outcome),
                self._family.text(outcome.record.problem),
                "nothing" if outcome.pick is None else candidate_text(outcome.pick),
                candidate_text(outcome.winner),
            ]
            for outcome in self.worst(count)
        ]
        return TextTable([heading, "problem", "picked", "best"], rows, [heading])

    def _subsets(self) -> dict[str, list[int]]:
        """Return, by label, the indexes of each subset of outcomes that gets its own figures."""
        outcomes = self.outcomes[self.names[0]]
        subsets = {ALL: list(range(len(outcomes)))}

        in_domain = [
            index
            for index in subsets[ALL]
            if all(self.outcomes[name][index].in_domain for name in self.names)
        ]
        if 0 < len(in_domain) < len(outcomes):
            subsets["in domain" if len(self.names) == 1 else "in every domain"] = in_domain

        by_fact: dict[str, dict[str, list[int]]] = {}
        for index, outcome in enumerate(outcomes):
            for fact, label in self._family.labels(outcome.record.problem).items():
                by_fact.setdefault(fact, {}).setdefault(label, []).append(index)
        for fact, by_label in by_fact.items():
            if fact in self._family.headings or 1 < len(by_label) <= _MAX_SUBSETS_PER_FACT:
                subsets.update(sorted(by_label.items()))
        return subsets


def _on_device(ranker: Ranker, device: Arch | None) -> Ranker:
    """Return a ranker of the same model for the device that measured some records, if known."""
    if device is None:
        return ranker
    caveats = tuple(device_caveats(ranker.network.metadata, device))
    return Ranker(ranker.model, Device(device, caveats))


def _distinct_names(rankers: Sequence[Ranker]) -> list[str]:
    """Return the models' file names, numbered if any two are the same."""
    names = [ranker.network.file_name for ranker in rankers]
    if len(set(names)) == len(names):
        return names
    return [f"{name} ({number})" for number, name in enumerate(names, 1)]


def _cost_text(outcome: Outcome) -> str:
    if outcome.slowdown is not None:
        return f"{outcome.slowdown:.0%}" if outcome.speed else "failed"
    return "not offered" if outcome.winner_place == math.inf else f"{outcome.winner_place:.0f}"
