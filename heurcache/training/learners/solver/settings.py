"""The hyperparameters of a solver model. A manifest can override each one by its name."""

from collections.abc import Sequence
from typing import NamedTuple

_LARGE_DATABASE_RECORDS = 20_000


class SolverSettings(NamedTuple):
    """The size of the network, the length of its training, and the weights in its loss."""

    # The widths of the hidden layers. The last one gains a constant unit in the model's file, so a
    # width of 95 here becomes a round 96 there.
    hidden: Sequence[int]
    # Whether the features also describe the GEMM that the convolution amounts to.
    gemm_features: bool
    steps: int
    batch: int
    rate: float = 5e-3  # AdamW's peak learning rate.
    decay: float = 0.3  # AdamW's weight decay.

    # The weight of naming the winner among the solvers that the record lists.
    listed_weight: float = 0.0
    # The weight of naming the winner among all the solvers that the model would offer.
    offered_weight: float = 2.0
    # The weight of the expected speed of the pick among all the offered solvers.
    speed_weight: float = 0.0
    # The weight of the error in the predicted log time.
    time_weight: float = 12.0

    # Where the device's own datasets disagree, answer as the first one would, and treat the others
    # as if they came from another device.
    favour_first: bool = False
    # How many records of other devices are drawn for each record of this device.
    related_share: float = 0.5
    # Whether the other devices' records widen the model's domain. This takes effect only if enough
    # problems were measured on both devices to compare them.
    borrow_domain: bool = False
    # Whether to learn a second score, for rankings in which the caller gives no candidates. This
    # suits a database that lists only the best solver of each algorithm, because there the mere
    # fact that a solver is listed says much about it.
    offer_apart: bool = False


def settings_for(records: int, *, from_start: bool) -> SolverSettings:
    """Return the default settings for this many records, with or without a model to start from.

    A large database is fitted twice, which takes a few minutes in all. A small one is fitted six
    times, once for each fold and once on everything, which takes about a minute.
    """
    if records >= _LARGE_DATABASE_RECORDS:
        return SolverSettings(
            hidden=(256, 256, 127),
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
        hidden=(128, 96, 95), gemm_features=False, steps=min(2500, 800 + records // 3), batch=256
    )
    return small._replace(rate=2e-3, decay=0.1) if from_start else small
