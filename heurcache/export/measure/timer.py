"""What the tuner needs of a GPU. The tests and the benchmark provide it with replayed times."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

# A row of an engine's file.
Config = Mapping[str, Any]


class Timing(NamedTuple):
    """The result of timing one configuration once. It has either a time or a failure."""

    time_ms: float | None = None
    failure: str | None = None
    # Whether the failure is that its output differed from that of the engine's default.
    is_wrong: bool = False
    # Whether the failure is that the GPU was full, which says nothing about the configuration.
    is_temporary: bool = False


class Timer(Protocol):
    """Runs one layer with the installed engine."""

    def versions(self) -> Mapping[str, str]:
        """Name the GPU, and the versions of all the software on which the times depend."""

    def default_config(self, tokens: int) -> Config:
        """Return the configuration that the engine uses if it has no tuned file."""

    def time(self, tokens: int, config: Config) -> Timing:
        """Check a configuration's output against the default's, and time it if they match."""
