import pytest

from heurcache.stress.report import StressOptions
from heurcache.stress.targets import choose
from tests import toy
from tools.check import soak


def test_warm_up_is_not_growth_but_a_leak_is():
    assert soak.growth([50] * 10 + [100] * 90) == (100, 0, 0)
    _, end, peak = soak.growth(list(range(100, 200)))
    assert (end, peak) == pytest.approx((194.5 / 114.5 - 1, 199 / 114.5 - 1))


def test_a_finding_fails_the_soak(tmp_path, capsys):
    toy.write(tmp_path)
    options = StressOptions(("churn",), threads=2, cache="tests.stress.broken:LosesHits")
    assert not soak.soak(options, choose([tmp_path], (), None, own=[tmp_path]))
    assert "findings 1" in capsys.readouterr().out
