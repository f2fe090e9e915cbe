"""The interface between the training pipeline and the learners."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from heurcache._runtime.sharing import FrozenDict
from heurcache._runtime.text import brief
from heurcache.devices.names import Arch
from heurcache.errors import InvalidInput
from heurcache.families.base import Family, Record
from heurcache.formats.base import Dataset
from heurcache.model.metadata import LossCurve
from heurcache.model.model import Model
from heurcache.model.package import Package
from heurcache.ranking.ranker import Ranker

_Settings = TypeVar("_Settings", bound=NamedTuple)


class TooFewRecords(InvalidInput):
    """There are too few records to train this model. Other models may still have enough."""


class TrainingJob(NamedTuple):
    """A request for one model.

    The model ranks the configurations of `solver`, or ranks solvers if `solver` is `None`. `start`
    ranks with an existing model to start from. `credit` says who measured the data, and is kept in
    the model's file. `settings` overrides some of the learner's default settings, by name.
    `absent_solvers` are solvers that `start` may know, and that the new model is not to learn.
    """

    arch: Arch
    solver: str | None = None
    seed: int = 0
    start: Ranker | None = None
    credit: str | None = None
    settings: Mapping[str, Any] = FrozenDict()
    absent_solvers: Sequence[str] = ()

    def adjusted(self, defaults: _Settings) -> _Settings:
        """Return a learner's default settings with this job's overrides applied."""
        if unknown := self.settings.keys() - defaults._fields:
            known = ", ".join(defaults._fields)
            raise InvalidInput(f"settings: {brief(min(unknown))} is not one of {known}")
        return defaults._replace(**self.settings)


class Learner(ABC):
    """Trains one kind of model.

    The pipeline constructs a learner once for a job, with all of the job's data. It then calls
    `fit` once for each held-out fold, without that fold's records, and finally on everything.

    The `own` datasets are those of the job's arch and solver. The `related` datasets come from
    other devices or solvers. They fill gaps in the own data, but as a rule they do not widen the
    model's domain.
    """

    # A job with fewer usable records, or fewer groups of problems, raises `TooFewRecords`.
    min_records = 20
    min_groups = 5
    # With fewer records than this, the score on one fold is too noisy, so each fold is held out in
    # turn.
    cross_validate_below = 0
    # How many times each call of `fit` calls `on_step`.
    steps: int

    @abstractmethod
    def __init__(
        self, job: TrainingJob, own: Sequence[Dataset], related: Sequence[Dataset]
    ) -> None:
        """Choose the settings for this data, or raise `InvalidInput` if it cannot be learnt."""

    @staticmethod
    @abstractmethod
    def takes(family: Family, solver: str | None) -> bool:
        """Return whether this learner makes the models of this family and solver."""

    @staticmethod
    def is_related(solver: str | None, other: str | None) -> bool:
        """Return whether the model of `solver` can learn from the records of solver `other`."""
        return solver == other

    @abstractmethod
    def fit(
        self,
        own: Sequence[Dataset],
        related: Sequence[Dataset],
        on_step: Callable[[], object],
        *,
        final: bool,
    ) -> Package:
        """Train and return a model. Only the `final` model is kept; the others are only scored."""

    def doubt(self, held_out: LossCurve | None) -> LossCurve | None:
        """Return the calibration to store, given the one measured on the held-out folds.

        A learner overrides this to add what only its final fit can know.
        """
        return held_out

    def sample_to_score(self, records: Sequence[Record], model: Model) -> Sequence[Record]:
        """Return the records to score `model` on. A learner of slow models takes a sample."""
        return records
