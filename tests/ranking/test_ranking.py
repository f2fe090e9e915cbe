"""Ranking through the public interface, with small models whose weights are known."""

import math

import numpy as np
import pytest

from heurcache import ConvProblem, InvalidProblem, ModelCache, ModelCorrupt
from heurcache.families.conv.convolution import conv_rows
from heurcache.model.build import assemble
from heurcache.model.metadata import KnownCandidate, Metadata, RecipeSpec
from heurcache.ranking.verification import save
from tests import toy
from tests.toy import PROBLEM


def conv(batch=8, size=3, **options):
    return ConvProblem((batch, 16, 14, 14), (32, 16, size, size), **options)


@pytest.fixture
def cache(tmp_path):
    toy.write(tmp_path, domain=[{"dtype": ["fp16", "fp32"], "batch": {"min": 1, "max": 256}}])
    return ModelCache([tmp_path])


def test_scores_and_times_are_the_two_dot_products(cache):
    first, score, time = toy.weights(0, len(toy.CANDIDATES))
    encoding = np.tanh(np.log1p(conv_rows([PROBLEM])[0]) @ first)
    ranking = cache.rank("gfx942", PROBLEM)
    order = sorted([0, 1, 4], key=lambda index: -score[index] @ encoding)
    assert ranking.order == order
    assert ranking.names == [toy.CANDIDATES[index].name for index in order]
    assert ranking.best == ranking.names[0]
    assert ranking.scores == pytest.approx(score[order] @ encoding, abs=1e-4)
    assert ranking.times_ms == pytest.approx(np.exp(time[order] @ encoding), rel=1e-4)
    assert ranking.model == cache.get_model("gfx942").digest


def test_the_encoders_give_the_same_scores(cache):
    model, ranking = cache.get_model("gfx942"), cache.rank("gfx942", PROBLEM)
    encoding = model.encode_input(
        dict(zip(model.input_params, conv_rows([PROBLEM])[0], strict=True))
    )
    configs = model.encode_configs(np.eye(model.config_width))
    assert (encoding.dtype, encoding.ndim, configs.dtype) == (np.float32, 1, np.float32)
    assert (configs @ encoding)[ranking.order] == pytest.approx(ranking.scores, abs=1e-5)
    assert model.encode_configs([]).shape == (0, toy.WIDTH)


def test_the_encoders_name_bad_input(cache):
    model = cache.get_model("gfx942")
    with pytest.raises(InvalidProblem, match="no value for batch"):
        model.encode_input(dict.fromkeys(model.input_params[1:], 1.0))
    with pytest.raises(InvalidProblem, match="batch must be a finite number"):
        model.encode_input(dict.fromkeys(model.input_params, math.nan))
    for rows in (np.zeros((2, 4)), np.zeros(5), [["a"] * 5], np.full((1, 5), 1e300)):
        with pytest.raises(InvalidProblem, match=r"\(n, 5\)"):
            model.encode_configs(rows)


@pytest.mark.parametrize(
    ("problem", "offered"),
    [
        (conv(), {"FwdA", "FwdB", "Wino"}),
        (conv(size=1), {"FwdA", "FwdB", "Fwd1x1", "Wino"}),
        (conv(dtype="bf16"), {"FwdA"}),
        (conv(direction="backward_data"), {"Bwd", "Wino"}),
    ],
)
def test_only_candidates_that_can_serve_are_offered(cache, problem, offered):
    assert set(cache.rank("gfx942", problem).names) == offered


def test_a_type_that_no_candidate_has_seen_still_gets_an_answer(tmp_path):
    toy.write(tmp_path, candidates=[KnownCandidate(name, seen={"dtype": "fp16"}) for name in "ab"])
    assert sorted(ModelCache([tmp_path]).rank("gfx942", conv(dtype="fp8")).names) == ["a", "b"]


