"""`Run`: one attempt by one kernel, and the `Deadlines` that are held against it."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from queue import SimpleQueue
from threading import current_thread, get_ident
from typing import Any

from heurcache._runtime.text import brief
from heurcache.dispatch.kernel import Kernel
from heurcache.dispatch.workers import Signal
from heurcache.errors import InvalidInput
from heurcache.families.conv.problem import ConvProblem

# Multiply-adds a second, hundreds of times below what a healthy core or GPU does.
_SLOWEST_CPU = 5e7
_SLOWEST_GPU = 5e9

# A run in the history: its thread's name, its kernel's name and its problem.
Step = tuple[str, str, ConvProblem]
HISTORY = 64  # More than one pass of ResNet-50.

_LONGEST_ERROR = 500


@dataclass(frozen=True)
class Deadlines:
    """Seconds, each above zero; `math.inf` is no limit.

    A run that takes longer than `kernel` is abandoned. Its cancel hook and the device's reset share
    `cleanup`. `call` bounds everything. The defaults, and only they, grow with the problem.
    """

    kernel: float = 60.0
    cleanup: float = 10.0
    call: float = 300.0

    def __post_init__(self) -> None:
        for name in ("kernel", "cleanup", "call"):
            value = getattr(self, name)
            if isinstance(value, bool) or not (isinstance(value, Real) and value > 0):  # type: ignore[operator]
                raise InvalidInput(
                    f"the {name} deadline must be a number of seconds above 0, not {brief(value)}"
                )
            object.__setattr__(self, name, float(value) if value < 1e300 else math.inf)
        chain = self.kernel + self.cleanup
        if chain > self.call and not math.isclose(chain, self.call):
            raise InvalidInput(
                f"deadlines: kernel + cleanup ({self.kernel:g} + {self.cleanup:g} s) exceeds call "
                f"({self.call:g} s), so no call could outlive a hang. Raise call or lower the "
                "others."
            )


DEFAULTS = Deadlines()


def fitted(deadlines: Deadlines, problem: ConvProblem, *, on_gpu: bool) -> Deadlines:
    """Return `deadlines`; the defaults are stretched if a healthy kernel might need longer."""
    work = math.prod(problem.output_shape) * math.prod(problem.weight_shape[1:])
    stretch = work / (_SLOWEST_GPU if on_gpu else _SLOWEST_CPU) / DEFAULTS.kernel
    if stretch <= 1 or deadlines != DEFAULTS:
        return deadlines
    return Deadlines(deadlines.kernel * stretch, deadlines.cleanup, deadlines.call * stretch)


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
    earlier: tuple[Sequence[Step], int] = ((), 0)  # A list, and its length when this run began.
    alongside: tuple[Run, ...] = ()  # What was on the device when it raised.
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

    @property
    def history(self) -> Sequence[Step]:
        """The runs that began just before it."""
        steps, count = self.earlier
        return steps[:count][-HISTORY:]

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
