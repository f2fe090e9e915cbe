"""One call's operands, and the numpy kind: checked going in, and the result checked coming out."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from heurcache._runtime.text import brief
from heurcache.dispatch.kernel import Kernel
from heurcache.errors import InvalidProblem
from heurcache.families.conv.problem import ConvProblem

_DTYPES = {np.float32: "fp32", np.float16: "fp16", np.int8: "int8"}


class Operands(Protocol):
    problem: ConvProblem

    @property
    def wait_for_turn(self) -> Callable[[], object] | None:
        """Waits for the device's earlier work, which is not held against the kernel."""

    def compute(self, kernel: Kernel) -> Any:
        """Run the kernel to completion, on a worker, and return its checked result."""


class Arrays:
    """Numpy operands. Raises `InvalidProblem`, naming what is wrong with them."""

    wait_for_turn = None

    def __init__(self, x: Any, w: Any, geometry: tuple[Any, Any, Any, Any]) -> None:
        dtype = _dtype_of("x", x)
        if _dtype_of("w", w) != dtype:
            raise InvalidProblem(f"x has dtype {x.dtype} but w has {w.dtype}; cast one of them")
        self.problem = ConvProblem(x.shape, w.shape, *geometry, dtype=dtype)
        self._x, self._w = x, w

    def compute(self, kernel: Kernel) -> Any:
        y = kernel.run(self.problem, _read_only(self._x), _read_only(self._w))
        if not isinstance(y, np.ndarray):
            raise TypeError(f"its result is {type(y).__name__}, not a numpy array")
        check_result_shape(y.shape, self.problem)
        wanted = self._x.dtype.type
        if y.dtype.type is not wanted and wanted is not np.int8:
            if y.dtype.kind != "f":
                raise TypeError(f"its result has dtype {y.dtype}, not {self._x.dtype}")
            return y.astype(wanted)
        # A kernel that kept the buffer could write to it in a later run, even an abandoned one.
        # What counts as a reference differs between Pythons, so compare with a fresh array's.
        fresh = np.empty(0)
        alone = sys.getrefcount(y) <= sys.getrefcount(fresh)
        if alone and isinstance(y.base, np.ndarray):
            fresh = fresh.view()
            alone = sys.getrefcount(y.base) <= sys.getrefcount(fresh.base)
        return y if alone and y.flags.writeable else y.copy()


def check_result_shape(shape: tuple[int, ...], problem: ConvProblem) -> None:
    if shape != problem.output_shape:
        raise ValueError(f"its result has shape {shape}, not {problem.output_shape}")


def _dtype_of(name: str, array: Any) -> str:
    if not isinstance(array, np.ndarray):
        raise InvalidProblem(
            f"{name} has type {type(array).__name__} ({brief(array)}), but x and w must both be "
            "numpy arrays or both torch tensors"
        )
    dtype = _DTYPES.get(array.dtype.type)
    if dtype is None:
        raise InvalidProblem(
            f"{name} has dtype {array.dtype}, not float32, float16 or int8. "
            f"Pass {name}.astype(numpy.float32)."
        )
    return dtype


def _read_only(array: Any) -> Any:
    view = array.view(np.ndarray)
    view.setflags(False)
    return view
