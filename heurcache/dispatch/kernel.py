"""`Kernel`: one way to compute a convolution, with the checks on what goes in and comes out."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from sys import getrefcount
from typing import Any, Protocol

import numpy as np

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.conv.problem import ConvProblem

MAX_NAME_LENGTH = 1000
# Every kernel would fail to allocate a larger result, and be blamed for the caller's mistake.
MAX_RESULT_VALUES = 2**36
_MOST_PROBLEMS = 4096

Shape = tuple[int, ...]
Geometry = tuple[Any, Any, Any, Any]  # Stride, padding, dilation and groups, as given.

_DTYPES = {np.float32: "fp32", np.float16: "fp16", np.int8: "int8"}


@dataclass(frozen=True)
class Kernel:
    """A named implementation. Its functions run on the dispatcher's threads, several at once.

    `run(problem, x, w)` returns a new array of `problem.output_shape`. `x` and `w` are read-only
    views of the caller's numpy arrays, with any strides, or else the caller's torch tensors. For
    tensors it runs under the caller's device, stream, autocast and inference mode, and need only
    launch its work: the dispatcher waits for the stream.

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


def ask(kernel: Kernel, problem: ConvProblem) -> bool:
    """Call the kernel's `applies`."""
    return kernel.applies is None or bool(kernel.applies(problem))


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


class Operands(Protocol):
    """One call's `x` and `w`: numpy's `Arrays`, or torch's `Tensors`."""

    problem: ConvProblem

    @property
    def wait_for_turn(self) -> Callable[[], object] | None:
        """Waits for the device's earlier work, which is not held against the kernel."""

    def compute(self, kernel: Kernel) -> Any:
        """Run the kernel to completion, on a worker, and return its checked result."""


def _references_to_a_new_view() -> tuple[int, int]:
    y = np.empty(0).view()
    return getrefcount(y), getrefcount(y.base)


_ALONE, _BASE_ALONE = _references_to_a_new_view()  # They differ between Pythons.


class Arrays:
    """Numpy operands. Raises `InvalidProblem`, naming what is wrong with them."""

    wait_for_turn = None

    def __init__(self, x: Any, w: Any, bias: Any, geometry: Geometry) -> None:
        dtype = _DTYPES.get(x.dtype.type) if type(x) is type(w) is np.ndarray else None
        if dtype is None or w.dtype is not x.dtype or bias is not None:
            dtype = _common_dtype(x, w, bias)
        self.problem, self._shape = problem_of(x.shape, w.shape, geometry, dtype, "NCHW")
        if bias is not None and (bias.shape != w.shape[:1] or dtype == "int8"):
            raise bad_bias(bias, w)
        self._x, self._w = x, w

    def compute(self, kernel: Kernel) -> Any:
        x, w = self._x.view(np.ndarray), self._w.view(np.ndarray)
        x.setflags(False)
        w.setflags(False)
        y = kernel.run(self.problem, x, w)
        if not isinstance(y, np.ndarray):
            raise TypeError(f"its result is {type(y).__name__}, not a numpy array")
        if y.shape != self._shape:
            raise wrong_shape(y.shape, self.problem)
        wanted = self._x.dtype.type
        if y.dtype.type is not wanted and wanted is not np.int8:
            if y.dtype.kind != "f":
                raise TypeError(f"its result has dtype {y.dtype}, not {self._x.dtype}")
            return y.astype(wanted)
        # A kernel that kept the buffer could write to it in a later run, even an abandoned one.
        alone = getrefcount(y) <= _ALONE and (
            not isinstance(y.base, np.ndarray) or getrefcount(y.base) <= _BASE_ALONE
        )
        return y if alone and y.flags.writeable else y.copy()


def problem_of(
    x: Shape, w: Shape, geometry: Geometry, dtype: str, layout: str
) -> tuple[ConvProblem, Shape]:
    """Return the problem of these shapes and its result's shape, or raise `InvalidProblem`."""
    try:
        return _described(x, w, *geometry, dtype, layout)
    except TypeError:  # A list or an array cannot be a key.
        return _described.__wrapped__(x, w, *geometry, dtype, layout)


@lru_cache(_MOST_PROBLEMS, typed=True)
def _described(x: Shape, w: Shape, *rest: Any) -> tuple[ConvProblem, Shape]:
    *geometry, dtype, layout = rest
    problem = ConvProblem(x, w, *geometry, dtype=dtype, layout=layout)
    if math.prod(problem.output_shape) > MAX_RESULT_VALUES:
        raise InvalidProblem(
            f"the result, of shape {problem.output_shape}, would have more than "
            f"{MAX_RESULT_VALUES:,} values; check the padding, or split the batch"
        )
    return problem, problem.output_shape


def bad_bias(bias: Any, w: Any) -> InvalidProblem:
    return InvalidProblem(
        f"bias must be {w.shape[0]} floating-point values, one for each filter, but has shape "
        f"{tuple(bias.shape)} and dtype {bias.dtype}"
    )


def wrong_shape(shape: Shape, problem: ConvProblem) -> ValueError:
    return ValueError(f"its result has shape {tuple(shape)}, not {problem.output_shape}")


def _common_dtype(x: Any, w: Any, bias: Any) -> str:
    dtype = _dtype_of("x", x)
    for name, other in [("w", w)] if bias is None else [("w", w), ("bias", bias)]:
        if _dtype_of(name, other) != dtype:
            raise InvalidProblem(
                f"x has dtype {x.dtype} but {name} has {other.dtype}; cast one of them"
            )
    return dtype


def _dtype_of(name: str, array: Any) -> str:
    if not isinstance(array, np.ndarray):
        raise InvalidProblem(
            f"{name} has type {type(array).__name__} ({brief(array)}), but the operands must all "
            "be numpy arrays or all torch tensors"
        )
    if type(array) is not np.ndarray and np.ma.is_masked(array):
        raise InvalidProblem(f"{name} has masked values, which no kernel can skip; fill them")
    dtype = _DTYPES.get(array.dtype.type)
    if dtype is None:
        raise InvalidProblem(
            f"{name} has dtype {array.dtype}, not float32, float16 or int8. "
            f"Pass {name}.astype(numpy.float32)."
        )
    return dtype
