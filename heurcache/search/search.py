"""`Search`, which decides what to time next.

It keeps up to two surrogates. The cold one learns from this search's timings alone, and the warm
one also starts from the priors. The first few candidates are simply the most promising ones. After
those, one of the surrogates chooses the candidate with the greatest expected improvement.
"""

import math
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.search.priors import Prior, read_priors
from heurcache.search.scores import Indexes, is_time, scores_of
from heurcache.search.space import Space
from heurcache.search.surrogate import Surrogate, select_for_fit

_Candidate = TypeVar("_Candidate", bound=Mapping[str, Any])

# The number of results that are gathered before a surrogate starts to choose.
_INITIAL_RESULTS_WITHOUT_PRIORS = 6
_INITIAL_RESULTS_WITH_PRIORS = 3

# The warm surrogate makes all of this many first choices. After those, it chooses only while its
# log likelihood leads the cold one's by the margin below. Even then the cold surrogate gets a
# regular turn, since the only way to find what the priors miss is to ignore them.
_ASKS_LED_BY_PRIORS = 12
_MIN_LOG_LIKELIHOOD_LEAD = 3.0
_ASKS_PER_COLD_TURN = 4

# An ask compares only a shortlist, so that its cost hardly grows with the space. The shortlist has
# the runners-up of the previous ask, the neighbours of the best candidate, and a random sample.
_RUNNER_UP_COUNT = 200
_NEIGHBOUR_COUNT = 300
_SAMPLE_SIZE = 500

# An ask allows for at most this many of the latest candidates that are still being timed.
_MAX_PENDING = 32
# The hyperparameters take a step for each new result, but at most this many in one ask.
_MAX_FIT_STEPS = 4


class _Neighbours(NamedTuple):
    """The candidates nearest to `centre`. Finding them reads the whole space, so they are kept."""

    centre: int
    indexes: Indexes