def test_rules_may_test_sizes(tmp_path):
    toy.write(
        tmp_path, candidates=[KnownCandidate("any"), KnownCandidate("big", {"batch": {"min": 9}})]
    )
    rankings = ModelCache([tmp_path]).rank_many("gfx942", [conv(8), conv(9), conv(8)])
    assert [len(ranking.names) for ranking in rankings] == [1, 2, 1]


@pytest.mark.parametrize(
    ("problem", "candidates", "message"),
    [
        (
            conv(direction="backward_weights"),
            None,
            "nothing to rank.*direction is backward_weights",
        ),
        (PROBLEM, [], "nothing to rank"),
        (PROBLEM, "FwdA", "must be a list"),
        (PROBLEM, [3], "string or a mapping"),
        (PROBLEM, [{"tile": [1, 2]}], "string or a mapping"),
        ({"m": 1}, None, "ranks a ConvProblem"),
        (PROBLEM, iter(lambda: "FwdA", None), "at most 100000"),
    ],
)
def test_a_bad_request_is_an_invalid_problem(cache, problem, candidates, message):
    with pytest.raises(InvalidProblem, match=message):
        cache.rank("gfx942", problem, candidates=candidates)


def test_passed_candidates_all_come_back_with_the_unknown_last(cache):
    mapping = {"tile": 64}
    passed = ["zeta", "Bwd", "FwdA", mapping, "FwdB", "FwdA"]
    ranking = cache.rank("gfx942", PROBLEM, candidates=passed)
    assert ranking.order == [4, 2, 5, 1, 0, 3]
    assert ranking.names[-1] is mapping
    assert ranking.scores[:2] == cache.rank("gfx942", PROBLEM).scores[:2]
    assert -math.inf < ranking.scores[3] < -900
    assert ranking.scores[4:] == [-math.inf] * 2
    assert ranking.times_ms[4:] == [None] * 2
    assert ranking.reasons[:3] == [None] * 3
    assert "direction is forward" in ranking.reasons[3]
    assert "does not know" in ranking.reasons[4]


def test_only_unknown_candidates_keep_their_order(cache):
    ranking = cache.rank("gfx942", PROBLEM, candidates=["b", "a"])
    assert (ranking.best, ranking.names) == ("b", ["b", "a"])


def test_changing_a_list_changes_no_ranking(cache):
    passed = ["FwdA", "FwdB"]
    for ranking in (cache.rank("gfx942", PROBLEM), cache.rank("gfx942", PROBLEM, None, passed)):
        before = ranking.names.copy()
        ranking.names.clear()
        passed.reverse()
        assert ranking.names == before
        with pytest.raises(AttributeError):
            ranking.best = "other"


@pytest.mark.parametrize("count", [5, 200])
@pytest.mark.parametrize("passed", [False, True])
def test_rank_many_agrees_with_rank(tmp_path, count, passed):
    known = [
        KnownCandidate(f"k{i}", {"filter_1x1": True} if i % 3 == 1 else {}) for i in range(count)
    ]
    toy.write(tmp_path, candidates=known)
    cache = ModelCache([tmp_path])
    candidates = ["new", *(entry.name for entry in known[::-1])] if passed else None
    problems = [conv(batch, size) for batch in range(1, 150) for size in (1, 3)]
    rankings = cache.rank_many("gfx942", iter(problems), candidates=candidates)
    for problem, batched in zip(problems, rankings, strict=True):
        single = cache.rank("gfx942", problem, candidates=candidates)
        assert (single.best, batched.best) == (single.names[0], batched.names[0])
        assert dict(zip(batched.names, batched.scores, strict=True)) == pytest.approx(
            dict(zip(single.names, single.scores, strict=True)), abs=1e-3
        )
    assert cache.rank_many("gfx942", []) == []


def test_a_key_serves_as_a_problem_but_not_as_a_list_of_them(cache):
    assert cache.rank("gfx942", PROBLEM.key).scores == pytest.approx(
        cache.rank("gfx942", PROBLEM).scores
    )
    with pytest.raises(InvalidProblem, match="sequence of problems"):
        cache.rank_many("gfx942", PROBLEM.key)


