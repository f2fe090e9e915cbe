"""How much slower than the best candidate a ranking's first pick is expected to be.

A *loss* here is the log of the pick's time divided by the best time. A model's file records what
its held-out picks lost at each margin, and this module adds what those picks cannot tell.
"""

import math
from typing import NamedTuple

import numpy as np

from heurcache.model.metadata import Metadata
from heurcache.model.versions import learnt_versions
from heurcache.ranking.order import FinalOrder

# Beyond this margin, the extra loss of an unfamiliar ranking stops shrinking.
_MAX_MARGIN = 20.0


class _ExtraLoss(NamedTuple):
    """A loss that is `at_zero` at a margin of 0, and falls by a factor of e for each `scale`."""

    at_zero: float
    scale: float

    def at(self, margin: float) -> float:
        return self.at_zero * math.exp(-min(max(margin, 0), _MAX_MARGIN) / self.scale)


# tools/bench/calibration.py fitted these by training a model on AMD's October 2024 database for
# the MI300X, and testing it on the November database.
_OUTSIDE_DOMAIN = _ExtraLoss(at_zero=0.25, scale=12)
_UNKNOWN_RIVAL = _ExtraLoss(at_zero=0.5, scale=3)
_OUTSIDE_DOMAIN_AND_UNKNOWN_RIVAL = _ExtraLoss(at_zero=1.4, scale=6)

# What the winners of one version of MIOpen lose in another, by the same benchmark. This hardly
# depends on the margin. From 3.5.0 to 3.5.2 it was up to 2%, and a larger update cost about 10%.
_OTHER_PATCH_LOSS = math.log(1.02)
_OTHER_RELEASE_LOSS = math.log(1.10)


def first_pick_margin(final_order: FinalOrder) -> float:
    """Return the first pick's lead in score over all its rivals together; `inf` if it has none."""
    first, *others = final_order.order
    scores = final_order.values
    rival_scores = [scores[index] for index in others if index not in final_order.reasons]
    if not rival_scores:
        return math.inf
    return float(scores[first] - np.logaddexp.reduce(rival_scores))


def held_out_loss(metadata: Metadata, margin: float, region: int | None) -> float:
    """Return what held-out picks lost at this margin, in this region of the model's domain."""
    calibration = metadata.doubt
    assert calibration is not None
    loss = float(np.interp(margin, calibration.margins, calibration.losses))
    # The last regions of the domain were learnt from another device, and picks lose more there.
    if region and region >= len(metadata.domain) - calibration.lent_regions:
        loss += calibration.lent_loss
    return loss


def unfamiliar_loss(margin: float, *, outside_domain: bool, has_unknown_rival: bool) -> float:
    """Return the extra loss of a ranking that is unlike those that were held out."""
    if outside_domain and has_unknown_rival:
        return _OUTSIDE_DOMAIN_AND_UNKNOWN_RIVAL.at(margin)
    if outside_domain:
        return _OUTSIDE_DOMAIN.at(margin)
    if has_unknown_rival:
        return _UNKNOWN_RIVAL.at(margin)
    return 0.0


def other_version_loss(metadata: Metadata, version: tuple[int, ...] | None) -> float:
    """Return the extra loss under a version of MIOpen that the model did not learn from.

    It is 0 if either that version or the model's own are unknown.
    """
    if version is None:
        return 0.0
    learnt = learnt_versions(metadata)
    if not learnt or version in learnt:
        return 0.0
    is_same_release = any(known[:2] == version[:2] for known in learnt)
    return _OTHER_PATCH_LOSS if is_same_release else _OTHER_RELEASE_LOSS
