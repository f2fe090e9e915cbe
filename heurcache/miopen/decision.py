"""Choosing between the two sources of a guess: the model, and what this MIOpen has measured."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from heurcache.cache.model_cache import ModelCache
from heurcache.cache.view import CacheView
from heurcache.errors import ModelCorrupt, ModelNotFound
from heurcache.families.conv import CONV
from heurcache.families.conv.problem import ConvProblem
from heurcache.miopen.installation import Installation
from heurcache.miopen.measurements import Measurements
from heurcache.miopen.model_guess import ModelGuesser
from heurcache.miopen.neighbour_guess import guess_from_neighbours
from heurcache.miopen.neighbours import Kind, Neighbour, locate
from heurcache.miopen.records import Guess, NoSafeGuess, Policy, RecordBuilder

# In a job that runs Find, a model alone decides only where it expects to lose at most this much.
MAX_EXPECTED_LOSS_OF_MODEL = 0.1
# On a version of MIOpen that the model did not learn from, this many problems of each kind are left
# to Find. If none of them brings a record, MIOpen is not storing any, and the model decides alone.
TRIALS_OF_EACH_KIND = 3
# One or two measurements can mislead. A running job corrects that with its next Finds, but an
# export cannot, so it ignores the measurements of a kind until there are this many.
_MIN_NEIGHBOURS_WITHOUT_LEARNING = 3

_UNTRIED = "the model has not been tried on this version of MIOpen, for this kind of problem"


class Decider:
    """Decides on problems that no database has. It is not thread-safe: the `Advisor` holds a lock.

    The model is loaded at the first decision. If that fails, `model_fault` holds the error, and
    only the measurements are used.
    """

    def __init__(
        self,
        installation: Installation,
        measurements: Measurements,
        cache: ModelCache,
        policy: Policy,
    ) -> None:
        self._installation, self._measurements = installation, measurements
        self._cache, self._policy = cache, policy
        self._cache_view = CacheView(cache, str(installation.device))
        self._model: ModelGuesser | None = None
        self._trials: Counter[Kind] = Counter()
        self.model_fault: ModelNotFound | ModelCorrupt | None = None

    def guess(self, problem: ConvProblem, *, no_immediate: bool, can_learn: bool) -> Guess:
        """Return a problem's record, or raise `NoSafeGuess`.

        `no_immediate` says that MIOpen's immediate mode is off. `can_learn` says that a problem
        which is left to Find will be measured at once, so that the result can inform the next
        decision. That is so in a running job, and not in an export.
        """
        policy = replace(self._policy, no_immediate=no_immediate)
        builder = RecordBuilder(problem, self._installation, self._measurements, policy)
        location = locate(problem)
        neighbours = self._measurements.neighbours.nearest(location)
        if not can_learn and len(neighbours) < _MIN_NEIGHBOURS_WITHOUT_LEARNING:
            neighbours = []
        model = self.model()

        # First ask the model alone, if it can be trusted.
        first_refusal = None
        if model is not None and self._is_trusted(model, location.kind, neighbours, can_learn):
            is_limited = can_learn and model.has_learnt_this_build
            try:
                return model.guess(builder, MAX_EXPECTED_LOSS_OF_MODEL if is_limited else None)
            except NoSafeGuess as refusal:
                first_refusal = refusal

        # Then ask the nearest measured problems, which may use the model too.
        if not neighbours:
            no_model = f"{self._installation.device} has no model"
            raise first_refusal or NoSafeGuess(no_model if model is None else _UNTRIED)
        forbidden_among = partial(self._cache_view.forbidden_kernels, CONV, problem.facts())
        try:
            return guess_from_neighbours(
                builder, location, neighbours, self._measurements, model, forbidden_among
            )
        except NoSafeGuess as refusal:
            raise first_refusal or refusal from None

    def _is_trusted(
        self, model: ModelGuesser, kind: Kind, neighbours: Sequence[Neighbour], can_learn: bool
    ) -> bool:
        """Say whether the model may decide alone. A problem that it may not counts as a trial."""
        if model.has_learnt_this_build or not can_learn:
            wants_doubtful_picks = self._policy.out_of_domain
            return wants_doubtful_picks or not model.is_contradicted_by(neighbours)
        if neighbours:
            return False
        self._trials[kind] += 1
        return self._trials[kind] > TRIALS_OF_EACH_KIND

    def configuration(self, problem: ConvProblem, solver: str) -> str | None:
        """Return the configuration to write for a guess's solver, if any."""
        model = self.model()
        if model is None or self._measurements.is_in_system_perf_db(problem, solver):
            return None
        return model.configuration(problem, solver)

    def model(self) -> ModelGuesser | None:
        """Return the model. It is set up anew whenever a measurement disproves one of our rules."""
        is_outdated = self._model is None or self._model.build != self._measurements.build
        if is_outdated and self.model_fault is None:
            try:
                self._model = ModelGuesser(
                    self._installation, self._measurements, self._cache, self._policy
                )
            except (ModelNotFound, ModelCorrupt) as error:
                self._model, self.model_fault = None, error
        return self._model
