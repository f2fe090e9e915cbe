"""Choosing between the two sources of a guess: the model, and what this MIOpen has measured."""

from collections import Counter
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
from heurcache.miopen.neighbours import Kind, locate
from heurcache.miopen.records import Guess, NoSafeGuess, Policy, RecordBuilder

# In a job that runs Find, a model alone decides only where it expects to lose at most this much.
MAX_EXPECTED_LOSS_OF_MODEL = 0.1
# On a build that the model did not learn from, this many problems of each kind are left to Find
# while none of that kind has been measured. If their records never come, the model decides alone.
TRIALS_OF_EACH_KIND = 3
# Where no Find will follow to correct a wrong lesson, one or two measurements are not relied on.
_MIN_NEIGHBOURS_WITHOUT_LEARNING = 3


class Decider:
    """Decides on problems that no database has. Its owner keeps threads apart.

    The model is loaded at the first decision. `model_fault` then says why there is none.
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

    def guess(self, problem: ConvProblem, policy: Policy, *, can_learn: bool) -> Guess:
        """Return a problem's record, or raise `NoSafeGuess`.

        `can_learn` says that a problem which is left to Find will be measured at once, so that the
        result can inform the next decision. That is so in a running job, and not in an export.
        """
        builder = RecordBuilder(problem, self._installation, self._measurements, policy)
        location = locate(problem)
        neighbours = self._measurements.neighbours.nearest(location)
        if not can_learn and len(neighbours) < _MIN_NEIGHBOURS_WITHOUT_LEARNING:
            neighbours = []
        model = self.model()
        refusal = None
        if model is None:
            if not neighbours:
                raise NoSafeGuess(f"{self._installation.device} has no model")
        elif can_learn and not model.has_learnt_this_build:
            # Once there are neighbours, they say how far the model is to be trusted.
            if not neighbours:
                self._trials[location.kind] += 1
                if self._trials[location.kind] <= TRIALS_OF_EACH_KIND:
                    raise NoSafeGuess("the model is untried on this MIOpen, for such problems")
                return model.guess(builder, MAX_EXPECTED_LOSS_OF_MODEL)
        elif policy.out_of_domain or not model.is_contradicted_by(neighbours):
            try:
                return model.guess(builder, MAX_EXPECTED_LOSS_OF_MODEL if can_learn else None)
            except NoSafeGuess as cause:
                if not neighbours:
                    raise
                refusal = cause
        forbidden_among = partial(self._cache_view.forbidden_kernels, CONV, problem.facts())
        try:
            return guess_from_neighbours(
                builder, location, neighbours, self._measurements, model, forbidden_among
            )
        except NoSafeGuess as cause:
            raise refusal or cause from None

    def configuration(self, problem: ConvProblem, solver: str) -> str | None:
        """Return the configuration to write for a guess's solver, if any."""
        model = self.model()
        if model is None or self._measurements.is_in_system_perf_db(problem, solver):
            return None
        return model.configuration(problem, solver)

    def model(self) -> ModelGuesser | None:
        """Return the model, under the rules as the measurements have left them."""
        is_outdated = self._model is None or self._model.build != self._measurements.build
        if is_outdated and self.model_fault is None:
            try:
                self._model = ModelGuesser(
                    self._installation, self._measurements, self._cache, self._policy
                )
            except (ModelNotFound, ModelCorrupt) as error:
                self._model, self.model_fault = None, error
        return self._model
