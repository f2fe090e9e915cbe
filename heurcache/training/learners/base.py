"""`Learner`: from datasets, and perhaps a model to start from, to a model's graphs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from heurcache._runtime.sharing import FrozenDict
from heurcache._runtime.text import brief
from heurcache.devices.names import Arch
from heurcache.errors import InvalidInput
from heurcache.families.base import Family, Record
from heurcache.formats.base import Dataset
from heurcache.model.metadata import Doubt
from heurcache.model.model import Model
from heurcache.model.package import Package

_Settings = TypeVar("_Settings", bound=NamedTuple)


class TooFewRecords(InvalidInput):
    """There is not enough to learn one model from, though there may be for others."""


class Job(NamedTuple):
    """One model to make: of `solver`'s configurations, or with `None` of solvers."""

    arch: Arch
    solver: str | None = None
    seed: int = 0
    start: Model | None = None
    credit: str | None = None
    settings: Mapping[str, Any] = FrozenDict()

    def adjusted(self, defaults: _Settings) -> _Settings:
        """Return a learner's settings with this job's in place of the defaults."""
        if unknown := self.settings.keys() - defaults._fields:
            known = ", ".join(defaults._fields)
            raise InvalidInput(f"settings: {brief(min(unknown))} is not one of {known}")
        return defaults._replace(**self.settings)


class Learner(ABC):
    """Made once for a job, with all its data; `fit` is then called on parts of that data.

    `own` datasets are those of the job's arch and solver. `related` ones, of other devices or
    solvers, teach what those lack, and do not widen the domain.
    """

    least_records, least_groups = 20, 5
    # With fewer records than this, one fold says little, and every fold is held out in turn.
    cross_validate_below = 0
    steps: int  # How often each fit calls `on_step`.

    @abstractmethod
    def __init__(self, job: Job, own: Sequence[Dataset], related: Sequence[Dataset]) -> None:
        """Refuse what it cannot learn from, and choose its settings."""

    @staticmethod
    @abstractmethod
    def takes(family: Family, solver: str | None) -> bool:
        """Say whether it makes such models."""

    @staticmethod
    def is_related(solver: str | None, other: str | None) -> bool:
        """Say whether `solver`'s model learns from `other`'s records."""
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
        """Train and return a model. Only the `final` one is kept; the others are scored."""

    def doubt(self, held_out: Doubt | None) -> Doubt | None:
        """Return what held-out picks lost, with anything that the final fit adds to it."""
        return held_out

    def affordable(self, records: Sequence[Record], model: Model) -> Sequence[Record]:
        """Return those of the records that there is time to score `model` on."""
        return records
