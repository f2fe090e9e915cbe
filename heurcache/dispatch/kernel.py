"""`Kernel`: one implementation of convolution, and how its optional functions are called."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.conv.problem import ConvProblem

MAX_NAME_LENGTH = 1000


@dataclass(frozen=True)
class Kernel:
    """A named implementation of convolution.

    Its functions run on the dispatcher's threads, and several calls may run at once.

    `run(problem, x, w)` returns a new array of `problem.output_shape`. `x` and `w` are either
    read-only views of the caller's numpy arrays, with any strides, or the caller's torch tensors.
    For tensors, `run` is called under the caller's device, stream, autocast and inference mode. It
    only needs to launch its work, because the dispatcher waits for the stream.

    `applies(problem)` says whether `run` can compute the problem. A kernel without it accepts every
    problem. The answer is remembered, so it must depend on the problem alone.

    `cancel()` is called from another thread once a run has been abandoned. If it requires an
    argument, it is given that run's problem.
    """

    name: str
    run: Callable[[ConvProblem, Any, Any], Any]
    applies: Callable[[ConvProblem], object] | None = None
    cancel: Callable[..., object] | None = None

    def __post_init__(self) -> None:
        name = self.name
        if not (isinstance(name, str) and name.strip() and len(name) <= MAX_NAME_LENGTH):
            raise InvalidInput(
                f"a kernel's name is text of 1 to {MAX_NAME_LENGTH} characters, not {brief(name)}"
            )
        for field in ("run", "applies", "cancel"):
            value = getattr(self, field)
            is_omitted = value is None and field != "run"
            if not (callable(value) or is_omitted):
                raise InvalidInput(f"kernel {name}: {field} must be a function, not {brief(value)}")


def check_applies(kernel: Kernel, problem: ConvProblem) -> bool:
    """Return whether the kernel says that it can compute `problem`."""
    return kernel.applies is None or bool(kernel.applies(problem))


def call_cancel(hook: Callable[..., object], problem: ConvProblem) -> None:
    """Call a cancel hook. It is given `problem` only if it requires an argument."""
    try:
        inspect.signature(hook).bind()
    except TypeError:
        hook(problem)
        return
    except ValueError:  # Some built-in functions have no signature.
        pass
    hook()
