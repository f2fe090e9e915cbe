"""Scoring only the eligible candidates gives them the scores that they always had."""

import numpy as np
import pytest

import heurcache as hc
from heurcache.model.model import network_of
from heurcache.onnx_graph.reading import max_rows_in_a_run
from heurcache.onnx_graph.shapes import ROWS_AT_ONCE
from tests import toy
from tests.ranking.fixed_scores import conv

CK_SOLVER = "ConvHipImplicitGemmGroupFwdXdlops"


@pytest.mark.parametrize("problem", [conv(1234), conv(77, groups=2, dtype="fp32", stride=2)])
def test_eligible_candidates_score_as_they_do_among_all(problem):
    network = network_of(hc.get_model("gfx942", CK_SOLVER))
    all_scores = network.values(network.features([problem]), network.offered)[0]
    single = hc.rank("gfx942", problem, CK_SOLVER)
    batched = hc.rank_many("gfx942", [conv(5), problem], CK_SOLVER)[1]
    assert len(single.order) < len(all_scores)
    for ranking in (single, batched):
        assert ranking.scores == pytest.approx(all_scores[ranking.order], abs=1e-4)
        assert sorted(ranking.order) == sorted(single.order)


def test_more_candidates_than_one_run_takes_are_all_scored():
    names = list(hc.get_model("gfx942", CK_SOLVER).candidates) * 2
    assert len(names) > 2 * ROWS_AT_ONCE
    ranking = hc.rank("gfx942", conv(1234), CK_SOLVER, names)
    scores = np.array(ranking.scores)[np.argsort(ranking.order)]
    first_copy, second_copy = np.split(scores, 2)
    assert second_copy == pytest.approx(first_copy, abs=1e-3)


@pytest.mark.parametrize(("width", "max_rows"), [(8, 2 * ROWS_AT_ONCE), (1200, ROWS_AT_ONCE)])
def test_only_a_cheap_graph_takes_more_rows_in_a_run(width, max_rows):
    assert max_rows_in_a_run(toy.linear(np.ones((width, width))), [width]) == max_rows
