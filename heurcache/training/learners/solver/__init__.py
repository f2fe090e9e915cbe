"""Training the models that rank a convolution's solvers, from the solvers' measured times.

`settings` holds the hyperparameters. `screen` and `rules` decide which problems a solver is offered
for. `sources` mixes the records of several databases and devices, and `examples` turns them into
arrays. `fit` trains the network with the loss in `loss`, and `network` writes it as ONNX graphs.
`start` reads an existing model to start from.
"""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from heurcache.errors import InvalidInput
from heurcache.families.base import Family, Record
from heurcache.families.conditions import Conditions
from heurcache.families.conv import CONV
from heurcache.families.conv.domain import close_domain
from heurcache.formats.base import Dataset
from heurcache.model.build import assemble
from heurcache.model.metadata import LossCurve, Metadata, RecipeSpec, Rules
from heurcache.model.package import OFFER_ENCODINGS, Package
from heurcache.model.recipes.plain import CONV_SIDE
from heurcache.training.learners.base import Learner, TrainingJob
from heurcache.training.learners.conv_features import MIRRORED_TERMS, STEPPED_TERMS
from heurcache.training.learners.rehearsal import kept_domain
from heurcache.training.learners.solver.examples import examples_of
from heurcache.training.learners.solver.network import SolverWeights, standardised
from heurcache.training.learners.solver.rules import known_solvers, last_resort_wins
from heurcache.training.learners.solver.screen import Screen, overruled
from heurcache.training.learners.solver.settings import settings_for
from heurcache.training.learners.solver.sources import (
    Source,
    compare_devices,
    flatten,
    sampling_weights,
    secondary_mask,
    with_scaled_times,
)
from heurcache.training.learners.solver.start import rehearsal, starting_network
from heurcache.training.loop import seeded

MAX_SOLVERS = 1000  # MIOpen has about 200.

_log = logging.getLogger(__name__)


class SolverLearner(Learner):
    """Learns a score and a time for each solver of a convolution.

    It learns from three kinds of records: the device's own, those of related devices, and, if the
    job has a starting model, that model's answers, which keep it from forgetting what it knew.
    """

    cross_validate_below = 20_000

    def __init__(
        self, job: TrainingJob, own: Sequence[Dataset], related: Sequence[Dataset]
    ) -> None:
        own_records = [record for dataset in own for record in dataset.records]
        solvers = {name for record in own_records for name in record.candidates}
        if len(solvers) > MAX_SOLVERS:
            raise InvalidInput(
                f"the records name {len(solvers)} solvers; the limit is {MAX_SOLVERS}"
            )
        self._job = job
        self._kept_domain = kept_domain(job)
        record_count = len(own_records) + sum(len(dataset.records) for dataset in related)
        self._settings = job.adjusted(settings_for(record_count, from_start=job.start is not None))
        self.steps = self._settings.steps

        self._rehearsal: Sequence[Record] = []
        if job.start is not None:
            # This raises if the model is unfit to start from, before it is asked anything.
            starting_network(job.start.network, np.ones((1, len(CONV_SIDE.params)), np.float32))
            self._rehearsal = rehearsal(job.start, job.absent_solvers)

        self._overruled = overruled(job.arch.name, own_records)
        if self._overruled:
            _log.warning(
                "%s ran where MIOpen's rules as we know them forbid it, so the model ignores those",
                ", ".join(self._overruled),
            )
        self._screen = Screen(job.arch.name, self._overruled)

        self._earlier_fits: list[SolverWeights] = []
        # The latest fit sets these two: how many regions of its domain only related devices
        # measured, and how much those devices' winners lose on this one.
        self._borrowed_regions = 0
        self._transfer_loss: float | None = None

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
        from heurcache.training.learners.solver.fit import fit  # It imports torch.

        settings, screen = self._settings, self._screen
        own_sources, related_sources = self._runnable(own), self._runnable(related)
        comparison = compare_devices(flatten(own_sources), flatten(related_sources))
        related_sources = [
            with_scaled_times(source, comparison.time_ratio) for source in related_sources
        ]
        other_sources = list(related_sources)
        if rehearsed := screen.runnable(self._rehearsal):
            other_sources.append(rehearsed)

        records = flatten([*own_sources, *other_sources])
        known = known_solvers(records, screen)
        names = [str(solver.name) for solver in known]
        examples = examples_of(records, known, screen)
        weights = np.append(
            sampling_weights(own_sources), settings.related_share * sampling_weights(other_sources)
        )
        primary = own_sources[0] if settings.favour_first else flatten(own_sources)

        start = None
        if final and len(self._earlier_fits) == 1:
            # Only one fold was held out, and the final fit continues from that fit's weights.
            start = self._earlier_fits[0]
        elif self._job.start is not None:
            start = starting_network(self._job.start.network, examples.rows)
        terms = STEPPED_TERMS if settings.gemm_features else MIRRORED_TERMS
        with seeded(self._job.seed):
            network = fit(
                examples,
                names,
                weights=weights,
                is_secondary=secondary_mask(records, primary_count=len(primary)),
                features=start.features if start else standardised(examples.rows, terms),
                settings=settings,
                start=start,
                on_step=on_step,
            )
        self._earlier_fits.append(network)

        can_borrow = settings.borrow_domain and comparison.loss is not None
        borrowed_domain = _domain(related_sources) if can_borrow else []
        self._borrowed_regions, self._transfer_loss = len(borrowed_domain), comparison.loss
        domain = _domain(own_sources)
        domain += [region for region in self._kept_domain if region not in domain]
        metadata = Metadata(
            arch=self._job.arch.name,
            solver=None,
            input=CONV_SIDE,
            config=RecipeSpec("one-hot-1", names),
            candidates=known,
            domain=[*domain, *borrowed_domain],
            compute_units=self._job.arch.compute_units,
            rules=Rules(self._overruled, last_resort_wins(records)),
        )
        return _package(metadata, network)

    def doubt(self, held_out: LossCurve | None) -> LossCurve | None:
        """Add what picks lose in the regions of the domain that are borrowed from other devices."""
        if held_out is None or not self._borrowed_regions:
            return held_out
        loss = round(self._transfer_loss or 0.0, 5)
        return held_out._replace(lent_regions=self._borrowed_regions, lent_loss=loss)

    def _runnable(self, datasets: Sequence[Dataset]) -> list[Source]:
        """Return each dataset's records without the solvers that cannot run here, if any remain."""
        sources = [self._screen.runnable(dataset.records) for dataset in datasets]
        return [source for source in sources if source]


def _domain(sources: Sequence[Source]) -> list[Conditions]:
    """Return the distinct regions of problems that the sources cover.

    Each source has regions of its own, because what lies between two sources was measured by
    neither.
    """
    regions: dict[str, Conditions] = {}
    for source in sources:
        for region in close_domain([record.problem for record in source]):
            regions[repr(region)] = region
    return list(regions.values())


def _package(metadata: Metadata, network: SolverWeights) -> Package:
    package = assemble(metadata, network.input_encoder(), network.config_encoder())
    if network.offer is None:
        return package
    # One row of little-endian floats for each solver: its weights, and then its bias.
    encodings = np.vstack(network.offer).T.astype("<f4").tobytes()
    return package._replace(members={**package.members, OFFER_ENCODINGS: encodings})
