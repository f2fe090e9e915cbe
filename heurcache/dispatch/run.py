"""`Run` is one attempt by one kernel, and `Deadlines` are the time limits that apply to it."""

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

# The lowest speeds that the default deadlines allow for, in multiply-adds per second. A healthy
# core or GPU is hundreds of times faster.
_MIN_CPU_SPEED = 5e7
_MIN_GPU_SPEED = 5e9

# A run in the history: the name of its caller's thread, the name of its kernel, and its problem.
HistoryEntry = tuple[str, str, ConvProblem]
HISTORY_LENGTH = 64  # This covers more than one forward pass of ResNet-50.

_MAX_ERROR_LENGTH = 500
# Longer deadlines count as infinite, since an integer that large may not fit in a float.
_MAX_FINITE_S = 1e300


@dataclass(frozen=True)
class Deadlines:
    """Time limits in seconds. Each must be above zero, and `math.inf` means no limit.

    A run that takes longer than `kernel` is abandoned. The kernel's cancel hook and the device's
    reset must then finish within `cleanup` between them. `call` limits the whole call. The default
    deadlines grow for very large problems; any others are used as they are.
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
            object.__setattr__(self, name, float(value) if value < _MAX_FINITE_S else math.inf)
        time_to_recover = self.kernel + self.cleanup
        if time_to_recover > self.call and not math.isclose(time_to_recover, self.call):
            raise InvalidInput(
                f"deadlines: kernel + cleanup ({self.kernel:g} + {self.cleanup:g} s) exceeds call "
                f"({self.call:g} s), so no call could outlive a hang. Raise call or lower the "
                "others."
            )


DEFAULT_DEADLINES = Deadlines()


def scale_deadlines(deadlines: Deadlines, problem: ConvProblem, *, on_gpu: bool) -> Deadlines:
    """Return `deadlines`, scaled up if they are the defaults and a healthy kernel may need more."""
    multiply_adds = math.prod(problem.output_shape) * math.prod(problem.weight_shape[1:])
    min_speed = _MIN_GPU_SPEED if on_gpu else _MIN_CPU_SPEED
    scale = multiply_adds / min_speed / DEFAULT_DEADLINES.kernel
    if scale <= 1 or deadlines != DEFAULT_DEADLINES:
        return deadlines
    return Deadlines(deadlines.kernel * scale, deadlines.cleanup, deadlines.call * scale)


class State(enum.Enum):
    """The state of a run.

    A run goes from QUEUED to RUNNING, and then to DONE or HUNG. From QUEUED or RUNNING it can also
    go to ABORTED. A QUEUED run goes straight to DONE if the device's earlier work fails.
    """

    QUEUED = enum.auto()
    RUNNING = enum.auto()
    DONE = enum.auto()  # The kernel returned or raised.
    HUNG = enum.auto()
    ABORTED = enum.auto()  # A reset ended the run, or it never began. The kernel is not at fault.


class Run:
    """One attempt to run a kernel, or to call its `applies`.

    The watchdog's lock guards changes to `state`, and to the fields that change with it. The caller
    reads the outcome once `finished` is true. Times are readings of `perf_counter`.
    """

    state = State.QUEUED
    finished = False  # True once the state is final and, after a hang, the cleanup is over.
    started: float | None = None
    ended: float | None = None  # When the kernel returned, even if it was abandoned by then.
    hung_at = 0.0
    deadline_start = 0.0  # The kernel deadline counts from here.
    worker_id = 0  # The operating system's id of the thread that runs the kernel.
    result: Any = None
    error: BaseException | None = None
    # The watchdog's history list, and the length that it had when this run began.
    history_snapshot: tuple[Sequence[HistoryEntry], int] = ((), 0)
    # The other runs that were on the device when the kernel raised.
    concurrent_runs: tuple[Run, ...] = ()
    # The hung run whose reset aborted this run, or aborted the attempt that this run repeats.
    aborted_by: Run | None = None
    supervisor: Signal | None = None  # Wakes the run's supervisor, if it has one.

    def __init__(
        self,
        arch: str,
        kernel: Kernel,
        problem: ConvProblem,
        deadlines: Deadlines,
        *,
        is_applies_check: bool,
    ) -> None:
        self.arch = arch
        self.kernel = kernel
        self.problem = problem
        self.deadlines = deadlines
        self.is_applies_check = is_applies_check
        self.caller = get_ident()
        self.history_entry: HistoryEntry = (current_thread().name, kernel.name, problem)
        self.signal: Signal = SimpleQueue()

    @property
    def history(self) -> Sequence[HistoryEntry]:
        """The runs that began just before this one, oldest first."""
        entries, count = self.history_snapshot
        return entries[:count][-HISTORY_LENGTH:]

    def finish(self) -> None:
        """Mark the run as finished, and wake its caller."""
        self.finished = True
        self.signal.put(None)

    def describe_hang(self) -> str:
        """Return the reason to give for a run that has hung."""
        subject = "its applies()" if self.is_applies_check else "it"
        return f"hung: {subject} overran the kernel deadline of {self.deadlines.kernel:g} s"


# What a run does. The first function, if there is one, waits for the device's earlier work. The
# second computes the result.
Work = tuple[Callable[[], object] | None, Callable[[], Any]]


def describe_error(error: BaseException) -> str:
    """Describe an exception from a kernel or hook in one short line."""
    try:
        text = " ".join(str(error).split())[:_MAX_ERROR_LENGTH]
    except Exception:
        text = brief(error.args)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def run_queue_wait_s(run: Run) -> float:
    """Return the total time that the run's thread has spent waiting for a free core.

    Only Linux reports this. Elsewhere the result is 0.
    """
    try:
        with open(f"/proc/self/task/{run.worker_id}/schedstat", "rb") as stream:
            return int(stream.read().split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0.0
