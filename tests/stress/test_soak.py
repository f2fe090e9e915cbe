import runpy
from pathlib import Path

import pytest

from heurcache.stress.report import StressOptions
from heurcache.stress.targets import choose

SOAK = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "soak.py"))


def test_warm_up_is_not_growth_but_a_leak_is():
    assert SOAK["growth"]([50] * 10 + [100] * 90) == (100, 0, 0)
    _, end, peak = SOAK["growth"](list(range(100, 200)))
    assert (end, peak) == pytest.approx((194.5 / 114.5 - 1, 199 / 114.5 - 1))


def test_a_finding_fails_the_soak(toys, capsys):
    options = StressOptions(("churn",), threads=2, cache="tests.stress.broken:LosesHits")
    assert not SOAK["soak"](options, choose([toys], (), None, own=[toys]))
    assert "findings 1" in capsys.readouterr().out
