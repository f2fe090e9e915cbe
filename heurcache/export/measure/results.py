"""All that has been measured at one token count."""

import math
import statistics
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from heurcache.export.measure.timer import Config, Timing


@dataclass
class Trial:
    """The timings of one configuration."""

    config: Config
    times_ms: list[float] = field(default_factory=list)
    failure: str | None = None
    is_wrong: bool = False

    @property
    def time_ms(self) -> float:
        """The median time, or `inf` if the configuration has failed."""
        return math.inf if self.failure is not None else statistics.median(self.times_ms)

    def add(self, timing: Timing) -> None:
        """Take in a timing. A later success undoes a failure, but never a wrong output."""
        if self.is_wrong:
            return
        self.failure, self.is_wrong = timing.failure, timing.is_wrong
        if timing.time_ms is not None:
            self.times_ms.append(timing.time_ms)


class Trials:
    """The configurations that were tried at one token count, in the order in which they were."""

    def __init__(self, key_of: Callable[[Config], Hashable]) -> None:
        self._key_of = key_of
        self.by_key: dict[Hashable, Trial] = {}

    def __len__(self) -> int:
        return len(self.by_key)

    def find(self, config: Config) -> Trial | None:
        """Return the trial of this configuration, however its row is written."""
        return self.by_key.get(self._key_of(config))

    def add(self, config: Config, timing: Timing) -> Trial:
        """Take in a timing, and return the trial that it belongs to."""
        trial = self.by_key.setdefault(self._key_of(config), Trial(config))
        trial.add(timing)
        return trial

    def fastest_first(self) -> list[Trial]:
        """Return the trials that have not failed. Of equally fast ones, the earlier comes first."""
        working = [trial for trial in self.by_key.values() if trial.failure is None]
        return sorted(working, key=lambda trial: trial.time_ms)
