import math

import pytest

from heurcache import ConvProblem, InvalidInput
from heurcache.evaluation.fixed_order import best_fixed_order
from heurcache.evaluation.judging import judge, outcome
from heurcache.evaluation.scoring import held_out_entry, judge_held_out, summarise
from heurcache.families.base import Record
from heurcache.families.conv import CONV
from heurcache.families.table import TABLE
from heurcache.formats.base import Dataset
from heurcache.model.build import open_package
from heurcache.ranking.ranker import Ranker
from heurcache.training.folds import fold, split
from tests import toy
from tests.toy import PROBLEM
from tests.training.world import score_model

MODEL = open_package(toy.package())  # Ranks PROBLEM's candidates FwdB, FwdA, Wino.


def record(**times):
    return Record(PROBLEM, tuple(times), tuple(times.values()))


def test_a_layer_stays_in_one_fold_at_any_batch_size_type_and_direction():
    folds = set()
    for channels in range(1, 40):
        weight = (8, channels, 3, 3)
        small = ConvProblem((1, channels, 9, 9), weight)
        other = ConvProblem((64, channels, 30, 30), weight, dtype="bf16", direction="backward_data")
        assert fold(CONV, small) == fold(CONV, other)
        folds.add(fold(CONV, small))
    assert folds == set(range(5))
    assert fold(TABLE, {"m": 64, "dtype": "fp16"}) == fold(TABLE, {"dtype": "fp16", "m": 64.0})


def test_split_holds_out_one_fold():
    records = [Record({"m": m}, ("a",), None) for m in range(100)]
    [training], [held_out] = split([Dataset(TABLE, (), None, records)], 3)
    assert {fold(TABLE, found.problem) for found in held_out.records} == {3}
    assert {fold(TABLE, found.problem) for found in training.records} == {0, 1, 2, 4}
    assert len(training.records) + len(held_out.records) == 100


def test_figures_are_as_defined():
    figures = score_model(
        MODEL,
        [
            record(FwdA=1.0, FwdB=4.0),  # Picks FwdB, four times too slow.
            record(Wino=2.0, FwdA=1.0),  # Picks the best; its open pick is not recorded.
            record(FwdA=1.0),  # No choice, so not counted.
        ],
    )
    assert (figures.records, figures.top1, figures.top3, figures.twice_as_slow) == (2, 0.5, 1, 0.5)
    assert figures.slowdown == pytest.approx(math.sqrt(4 * 1) - 1)
    assert figures.open == pytest.approx((1 / 4 + 0) / 2)
    assert figures.speed == pytest.approx((1 / 4 + 1) / 2)


def test_time_error_is_symmetric():
    timed = record(a=2.0, b=3.0)
    outcomes = [outcome(timed, ["a", "b"], predicted_ms=ms) for ms in (1.0, 4.0, 2.0)]
    assert summarise(outcomes).time_error == pytest.approx(1.0)


def test_a_failed_pick_is_the_worst():
    (result,) = judge(Ranker(MODEL), [record(FwdB=math.inf, FwdA=1.0, Wino=3.0)])
    assert (result.speed, result.slowdown, result.speed_of_three) == (0, 2, 1)


def test_ties_are_not_broken_by_the_order_in_the_file():
    outcomes = judge(Ranker(MODEL), [record(z=1.0, y=2.0), record(y=1.0, z=2.0)])
    assert [result.pick for result in outcomes] == ["y", "y"]


def test_a_winner_is_placed_among_the_models_own_candidates():
    unserved = ConvProblem((1, 1, 1, 1), (1, 1, 1, 1), direction="backward_weights")
    records = [Record(PROBLEM, (name,), None) for name in ("FwdB", "Wino", "new")]
    outcomes = judge(Ranker(MODEL), [*records, Record(unserved, ("FwdB",), None)])
    assert [result.winner_place for result in outcomes] == [1, 3, math.inf, math.inf]
    assert summarise(outcomes).slowdown is None


def test_the_fixed_order_goes_by_time_lost_and_not_by_wins():
    records = [record(a=1.0, b=1.01)] * 3 + [record(a=9.0, b=1.0), record(a=2.0, c=1.0)]
    assert best_fixed_order(records) == ["c", "b", "a"]
    assert best_fixed_order([Record(PROBLEM, (name,), None) for name in "abb"]) == ["b", "a"]


@pytest.mark.parametrize(("tested", "beats"), [("FwdB", True), ("FwdA", False)])
def test_a_held_out_entry_says_whether_the_model_is_better(tested, beats):
    test = [record(**{"FwdA": 2.0, "FwdB": 2.0, tested: 1.0})]
    entry = held_out_entry("db", *judge_held_out(Ranker(MODEL), [record(FwdA=1.0, FwdB=2.0)], test))
    assert entry["beats_fixed_order"] is beats
    assert (entry["model"]["slowdown"], entry["fixed_order"]["slowdown"]) == (1 - beats, beats)


def test_nothing_to_score_is_an_error():
    with pytest.raises(InvalidInput, match="no record to score"):
        score_model(MODEL, [record(FwdA=1.0)])
