"""What local and remote pools have in common."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from heurcache.errors import HeurcacheError


class TaskFailed(HeurcacheError):
    """`kind` is `error` (it raised), `timeout`, `crash` (its process died) or `lost` (machines)."""

    def __init__(self, message: str, kind: str = "error") -> None:
        super().__init__(message)
        self.kind = kind


class Setup(NamedTuple):
    """`prepare` runs once in each new process. `timeout` bounds each item, in seconds."""

    prepare: Callable[[], Any] | None = None
    timeout: float | None = None


class Done(NamedTuple):
    """One item's value or error. `machine` is what `Setup.prepare` returned where it ran."""

    item: Any
    value: Any
    error: TaskFailed | None = None
    machine: Any = None


class Pool(Protocol):
    def survey(self) -> list[Any]:
        """Return what `Setup.prepare` gives on each machine."""

    def run(
        self, function: Callable[[Any], Any], batches: Sequence[Sequence[Any]]
    ) -> Iterator[Done]:
        """Yield one `Done` for each item. A batch's items run in order, on one machine."""

    def close(self) -> None:
        """End the processes, whatever they are doing."""
