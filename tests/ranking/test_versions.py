import pytest

from heurcache import ModelCache
from heurcache.cache.view import CacheView
from heurcache.families.conv import ConvFamily
from heurcache.families.conv.solvers.versions import Build
from heurcache.model.metadata import LossCurve
from tests import fixed, toy


@pytest.mark.parametrize(
    ("learnt", "served", "expected"),
    [
        (["3.3.0", "3.5.2"], (3, 5, 2), 0),
        (["3.3.0", "3.5.2"], (3, 5, 1), 0.02),
        (["3.3.0", "3.5.2"], (3, 4, 0), 0.1),
        (["3.3.0", "3.5.2"], (3, 6, 0), 0.1),
        (["3.3.0", "3.5.2"], None, 0),
        (None, (3, 6, 0), 0),
        ([3, {}, "new"], (3, 6, 0), 0),
    ],
)
def test_the_expected_slowdown_grows_under_another_version(tmp_path, learnt, served, expected):
    times_ms = {"FwdA": 1, "FwdB": 2}
    never_wrong = LossCurve(margins=[1.0], losses=[0.0])
    fixed.write(tmp_path, times_ms, doubt=never_wrong, provenance={"miopen_versions": learnt})
    view = CacheView(ModelCache([tmp_path]), "gfx942")
    ranking = view.ranker_with_rules(ConvFamily(Build(served))).rank(toy.PROBLEM)
    assert ranking.expected_slowdown == pytest.approx(expected)