def test_out_of_domain_says_why(cache):
    assert cache.rank("gfx942", conv(256)).in_domain
    ranking = cache.rank("gfx942", conv(257))
    assert not ranking.in_domain
    assert ranking.caveats == ["unlike the training data: batch is 257, not 1 to 256"]


def test_a_model_of_winners_has_no_times(tmp_path):
    toy.write(tmp_path, times=False)
    assert ModelCache([tmp_path]).rank("gfx942", PROBLEM).times_ms is None


def test_explain_names_the_model_and_what_was_dropped(cache):
    text = cache.rank("gfx942", conv(dtype="bf16")).explain()
    assert str(cache.get_model("gfx942").path) in text
    assert "Bwd: cannot serve this problem: direction is forward" in text
    assert "Wino: not seen on such a problem: dtype is bf16" in text


def fields_cache(folder, inputs, configs, scorer=None):
    known = [KnownCandidate({"a": 1, "b": 0}), KnownCandidate({"a": 0, "b": 1})]
    sides = RecipeSpec("fields-1", ["m", "n"]), RecipeSpec("fields-1", ["a", "b"])
    metadata = Metadata("sm90", "mm", *sides, known)
    save(assemble(metadata, toy.linear(*inputs), toy.linear(*configs), scorer), folder)
    return ModelCache([folder])


def test_an_unseen_configuration_is_encoded_from_its_parameters(tmp_path):
    eye = np.eye(2)
    cache = fields_cache(tmp_path, [eye, np.full((2, 1), 0.1)], [eye, np.ones((2, 1))])
    passed = [{"a": 1, "b": 0}, {"a": 2, "b": 2}, {"a": 1}]
    ranking = cache.rank("sm90", {"m": 3, "n": 4}, "mm", passed)
    assert (ranking.order, ranking.scores) == ([1, 0, 2], [14, 3, -math.inf])
    assert ranking.times_ms[:2] == pytest.approx([math.exp(2.8), math.exp(0.7)], rel=1e-5)
    assert "no value for b" in ranking.reasons[2]
    own = cache.rank("sm90", {"m": 3, "n": 4}, "mm")
    assert (own.best, own.scores) == ({"a": 0, "b": 1}, [4, 3])
    assert own.times_ms == pytest.approx([math.exp(0.7)] * 2, rel=1e-5)
    with pytest.raises(TypeError):
        own.best["a"] = 5


def test_a_scorer_sees_both_sides(tmp_path):
    nodes = [("Sub", ["p", "c"], "d"), ("Abs", ["d"], "far"), ("MatMul", ["far", "w"], "score")]
    scorer = toy.graph(nodes, {"p": 2, "c": 2}, ["score"], {"w": [[-1], [-1]]})
    cache = fields_cache(tmp_path, [np.eye(2)], [np.eye(2)], scorer)
    passed = [{"a": a, "b": 0} for a in range(3000)]
    rankings = cache.rank_many("sm90", [{"m": m, "n": 1} for m in (7, 2500, 40)], "mm", passed)
    assert [(r.best["a"], r.scores[0]) for r in rankings] == [(7, -1), (2500, -1), (40, -1)]
    assert cache.rank("sm90", {"m": 5, "n": 0}, "mm").scores == [-4, -6]


def test_scores_that_overflow_are_an_error_not_an_answer(tmp_path):
    package = toy.package()
    encoder = toy.linear(np.full((len(package.metadata.input.params), toy.WIDTH), 1e33))
    metadata = package.metadata._replace(checks=())
    save(assemble(metadata, encoder, package.members["config_encoder.onnx"]), tmp_path)
    with pytest.raises(ModelCorrupt, match="not finite"):
        ModelCache([tmp_path]).rank("gfx942", conv(2**30))
