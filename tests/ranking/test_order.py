"""Rules, workspaces, the last resort, measured winners and expected slowdown, at fixed scores."""

import json
import math
import pickle
from pathlib import Path

import pytest

from heurcache import InvalidInput, InvalidProblem, ModelCache, ModelCorrupt
from heurcache.errors import NothingToRank
from heurcache.families.conv import CONV
from heurcache.model import package as hcm
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.ranking import rows_of, unencodable_reasons
from heurcache.ranking.reasons import UNSCORED, ReasonKind
from heurcache.ranking.verification import save, verify
from tests.ranking.fixed_scores import (
    CK,
    FURY,
    GEMM,
    GTC,
    NAIVE,
    SCORES,
    TINY_FLOPS,
    WINO,
    conv,
    package,
    with_measurements,
)

VERSION_2 = Path(__file__).parents[1] / "fixtures" / "format-2"


def scored(ranking):
    """Leave out the solvers that are offered although this small model does not know them."""
    return [row.name for row in rows_of(ranking) if row.reason_kind is not ReasonKind.UNSCORED]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return ModelCache([save(with_measurements(), tmp_path_factory.mktemp("models")).parent])


@pytest.fixture
def rank(cache):
    def ranked(problem, candidates=None, arch="gfx942", **options):
        single = cache.rank(arch, problem, None, candidates, **options)
        (batched,) = cache.rank_many(arch, [problem], None, candidates, **options)
        assert single.best == single.names[0] == batched.best == batched.names[0]
        assert single.scores == sorted(single.scores, reverse=True)
        return single

    return ranked


def test_what_cannot_run_is_not_offered(rank):
    assert scored(rank(conv())) == [WINO, GTC, GEMM, NAIVE]
    assert scored(rank(conv(groups=2))) == [WINO, GEMM, NAIVE]
    assert scored(rank(conv(layout="NHWC"))) == [GTC, NAIVE]
    assert f"{GTC}: needs one group" in rank(conv(groups=2)).explain()


def test_problems_of_one_kind_are_still_tested_for_their_sizes(rank):
    assert rank(conv(stride=2)).best == WINO
    assert scored(rank(conv(stride=3))) == [GTC, GEMM, NAIVE]
    assert f"{WINO}: needs stride 1 or 2" in rank(conv(stride=3)).explain()
    assert scored(rank(conv(1, size=6000))) == [NAIVE]


def test_a_passed_solver_that_cannot_run_follows_all_that_can(rank):
    ranking = rank(conv(stride=3, groups=2), [WINO, GTC, "ConvNew", GEMM])
    assert ranking.names == [GEMM, "ConvNew", WINO, GTC]
    assert ranking.reasons[2:] == ["needs stride 1 or 2", "needs one group"]
    assert ranking.workspace_bytes[1:] == [None] * 3


def test_a_reason_has_a_kind_that_survives_pickling(rank):
    ranking = rank(conv(groups=2, dtype="fp32"), [GEMM, "ConvNew", GTC, FURY])
    for copy in (ranking, pickle.loads(pickle.dumps(ranking))):
        assert {row.name: row.reason_kind for row in rows_of(copy)} == {
            GEMM: None,
            "ConvNew": ReasonKind.UNENCODABLE,
            GTC: ReasonKind.CANNOT_RUN,
            FURY: ReasonKind.CANNOT_RUN,
        }
        assert list(unencodable_reasons(copy)) == [1]


def test_rank_each_gives_a_problem_with_nothing_to_rank_its_error(cache):
    backward = conv(direction="backward_data", dtype="bf16")
    ranker = Ranker(cache.get_model("gfx942"))
    first, failed, last = ranker.rank_each([conv(), backward, conv(2)])
    assert (first.best, type(failed), last.best) == (WINO, NothingToRank, GEMM)
    assert [type(result) for result in ranker.rank_each([backward] * 2)] == [NothingToRank] * 2
    assert ranker.rank_each([backward], [GEMM])[0].best == GEMM


def test_rank_each_finds_a_problem_whose_sizes_rule_out_every_candidate(cache):
    problems = [conv(direction="backward_data", stride=stride) for stride in (1, 2, 1)]
    ranker = Ranker(cache.get_model("gfx942"))
    eligibility, _ = ranker._own.find(problems[1])
    # No real rule refuses every solver, since the naive one always runs.
    for index in eligibility.shown:
        eligibility.tests[index] = lambda problem: "is too wide" if problem.stride[0] == 2 else None
    results = ranker.rank_each(problems, max_workspace=2**40)
    assert [isinstance(result, NothingToRank) for result in results] == [False, True, False]


