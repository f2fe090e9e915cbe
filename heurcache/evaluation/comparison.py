"""Several models judged on the same records, broken down for people to read."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from heurcache.evaluation.judging import Outcome, best_fixed_order, judge, judge_order
from heurcache.evaluation.nearest import NEAREST, judge_nearest
from heurcache.evaluation.scoring import Figures, summarise
from heurcache.families.base import Problem, Record, candidate_text
from heurcache.model.model import Model, network_of

FIXED_ORDER = "fixed order"
ALL = "all"

_MOST_GROUPS = 8

# Heading and format of each figure, for records with times and for winners alone.
_TIMED_COLUMNS = {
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
_WINNER_COLUMNS = {f"top{k}": (f"top-{k}", ".1%") for k in (1, 3, 5)} | {
    "in_domain": ("in domain", ".1%")
}


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    numeric: list[str]


class Evaluation:
    """`outcomes` by the name of who picked, and `figures` by group of records and that name.

    With `group`, a table's problem may also copy the winner of the nearest one in another group.
    """

    def __init__(
        self,
        models: Sequence[Model],
        records: Sequence[Record],
        group: Callable[[Problem], str] | None = None,
    ) -> None:
        names = [model.path.name for model in models]
        if len(set(names)) < len(names):
            names = [f"{name} ({number})" for number, name in enumerate(names, 1)]
        self.names, self._family = names, network_of(models[0]).family
        self.outcomes = {n: judge(model, records) for n, model in zip(names, models, strict=True)}
        self.outcomes[FIXED_ORDER] = judge_order(best_fixed_order(records), models[0], records)
        groups = (
            [group(one.problem) for one in records] if group and self._family.is_tabular else []
        )
        if len(set(groups)) > 1:
            self.outcomes[NEAREST] = judge_nearest(self._family, records, records, groups)
        self.figures: dict[str, dict[str, Figures]] = {
            label: {
                name: summarise([outcomes[index] for index in indexes])
                for name, outcomes in self.outcomes.items()
                if label == ALL or name in names
            }
            for label, indexes in self._groups().items()
        }

    @property
    def overall(self) -> Figures:
        """The first model's figures on all records."""
        return self.figures[ALL][self.names[0]]

    def figure_table(self) -> TextTable:
        columns = _WINNER_COLUMNS if self.overall.slowdown is None else _TIMED_COLUMNS
        numeric = ["records", *(heading for heading, _ in columns.values())]
        rows = []
        for group, by_name in self.figures.items():
            for name, figures in by_name.items():
                values = figures._asdict() | ({} if name in self.names else {"in_domain": None})
                cells = [
                    "-" if values[field] is None else format(values[field], spec)
                    for field, (_, spec) in columns.items()
                ]
                rows.append([group, name, str(figures.records), *cells])
        return TextTable(["group", "picked by", *numeric], rows, numeric)

    def worst(self, count: int) -> list[Outcome]:
        """Return the first model's worst picks, worst first."""
        missed = [one for one in self.outcomes[self.names[0]] if one.winner_place > 1]
        return sorted(missed, key=lambda one: (one.speed or 0, -one.winner_place))[:count]

    def worst_table(self, count: int) -> TextTable:
        cost = "winner's place" if self.overall.slowdown is None else "slowdown"
        rows = [
            [
                _cost(one),
                self._family.text(one.record.problem),
                "nothing" if one.pick is None else candidate_text(one.pick),
                candidate_text(one.winner),
            ]
            for one in self.worst(count)
        ]
        return TextTable([cost, "problem", "picked", "best"], rows, [cost])

    def _groups(self) -> dict[str, list[int]]:
        first = self.outcomes[self.names[0]]
        groups = {ALL: list(range(len(first)))}
        familiar = [
            index
            for index in groups[ALL]
            if all(self.outcomes[name][index].in_domain for name in self.names)
        ]
        if 0 < len(familiar) < len(first):
            groups["in domain" if len(self.names) == 1 else "in every domain"] = familiar
        by_fact: dict[str, dict[str, list[int]]] = {}
        for index, one in enumerate(first):
            for fact, label in self._family.labels(one.record.problem).items():
                by_fact.setdefault(fact, {}).setdefault(label, []).append(index)
        for fact, parts in by_fact.items():
            if fact in self._family.headings or 1 < len(parts) <= _MOST_GROUPS:
                groups.update(sorted(parts.items()))
        return groups


def _cost(outcome: Outcome) -> str:
    if outcome.slowdown is not None:
        return f"{outcome.slowdown:.0%}" if outcome.speed else "failed"
    return "not offered" if outcome.winner_place == float("inf") else f"{outcome.winner_place:.0f}"
