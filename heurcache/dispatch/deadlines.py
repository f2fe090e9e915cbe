"""`Deadlines`: how long a kernel, the cleanup after it, and a whole call may take."""

import math
import threading
import time
from dataclasses import dataclass
from numbers import Real

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.conv.problem import ConvProblem

# Multiply-adds a second, hundreds of times below what a healthy core or GPU does.
_SLOWEST_CPU = 5e7
_SLOWEST_GPU = 5e9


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


def time_until(moment: float) -> float:
    """Return the seconds left until a `time.perf_counter` reading, as a timeout that locks take."""
    return min(max(moment - time.perf_counter(), 0.0), threading.TIMEOUT_MAX / 2)
