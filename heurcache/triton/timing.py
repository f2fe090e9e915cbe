"""Makes one of Triton's own autotuners time configurations that are chosen one at a time.

Triton's autotuner does the timing, so its hooks, its handling of failures, its log and its listener
all behave as usual. Two of its public hooks steer it. Its pruning hook returns a list whose items
are chosen as they are read, and its `do_bench` hook observes each time.
"""

import math
import re
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

from heurcache.errors import HeurcacheError
from heurcache.triton.launch import median_ms

_LASTING_ERRORS = ("OutOfResources", "CompileTimeAssertionFailure")
# Triton raises one error whenever ptxas fails, whether the code is at fault or the disk is full.
_LASTING_PTXAS_MESSAGE = re.compile(
    r"insufficient registers|register allocation failed|uses too much|not supported on \.target",
    re.IGNORECASE,
)


class Failure(Enum):
    LASTING = "the configuration does not fit the kernel or the device"
    TEMPORARY = "the compiler failed, and may not fail next time"
    UNEXPLAINED = "do_bench returned no time"


class Outcome(NamedTuple):
    time_ms: float  # It is inf for a failure.
    failure: Failure | None = None


# Yields a configuration with its time if that is already known, and is sent the outcome.
Steps = Generator[tuple[Any, float | None], Outcome, None]


class SteeredTimings:
    """Stands for the list of configurations to time, and supplies the `do_bench` to time them."""

    def __init__(self, steps: Steps, do_bench: Callable[..., Any]) -> None:
        self._steps = steps
        self._do_bench = do_bench
        self._known_time_ms: float | None = None
        self._outcome: Outcome | None = None

    def __len__(self) -> int:
        return 2  # Triton uses the length only to see whether there is a choice.

    def __iter__(self) -> Iterator[Any]:
        step = next(self._steps, None)
        while step is not None:
            config, self._known_time_ms = step
            self._outcome = None
            yield config
            try:
                step = self._steps.send(self._last_outcome())
            except StopIteration:
                return

    def bench(self, call: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
        """Time the configuration that was read last, unless its time is already known."""
        if self._known_time_ms is not None:
            self._outcome = Outcome(self._known_time_ms)
            return [self._known_time_ms] * len(quantiles)
        try:
            timing = self._do_bench(call, quantiles=quantiles)
        except Exception as error:  # Triton decides which errors end the launch.
            self._outcome = Outcome(math.inf, _classify(error))
            raise
        time_ms = median_ms(timing)
        self._outcome = Outcome(time_ms, Failure.UNEXPLAINED if time_ms == math.inf else None)
        if isinstance(timing, Sequence) and time_ms < math.inf:
            return [time_ms, *timing[1:]]
        return [time_ms] * len(quantiles)

    def _last_outcome(self) -> Outcome:
        if self._outcome is None:
            raise HeurcacheError(
                "this Triton lists its configurations before it times any, so a search cannot "
                "guide it. Use triton.autotune with heurcache.triton.prune."
            )
        return self._outcome


class SteeredCache(dict[Hashable, Any]):
    """An autotuner's `cache` that stores the search's winner in place of the autotuner's own.

    The two differ when ranks have timed a key together, and go by the times that were stored first.
    """

    def __init__(self, winner: Callable[[], Any]) -> None:
        self._winner = winner

    def __setitem__(self, key: Hashable, _: Any) -> None:
        super().__setitem__(key, self._winner())


def _classify(error: Exception) -> Failure:
    is_lasting_type = any(base.__name__ in _LASTING_ERRORS for base in type(error).__mro__)
    if is_lasting_type or _LASTING_PTXAS_MESSAGE.search(str(error)):
        return Failure.LASTING
    return Failure.TEMPORARY