def test_rules_are_those_of_the_device_that_borrows(rank):
    ranking = rank(conv(2), arch="gfx1100", borrow="gfx942")
    assert (scored(ranking), ranking.measured) == ([WINO, GEMM, NAIVE], False)


def test_a_solver_that_broke_its_rules_in_training_is_free_of_them(tmp_path):
    cache = ModelCache([save(package(overruled=[GTC]), tmp_path).parent])
    assert GTC in cache.rank("gfx942", conv(groups=2)).names


def test_the_last_resort_leads_only_where_it_was_seen_to_win(rank):
    assert CONV.flops(conv(1, size=3)) < TINY_FLOPS < CONV.flops(conv(1, size=4))
    assert rank(conv(1, size=3), list(SCORES)).best == scored(rank(conv(1, size=3)))[0] == NAIVE
    assert rank(conv(1, size=4)).names[-1] == NAIVE
    assert rank(conv(1, size=3), list(SCORES), arch="gfx90a", borrow="gfx942").names[-1] == NAIVE


def test_every_solver_that_can_run_is_offered_ahead_of_the_last_resort(rank):
    ranking = rank(conv(layout="NHWC"))
    assert ranking.names == [GTC, CK, "ConvHipImplicitGemmFwdXdlops", NAIVE]
    assert ranking.order == [2, 4, 5, 0]
    assert (ranking.reasons[1], ranking.times_ms[1]) == (UNSCORED.text, None)
    assert (ranking.expected_slowdown, ranking.in_domain) == (None, True)
    grouped = rank(conv(groups=2, layout="NHWC"))
    assert (grouped.names, grouped.in_domain) == ([CK, NAIVE], False)


def test_errata_keep_an_unknown_solver_from_being_offered(cache, tmp_path):
    (errata := tmp_path / "errata.toml").write_text(
        f'[[erratum]]\narch = "gfx942"\nkernel = "{CK}"\nreason = "hangs"\n'
    )
    problem = conv(groups=2, layout="NHWC")
    assert ModelCache(cache.folders, errata=errata).rank("gfx942", problem).names == [NAIVE]


def test_a_named_product_gets_no_solver_whose_workspace_it_cannot_hold(rank):
    problem = conv(1, size=2300, dtype="fp32")
    assert 11 * 2**30 < CONV.rules.workspace_bytes(GEMM, problem) < 12 * 2**30
    for arch, fits in [("RX 9070 XT", False), ("R9700", True), ("gfx1201@32", True)]:
        assert (GEMM in rank(problem, arch=arch, borrow="gfx942").names) == fits, arch


def test_an_unknown_solver_goes_ahead_of_the_last_resort_if_it_can_run(rank):
    ranking = rank(conv(), [NAIVE, FURY, GEMM])
    assert ranking.names == [GEMM, FURY, NAIVE]
    assert (ranking.times_ms[1], ranking.in_domain) == (None, False)
    assert rank(conv(), [NAIVE, FURY]).expected_slowdown is None
    assert rank(conv(dtype="fp32"), [FURY, NAIVE]).reasons == [None, "needs fp16"]


def test_a_workspace_limit_drops_the_models_own_and_marks_down_the_callers(rank):
    problem = conv(dtype="bf16")
    sizes = rank(problem).workspace_bytes
    assert (sizes[1], sizes[-1]) == (2 * 64 * 9 * 56 * 56, 0)
    assert rank(problem, max_workspace=sizes[0]).names == [GTC, GEMM, CK, NAIVE]
    assert rank(problem, max_workspace=sizes[1]).names == [GEMM, NAIVE]
    assert GTC not in rank(problem, max_workspace=sizes[0] - 1).names
    passed = rank(problem, [GTC, NAIVE], max_workspace=0)
    assert passed.reasons == [None, f"needs {sizes[0]:,} bytes of workspace"]
    assert rank(problem).best == GTC  # No limit was remembered.


@pytest.mark.parametrize("limit", [-1, "1GB", math.nan])
def test_a_bad_workspace_limit_is_refused(cache, limit):
    with pytest.raises(InvalidInput, match="max_workspace must be"):
        cache.rank("gfx942", conv(), max_workspace=limit)


def test_nothing_to_rank_says_why(cache):
    with pytest.raises(InvalidProblem, match="needs the direction forward"):
        cache.rank("gfx942", conv(direction="backward_data", dtype="bf16"))


