"""Running one ONNX graph under onnxruntime, safely from any thread.

Every call into onnxruntime passes the fork gate, so that no fork catches one of its locks held.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from threading import get_ident

import numpy as np
import onnxruntime

from heurcache._runtime import gate
from heurcache._runtime.arrays import Floats
from heurcache.errors import ModelCorrupt
from heurcache.onnx_graph.shapes import ROWS_AT_ONCE

BoundRun = Callable[[], object]

_LOG_ONLY_FATAL_ERRORS = 4
_MAX_MESSAGE_CHARACTERS = 400
_FLOAT32_BYTES = 4
# In onnxruntime 1.18 to 1.21, this optimiser makes a graph invalid if it slices one matrix
# several times.
_FAULTY_OPTIMISERS = frozenset(["GatherSliceToSplitFusion"])


class Session:
    """A vetted graph whose inputs and outputs are float32 matrices with one row for each item.

    Any failure is raised as `ModelCorrupt`, with a message that starts with `name`.
    """

    def __init__(self, graph: bytes, name: str, *, optimise: bool = True) -> None:
        self._name = name
        with gate.Pass():
            options = onnxruntime.SessionOptions()
            # A session with a thread pool crashes in a forked child.
            options.intra_op_num_threads = options.inter_op_num_threads = 1
            # An arena would keep the memory of the largest batch for as long as the model lives.
            options.enable_cpu_mem_arena = False
            # With a memory pattern, a run allocates once, and not once for each node.
            options.enable_mem_pattern = True
            options.log_severity_level = _LOG_ONLY_FATAL_ERRORS
            if not optimise:
                level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
                options.graph_optimization_level = level
            # Without this, onnxruntime could read bytes that we vetted as ONNX in its own format,
            # which we do not vet.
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
                self.inputs: list[str] = [info.name for info in self._session.get_inputs()]
                self.outputs: list[str] = [info.name for info in self._session.get_outputs()]
            except Exception as error:  # onnxruntime's errors share no narrower base class.
                raise self.failure("cannot be loaded", error) from error

    def run(self, *matrices: Floats, outputs: list[str] | None = None) -> list[Floats]:
        """Run the graph on whole matrices, and return the named outputs (or all) as new arrays.

        The graph's cost was bounded for `ROWS_AT_ONCE` rows, so more rows are run in chunks.
        """
        feed = dict(zip(self.inputs, matrices, strict=True))
        output_names = outputs or self.outputs
        row_count = len(matrices[0])
        with gate.Pass():
            try:
                if row_count <= ROWS_AT_ONCE:
                    results: list[Floats] = self._session.run(output_names, feed)
                    return results
                chunk_results = []
                for start in range(0, row_count, ROWS_AT_ONCE):
                    stop = start + ROWS_AT_ONCE
                    chunk = {name: matrix[start:stop] for name, matrix in feed.items()}
                    chunk_results.append(self._session.run(output_names, chunk))
                return [np.concatenate(output) for output in zip(*chunk_results, strict=True)]
            except Exception as error:
                raise self.failure("failed to run", error) from error

    def bind(self, row: Floats, fixed: Sequence[Floats], outputs: Mapping[str, Floats]) -> BoundRun:
        """Return a call that runs the graph on `row` and `fixed`, and writes into `outputs`.

        The call holds only the addresses of these arrays, so the caller must keep them alive.
        """
        with gate.Pass():
            session, binding = self._session, self._session.io_binding()
            for name, array in zip(self.inputs, (row, *fixed), strict=True):
                binding.bind_input(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
            for name, array in outputs.items():
                binding.bind_output(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
            options = onnxruntime.RunOptions()
            options.log_severity_level = _LOG_ONLY_FATAL_ERRORS
        # The public wrapper's checks for GPU graph capture take longer than our whole network,
        # so we call the objects inside it where they exist.
        if hasattr(session, "_sess") and hasattr(binding, "_iobinding"):
            session, binding = session._sess, binding._iobinding  # noqa: SLF001
        return partial(session.run_with_iobinding, binding, options)

    def failure(self, what: str, error: Exception) -> ModelCorrupt:
        """Return an error of one line that names this graph and quotes onnxruntime's error."""
        cause = " ".join(str(error).split())[:_MAX_MESSAGE_CHARACTERS]
        return ModelCorrupt(f"{self._name} {what}: {cause}")


class RowRunner:
    """Runs a graph on one row at a time, through bound buffers, so that nothing is converted.

    The row is the graph's first input, and `fixed` are its further inputs. Each of the named
    `outputs` has the given `shape`.

    Threads share a runner without a lock. A caller takes a set of buffers out of `_idle_buffers`,
    and has it to itself until it puts it back. This relies on `list.pop` and `list.append`, which
    are atomic with or without the GIL.
    """

    def __init__(
        self,
        session: Session,
        outputs: Sequence[str],
        shape: tuple[int, int],
        fixed: Sequence[Floats] = (),
    ) -> None:
        self._session = session
        self._outputs = outputs
        self._shape = shape
        self._fixed = [np.ascontiguousarray(matrix, np.float32) for matrix in fixed]
        self._idle_buffers: list[_BoundBuffers] = []

    def run(self, row: bytes) -> bytes:
        """Return the outputs for a row, one after another. The row and the outputs are float32."""
        try:
            buffers = self._idle_buffers.pop()
        except IndexError:
            buffers = self._bind_new_buffers(len(row) // _FLOAT32_BYTES)
        buffers.input[:] = row
        # This does what `with gate.Pass()` does. It is written out because every pick comes here.
        try:
            gate.running[buffers] = get_ident()
            if gate.closed:
                gate.wait_until_open(buffers)
            buffers.run()
        except Exception as error:
            raise self._session.failure("failed to run", error) from error
        finally:
            gate.running.pop(buffers, None)
        values = buffers.output.tobytes()
        self._idle_buffers.append(buffers)
        return values

    def _bind_new_buffers(self, width: int) -> "_BoundBuffers":
        row = np.zeros((1, width), np.float32)
        values = np.zeros((len(self._outputs), *self._shape), np.float32)
        run = self._session.bind(row, self._fixed, dict(zip(self._outputs, values, strict=True)))
        return _BoundBuffers(row.data.cast("B"), values.data.cast("B"), run)


class _BoundBuffers:
    """An input buffer, an output buffer, and the call that runs the graph from one to the other."""

    __slots__ = ("input", "output", "run")

    def __init__(self, row: memoryview, values: memoryview, run: BoundRun) -> None:
        self.input = row
        self.output = values
        self.run = run
