"""`Kernel`: one way to compute a convolution."""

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
    """A named implementation. Its functions run on the dispatcher's threads, several at once.

    `run(problem, x, w)` returns a new array of `problem.output_shape`. `x` and `w` are read-only
    views of the caller's numpy arrays, with any strides, or else the caller's torch tensors. For
    tensors it runs under the caller's device, stream, autocast and grad mode, and need only launch
    its work: the dispatcher waits for the stream.

    `applies(problem)` says whether `run` can compute the problem; without it, `run` takes all.
    The answer is remembered, so it must depend on the problem alone.

    `cancel()` is called, from another thread, once a run has been abandoned. A hook that requires
    an argument is given that run's problem.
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
            if not callable(value) and (value is not None or field == "run"):
                raise InvalidInput(f"kernel {name}: {field} must be a function, not {brief(value)}")


def call_cancel(hook: Callable[..., object], problem: ConvProblem) -> None:
    """Call a cancel hook, with `problem` only if it cannot do without an argument."""
    try:
        inspect.signature(hook).bind()
    except TypeError:
        hook(problem)
        return
    except ValueError:  # Some built-in functions have no signature.
        pass
    hook()
