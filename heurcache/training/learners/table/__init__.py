"""Models of any family, learnt from its problems' facts and its candidates' parameters."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from heurcache.devices.names import gpu_of
from heurcache.errors import InvalidInput
from heurcache.evaluation.judging import is_usable
from heurcache.families.base import Family, Record, candidate_key
from heurcache.families.table import TABLE
from heurcache.formats.base import Dataset
from heurcache.formats.tables.measurements import Measurements, measurements_of
from heurcache.formats.tables.table import Indexes
from heurcache.model.build import assemble
from heurcache.model.metadata import Metadata
from heurcache.model.model import Model
from heurcache.model.package import Package
from heurcache.training.descent import seeded
from heurcache.training.learners.base import Job, Learner, TooFewRecords
from heurcache.training.learners.table.columns import (
    amounts,
    closest,
    describe,
    domain_of,
    known_candidates,
)
from heurcache.training.learners.table.discovery import UNITS, Half
from heurcache.training.learners.table.limits import limits_of
from heurcache.training.learners.table.lists import FOREIGN
from heurcache.training.learners.table.start import rehearsal

_PAIRS_FOR_A_STEP = 8
_LEAST_STEPS, _MOST_STEPS = 600, 2400
_WINNERS_STEPS = 100, 400  # One a problem, within these.
# Training and scoring visit no more than these, however large the table.
_MOST_PROBLEMS = 100_000
_MOST_CONFIGS = 100_000
_MOST_SCORED_PAIRS = 100_000
_MOST_OFFERED_PAIRS = 1_000_000
# Keep the file well inside the format's limits.
_MOST_KNOWN = 10_000
_MOST_ENCODED_VALUES = 2**23
_MOST_KNOWN_CHARS = 2**22
_NAME = "name"  # The one parameter of a candidate that is text.

_log = logging.getLogger(__name__)


class TableSettings(NamedTuple):
    """A held-out fit only estimates the quality, so it has fewer members and errs a little low."""

    steps: int
    members: int = 3
    held_out_members: int = 2


class TableLearner(Learner):
    least_records = least_groups = 0

    def __init__(self, job: Job, own: Sequence[Dataset], related: Sequence[Dataset]) -> None:
        self._job, self._family = job, own[0].family
        records = [record for one in own for record in one.records]
        self._is_timed = records[0].times_ms is not None
        self._is_named = isinstance(records[0].candidates[0], str)
        self._rehearsal = []
        if job.start is not None:
            self._rehearsal = rehearsal(job.start, self._family, records, job.seed)
        self._device = own[0].device or job.arch
        data, _ = self._measurements(own, related)
        if len(data.configs) < 2:
            raise InvalidInput(
                "every row has the same values under --config: there is nothing to rank"
            )
        if not any(map(is_usable, records)):
            raise InvalidInput(
                "no problem has times for two configurations. If each row is its problem's winner, "
                "leave out --time; otherwise see that --problem names no column of the "
                "configuration."
            )
        for mappings in (data.problems, data.configs)[: 1 + (self._family is TABLE)]:
            if len(kinds := {frozenset(one) - {FOREIGN} for one in mappings}) > 1:
                odd = ", ".join(sorted(frozenset.union(*kinds) - frozenset.intersection(*kinds)))
                raise InvalidInput(f"only some of what is to be learnt from has the columns {odd}")
        # From all rows, so that a held-out fit can read every held-out value.
        self._sides = describe(data.problems), describe(data.configs)
        if self._is_timed:
            steps = min(max(len(data.config_of) // _PAIRS_FOR_A_STEP, _LEAST_STEPS), _MOST_STEPS)
            defaults = TableSettings(steps)
        else:
            least, most = _WINNERS_STEPS
            defaults = TableSettings(min(max(len(data.problems), least), most))
        self._settings = job.adjusted(defaults)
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
        from heurcache.training.learners.table.fitting import Fit
        from heurcache.training.learners.table.winners import WinnersFit

        (arch, solver, seed, *_), settings = self._job, self._settings
        data, groups = self._measurements(own, related)
        if len(data.configs) < 2:
            raise TooFewRecords("one configuration alone is left")
        ours = [problem for problem in data.problems if FOREIGN not in problem]
        stated = self._family.facts(next(r.problem for one in own for r in one.records))
        domain = {name: test for name, test in domain_of(ours).items() if name in stated}
        # A family with rules of its own knows better what fits.
        gpu = None if self._family.misfit_features else gpu_of(self._device)
        limits = limits_of(data, self._sides, gpu)
        if len(data.problems) > _MOST_PROBLEMS:
            data = data.of_problems(self._shuffled(len(data.problems)) < _MOST_PROBLEMS)
        if len(data.configs) > _MOST_CONFIGS:
            data = data.of_pairs(np.isin(data.config_of, closest(data, _MOST_CONFIGS)))
        with seeded(seed):
            members = settings.members if final else settings.held_out_members
            fit: Fit | WinnersFit
            if self._is_timed:
                fit = Fit(data, self._sides, self._device, members, seed)
            else:
                held_together = [groups[candidate_key(one)] for one in data.problems]
                fit = WinnersFit(data, self._sides, held_together, self._device, members)
            fit.train(settings.steps, on_step)
        longest = max(len(repr(config)) for config in data.configs)
        most = min(
            _MOST_KNOWN, _MOST_ENCODED_VALUES // fit.encoding_width, _MOST_KNOWN_CHARS // longest
        )
        if len(data.configs) > most and final:
            _log.warning(
                "the model holds only the best %d configurations; pass it any others", most
            )
        known = known_candidates(data, most)
        if self._is_named:
            known = [one._replace(name=dict(one.name)[_NAME]) for one in known]  # type: ignore[arg-type]
        family = None if self._family is TABLE else self._family.name
        metadata = Metadata(
            arch.name, solver, *self._sides, known, [domain], arch.compute_units, family=family
        )
        units = self._stated_units(ours) or (fit.compute_units if isinstance(fit, Fit) else ())
        metadata = metadata._replace(trained_compute_units=sorted(units), limits=limits)
        return assemble(metadata, *fit.graphs())

    def affordable(self, records: Sequence[Record], model: Model) -> Sequence[Record]:
        usable = list(filter(is_usable, records))
        pairs = max(1, sum(len(record.candidates) for record in usable))
        most = min(
            _MOST_SCORED_PAIRS * len(usable) // pairs, _MOST_OFFERED_PAIRS // len(model.candidates)
        )
        places = self._shuffled(len(usable))
        return [one for one, place in zip(usable, places, strict=True) if place < max(1, most)]

    def _stated_units(self, problems: Sequence[Mapping[str, Any]]) -> set[int]:
        """Return the counts in a column such as `num_sms`."""
        side = self._sides[0]
        place = Half(side.params, amounts(side), np.zeros((0, 0), np.float32)).named(UNITS)
        counts = set() if place is None else {one.get(side.params[place]) for one in problems}
        return {count for count in counts if type(count) is int}

    def _shuffled(self, count: int) -> Indexes:
        return np.random.default_rng(self._job.seed % 2**63).permutation(count)

    def _measurements(
        self, own: Sequence[Dataset], related: Sequence[Dataset]
    ) -> tuple[Measurements, dict[Hashable, str]]:
        """Join all that is learnt from, with the job's own problems first and the others marked.

        With winners alone, also return each problem's group.
        """
        named = cache(lambda name: {_NAME: name})
        ours: list[tuple[Record, dict[str, int]]] = [
            (record, {}) for one in own for record in one.records
        ]
        foreign = [*(record for one in related for record in one.records), *self._rehearsal]
        records, groups = [], {}
        for (problem, candidates, times_ms), mark in ours + [(r, {FOREIGN: 1}) for r in foreign]:
            if self._is_timed and times_ms is None:
                raise InvalidInput("records with times cannot be learnt beside winners alone")
            if times_ms is not None and not self._is_timed:
                candidates, times_ms = (candidates[times_ms.index(min(times_ms))],), None
            if self._is_named:
                candidates = tuple(map(named, candidates))
            features = {**self._family.features(problem), **mark}
            records.append(Record(features, candidates, times_ms))
            if not self._is_timed:
                groups[candidate_key(features)] = own[0].group(problem)
        return measurements_of(records), groups
