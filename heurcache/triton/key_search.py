"""`KeySearch`: decides which configurations to time for one key, and stores the results."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from heurcache.errors import HeurcacheError, ModelNotFound
from heurcache.ranking.ranking import Ranking, unencodable_reasons
from heurcache.search import Search
from heurcache.search.priors import Prior
from heurcache.triton.guidance import Guidance, describe_unencodable
from heurcache.triton.history import ConfigKey, History, Times
from heurcache.triton.launch import Arguments, Row, WarnOnce, log, parameters_of
from heurcache.triton.timing import Failure, Outcome, Steps
from heurcache.triton.turns import thread_turns

_NEAREST_KEY_COUNT = 3


class KeySearch:
    """The search for the fastest of `configs` on one problem. It belongs to one thread."""

    def __init__(
        self,
        configs: Sequence[Any],
        arguments: Arguments,
        problem: Row,
        *,
        budget: int,
        history: History,
        guidance: Guidance,
        warn: WarnOnce,
    ) -> None:
        self._arguments = arguments
        self._problem = problem
        self._budget = budget
        self._history = history
        self._guidance = guidance
        self._warn = warn
        # Configurations that have the same parameters count as one.
        self._configs: dict[ConfigKey, Any] = {}
        for config in configs:
            self._configs.setdefault(history.config_key(parameters_of(config)), config)
        self._candidates = {key: parameters_of(config) for key, config in self._configs.items()}
        self._times: Times = {}
        self._unstored: list[tuple[Any, Outcome]] = []

    def steps(self, on_timing: Callable[[Any, float], None]) -> Steps:
        """Yield the configurations that were timed before, and then those that are to be timed."""
        self._load_stored_times()
        if self._is_finished():
            yield from self._replay()
            return
        with self._history.turn(self._problem):
            self._load_stored_times()  # Another process may have done the work meanwhile.
            yield from self._replay()
            if self._is_finished():
                return
            search = self._start_search()
            while not self._is_finished() and (candidate := search.ask()) is not None:
                key = self._history.config_key(candidate)
                outcome = yield self._configs[key], None
                thread_turns.note_timing()
                self._store(key, outcome)
                search.tell(candidate, self._times[key])
                on_timing(self._configs[key], outcome.time_ms)

    def winner(self) -> Any:
        """Return the fastest configuration so far, or `None` if none has run."""
        if not self._has_success():
            return None
        return self._configs[min(self._times, key=self._times.__getitem__)]

    def shortlist(self) -> list[Any]:
        """Time nothing, and return the stored winner or else the `budget` most promising."""
        self._load_stored_times()
        if self._is_finished():
            return [self.winner()]
        search = self._start_search()
        shortlist = [self.winner()] if self._has_success() else []
        while len(shortlist) < self._budget and (candidate := search.ask()) is not None:
            shortlist.append(self._configs[self._history.config_key(candidate)])
        return shortlist

    def _load_stored_times(self) -> None:
        stored = self._history.times(self._problem)
        self._times = {key: stored[key] for key in self._configs if key in stored}
        if not self._has_success():
            self._times = {}  # Failures alone leave nothing to launch, so they are tried again.

    def _replay(self) -> Steps:
        for key, time_ms in self._times.items():
            yield self._configs[key], time_ms

    def _has_success(self) -> bool:
        return any(time_ms < math.inf for time_ms in self._times.values())

    def _is_finished(self) -> bool:
        if len(self._times) == len(self._configs):
            return True
        return len(self._times) >= self._budget and self._has_success()

    def _store(self, key: ConfigKey, outcome: Outcome) -> None:
        """Note an outcome, and write it to the history unless the machine may be at fault."""
        self._times[key] = outcome.time_ms
        if outcome.failure is Failure.TEMPORARY:
            self._warn(
                "compiler", "the compiler failed on a configuration, which a later run may retry"
            )
            return
        # Failures are held back until a success shows that the machine works.
        self._unstored.append((self._configs[key], outcome))
        if not self._has_success():
            return
        for config, held in self._unstored:
            is_lasting = held.failure is Failure.LASTING
            self._history.add(self._problem, config, held.time_ms, is_lasting=is_lasting)
        self._unstored.clear()
        # If several ranks are timing this key together, all go by the time that was stored first.
        # Their searches then stay in step, and they launch the same winner.
        if outcome.failure is None:
            self._times[key] = self._history.times(self._problem).get(key, outcome.time_ms)

    def _start_search(self) -> Search[Row]:
        ranking = self._ranking()
        priors: list[Prior] = [] if ranking is None else [ranking]
        for times in self._history.nearest_times(self._problem, _NEAREST_KEY_COUNT):
            priors.append([times.get(key) for key in self._candidates])
        seed = zlib.crc32(repr(self._problem).encode())
        search = Search(self._candidates.values(), priors, seed)
        for key, time_ms in self._times.items():
            search.tell(self._candidates[key], time_ms)
        return search

    def _ranking(self) -> Ranking | None:
        """Return the ranking of the kernel's model, or `None` if there is no usable model."""
        candidates = list(self._candidates.values())
        try:
            ranking = self._guidance.rank(self._arguments, candidates)
        except ModelNotFound as error:
            log.info("%s: searching without a model: %s", self._guidance.solver, error)
            return None
        except HeurcacheError as error:
            self._warn(type(error), f"searching without its model: {error}")
            return None
        if unencodable := unencodable_reasons(ranking):
            reason = describe_unencodable(unencodable, candidates)
            self._warn("unencodable", f"its model is no guide: {reason}")
        return ranking
