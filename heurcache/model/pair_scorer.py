"""Running a model's scorer: a graph that takes a problem's encoding and a candidate's encoding.

A scorer does work for each pair, so it is given only the candidates that a ranking needs.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime import gate
from heurcache._runtime.arrays import Floats
from heurcache.onnx_graph.session import Session

Indexes = NDArray[np.intp]

# Bounds the memory of the scorer's input, however many problems and candidates there are.
_MAX_PAIRS_AT_ONCE = 4096
_FLOAT32_BYTES = 4


class PairScorer:
    """Scores pairs of a problem and a candidate. A candidate that is not needed gets zeros.

    Threads share it without a lock. `score_one` takes a set of buffers out of `_idle_buffers` and
    has it to itself until it puts it back. This relies on `list.pop` and `list.append`, which are
    atomic with or without the GIL.
    """

    def __init__(self, session: Session, max_rows: int) -> None:
        """`max_rows` is the most pairs that the graph may be given in one run."""
        self.session = session
        self._max_rows = max_rows
        self._idle_buffers: list[_PairBuffers] = []

    def score_one(self, problem: bytes, configs: Floats, needed: Indexes) -> bytes:
        """Return each output of the graph in turn, for each candidate. All are float32."""
        try:
            buffers = self._idle_buffers.pop()
        except IndexError:
            problem_width = len(problem) // _FLOAT32_BYTES
            buffers = _PairBuffers(self.session, self._max_rows, problem_width, configs.shape[1])
        results = np.zeros((len(self.session.outputs), len(configs)), np.float32)
        for start in range(0, len(needed), self._max_rows):
            chunk = needed[start : start + self._max_rows]
            for number, output in enumerate(buffers.run(problem, configs, chunk)):
                results[number][chunk] = output
        self._idle_buffers.append(buffers)
        return results.tobytes()

    def score_batch(
        self, problems: Floats, configs: Floats, needed: Iterable[Indexes] | None
    ) -> Floats:
        """Score many problems. The result is indexed by output, by problem and by candidate.

        `needed` has the candidates of each problem, or is `None` to score all of them.
        """
        is_needed = np.full((len(problems), len(configs)), needed is None)
        for row, indexes in enumerate(needed or ()):
            is_needed[row, indexes] = True
        pairs = np.flatnonzero(is_needed)
        results = np.zeros((len(self.session.outputs), *is_needed.shape), np.float32)
        for start in range(0, len(pairs), _MAX_PAIRS_AT_ONCE):
            rows, columns = np.divmod(pairs[start : start + _MAX_PAIRS_AT_ONCE], len(configs))
            outputs = self.session.run(problems[rows], configs[columns])
            for result, output in zip(results, outputs, strict=True):
                result[rows, columns] = output[:, 0]
        return results


class _Binding(NamedTuple):
    """Views of the first rows of the buffers, and the call that runs the graph on those rows."""

    problems: memoryview
    configs: Floats
    outputs: list[Floats]
    run: Callable[[], object]


class _PairBuffers:
    """Buffers for up to `max_rows` pairs, bound to the session so that nothing is converted.

    A binding has a fixed shape, so there is one for each number of pairs that has been seen. All
    of them use the first rows of the same buffers.
    """

    def __init__(
        self, session: Session, max_rows: int, problem_width: int, config_width: int
    ) -> None:
        self._session = session
        self._problems = np.zeros((max_rows, problem_width), np.float32)
        self._configs = np.zeros((max_rows, config_width), np.float32)
        self._outputs = np.zeros((len(session.outputs), max_rows, 1), np.float32)
        self._bindings: dict[int, _Binding] = {}

    def run(self, problem: bytes, configs: Floats, indexes: Indexes) -> list[Floats]:
        """Return a vector for each output of the graph. They are valid only until the next run."""
        count = len(indexes)
        binding = self._bindings.get(count) or self._bind(count)
        binding.problems[:] = problem * count
        # In its default mode, `take` would write through a temporary array.
        configs.take(indexes, axis=0, out=binding.configs, mode="clip")
        with gate.Pass():
            try:
                binding.run()
            except Exception as error:  # onnxruntime's errors share no narrower base class.
                raise self._session.failure("failed to run", error) from error
        return binding.outputs

    def _bind(self, count: int) -> _Binding:
        problems, configs = self._problems[:count], self._configs[:count]
        outputs = self._outputs[:, :count]
        named_outputs = dict(zip(self._session.outputs, outputs, strict=True))
        run = self._session.bind(problems, [configs], named_outputs)
        binding = _Binding(problems.data.cast("B"), configs, list(outputs[:, :, 0]), run)
        self._bindings[count] = binding
        return binding
