"""`Search`: which candidate to time next."""

import math
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar, cast

import numpy as np

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.search.priors import Prior, informed, is_time
from heurcache.search.space import Space
from heurcache.search.surrogate import Indexes, Surrogate, merits, worth_fitting

_Candidate = TypeVar("_Candidate", bound=Mapping[str, Any])

# Results before a surrogate chooses: with no prior, and with one.
_COLD_OPENING, _WARM_OPENING = 6, 3
# Priors are followed for this many asks. After that they get three in four, and only while they
# make the results likelier by this much, as a log: what they miss is found by ignoring them.
_FOLLOWED, _LEAST_SUPPORT = 12, 3.0
# An ask weighs a shortlist, so its cost hardly grows with the space: the runners-up of the last
# ask, the neighbours of the best, and a fresh sample.
_RUNNERS_UP, _NEIGHBOURS, _SAMPLED = 200, 300, 500
_MOST_PENDING = 32
_MOST_STEPS = 4


class Search(Generic[_Candidate]):
    """Chooses candidates to time, and learns from their times. It times nothing itself.

    Each item of `prior` is a `Ranking` of the candidates, or their times on another device or
    problem, in their order, with `None` for unknown and `inf` for failed. Equal candidates count
    as one. The same seed, and the same calls in the same order, give the same asks.

    Threads may share it: `_lock` guards all that changes, so asks take turns.
    """

    def __init__(
        self, candidates: Iterable[_Candidate], prior: Iterable[Prior] = (), seed: int = 0
    ) -> None:
        if isinstance(seed, bool) or not isinstance(seed, (int, np.integer)) or seed < 0:
            raise InvalidInput(f"seed must be a whole number, at least 0, not {brief(seed)}")
        self._space = space = Space(candidates)
        self._random = np.random.default_rng(int(seed))
        self._warm = informed(space, prior, self._random)
        self._cold = Surrogate(space.blocks, space.lean)
        shuffled = self._random.permutation(len(space.candidates))
        self._opening = shuffled[
            np.argsort(-(self._warm or self._cold).lean[shuffled], kind="stable")
        ]
        self._runners_up = dict.fromkeys((self._cold, self._warm), self._opening[:_RUNNERS_UP])
        self._neighbours: dict[Surrogate, tuple[int, Indexes]] = {}
        self._free = space.distinct.copy()
        self._pending: dict[int, None] = {}
        self._times: dict[int, float] = {}
        self._fitted = 0
        self._best: int | None = None
        self._lock = threading.Lock()

    def ask(self) -> _Candidate | None:
        """Return a candidate not yet asked for or told, or `None` if there is none."""
        with self._lock:
            if not self._free.any():
                return None
            index = self._choose()
            self._free[index] = False
            self._pending[index] = None
            return self._candidate(index)

    def tell(self, candidate: _Candidate, time_ms: float | None) -> None:
        """Give a candidate's time, or `None` if it failed. It need not have been asked for.

        Raises `InvalidInput` for one that is not a candidate or was told before.
        """
        if time_ms is not None and not is_time(time_ms):
            raise InvalidInput(
                f"time_ms must be above zero, or None for a failure, not {brief(time_ms)}"
            )
        time = math.inf if time_ms is None else float(time_ms)
        index = self._space.index(candidate)
        if index is None:
            raise InvalidInput(f"{brief(candidate)} is not one of the candidates")
        with self._lock:
            if index in self._times:
                raise InvalidInput(f"{brief(candidate)} has been told already")
            self._times[index] = time
            self._free[index] = False
            self._pending.pop(index, None)
            if time < (math.inf if self._best is None else self._times[self._best]):
                self._best = index

    @property
    def best(self) -> _Candidate | None:
        """The fastest told so far, or `None` while none has run."""
        with self._lock:
            return None if self._best is None else self._candidate(self._best)

    def _candidate(self, index: int) -> _Candidate:
        return cast(_Candidate, self._space.candidates[index])

    def _choose(self) -> int:
        if len(self._times) < (_WARM_OPENING if self._warm else _COLD_OPENING):
            return int(self._opening[self._free[self._opening].argmax()])
        self._fit()
        surrogate = self._surrogate()
        shortlist = self._shortlist(surrogate)
        pending = np.array(list(self._pending)[-_MOST_PENDING:], np.intp)
        order = shortlist[np.argsort(-surrogate.improvement(shortlist, pending), kind="stable")]
        self._runners_up[surrogate] = order[1 : 1 + _RUNNERS_UP]
        return int(order[0])

    def _fit(self) -> None:
        if news := len(self._times) - self._fitted:
            times = np.fromiter(self._times.values(), float)
            chosen = worth_fitting(times)
            timed, merit = np.fromiter(self._times, np.intp)[chosen], merits(times[chosen])
            for surrogate in filter(None, (self._cold, self._warm)):
                surrogate.fit(timed, merit, min(news, _MOST_STEPS))
            self._fitted = len(times)

    def _surrogate(self) -> Surrogate:
        asked = len(self._times) + len(self._pending)
        if self._warm is None:
            return self._cold
        is_supported = self._warm.evidence - self._cold.evidence >= _LEAST_SUPPORT
        return self._warm if asked < _FOLLOWED or (is_supported and asked % 4) else self._cold

    def _shortlist(self, surrogate: Surrogate) -> Indexes:
        free = np.flatnonzero(self._free)
        if len(free) <= _RUNNERS_UP + _NEIGHBOURS + _SAMPLED:
            return free
        parts = [self._runners_up[surrogate], self._random.choice(free, _SAMPLED)]
        if self._best is not None:
            if self._neighbours.get(surrogate, (None,))[0] != self._best:
                self._neighbours[surrogate] = self._best, surrogate.nearest(self._best, _NEIGHBOURS)
            parts.append(self._neighbours[surrogate][1])
        listed: Indexes = np.unique(np.concatenate(parts))
        return listed.compress(self._free[listed])
