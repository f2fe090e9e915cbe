"""Training models that rank a convolution's solvers, from their measured times."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from heurcache.errors import InvalidInput
from heurcache.families.base import Family, Record
from heurcache.families.conv import CONV
from heurcache.families.conv.domain import conv_domain
from heurcache.formats.base import Dataset
from heurcache.model.build import assemble
from heurcache.model.metadata import Metadata, Side
from heurcache.model.package import Package
from heurcache.model.recipes.plain import CONV_SIDE
from heurcache.training.descent import seeded
from heurcache.training.learners.base import Job, Learner
from heurcache.training.learners.conv_features import GEMM_TERMS, MIRRORED_TERMS
from heurcache.training.learners.solver.examples import examples_of
from heurcache.training.learners.solver.network import SolverWeights, standardised
from heurcache.training.learners.solver.rules import known_solvers
from heurcache.training.learners.solver.settings import settings_for
from heurcache.training.learners.solver.start import rehearsal, starting_network

MAX_SOLVERS = 1000  # MIOpen has about 200.
# A source is drawn from by its size to this power, so that a large one does not drown a small one.
_SOURCE_POWER = 0.7
_RELATED_SHARE = 0.5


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

        parts = list(filter(None, map(_timed, own)))
        ours = [record for part in parts for record in part]
        records = [*ours, *(record for one in related for record in _timed(one)), *self._rehearsal]
        known = known_solvers(records)
        names = [str(one.name) for one in known]
        examples = examples_of(records, known)
        weights = np.concatenate([np.full(len(p), len(p) ** (_SOURCE_POWER - 1)) for p in parts])
        each_related = _RELATED_SHARE * weights.sum() / max(1, len(records) - len(ours))
        # After a single held-out fit, the last one goes on from its weights.
        start = self._fitted[0] if final and len(self._fitted) == 1 else None
        if start is None and self._start is not None:
            start = starting_network(self._start, examples.rows)
        terms = GEMM_TERMS if self._settings.gemm_features else MIRRORED_TERMS
        features = start.features if start else standardised(examples.rows, terms)
        with seeded(self._seed):
            network = fit(
                examples,
                names,
                weights=np.append(weights, np.full(len(records) - len(ours), each_related)),
                related=np.arange(len(records))
                >= len(parts[0] if self._settings.favour_first else ours),
                features=features,
                settings=self._settings,
                start=start,
                on_step=on_step,
            )
        self._fitted.append(network)
        metadata = Metadata(
            arch=self._arch.name,
            solver=None,
            input=CONV_SIDE,
            config=Side("one-hot-1", names),
            candidates=known,
            domain=conv_domain(r.problem for r in ours),
            compute_units=self._arch.compute_units,
        )
        return assemble(metadata, network.input_encoder(), network.config_encoder())


def _timed(dataset: Dataset) -> list[Record]:
    """Keep the records in which some solver ran."""
    return [record for record in dataset.records if min(record.times_ms or [math.inf]) < 1e30]