class Search(Generic[_Candidate]):
    """Chooses candidates to time, and learns from their times. It times nothing itself.

    Each item of `prior` is a `Ranking` of the candidates, or a list of their times on another
    device or problem. In such a list, `None` means unknown and `inf` means failed. A candidate that
    breaks the launch rules or the errata of a ranking's problem is never asked for, and is never
    `best`. Equal candidates count as one.

    The same seed, and the same calls in the same order, give the same asks. Threads may share a
    search. `_lock` guards every field that changes, so their asks take turns.
    """

    def __init__(
        self, candidates: Iterable[_Candidate], prior: Iterable[Prior] = (), seed: int = 0
    ) -> None:
        if isinstance(seed, bool) or not isinstance(seed, (int, np.integer)) or seed < 0:
            raise InvalidInput(f"seed must be a whole number, at least 0, not {brief(seed)}")
        self._space = space = Space(candidates)
        self._random = np.random.default_rng(int(seed))
        self._warm, self._excluded = read_priors(space, prior, self._random)
        self._cold = Surrogate(space.features, space.prior_mean)
        self._surrogates = [self._cold] if self._warm is None else [self._cold, self._warm]

        # The most promising candidates come first, and equally promising ones in a random order.
        shuffled = self._random.permutation(len(space))
        expected_scores = (self._warm or self._cold).prior_mean[shuffled]
        self._initial_order = shuffled[np.argsort(-expected_scores, kind="stable")]
        self._runners_up = dict.fromkeys(self._surrogates, self._initial_order[:_RUNNER_UP_COUNT])
        self._neighbours: dict[Surrogate, _Neighbours] = {}

        self._can_be_asked = space.is_first.copy()
        self._can_be_asked[list(self._excluded)] = False
        self._pending: dict[int, None] = {}  # Asked for but not yet told, as an ordered set.
        self._times_ms: dict[int, float] = {}
        self._fitted_count = 0
        self._best: int | None = None
        self._lock = threading.Lock()

    def ask(self) -> _Candidate | None:
        """Return a candidate that was neither asked for nor told, or `None` if none is left."""
        with self._lock:
            if not self._can_be_asked.any():
                return None
            index = self._choose_locked()
            self._can_be_asked[index] = False
            self._pending[index] = None
            return self._candidate(index)

    def tell(self, candidate: _Candidate, time_ms: float | None) -> None:
        """Report a candidate's time, or `None` if it failed. It need not have been asked for.

        Raises `InvalidInput` if it is not one of the candidates, or if it was told before.
        """
        if time_ms is not None and not is_time(time_ms):
            raise InvalidInput(
                f"time_ms must be above zero, or None for a failure, not {brief(time_ms)}"
            )
        index = self._space.index(candidate)
        if index is None:
            raise InvalidInput(f"{brief(candidate)} is not one of the candidates")
        # An excluded candidate may be fast only because it is wrong, so it counts as a failure.
        time_ms = math.inf if time_ms is None or index in self._excluded else float(time_ms)
        with self._lock:
            if index in self._times_ms:
                raise InvalidInput(f"{brief(candidate)} has been told already")
            best_ms = math.inf if self._best is None else self._times_ms[self._best]
            if time_ms < best_ms:
                self._best = index
            self._times_ms[index] = time_ms
            self._can_be_asked[index] = False
            self._pending.pop(index, None)

    @property
    def best(self) -> _Candidate | None:
        """The fastest candidate that has been told, or `None` if none has run yet."""
        with self._lock:
            return None if self._best is None else self._candidate(self._best)

    def _candidate(self, index: int) -> _Candidate:
        return cast(_Candidate, self._space.candidates[index])

    def _choose_locked(self) -> int:
        needed = _INITIAL_RESULTS_WITH_PRIORS if self._warm else _INITIAL_RESULTS_WITHOUT_PRIORS
        if len(self._times_ms) < needed:
            first_available = self._can_be_asked[self._initial_order].argmax()
            return int(self._initial_order[first_available])
        self._fit_locked()
        surrogate = self._surrogate_in_turn_locked()
        shortlist = self._shortlist_locked(surrogate)
        pending = np.array(list(self._pending)[-_MAX_PENDING:], np.intp)
        improvements = surrogate.log_improvement(shortlist, pending)
        best_first = shortlist[np.argsort(-improvements, kind="stable")]
        self._runners_up[surrogate] = best_first[1 : 1 + _RUNNER_UP_COUNT]
        return int(best_first[0])

    def _fit_locked(self) -> None:
        """Bring the surrogates up to date, if results have come in since their last fit."""
        new_count = len(self._times_ms) - self._fitted_count
        if new_count == 0:
            return
        times_ms = np.fromiter(self._times_ms.values(), float)
        selected = select_for_fit(times_ms)
        indexes = np.fromiter(self._times_ms, np.intp)[selected]
        scores = scores_of(times_ms[selected])
        for surrogate in self._surrogates:
            surrogate.fit(indexes, scores, steps=min(new_count, _MAX_FIT_STEPS))
        self._fitted_count = len(times_ms)

    def _surrogate_in_turn_locked(self) -> Surrogate:
        if self._warm is None:
            return self._cold
        ask_count = len(self._times_ms) + len(self._pending)
        if ask_count < _ASKS_LED_BY_PRIORS:
            return self._warm
        lead = self._warm.log_likelihood - self._cold.log_likelihood
        is_cold_turn = ask_count % _ASKS_PER_COLD_TURN == 0
        return self._warm if lead >= _MIN_LOG_LIKELIHOOD_LEAD and not is_cold_turn else self._cold

    def _shortlist_locked(self, surrogate: Surrogate) -> Indexes:
        available = np.flatnonzero(self._can_be_asked)
        if len(available) <= _RUNNER_UP_COUNT + _NEIGHBOUR_COUNT + _SAMPLE_SIZE:
            return available
        parts = [self._runners_up[surrogate], self._random.choice(available, _SAMPLE_SIZE)]
        if self._best is not None:
            neighbours = self._neighbours.get(surrogate)
            if neighbours is None or neighbours.centre != self._best:
                nearest = surrogate.nearest(self._best, _NEIGHBOUR_COUNT)
                neighbours = self._neighbours[surrogate] = _Neighbours(self._best, nearest)
            parts.append(neighbours.indexes)
        shortlist: Indexes = np.unique(np.concatenate(parts))
        return shortlist.compress(self._can_be_asked[shortlist])
