import math

import pytest

from heurcache.evaluation.judging import Outcome
from heurcache.training.calibration import calibrate


def picks(margin, loss, count=40):
    return [Outcome(None, "a", "b", 2, slowdown=math.expm1(loss), margin=margin)] * count


def test_bins_are_merged_until_a_wider_margin_loses_less():
    calibration = calibrate(picks(1.0, 0.5) + picks(2.0, 0.1) + picks(3.0, 0.3))
    assert calibration.margins == [1.0, 2.5]
    assert calibration.losses == pytest.approx([0.5, 0.2])


def test_too_few_picks_give_no_calibration():
    assert calibrate(picks(1.0, 0.5, count=39)) is None
