"""Running a model's scorer: a graph that takes a problem's encoding and a candidate's encoding.

A scorer does work for each pair, so it is given only the candidates that a ranking needs.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime import gate
from heurcache._runtime.arrays import Floats
from heurcache.onnx_graph.cost import ROWS_AT_ONCE
from heurcache.onnx_graph.session import Session

Indexes = NDArray[np.intp]

# Bounds the memory of the scorer's input, however many problems and candidates there are.
_MAX_PAIRS_AT_ONCE = 4096


class PairScorer:
    """Scores pairs of a problem and a candidate. A candidate that is not needed gets zeros.

    Threads share it without a lock. `score_one` takes a set of buffers out of `_idle_buffers` and
    has it to itself until it puts it back. This relies on `list.pop` and `list.append`, which are
    atomic with or without the GIL.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self._idle_buffers: list[_PairBuffers] = []

    def score_one(self, problem: Floats, configs: Floats, needed: Indexes) -> Floats:
        """Score one problem's encoding. The result is indexed by output and by candidate."""
        try:
            buffers = self._idle_buffers.pop()
        except IndexError:
            buffers = _PairBuffers(self.session, len(problem), configs.shape[1])
        results = np.zeros((len(self.session.outputs), len(configs)), np.float32)
        for start in range(0, len(needed), ROWS_AT_ONCE):
            chunk = needed[start : start + ROWS_AT_ONCE]
            for result, output in zip(results, buffers.run(problem, configs, chunk), strict=True):
                result[chunk] = output
        self._idle_buffers.append(buffers)
        return results

    def score_batch(
        self, problems: Floats, configs: Floats, needed: Sequence[Indexes] | None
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


class _PairBuffers:
    """Buffers for up to `ROWS_AT_ONCE` pairs, bound to the session so that nothing is converted.

    A binding has a fixed shape, so there is one for each number of pairs that has been seen. All
    of them use the first rows of the same buffers.
    """

    def __init__(self, session: Session, problem_width: int, config_width: int) -> None:
        self._session = session
        self._problems = np.zeros((ROWS_AT_ONCE, problem_width), np.float32)
        self._configs = np.zeros((ROWS_AT_ONCE, config_width), np.float32)
        self._outputs = np.zeros((len(session.outputs), ROWS_AT_ONCE, 1), np.float32)
        self._bound_runs: dict[int, Callable[[], object]] = {}

    def run(self, problem: Floats, configs: Floats, indexes: Indexes) -> Floats:
        """Return a row for each output of the graph. It is valid only until the next run."""
        count = len(indexes)
        self._problems[:count] = problem
        # In its default mode, `take` would write through a temporary array.
        configs.take(indexes, axis=0, out=self._configs[:count], mode="clip")
        bound_run = self._bound_runs.get(count) or self._bind(count)
        with gate.Pass():
            try:
                bound_run()
            except Exception as error:  # onnxruntime's errors share no narrower base class.
                raise self._session.failure("failed to run", error) from error
        return self._outputs[:, :count, 0]

    def _bind(self, count: int) -> Callable[[], object]:
        outputs = dict(zip(self._session.outputs, self._outputs[:, :count], strict=True))
        bound_run = self._session.bind(self._problems[:count], [self._configs[:count]], outputs)
        self._bound_runs[count] = bound_run
        return bound_run
