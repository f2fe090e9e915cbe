"""One ONNX graph under onnxruntime, safe to run from any thread."""

from functools import partial
from threading import get_ident

import numpy as np
import onnxruntime

from heurcache._runtime import gate
from heurcache.errors import ModelCorrupt
from heurcache.model.cost import ROWS_AT_ONCE
from heurcache.model.graph import Floats

_FATAL_ONLY = 4
# In onnxruntime 1.18 to 1.21, it turns several slices of one matrix into a graph that is invalid.
_FAULTY_OPTIMISERS = frozenset(["GatherSliceToSplitFusion"])


class Session:
    """A vetted graph whose inputs and outputs are float32 matrices with one row an item.

    `name` starts every error message. A caller of `run_one` takes a lane out of `_lanes` and has
    it to itself until it puts it back; `list.pop` and `append` are atomic with or without the GIL.
    """

    def __init__(self, graph: bytes, name: str, *, optimise: bool = True) -> None:
        self._name = name
        self._lanes: list[_Lane] = []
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
                raise self._failure("cannot be loaded", error) from error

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
                raise self._failure("failed to run", error) from error

    def run_one(self, row: bytes, width: int) -> bytes:
        """Return the last output, of `width` values, for one row. Both are float32 bytes."""
        try:
            lane = self._lanes.pop()
        except IndexError:
            lane = _Lane(self, len(row) // 4, width)
        lane.input[:] = row
        try:  # `gate.Pass`, written out: this is the hottest path there is.
            gate.running[lane] = get_ident()
            if gate.closed:
                gate.wait_until_open(lane)
            lane.run()
        except Exception as error:
            raise self._failure("failed to run", error) from error
        finally:
            gate.running.pop(lane, None)
        values = lane.output.tobytes()
        self._lanes.append(lane)
        return values

    def _failure(self, what: str, error: Exception) -> ModelCorrupt:
        return ModelCorrupt(f"{self._name} {what}: {' '.join(str(error).split())[:400]}")


class _Lane:
    """Buffers bound to a session, so that a run converts and allocates nothing."""

    __slots__ = ("_binding", "input", "output", "run")

    def __init__(self, owner: Session, in_width: int, out_width: int) -> None:
        row, values = np.zeros((1, in_width), np.float32), np.zeros((1, out_width), np.float32)
        self.input, self.output = row.data.cast("B"), values.data.cast("B")
        session = owner._session  # noqa: SLF001
        with gate.Pass():
            self._binding = binding = session.io_binding()
            binding.bind_input(owner.inputs[0], "cpu", 0, np.float32, row.shape, row.ctypes.data)
            output = owner.outputs[-1]
            binding.bind_output(output, "cpu", 0, np.float32, values.shape, values.ctypes.data)
            options = onnxruntime.RunOptions()
            options.log_severity_level = _FATAL_ONLY
        # The public wrapper's checks for GPU graph capture take longer than our whole network.
        if hasattr(session, "_sess") and hasattr(binding, "_iobinding"):
            session, binding = session._sess, binding._iobinding  # noqa: SLF001
        self.run = partial(session.run_with_iobinding, binding, options)
