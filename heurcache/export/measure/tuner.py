"""Decides which configuration to time next, and at which token count.

Every token count first tries the row that an export would write for it. After that they take
turns, so that the time is shared evenly whenever it runs out. A turn starts with what has won at
the neighbouring token counts. Triton has compiled those kernels already, so they are cheap. The
rest of the turn goes to a `Search`, whose priors are the model's ranking and the neighbours' times.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

from heurcache.export.measure.candidates import Candidates
from heurcache.export.measure.log import Entry, TimingLog
from heurcache.export.measure.results import Trial, Trials
from heurcache.export.measure.timer import Config, Timer
from heurcache.search import Search
from heurcache.search.priors import Prior

# One lucky timing must not decide a row. Whatever leads, and whatever it is compared with, is
# therefore timed this often, and its median counts.
REPEATS = 3
_CONFIGS_PER_TURN = 3


class Tuner:
    """Measures one layer at several token counts, and writes each timing to the log."""

    def __init__(
        self, token_counts: Sequence[int], candidates: Candidates, timer: Timer, log: TimingLog
    ) -> None:
        self._candidates = candidates
        self._timer = timer
        self._log = log
        self._index_by_key = {
            candidates.key(config): index for index, config in enumerate(candidates.configs)
        }
        self.trials = {tokens: Trials(candidates.key) for tokens in token_counts}
        for tokens, config, timing in log.earlier:
            if tokens in self.trials:
                self.trials[tokens].add(config, timing)

    def time_baseline(self, tokens: int, config: Config) -> Trial:
        """Time a configuration that others are compared with, unless the log has done so.

        If it failed to run before, it is tried again, since so much depends on it.
        """
        trial = self.trials[tokens].find(config)
        if trial is None or (trial.failure is not None and not trial.is_wrong):
            trial = self._time(tokens, config)
        while trial.failure is None and len(trial.times_ms) < REPEATS:
            self._time(tokens, config)
        return trial

    def time_rival(self, tokens: int, row: Config | None) -> Trial | None:
        """Time a row that is in use today as a baseline, unless an erratum forbids it."""
        if not row or self._candidates.is_forbidden(tokens, row):
            return None
        return self.time_baseline(tokens, row)

    def search(self, first_tries: Mapping[int, Config | None], is_over: Callable[[], bool]) -> None:
        """Search at the token counts of `first_tries`, until `is_over` or nothing is left."""
        for tokens, row in first_tries.items():
            if row and self._is_worth_trying(tokens, row) and not is_over():
                self._try(tokens, row)
        unfinished = list(first_tries)
        while unfinished and not is_over():
            tokens = min(unfinished, key=lambda tokens: len(self.trials[tokens]))
            count_before = len(self.trials[tokens])
            for config in islice(self._proposals(tokens), _CONFIGS_PER_TURN):
                self._try(tokens, config)
                if is_over():
                    return
            if len(self.trials[tokens]) == count_before:
                unfinished.remove(tokens)

    def confirmed_winner(self, tokens: int) -> Trial | None:
        """Return the fastest trial that errata allow, after timing it `REPEATS` times."""
        while (leader := self._leader(tokens)) and len(leader.times_ms) < REPEATS:
            self._time(tokens, leader.config)
        return leader

    def _leader(self, tokens: int) -> Trial | None:
        for trial in self.trials[tokens].fastest_first():
            if not self._candidates.is_forbidden(tokens, trial.config):
                return trial
        return None

    def _is_worth_trying(self, tokens: int, row: Config) -> bool:
        is_new = self.trials[tokens].find(row) is None
        return is_new and not self._candidates.is_forbidden(tokens, row)

    def _try(self, tokens: int, config: Config) -> None:
        self._time(tokens, config)
        self.confirmed_winner(tokens)

    def _time(self, tokens: int, config: Config) -> Trial:
        timing = self._timer.time(tokens, config)
        if not timing.is_temporary:
            self._log.add(Entry(tokens, config, timing))
        return self.trials[tokens].add(config, timing)

    def _proposals(self, tokens: int) -> Iterator[Config]:
        """Yield untried rows. Each must have been timed before the next is taken."""
        candidates, trials = self._candidates, self.trials[tokens]
        neighbours = self._neighbours(tokens)
        for leader in filter(None, map(self._leader, neighbours)):
            # A neighbour's default or shipped row may suit only that neighbour's kernel.
            is_candidate = candidates.key(leader.config) in self._index_by_key
            if is_candidate and self._is_worth_trying(tokens, leader.config):
                yield leader.config

        # A search cannot take in new priors, so each turn makes its own.
        priors: list[Prior] = [candidates.ranking(tokens), *map(self._times_of, neighbours)]
        search = Search(candidates.configs, priors, seed=len(trials))
        for config, time_ms in zip(candidates.configs, self._times_of(tokens), strict=True):
            if time_ms is not None:
                search.tell(config, time_ms)
        while (asked := search.ask()) is not None:
            yield candidates.as_row(asked)
            search.tell(asked, trials.by_key[candidates.key(asked)].time_ms)

    def _neighbours(self, tokens: int) -> list[int]:
        """Return the next smaller and the next larger token count, where there are such."""
        smaller = sorted(count for count in self.trials if count < tokens)
        larger = sorted(count for count in self.trials if count > tokens)
        return smaller[-1:] + larger[:1]

    def _times_of(self, tokens: int) -> list[float | None]:
        """Return each candidate's time at a token count, with `None` for those not tried."""
        times_ms: list[float | None] = [None] * len(self._candidates.configs)
        for key, trial in self.trials[tokens].by_key.items():
            if (index := self._index_by_key.get(key)) is not None:
                times_ms[index] = trial.time_ms
        return times_ms
