"""How large a network to train, and for how long."""

from collections.abc import Sequence
from typing import NamedTuple


class Plan(NamedTuple):
    """The last of `hidden` gains one unit in the file, so 127 there becomes a round 128."""

    hidden: Sequence[int]
    steps: int
    batch: int
    rate: float
    decay: float
    open_weight: float = 1.0  # Of beating the solvers that a record leaves out.


def plan_for(records: int, *, from_start: bool) -> Plan:
    return Plan((128, 128, 127), steps=1500, batch=256, rate=5e-3, decay=0.3)
