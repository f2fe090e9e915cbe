"""The recipes that read MIOpen's configurations: their rows, and what they rule out."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import heurcache as hc
from heurcache.families.conditions import all_hold, check_conditions
from heurcache.formats.miopen.databases import read_database
from heurcache.model.recipes import config_recipe
from heurcache.model.recipes.base import Unencodable
from heurcache.model.recipes.instance import PARAMS, demands, instance_side, read_instance
from heurcache.ranking.verification import verify
from heurcache.training.learners.config.winner_table import solver_requires
from tests.training.winners import ASSEMBLY, SOLVER, ck, conv

FIXTURE = Path(__file__).parents[2] / "fixtures" / "instance-1"
PIPELINE = "BlkGemmPipelineScheduler: Interwave, BlkGemmPipelineVersion: v3"
V3 = (
    "DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle_V3<256, 128, 64, 16, OddC, 32, 32, 2, 1, 8, 8, "
    f"4, 1, 1, {PIPELINE}>"
)
BACKWARD = (
    "DeviceGroupedConvBwdDataMultipleD_Xdl_CShuffle_v1<256, 128, 32, 64, 16, 16, Default, 32, 32, "
    "1, 1, 16, 2, 1, 1>+4"
)
TWO_STAGE = (
    "DeviceGroupedConvBwdWeightTwoStage_Xdl_CShuffle<64, 32, 128, 16, Default, 8, 1, 4, 8, 8, 2, "
    f"8, 1, 1, 1, {PIPELINE}, 8>+-1"
)
EXPLICIT = (
    "DeviceGroupedConvBwdWeight_Explicit_Xdl<DeviceBatchedGemmXdlUniversal<MNKPadding, CRR> "
    "BlkSize: 256, BlkTile: 128x32x64, WaveTile: 32x32, WaveMap: 2x1, VmemReadVec: 8x4, "
    f"{PIPELINE}, BlkGemmPipelinePrefetchStages: 2>+16"
)
OLD = "DeviceConvNdBwdDataNwcKxcNwk_Xdl<256, 128, 64, 4, 4, 2, 1, 4, 4, 1, 4> Filter1x1Stride1Pad0"
WEIGHTS = (
    "wrw,nhwc,fp32,0,0,64,64,16,32,32,2,1,1,1,1,0,0,2,0,0,1,1,1,4,1,16,1,16,1,1,1,4,1,16,1,16,37[2]"
)
SPLIT_IN_PAIRS = (
    "fwd,nhwc,fp16,0,1,256,128,32,32,32,8,2,1,2,2,0,1,1,0,0,1,8,4,1,1,4,1,64,1,8,2,1,1,4,1,64,76[1]"
)
SPLIT = ASSEMBLY.replace("2,2,2,0,0,0,", "2,2,2,0,0,2,")  # Into four parts.


def weights(inputs, outputs, groups=1):
    shapes = (2, inputs * groups, 8, 8), (outputs, inputs, 1, 1)
    return hc.ConvProblem(*shapes, groups=groups, dtype="bf16", direction="backward_weights")


@pytest.mark.parametrize(
    ("text", "row"),
    [
        (V3, [256, 128, 64, 16, 32, 2, 1, 8, 8, 4, 1, 1, 2, 2, 3, 1, 1]),
        (BACKWARD, [256, 128, 32, 64, 32, 1, 1, 16, 2, 0, 1, 1, 1, 0, 0, 1, 4]),
        (TWO_STAGE, [64, 32, 128, 16, 0, 1, 4, 8, 2, 1, 1, 1, 1, 2, 3, 8, -1]),
        (EXPLICIT, [256, 128, 32, 64, 32, 2, 1, 8, 4, 0, 0, 0, 0, 2, 3, 1, 16]),
        (ASSEMBLY, [256, 128, 256, 32, 32, 2, 4, 8, 8, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 3]),
        (WEIGHTS, [256, 64, 64, 16, 32, 1, 1, 4, 4, 0, 0, 0, 4, 0, 0, 0, 4, 0, 0, 1]),
        (OLD, [0] * 12 + [4, 0, 0, 0, 1, 0, 0, 0, 256, 128, 64, 4, 4, 2, 1, 4, 4, 1, 4]),
        ("303", [0] * 20 + [303]),
        ("1, 8,2", [0] * 20 + [1, 8, 2]),
    ],
)
def test_rows_never_change(text, row):
    expected = [1, 1, *row] + [0] * (len(PARAMS) - 2 - len(row))
    assert config_recipe(instance_side([text], {})).row(text) == expected


@pytest.mark.parametrize(
    ("text", "served", "refused"),
    [
        (ck(64, "Filter1x1Pad0"), conv(8, 8, 1, stride=2), conv(8, 8, 3)),
        (ck(64, "Filter1x1Pad0"), conv(8, 8, 1, dims=3), conv(8, 8, 1, padding=1)),
        (ck(64, "Filter1x1Stride1Pad0"), conv(8, 8, 1), conv(8, 8, 1, stride=2)),
        (ck(64, "Filter3x3"), conv(8, 8, 3), conv(8, 8, 5)),
        (ck(64), conv(8, 8), conv(8, 8, direction="backward_data")),
        (ck(64), conv(24, 8), conv(12, 8)),
        (ck(64, vector=1), conv(3, 8), conv(3, 12)),
        (BACKWARD, conv(2, 16, direction="backward_data"), conv(2, 8, direction="backward_data")),
        (OLD, conv(8, 8, 1, direction="backward_data"), conv(8, 8, direction="backward_data")),
        (ASSEMBLY, conv(32, 8), conv(32, 8, dtype="fp16")),
        (ASSEMBLY, conv(32, 8), conv(32, 8, dims=3)),
        (ASSEMBLY, conv(32, 8), conv(48, 8)),
        (ASSEMBLY.replace("bf16,0,1", "bf16,0,0"), conv(32, 8, 1), conv(32, 8, 3)),
    ],
)
def test_a_configurations_text_rules_problems_out(text, served, refused):
    requires = read_instance(text).requires
    assert all_hold(requires, served.facts())
    assert not all_hold(requires, refused.facts())


@pytest.mark.parametrize(
    ("text", "served", "refused"),
    [
        (SPLIT, conv(128, 8), conv(64, 8)),
        (SPLIT, conv(131, 8), conv(160, 8)),
        (SPLIT.replace("bf16", "fp16"), conv(128, 2, dtype="fp16"), conv(128, 3, dtype="fp16")),
        (ASSEMBLY, conv(32, 8), conv(32, 12)),
        (SPLIT_IN_PAIRS, conv(64, 256, dtype="fp16"), conv(64, 255, dtype="fp16")),
        (ASSEMBLY.replace("256,32,", "256,64,"), conv(64, 8), conv(96, 8)),
        (WEIGHTS.replace("fp32", "bf16"), weights(4, 4), weights(6, 4)),
        (EXPLICIT, weights(4, 8), weights(4, 4)),
        (EXPLICIT, weights(4, 8), weights(2, 8)),
        (TWO_STAGE, weights(1, 16, groups=16), weights(1, 12, groups=12)),
        (TWO_STAGE, weights(1, 16, groups=16), weights(2, 16, groups=16)),
    ],
)
def test_the_second_recipe_rules_out_more_than_the_first(text, served, refused):
    side = instance_side([text], {})
    first, second = (config_recipe(side._replace(recipe=f"instance-{n}")) for n in (1, 2))
    assert first.row(text) == second.row(text)
    assert all_hold(first.requires(text), refused.facts())
    assert all_hold(second.requires(text), served.facts())
    assert not all_hold(second.requires(text), refused.facts())


def test_no_recorded_winner_breaks_a_rule(data):
    """tools/bench/configs.py checks November's database too, which is slow to read."""
    paths = [data / "system-db/gfx942130.db.bz2", *data.glob("user-db/*.udb.txt")]
    records = [
        (*record, dataset.solver)
        for path in paths
        for dataset in read_database(path)
        for record in dataset.records
    ]
    assert len(records) > 18_000
    for problem, (name,), _, solver in records:
        assert read_instance(name).family
        assert all_hold({**solver_requires(solver), **demands(name)}, problem.facts()), name


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            "fast",
            "7",
            ASSEMBLY,
            BACKWARD,
            ck(0),
            ck("many"),
            ck(64, "Filter9x9"),
            ck(10**30),
            ck(64)[:-1],
        ),
        *("DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle<256, 128>", "Device<" * 10**4, {"m": 1}),
    ],
    ids=lambda text: str(text)[:20],
)
def test_what_the_model_cannot_read_is_unencodable(text):
    with pytest.raises(Unencodable):
        config_recipe(instance_side([ck(32)], {})).row(text)


