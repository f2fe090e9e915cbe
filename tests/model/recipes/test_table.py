from pathlib import Path

import numpy as np
import pytest

from heurcache import InvalidProblem, ModelCache, ModelCorrupt
from heurcache.families.table.values import element_bits, meaning, plain
from heurcache.model.recipes import config_recipe, input_recipe
from heurcache.model.recipes.base import Unencodable
from heurcache.model.recipes.table import parts_of
from heurcache.ranking.verification import verify
from heurcache.training.learners.table.columns import describe, rows_of

PROBLEMS = [
    {"m": 64, "dtype": "fp16", "causal": True, "window": None},
    {"m": 96, "dtype": "torch.float32", "causal": False, "window": 128},
]
KERNELS = [{"kernel": f"gemm_t{m}x{n}_v1"} for m in (32, 64) for n in (64, 128)]


@pytest.mark.parametrize("given", [64, 64.0, "64", " 64.0 ", "6.4e1", np.int32(64), np.float16(64)])
def test_spellings_of_a_number(given):
    assert repr(plain(given)) == "64"


@pytest.mark.parametrize("given", ["torch.float16", "FP16", "half", np.float16, np.dtype("f2")])
def test_spellings_of_a_type(given):
    assert (meaning(plain(given)), element_bits(plain(given))) == ("fp16", 16)


def test_the_parts_of_text_never_change():
    assert list(parts_of("CK_t32x64_t8x8_go")) == [
        *[("=CK_t32x64_t8x8_go", 1), ("~ck", 1)],
        *[("~t#x#", 1), ("~t32x64", 1), (":t#x#.0", 32), (":t#x#.1", 64)],
        *[("~t#x#@2", 1), ("~t8x8@2", 1), (":t#x#@2.0", 8), (":t#x#@2.1", 8), ("~go", 1)],
    ]
    assert dict(parts_of("torch.float4_e2m1fn_x2"))[":bits"] == 4


def test_ranking_and_training_make_the_same_rows():
    side = describe(PROBLEMS)
    recipe = input_recipe(side)
    respelt = [
        {"M": "64", "dtype": np.float16, "causal": "true", "other": [1]},
        {"m": 96.0, "dtype": "FP32", "causal": 0, "window": "128"},
    ]
    accepted = list(map(recipe.accept, respelt))
    assert accepted == PROBLEMS
    np.testing.assert_array_equal(recipe.rows(accepted), rows_of(side, PROBLEMS))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"m": "big"}, "m must be a finite number, not 'big'"),
        ({"m": float("nan")}, "m must be a finite number"),
        ({"m": None}, "m must be a finite number"),
        ({"m": 10**5000}, "m is .{,80}, beyond the limit"),
    ],
    ids=["text", "nan", "none", "huge"],
)
def test_a_bad_value_is_named(change, message):
    with pytest.raises(InvalidProblem, match=message):
        input_recipe(describe(PROBLEMS)).accept(PROBLEMS[0] | change)


def test_a_missing_value_is_named():
    with pytest.raises(InvalidProblem, match="no value for dtype, causal; the model reads m, "):
        input_recipe(describe(PROBLEMS)).accept({"m": 1})


def test_an_unseen_name_is_encoded_by_its_numbers():
    side = describe(KERNELS)
    row = dict(zip(side.params, config_recipe(side).row("gemm_t48x256_v1"), strict=True))
    assert (row["kernel:t#x#.0"], row["kernel:t#x#.1"], row["kernel~gemm"]) == (48, 256, 1)
    with pytest.raises(Unencodable, match="like nothing in training"):
        config_recipe(side).row({"kernel": "cublas"})


def test_names_with_the_same_words_stay_apart():
    names = [{"k": f"{a}_{b}"} for a in "abcdefg" for b in "abcdefg"]
    assert len(np.unique(rows_of(describe(names), names), axis=0)) == len(names)


@pytest.mark.parametrize("columns", [None, [{"name": 1}], [{"name": "m", "what": 1}], []])
def test_damaged_options_are_refused(columns):
    with pytest.raises(ModelCorrupt, match="options"):
        input_recipe(describe(PROBLEMS)._replace(options={"columns": columns}))


def test_a_stored_model_gives_the_same_answers_for_ever():
    cache = ModelCache([Path(__file__).parents[2] / "fixtures" / "table-1"])
    candidates = [
        {"block_m": 32, "kernel": "gemm_t32x64_go"},
        {"block_m": 64, "kernel": "gemm_t64x96_v3", "maxnreg": 80},
        {"block_m": 128, "kernel": "gemm_t128x128_v2", "maxnreg": 96},
    ]
    problem = {"m": 120, "dtype": "torch.float16", "causal": True}
    ranking = cache.rank("sm90", problem, "mm", candidates)
    assert (ranking.order, ranking.in_domain) == ([2, 1, 0], True)
    assert ranking.scores == pytest.approx([70.292, 41.6959, 6.786], abs=1e-2)
    assert ranking.times_ms == pytest.approx([0.25131, 0.34401, 0.49458], rel=1e-3)
    assert verify(cache.get_model("sm90", "mm")) == 3
