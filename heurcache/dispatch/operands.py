"""The operands of one convolution, with the checks on what goes into a kernel and comes out.

This module handles numpy arrays. `tensors.py` does the same for torch tensors.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from sys import getrefcount
from typing import Any, Protocol

import numpy as np

from heurcache._runtime.text import brief
from heurcache.dispatch.kernel import Kernel
from heurcache.errors import HeurcacheError, InvalidProblem
from heurcache.families.conv.problem import ConvProblem

# A larger result is the caller's mistake. Without this limit, every kernel would fail to allocate
# it and be blamed for that.
MAX_RESULT_VALUES = 2**36
_MAX_PROBLEMS = 4096

Shape = tuple[int, ...]
# The stride, padding, dilation and groups, as the caller gave them.
Geometry = tuple[Any, Any, Any, Any]

_DTYPES = {np.float32: "fp32", np.float16: "fp16", np.int8: "int8"}


class InputChanged(HeurcacheError):
    """A kernel wrote to its input, so no other kernel can be tried on it."""


class Operands(Protocol):
    """One call's `x` and `w`. `Arrays` implements this for numpy, and `Tensors` for torch."""

    problem: ConvProblem

    @property
    def wait_for_earlier_work(self) -> Callable[[], object] | None:
        """A function that waits for the device's earlier work, or None if there can be none.

        That wait does not count against the kernel's deadline.
        """

    def compute(self, kernel: Kernel) -> Any:
        """Run the kernel to completion and return its checked result. A worker calls this."""


def _references_to_a_new_view() -> tuple[int, int]:
    y = np.empty(0).view()
    return getrefcount(y), getrefcount(y.base)


# The reference counts of an array, and of its base, that only one local variable refers to. They
# are measured because they differ between versions of Python.
_UNSHARED_REFERENCES, _UNSHARED_BASE_REFERENCES = _references_to_a_new_view()


class Arrays:
    """Numpy operands. The constructor raises `InvalidProblem` if they do not fit together."""

    wait_for_earlier_work = None

    def __init__(self, x: Any, w: Any, bias: Any, geometry: Geometry) -> None:
        # The common case, two plain arrays of one dtype and no bias, skips the full checks.
        dtype = _DTYPES.get(x.dtype.type) if type(x) is type(w) is np.ndarray else None
        if dtype is None or w.dtype is not x.dtype or bias is not None:
            dtype = _common_dtype(x, w, bias)
        self.problem, self._shape = problem_of(x.shape, w.shape, geometry, dtype, "NCHW")
        if bias is not None and (bias.shape != w.shape[:1] or dtype == "int8"):
            raise bad_bias_error(bias, w)
        self._x, self._w = x, w

    def compute(self, kernel: Kernel) -> Any:
        x, w = self._x.view(np.ndarray), self._w.view(np.ndarray)
        x.setflags(False)  # This is `write=False`; passing it by keyword is slower.
        w.setflags(False)
        y = kernel.run(self.problem, x, w)
        if not isinstance(y, np.ndarray):
            raise TypeError(f"its result is {type(y).__name__}, not a numpy array")
        if y.shape != self._shape:
            raise wrong_shape_error(y.shape, self.problem)
        wanted = self._x.dtype.type
        # An int8 kernel chooses the dtype of its own result.
        if y.dtype.type is not wanted and wanted is not np.int8:
            if y.dtype.kind != "f":
                raise TypeError(f"its result has dtype {y.dtype}, not {self._x.dtype}")
            return y.astype(wanted)
        # If the kernel still holds the result's buffer, a later run could write to it, even a run
        # that has been abandoned. The caller then gets a copy.
        is_unshared = getrefcount(y) <= _UNSHARED_REFERENCES and (
            not isinstance(y.base, np.ndarray) or getrefcount(y.base) <= _UNSHARED_BASE_REFERENCES
        )
        return y if is_unshared and y.flags.writeable else y.copy()


def problem_of(
    x: Shape, w: Shape, geometry: Geometry, dtype: str, layout: str
) -> tuple[ConvProblem, Shape]:
    """Return the problem that these shapes describe, and the shape of its result.

    Raises `InvalidProblem` if they describe no valid convolution.
    """
    try:
        return _cached_problem(x, w, *geometry, dtype, layout)
    except TypeError:  # The geometry holds a list or an array, which cannot be cached.
        return _cached_problem.__wrapped__(x, w, *geometry, dtype, layout)


@lru_cache(_MAX_PROBLEMS, typed=True)
def _cached_problem(x: Shape, w: Shape, *rest: Any) -> tuple[ConvProblem, Shape]:
    *geometry, dtype, layout = rest
    problem = ConvProblem(x, w, *geometry, dtype=dtype, layout=layout)
    if math.prod(problem.output_shape) > MAX_RESULT_VALUES:
        raise InvalidProblem(
            f"the result, of shape {problem.output_shape}, would have more than "
            f"{MAX_RESULT_VALUES:,} values; check the padding, or split the batch"
        )
    return problem, problem.output_shape


def bad_bias_error(bias: Any, w: Any) -> InvalidProblem:
    return InvalidProblem(
        f"bias must be {w.shape[0]} floating-point values, one for each filter, but has shape "
        f"{tuple(bias.shape)} and dtype {bias.dtype}"
    )


def wrong_shape_error(shape: Shape, problem: ConvProblem) -> ValueError:
    return ValueError(f"its result has shape {tuple(shape)}, not {problem.output_shape}")


def _common_dtype(x: Any, w: Any, bias: Any) -> str:
    """Return the name of the dtype that all the operands have, or raise `InvalidProblem`."""
    dtype = _dtype_of("x", x)
    others = {"w": w}
    if bias is not None:
        others["bias"] = bias
    for name, other in others.items():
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