def test_a_new_family_of_the_same_kind_is_encoded_and_spaces_do_not_count():
    recipe = config_recipe(instance_side([ck(32), "my kernel"], {}))
    assert recipe.row(V3)[:5] == [0, 0, 256, 128, 64]
    assert recipe.row(ck(32).replace(" ", "")) == recipe.row(ck(32))
    assert recipe.row("my kernel")[0] == 2


@given(st.sampled_from([V3, EXPLICIT, WEIGHTS]), st.integers(0, 200), st.integers(0, 9), st.text())
def test_damaged_text_is_read_or_not_but_never_raises(text, at, cut, insert):
    damaged = text[:at] + insert + text[at + cut :]
    assert set(read_instance(damaged).fields) <= set(PARAMS)
    check_conditions(demands(damaged))


def test_a_stored_model_gives_the_same_answers():
    cache = hc.ModelCache([FIXTURE])
    assert verify(cache.get_model("gfx942", SOLVER)) == 3
    ranking = cache.rank("gfx942", conv(48, 40), SOLVER, candidates=[ck(256), ck(64), ck(32), V3])
    assert list(ranking.order) == [3, 1, 2, 0]
    assert list(ranking.scores) == pytest.approx([2.487, 1.8416, 1.3518, 0.4938], abs=1e-3)
