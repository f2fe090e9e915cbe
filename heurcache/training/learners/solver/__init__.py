"""Training models that rank a convolution's solvers, from their measured times."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from heurcache.errors import InvalidInput
from heurcache.evaluation.judging import times_of
from heurcache.families.base import Family, Record
from heurcache.families.conditions import Conditions
from heurcache.families.conv import CONV
from heurcache.families.conv.convolution import form_of
from heurcache.families.conv.domain import close_domain
from heurcache.formats.base import Dataset
from heurcache.model.build import assemble
from heurcache.model.metadata import Doubt, Metadata, Rules, Side
from heurcache.model.package import OFFER_ENCODINGS, Package
from heurcache.model.recipes.plain import CONV_SIDE
from heurcache.training.descent import seeded
from heurcache.training.learners.base import Job, Learner
from heurcache.training.learners.conv_features import MIRRORED_TERMS, STEPPED_TERMS
from heurcache.training.learners.solver.examples import examples_of
from heurcache.training.learners.solver.network import SolverWeights, standardised
from heurcache.training.learners.solver.rules import (
    Screen,
    known_solvers,
    last_resort_wins,
    overruled,
)
from heurcache.training.learners.solver.settings import settings_for
from heurcache.training.learners.solver.start import rehearsal, starting_network

MAX_SOLVERS = 1000  # MIOpen has about 200.
# A source is drawn from by its size to this power, so that a large one does not drown a small one.
_SOURCE_POWER = 0.7
_LEAST_SHARED = 20  # Problems that two devices must both have measured to be compared.
_COVERED = 50  # Records of one dimension, direction and width of type that need no others' help.

_log = logging.getLogger(__name__)


class SolverLearner(Learner):
    cross_validate_below = 20_000

    def __init__(self, job: Job, own: Sequence[Dataset], related: Sequence[Dataset]) -> None:
        solvers = {name for one in own for record in one.records for name in record.candidates}
        if len(solvers) > MAX_SOLVERS:
            raise InvalidInput(
                f"the records name {len(solvers)} solvers; the limit is {MAX_SOLVERS}"
            )
        self._arch, self._seed, self._start = job.arch, job.seed, job.start
        count = sum(len(one.records) for one in (*own, *related))
        self._settings = job.adjusted(settings_for(count, from_start=job.start is not None))
        self.steps = self._settings.steps
        if job.start is not None:  # Refuse an unfit one before asking it anything.
            starting_network(job.start, np.ones((1, len(CONV_SIDE.params)), np.float32))
        self._fitted: list[SolverWeights] = []
        self._rehearsal = [] if job.start is None else rehearsal(job.start)
        self._overruled = overruled(job.arch.name, (r for one in own for r in one.records))
        if self._overruled:
            _log.warning(
                "%s ran where MIOpen's rules as we know them forbid it, so the model ignores those",
                ", ".join(self._overruled),
            )
        self._screen = Screen(job.arch.name, self._overruled)
        self._lent_regions = 0
        self._lent_loss: float | None = None

    @staticmethod
    def takes(family: Family, solver: str | None) -> bool:
        return family is CONV and solver is None

    def fit(
        self,
        own: Sequence[Dataset],
        related: Sequence[Dataset],
        on_step: Callable[[], object],
        *,
        final: bool,
    ) -> Package:
        from heurcache.training.learners.solver.fit import fit

        settings, screen = self._settings, self._screen
        parts = list(filter(None, (screen.runnable(one.records) for one in own)))
        ours = [record for part in parts for record in part]
        lent = [screen.runnable(one.records) for one in related]
        speed, self._lent_loss = transfer(ours, [record for part in lent for record in part])
        lent = [[_scaled(record, speed) for record in part] for part in lent]
        others = list(filter(None, [*lent, screen.runnable(self._rehearsal)]))
        records = [record for part in (*parts, *others) for record in part]
        known = known_solvers(records, screen)
        names = [str(one.name) for one in known]
        examples = examples_of(records, known, screen)
        # After a single held-out fit, the last one goes on from its weights.
        start = self._fitted[0] if final and len(self._fitted) == 1 else None
        if start is None and self._start is not None:
            start = starting_network(self._start, examples.rows)
        terms = STEPPED_TERMS if settings.gemm_features else MIRRORED_TERMS
        with seeded(self._seed):
            network = fit(
                examples,
                names,
                weights=np.append(_weights(parts), settings.related_share * _weights(others)),
                related=_rivalled(records, len(parts[0] if settings.favour_first else ours)),
                features=start.features if start else standardised(examples.rows, terms),
                settings=settings,
                start=start,
                on_step=on_step,
            )
        self._fitted.append(network)
        borrows = settings.borrow_domain and self._lent_loss is not None
        borrowed = _domain(lent) if borrows else []
        self._lent_regions = len(borrowed)
        metadata = Metadata(
            arch=self._arch.name,
            solver=None,
            input=CONV_SIDE,
            config=Side("one-hot-1", names),
            candidates=known,
            domain=[*_domain(parts), *borrowed],
            compute_units=self._arch.compute_units,
            rules=Rules(self._overruled, last_resort_wins(records)),
        )
        package = assemble(metadata, network.input_encoder(), network.config_encoder())
        if network.offer is None:
            return package
        offered = np.vstack(network.offer).T.astype("<f4").tobytes()
        return package._replace(members={**package.members, OFFER_ENCODINGS: offered})

    def doubt(self, held_out: Doubt | None) -> Doubt | None:
        if held_out is None or not self._lent_regions:
            return held_out
        loss = round(self._lent_loss or 0.0, 5)
        return held_out._replace(lent_regions=self._lent_regions, lent_loss=loss)


def transfer(ours: Sequence[Record], theirs: Sequence[Record]) -> tuple[float, float | None]:
    """Compare two devices on the problems that both measured, if there are enough.

    Return the ratio of our best times to theirs, and what their winners lose here, in log time.
    """
    by_problem = {record.problem: record for record in theirs}
    ratios, losses = [], []
    for record in ours:
        if other := by_problem.get(record.problem):
            times, their_times = times_of(record), times_of(other)
            best = min(times.values())
            ratios.append(best / min(their_times.values()))
            if both := [name for name in their_times if times.get(name, math.inf) < math.inf]:
                losses.append(math.log(times[min(both, key=their_times.__getitem__)] / best))
    if len(losses) < _LEAST_SHARED:
        return 1.0, None
    return float(np.median(ratios)), float(np.mean(losses))


def _scaled(record: Record, ratio: float) -> Record:
    return record._replace(times_ms=tuple(time * ratio for time in record.times_ms or ()))


def _weights(parts: Sequence[Sequence[Record]]) -> NDArray[np.float64]:
    """Return each record's chance of being drawn. They sum to 1."""
    sizes = np.array([len(part) for part in parts], int)
    weights = np.repeat(sizes ** (_SOURCE_POWER - 1), sizes)
    return np.asarray(weights / weights.sum())


def _rivalled(records: Sequence[Record], favoured: int) -> NDArray[np.bool_]:
    """Mark the records after the first `favoured` whose like those hold too, and so overrule."""
    forms = [
        (form.spatial_dim, form.direction, form.dtypes[0].replace("bf16", "fp16"))
        for form in (form_of(record.problem) for record in records)
    ]
    covered = Counter(forms[:favoured])
    return np.array([i >= favoured and covered[one] >= _COVERED for i, one in enumerate(forms)])


def _domain(parts: Sequence[Sequence[Record]]) -> list[Conditions]:
    """Each source has regions of its own, since what lies between two was measured by neither."""
    regions = (one for part in parts for one in close_domain([r.problem for r in part]))
    return list({repr(one): one for one in regions}.values())