def test_times_rise_down_the_ranking_and_respect_the_peak_rate(rank):
    assert list(filter(None, rank(conv()).times_ms)) == pytest.approx([2, 2, 4, 4])
    large = conv(4096, size=224, layout="NHWC", dtype="fp32")
    assert CONV.flops(large) / rank(large).times_ms[0] / 1e9 == pytest.approx(163.4, abs=0.05)


def test_a_measured_problem_gets_its_winner(rank):
    found = [rank(conv(batch)) for batch in (2, 3, 4, 6, 7)]
    assert [ranking.best for ranking in found] == [GEMM, WINO, NAIVE, GTC, WINO]
    assert [ranking.measured for ranking in found] == [True] * 4 + [False]
    assert found[0].times_ms[0] == min(filter(None, found[0].times_ms))
    assert [rank(conv(5, size)).measured for size in range(2, 104)] == [False, *[True] * 100, False]


def test_only_the_very_problem_counts_as_measured(rank):
    twins = conv(2, bias=True), conv(2, dtype="fp32"), conv(2, padding=0), conv(2, groups=2)
    assert not [problem for problem in twins if rank(problem).measured]


def test_a_device_keeps_its_own_winner(rank):
    assert [rank(conv(2), arch=arch).best for arch in ("MI300X", "MI300A")] == [GEMM, GTC]


def test_a_winner_that_is_not_available_is_not_measured(rank):
    assert rank(conv(2), [WINO, GEMM]).measured
    for ranking in (rank(conv(2), [WINO, GTC]), rank(conv(2), max_workspace=0)):
        assert (ranking.best, ranking.measured) == (WINO, False)


def test_errata_outrank_a_measurement(cache, tmp_path):
    (errata := tmp_path / "errata.toml").write_text(
        f'[[erratum]]\narch = "gfx942"\nkernel = "{GEMM}"\nreason = "hangs"\n'
    )
    ranking = ModelCache(cache.folders, errata=errata).rank("gfx942", conv(2))
    assert (ranking.best, ranking.measured) == (WINO, False)


def test_the_expected_slowdown_grows_with_close_rivals_and_strange_problems(rank):
    def expected(batch, candidates=(WINO, GTC)):
        return math.log1p(rank(conv(batch), candidates).expected_slowdown)

    assert expected(8) == pytest.approx(0.04)
    assert expected(8, [WINO, GEMM]) == expected(3) == expected(500, [GTC]) == 0
    assert expected(100) == pytest.approx(0.06)
    assert min(expected(500), expected(8, [WINO, GTC, FURY])) > 0.08


@pytest.mark.parametrize("keep", [3, 12, -9])
def test_malformed_measured_winners_are_reported(tmp_path, keep):
    whole = with_measurements()
    cut = whole._replace(
        members={**whole.members, hcm.MEASURED: whole.members[hcm.MEASURED][:keep]}
    )
    (tmp_path / "gfx942.hcm").write_bytes(hcm.pack(cut))
    with pytest.raises(ModelCorrupt, match="is malformed"):
        _ = ModelCache([tmp_path]).rank("gfx942", conv(5, 99)).measured


def test_a_version_2_model_gives_the_answers_that_it_always_gave():
    cache = ModelCache([VERSION_2])
    guessed, measured = cache.rank_many("gfx942", [conv(), conv(2)], None, list(SCORES))
    assert scored(cache.rank("gfx942", conv())) == guessed.names
    assert (guessed.scores, guessed.measured) == ([6, 4, 1, 0], False)
    assert guessed.expected_slowdown == pytest.approx(0.0422, abs=1e-4)
    assert (measured.best, measured.measured) == (GEMM, True)
    assert verify(cache.get_model("gfx942")) == 1


def test_the_command_shows_measurements_and_workspaces(cli, cache):
    def run(*words):
        return cli("rank", "--arch", "gfx942", "--models", cache.folders[0], conv(2).key, *words)

    assert f"first pick: the measured winner, but the model does not know '{CK}'" in run()[1]
    limited = json.loads(run("--max-workspace", "0.5 MiB", "--json")[1])
    assert [(row["name"], row["workspace_bytes"]) for row in limited["candidates"]] == [
        (WINO, 0),
        ("ConvBinWinogradRxSf2x3g1", 0),
        ("ConvWinoRageRxS<2-3>", 0),
        (NAIVE, 0),
    ]
    assert (limited["measured"], limited["expected_slowdown"]) == (False, None)
    assert "must be a size" in run("--max-workspace", "lots")[2]
