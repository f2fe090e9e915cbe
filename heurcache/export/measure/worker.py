"""Runs the timings in another process, which is replaced when a kernel crashes or hangs.

After an illegal memory access, a process can never use its GPU again. Nor can Python interrupt a
kernel or a compiler that hangs.
"""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from heurcache._runtime.process import ChildProcess, Setup, TaskFailed
from heurcache.errors import InvalidInput
from heurcache.export.measure.timer import Config, Timer, Timing

# This is the limit for compiling and timing one configuration, which usually takes seconds.
TIMEOUT_S = 180.0

# The worker must see the engine as it is installed, and run real kernels with the configuration
# that it is given. Each of these variables would prevent that.
_UNSET_VARIABLES = (
    *("VLLM_TUNED_CONFIG_FOLDER", "VLLM_BATCH_INVARIANT"),
    *("SGLANG_MOE_CONFIG_DIR", "SGLANG_MOE_PADDING"),
    "TRITON_INTERPRET",
)

_timer: Timer | None = None  # This is set only in the worker process.


class WorkerTimer:
    """A `Timer` that passes each call to the timer that `open_timer` makes in a worker process.

    `open_timer` must be picklable. Any method raises `InvalidInput` if no worker can be started.
    """

    def __init__(self, open_timer: Callable[[], Timer], timeout_s: float = TIMEOUT_S) -> None:
        self._setup = Setup(partial(_open, open_timer), timeout_s)
        self._environment = {
            name: value for name, value in os.environ.items() if name not in _UNSET_VARIABLES
        }
        self._child = ChildProcess(self._setup, self._environment)

    def versions(self) -> Mapping[str, str]:
        return self._start()

    def default_config(self, tokens: int) -> Config:
        self._start()
        done = self._child.run(_default_config, tokens)
        if done.error is not None:
            raise InvalidInput(f"cannot get the engine's default configuration: {done.error}")
        return dict(done.value)

    def time(self, tokens: int, config: Config) -> Timing:
        self._start()
        done = self._child.run(_time, (tokens, dict(config)))
        if done.error is None:
            timing: Timing = done.value
            return timing
        # A timer reports the harmless failures itself, so this one may have broken the process.
        self._child.close()
        self._child = ChildProcess(self._setup, self._environment)
        return Timing(failure=str(done.error))

    def close(self) -> None:
        """End the worker, whatever it is doing."""
        self._child.close()

    def _start(self) -> Mapping[str, str]:
        try:
            versions: Mapping[str, str] = self._child.start()
        except TaskFailed as error:
            raise InvalidInput(f"cannot measure: {error.__cause__ or error}") from error
        return versions


def _open(open_timer: Callable[[], Timer]) -> dict[str, str]:
    global _timer
    _timer = open_timer()
    return dict(_timer.versions())


def _default_config(tokens: int) -> dict[str, Any]:
    assert _timer is not None
    return dict(_timer.default_config(tokens))


def _time(call: tuple[int, Config]) -> Timing:
    assert _timer is not None
    return _timer.time(*call)
