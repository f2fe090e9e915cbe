import math

from heurcache.evaluation.judging import outcome
from heurcache.evaluation.nearest import judge_nearest
from heurcache.evaluation.scoring import held_out_entry
from heurcache.families.base import Record
from heurcache.families.table import TABLE


def won(m, dtype, winner):
    return Record({"m": m, "dtype": dtype}, (winner,), None)


def test_nearness_is_by_ratio_and_within_a_type():
    measured = [won(100, "fp16", "small"), won(1000, "fp16", "large"), won(400, "fp32", "other")]
    [found] = judge_nearest(TABLE, measured, [won(400, "half", "small")])
    assert (found.pick, found.winner_place) == ("large", 2)


def test_a_record_does_not_copy_its_own_group():
    records = [won(1, "fp16", "a"), won(2, "fp16", "a"), won(64, "fp16", "b")]
    found = judge_nearest(TABLE, records, records, ["x", "x", "y"])
    assert [result.pick for result in found] == ["b", "b", "a"]


def test_a_held_out_entry_says_whether_the_model_loses_to_the_neighbour():
    neighbour = Record({"m": 1}, ("a", "b", "c", "absent"), (3.0, 2.0, math.inf, 1.0))
    record = Record({"m": 2}, ("a", "b", "c"), (2.0, 1.0, 4.0))
    near = judge_nearest(TABLE, [neighbour], [record])
    for pick, loses in ((["a", "b", "c"], True), (["b", "a", "c"], False)):
        ours = [outcome(record, pick)]
        assert held_out_entry("", ours, ours, "", near)["loses_to_nearest"] is loses
