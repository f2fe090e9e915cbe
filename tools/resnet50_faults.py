"""A simulated device that hangs, to show the dispatcher's recovery on a real network."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from heurcache import ConvProblem
from heurcache.dispatch import Kernel
from tools.resnet50_networks import Array, recent_layers

# A hung kernel waits for this event, which the tool never sets.
NEVER = threading.Event()


class FaultyDevice:
    """Makes one kernel hang for ever whenever a thread has run the layers of `sequence` in order.

    That kernel, the `culprit`, is the first one that runs the last layer of the sequence. It never
    hangs on that layer alone. While it hangs, every other run stalls until `reset`, and then fails.
    `_lock` guards all the fields that change, and is never held during a wait.
    """

    def __init__(self, sequence: Sequence[str]) -> None:
        self._sequence = tuple(sequence)
        self._lock = threading.Lock()
        # While the device is stuck, this is the event that the next reset will set.
        self._next_reset: threading.Event | None = None
        self.culprit: str | None = None
        self.resets = self.stalled_runs = 0

    def wrap(self, kernel: Kernel) -> Kernel:
        """Return the same kernel, running on this device."""
        return replace(kernel, run=partial(self._run, kernel))

    def reset(self) -> None:
        with self._lock:
            self.resets += 1
            if self._next_reset is not None:
                self._next_reset.set()
            self._next_reset = None

    def _run(self, kernel: Kernel, problem: ConvProblem, x: Array, w: Array) -> Any:
        ends_sequence = recent_layers.get()[-len(self._sequence) :] == self._sequence
        hangs = False
        with self._lock:
            next_reset = self._next_reset
            if next_reset is not None:
                self.stalled_runs += 1
            elif ends_sequence and self.culprit in (None, kernel.name):
                hangs = True
                self.culprit, self._next_reset = kernel.name, threading.Event()
        if hangs:
            NEVER.wait()
        if next_reset is not None:
            next_reset.wait()
            raise RuntimeError("the device was reset")
        return kernel.run(problem, x, w)
