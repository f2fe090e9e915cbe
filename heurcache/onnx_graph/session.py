"""One ONNX graph under onnxruntime, safe to run from any thread."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from threading import get_ident

import numpy as np
import onnxruntime

from heurcache._runtime import gate
from heurcache._runtime.arrays import Floats
from heurcache.errors import ModelCorrupt
from heurcache.onnx_graph.cost import ROWS_AT_ONCE

Run = Callable[[], object]

_FATAL_ONLY = 4
# In onnxruntime 1.18 to 1.21, it turns several slices of one matrix into a graph that is invalid.
_FAULTY_OPTIMISERS = frozenset(["GatherSliceToSplitFusion"])


class Session:
    """A vetted graph whose inputs and outputs are float32 matrices with one row an item.

    `name` starts every error message.
    """

    def __init__(self, graph: bytes, name: str, *, optimise: bool = True) -> None:
        self._name = name
        with gate.Pass():
            options = onnxruntime.SessionOptions()
            # A session with a thread pool crashes in a forked child.
            options.intra_op_num_threads = options.inter_op_num_threads = 1
            # An arena would keep the memory of the largest batch for as long as the model lives.
            options.enable_cpu_mem_arena = options.enable_mem_pattern = False
            options.log_severity_level = _FATAL_ONLY
            if not optimise:
                level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
                options.graph_optimization_level = level
            # Else bytes that pass as ONNX could be taken for onnxruntime's own, unvetted format.
            options.add_session_config_entry("session.load_model_format", "ONNX")
            try:
                self._session = onnxruntime.InferenceSession(
                    graph,
                    options,
                    providers=["CPUExecutionProvider"],
                    enable_fallback=0,
                    read_config_from_model=False,
                    disabled_optimizers=_FAULTY_OPTIMISERS,
                )
                self.inputs: list[str] = [one.name for one in self._session.get_inputs()]
                self.outputs: list[str] = [one.name for one in self._session.get_outputs()]
            except Exception as error:  # onnxruntime's errors share no narrower base.
                raise self.failure("cannot be loaded", error) from error

    def run(self, *matrices: Floats, outputs: list[str] | None = None) -> list[Floats]:
        """Run the graph on whole matrices and return fresh ones."""
        feed, names = dict(zip(self.inputs, matrices, strict=True)), outputs or self.outputs
        with gate.Pass():
            try:
                if len(matrices[0]) <= ROWS_AT_ONCE:
                    results: list[Floats] = self._session.run(names, feed)
                    return results
                parts = [
                    self._session.run(
                        names, {name: rows[at : at + ROWS_AT_ONCE] for name, rows in feed.items()}
                    )
                    for at in range(0, len(matrices[0]), ROWS_AT_ONCE)
                ]
                return [np.concatenate(output) for output in zip(*parts, strict=True)]
            except Exception as error:
                raise self.failure("failed to run", error) from error

    def bind(self, row: Floats, fixed: Sequence[Floats], outputs: Mapping[str, Floats]) -> Run:
        """Return a call that runs the graph from these very arrays into those. Keep them alive."""
        with gate.Pass():
            session, binding = self._session, self._session.io_binding()
            for name, one in zip(self.inputs, (row, *fixed), strict=True):
                binding.bind_input(name, "cpu", 0, np.float32, one.shape, one.ctypes.data)
            for name, one in outputs.items():
                binding.bind_output(name, "cpu", 0, np.float32, one.shape, one.ctypes.data)
            options = onnxruntime.RunOptions()
            options.log_severity_level = _FATAL_ONLY
        # The public wrapper's checks for GPU graph capture take longer than our whole network.
        if hasattr(session, "_sess") and hasattr(binding, "_iobinding"):
            session, binding = session._sess, binding._iobinding  # noqa: SLF001
        return partial(session.run_with_iobinding, binding, options)

    def failure(self, what: str, error: Exception) -> ModelCorrupt:
        return ModelCorrupt(f"{self._name} {what}: {' '.join(str(error).split())[:400]}")


class RowRunner:
    """Runs a graph on one row at a time, between bound buffers, so that nothing is converted.

    The graph's further inputs are `fixed`. Each of its `outputs` has that `shape`. A caller takes a
    lane out of `_lanes` and has it to itself until it puts it back; `list.pop` and `append` are
    atomic with or without the GIL.
    """

    def __init__(
        self,
        session: Session,
        outputs: Sequence[str],
        shape: tuple[int, int],
        fixed: Sequence[Floats] = (),
    ) -> None:
        self._session, self._outputs, self._shape = session, outputs, shape
        self._fixed = [np.ascontiguousarray(one, np.float32) for one in fixed]
        self._lanes: list[_Lane] = []

    def run(self, row: bytes) -> bytes:
        """Return the outputs, one after another. Both are float32."""
        try:
            lane = self._lanes.pop()
        except IndexError:
            lane = self._new_lane(len(row) // 4)
        lane.input[:] = row
        try:  # `gate.Pass`, written out: this is the hottest path there is.
            gate.running[lane] = get_ident()
            if gate.closed:
                gate.wait_until_open(lane)
            lane.run()
        except Exception as error:
            raise self._session.failure("failed to run", error) from error
        finally:
            gate.running.pop(lane, None)
        values = lane.output.tobytes()
        self._lanes.append(lane)
        return values

    def _new_lane(self, width: int) -> "_Lane":
        row = np.zeros((1, width), np.float32)
        values = np.zeros((len(self._outputs), *self._shape), np.float32)
        run = self._session.bind(row, self._fixed, dict(zip(self._outputs, values, strict=True)))
        return _Lane(row.data.cast("B"), values.data.cast("B"), run)


class _Lane:
    __slots__ = ("input", "output", "run")

    def __init__(self, row: memoryview, values: memoryview, run: Run) -> None:
        self.input, self.output, self.run = row, values, run
