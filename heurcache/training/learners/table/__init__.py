"""Models of any family, learnt from its problems' features and its candidates' parameters.

A table with times trains a `fitting.TimingsFit`. A table of winners alone trains a
`winners.WinnersFit`.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from heurcache.devices.names import gpu_of
from heurcache.errors import InvalidInput
from heurcache.families.base import Family, Record, candidate_key
from heurcache.families.conditions import Conditions
from heurcache.families.table import TABLE
from heurcache.formats.base import Dataset
from heurcache.formats.records import is_usable
from heurcache.formats.tables.table import Indexes
from heurcache.model.build import assemble
from heurcache.model.metadata import KnownCandidate, Metadata
from heurcache.model.model import Model
from heurcache.model.package import Package
from heurcache.training.learners.base import Learner, TooFewRecords, TrainingJob
from heurcache.training.learners.table.columns import describe
from heurcache.training.learners.table.limits import limits_of
from heurcache.training.learners.table.lists import FOREIGN
from heurcache.training.learners.table.measurements import Measurements, measurements_of
from heurcache.training.learners.table.roles import COMPUTE_UNITS, Columns
from heurcache.training.learners.table.scope import best_configs, domain_of, known_candidates
from heurcache.training.learners.table.start import records_from_model
from heurcache.training.loop import seeded

if TYPE_CHECKING:
    from heurcache.training.learners.table.fitting import TimingsFit
    from heurcache.training.learners.table.winners import WinnersFit

# By default, timings get one step for this many pairs, and winners get one step a problem.
_PAIRS_A_STEP = 8
_MIN_TIMINGS_STEPS, _MAX_TIMINGS_STEPS = 600, 2400
_MIN_WINNERS_STEPS, _MAX_WINNERS_STEPS = 100, 400

# Training and scoring visit no more than these, however large the table is.
_MAX_PROBLEMS = 100_000
_MAX_CONFIGS = 100_000
_MAX_SCORED_PAIRS = 100_000
_MAX_OFFERED_PAIRS = 1_000_000

# These keep the model's own candidates well inside the limits of the file format.
_MAX_KNOWN = 10_000
_MAX_ENCODED_VALUES = 2**23
_MAX_KNOWN_CHARS = 2**22

# A candidate that is text is learnt as a configuration with this one parameter.
_NAME_PARAM = "name"

_log = logging.getLogger(__name__)


class TableSettings(NamedTuple):
    """How long the network trains, and how many members its ensemble has.

    A held-out fit only estimates the quality, so it has fewer members and errs a little low.
    """

    steps: int
    members: int = 3
    held_out_members: int = 2


class TableLearner(Learner):
    """The learner for every job that no more specific learner takes."""

    min_records = min_groups = 0

    def __init__(
        self, job: TrainingJob, own: Sequence[Dataset], related: Sequence[Dataset]
    ) -> None:
        self._job, self._family = job, own[0].family
        self._device = own[0].device or job.arch
        records = _records_of(own)
        self._is_timed = records[0].times_ms is not None
        self._has_text_candidates = isinstance(records[0].candidates[0], str)
        self._start_records = []
        if job.start is not None:
            self._start_records = records_from_model(job.start, self._family, records, job.seed)
        data = self._measurements(own, related)
        self._check_learnable(data, records)
        # The recipes come from all the rows, so that a held-out fit can read every held-out value.
        self._remembered = _remembered_configs(own)
        self._sides = describe(data.problems), describe([*data.configs, *self._remembered])
        self._settings = job.adjusted(TableSettings(_default_steps(data)))
        self.steps = self._settings.steps

    @staticmethod
    def takes(family: Family, solver: str | None) -> bool:
        return True

    def fit(
        self,
        own: Sequence[Dataset],
        related: Sequence[Dataset],
        on_step: Callable[[], object],
        *,
        final: bool,
    ) -> Package:
        data = self._measurements(own, related)
        if len(data.configs) < 2:
            raise TooFewRecords("one configuration alone is left")
        own_problems = [problem for problem in data.problems if FOREIGN not in problem]
        # A family with rules for its configurations knows better than an estimate what fits a GPU.
        gpu = None if self._family.rules.config_features else gpu_of(self._device)
        limits = limits_of(data, self._sides, gpu)

        data = self._within_budget(data)
        members = self._settings.members if final else self._settings.held_out_members
        with seeded(self._job.seed):
            fit = self._new_fit(data, own, related, members)
            fit.train(self._settings.steps, on_step)

        metadata = Metadata(
            self._job.arch.name,
            self._job.solver,
            *self._sides,
            self._known_candidates(data, fit.encoding_width, final),
            [self._domain(own_problems, _records_of(own)[0])],
            self._job.arch.compute_units,
            family=None if self._family is TABLE else self._family.name,
            trained_compute_units=sorted(self._stated_units(own_problems) or fit.compute_units),
            limits=limits,
        )
        return assemble(metadata, *fit.graphs())

    def sample_to_score(self, records: Sequence[Record], model: Model) -> Sequence[Record]:
        usable = list(filter(is_usable, records))
        pair_count = max(1, sum(len(record.candidates) for record in usable))
        limit = min(
            _MAX_SCORED_PAIRS * len(usable) // pair_count,
            _MAX_OFFERED_PAIRS // len(model.candidates),
        )
        is_chosen = self._shuffled(len(usable)) < max(1, limit)
        return [record for record, chosen in zip(usable, is_chosen, strict=True) if chosen]

    def _check_learnable(self, data: Measurements, own_records: Sequence[Record]) -> None:
        if len(data.configs) < 2:
            raise InvalidInput(
                "every row has the same values under --config: there is nothing to rank"
            )
        if not any(map(is_usable, own_records)):
            raise InvalidInput(
                "no problem has times for two configurations. If each row is its problem's winner, "
                "leave out --time; otherwise see that --problem names no column of the "
                "configuration."
            )
        _check_same_columns(data.problems)
        if self._family is TABLE:  # Other families' configurations may have optional keys.
            _check_same_columns(data.configs)

    def _measurements(self, own: Sequence[Dataset], related: Sequence[Dataset]) -> Measurements:
        """Join all that is learnt from. The job's own problems come first, then foreign ones."""
        as_config = cache(lambda name: {_NAME_PARAM: name})
        records = []
        for record, features in self._with_features(own, related):
            candidates, times_ms = record.candidates, record.times_ms
            if self._is_timed and times_ms is None:
                raise InvalidInput("records with times cannot be learnt beside winners alone")
            if times_ms is not None and not self._is_timed:
                winner = candidates[times_ms.index(min(times_ms))]
                candidates, times_ms = (winner,), None
            if self._has_text_candidates:
                candidates = tuple(map(as_config, candidates))
            records.append(Record(features, candidates, times_ms))
        return measurements_of(records)

    def _with_features(
        self, own: Sequence[Dataset], related: Sequence[Dataset]
    ) -> Iterator[tuple[Record, dict[str, Any]]]:
        """Yield every record with its problem's features, which also say if it is foreign."""
        for record in _records_of(own):
            yield record, dict(self._family.features(record.problem))
        for record in (*_records_of(related), *self._start_records):
            yield record, {**self._family.features(record.problem), FOREIGN: 1}

    def _within_budget(self, data: Measurements) -> Measurements:
        """Keep a sample of too many problems, and the best of too many configurations."""
        if len(data.problems) > _MAX_PROBLEMS:
            data = data.of_problems(self._shuffled(len(data.problems)) < _MAX_PROBLEMS)
        if len(data.configs) > _MAX_CONFIGS:
            data = data.of_pairs(np.isin(data.config_of, best_configs(data, _MAX_CONFIGS)))
        return data

    def _new_fit(
        self, data: Measurements, own: Sequence[Dataset], related: Sequence[Dataset], members: int
    ) -> "TimingsFit | WinnersFit":
        # These import torch, which is needed only once training starts.
        from heurcache.training.learners.table.fitting import TimingsFit
        from heurcache.training.learners.table.winners import WinnersFit

        if self._is_timed:
            return TimingsFit(data, self._sides, self._device, members, self._job.seed)
        group_of = {
            candidate_key(features): own[0].group(record.problem)
            for record, features in self._with_features(own, related)
        }
        groups = [group_of[candidate_key(problem)] for problem in data.problems]
        return WinnersFit(data, self._sides, groups, self._device, members)

    def _known_candidates(
        self, data: Measurements, encoding_width: int, final: bool
    ) -> list[KnownCandidate]:
        """Return as many of the configurations as the model's file has room for."""
        longest = max(len(repr(config)) for config in data.configs)
        limit = min(_MAX_KNOWN, _MAX_ENCODED_VALUES // encoding_width, _MAX_KNOWN_CHARS // longest)
        if final and len(data.configs) > limit:
            _log.warning(
                "the model holds only the best %d configurations; pass it any others", limit
            )
        known = known_candidates(data, limit)
        if not self._has_text_candidates:
            # A stored winner must be one of the model's own candidates.
            learnt = set(map(candidate_key, data.configs))
            others = [config for config in self._remembered if candidate_key(config) not in learnt]
            return [*known, *map(KnownCandidate, others if final else [])][:limit]
        return [entry._replace(name=dict(entry.name)[_NAME_PARAM]) for entry in known]  # type: ignore[arg-type]

    def _domain(self, problems: Sequence[Mapping[str, Any]], example: Record) -> Conditions:
        """Return conditions on the facts that a caller states, and none on derived features."""
        stated = self._family.facts(example.problem)
        return {name: test for name, test in domain_of(problems).items() if name in stated}

    def _stated_units(self, problems: Sequence[Mapping[str, Any]]) -> set[int]:
        """Return the numbers of compute units in a column such as `num_sms`, if there is one."""
        side = self._sides[0]
        index = Columns.of(side).find(COMPUTE_UNITS)
        if index is None:
            return set()
        counts = {problem.get(side.params[index]) for problem in problems}
        return {count for count in counts if type(count) is int}

    def _shuffled(self, count: int) -> Indexes:
        return np.random.default_rng(self._job.seed % 2**63).permutation(count)


def _records_of(datasets: Sequence[Dataset]) -> list[Record]:
    return [record for dataset in datasets for record in dataset.records]


def _remembered_configs(datasets: Sequence[Dataset]) -> list[Any]:
    """Return the distinct winners of the records that are stored but not learnt from."""
    records = [record for dataset in datasets for record in dataset.remembered]
    configs = [config for record in records for config in record.candidates]
    return list({candidate_key(config): config for config in configs}.values())


def _default_steps(data: Measurements) -> int:
    if data.times_ms is None:
        return min(max(len(data.problems), _MIN_WINNERS_STEPS), _MAX_WINNERS_STEPS)
    return min(max(len(data.config_of) // _PAIRS_A_STEP, _MIN_TIMINGS_STEPS), _MAX_TIMINGS_STEPS)


def _check_same_columns(mappings: Sequence[Mapping[str, Any]]) -> None:
    column_sets = {frozenset(mapping) - {FOREIGN} for mapping in mappings}
    if len(column_sets) > 1:
        partial = frozenset.union(*column_sets) - frozenset.intersection(*column_sets)
        raise InvalidInput(
            f"only some of what is to be learnt from has the columns {', '.join(sorted(partial))}"
        )
