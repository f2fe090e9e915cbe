"""How large a network to train, for how long, and towards what."""

from collections.abc import Sequence
from typing import NamedTuple

_LARGE = 20_000  # Records.


class SolverSettings(NamedTuple):
    """The last of `hidden` gains one unit in the file, so 95 there becomes a round 96."""

    hidden: Sequence[int]
    gemm_features: bool
    steps: int
    batch: int
    rate: float = 5e-3
    decay: float = 0.3
    # The weights of the losses: naming the winner among the listed solvers and among all that are
    # offered, the expected speed of the latter pick, and the error in log time.
    listed_weight: float = 0.0
    offered_weight: float = 2.0
    speed_weight: float = 0.0
    time_weight: float = 12.0
    # Where sources disagree, answer as the first would, and treat the rest as another device's.
    favour_first: bool = False
    # How often another device's records are drawn, for each of this one's; and whether they widen
    # the domain, which takes problems that both devices measured.
    related_share: float = 0.5
    borrow_domain: bool = False
    # Score apart where no candidates are passed. It suits a database that lists only the best of
    # each algorithm, where being listed says much about a solver.
    offer_apart: bool = False


def settings_for(records: int, *, from_start: bool) -> SolverSettings:
    """A run has two fits on a large database and six on a small one, in a few minutes or one."""
    if records >= _LARGE:
        return SolverSettings(
            (256, 256, 127),
            gemm_features=True,
            steps=6000,
            batch=512,
            rate=8e-3,
            decay=0.2,
            listed_weight=1.0,
            offered_weight=1.4,
            speed_weight=3.0,
        )
    small = SolverSettings(
        (128, 96, 95), gemm_features=False, steps=min(2500, 800 + records // 3), batch=256
    )
    return small._replace(rate=2e-3, decay=0.1) if from_start else small
