"""`Run`: one attempt by one kernel, and the clock that is held against it."""

from __future__ import annotations

import enum
from collections.abc import Callable
from queue import SimpleQueue
from threading import current_thread, get_ident
from typing import Any

from heurcache._runtime.text import brief
from heurcache.dispatch.deadlines import Deadlines
from heurcache.dispatch.kernel import Kernel
from heurcache.dispatch.workers import Signal
from heurcache.families.conv.problem import ConvProblem

# A run in the history: its thread's name, its kernel's name and its problem.
Step = tuple[str, str, ConvProblem]

_LONGEST_ERROR = 500


class State(enum.Enum):
    """QUEUED -> RUNNING -> DONE or HUNG, and either of the first two -> CUT."""

    QUEUED = enum.auto()
    RUNNING = enum.auto()
    DONE = enum.auto()  # It returned or raised.
    HUNG = enum.auto()
    CUT = enum.auto()  # By a reset, or before it began. No fault of the kernel's.


class Run:
    """The watchdog's lock guards `state`. The caller reads the rest once the run is `settled`."""

    state = State.QUEUED
    settled = False  # The state is final and, after a hang, the cleanup is over.
    started: float | None = None
    ended: float | None = None  # When the kernel returned, even if it was abandoned by then.
    hung_at = 0.0
    clock_from = 0.0  # The kernel deadline counts from here.
    worker_id = 0  # The operating system's name for the thread that runs it.
    result: Any = None
    error: BaseException | None = None
    history: tuple[Step, ...] = ()
    company: tuple[Run, ...] = ()  # What was on the device when it raised.
    cut_by: Run | None = None  # The hang whose reset cut short this run, or the one it repeats.
    supervisor: Signal | None = None

    def __init__(
        self, arch: str, kernel: Kernel, problem: ConvProblem, deadlines: Deadlines, *, asks: bool
    ) -> None:
        """With `asks`, it is a call of the kernel's `applies`."""
        self.arch = arch
        self.kernel = kernel
        self.problem = problem
        self.deadlines = deadlines
        self.asks = asks
        self.caller = get_ident()
        self.step: Step = (current_thread().name, kernel.name, problem)
        self.signal: Signal = SimpleQueue()

    def settle(self) -> None:
        self.settled = True
        self.signal.put(None)

    def overrun(self) -> str:
        """Describe its hang."""
        subject = "its applies()" if self.asks else "it"
        return f"hung: {subject} overran the kernel deadline of {self.deadlines.kernel:g} s"


# What a run does: (wait for the device's earlier work, or None; compute).
Work = tuple[Callable[[], object] | None, Callable[[], Any]]


def describe_error(error: BaseException) -> str:
    """Spell a kernel's exception on one short line."""
    try:
        text = " ".join(str(error).split())[:_LONGEST_ERROR]
    except Exception:
        text = brief(error.args)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def waited_for_a_core(run: Run) -> float:
    """Return the seconds that the run's thread has ever spent ready but not running, on Linux."""
    try:
        with open(f"/proc/self/task/{run.worker_id}/schedstat", "rb") as stream:
            return int(stream.read().split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0.0
