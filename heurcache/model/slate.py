"""Which candidates a ranking shows, and which of them are marked down."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heurcache.model.metadata import Candidate

# Taken off the score of a candidate that the caller passed though its own name rules the problem
# out. Far beyond the spread of any model's scores, so it follows every candidate that fits.
MISFIT_PENALTY = 1000.0

# Up to this many scores, Python's `max` beats numpy's `argmax`, and does not drop the GIL.
_MOST_UNPACKED = 96


class Slate:
    """Shared between rankings and never changed. Indexes are into `candidates`.

    A candidate's score is the model's plus its offset. Those not `shown` have an offset of -inf,
    so that one argmax serves problems with different slates.
    """

    __slots__ = (
        "candidates",
        "offset_bytes",
        "offsets",
        "reasons",
        "shown",
        "shown_names",
        "unpack",
    )

    def __init__(
        self,
        candidates: Sequence[Candidate],
        shown: Sequence[int],
        *,
        misfits: Mapping[int, str],
        ruled_out: Mapping[int, str],
    ) -> None:
        self.candidates = candidates
        self.shown = np.array(shown, np.intp)
        self.reasons = {**misfits, **ruled_out}
        offsets = np.full(len(candidates), -np.inf, np.float32)
        offsets[self.shown] = 0
        self.shown_names: list[Candidate] = []
        self.unpack: Any = None  # Reads just the shown scores out of a row of values.
        if self.reasons:
            offsets[list(misfits)] = -MISFIT_PENALTY
            offsets[list(ruled_out)] = -np.inf
        elif len(shown) <= _MOST_UNPACKED:
            self.shown_names = [candidates[i] for i in shown]
            gaps = (now - before - 1 for before, now in zip((-1, *shown), shown, strict=False))
            self.unpack = struct.Struct("".join(f"{4 * gap}xf" for gap in gaps)).unpack_from
        self.offset_bytes = offsets.tobytes()  # Bytes join far faster than arrays stack.
        self.offsets = np.frombuffer(self.offset_bytes, np.float32)
