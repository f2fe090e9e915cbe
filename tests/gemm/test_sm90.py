import numpy as np
import pytest

from heurcache import HeurcacheError
from heurcache.gemm import (
    Tile,
    Waves,
    formulas,
    sm90_features,
    sm90_rank,
    sm90_registers,
    sm90_stages,
    sm90_tiles,
    wave_quantisation,
)

# From tools/check/ptxas.py: producer, consumer, stages, epilogue bytes, spilled bytes.
COMPILED = {
    (256, 192, "cooperative"): (40, 232, 3, 33792, 0),
    (256, 208, "cooperative"): (24, 240, 3, 16896, 0),
    (256, 224, "cooperative"): (24, 240, 3, 33792, 3328),
    (256, 256, "cooperative"): (24, 240, 3, 33792, 4696),
    (128, 256, "cooperative"): (40, 232, 4, 33792, 0),
    (128, 192, "pingpong"): (40, 232, 5, 17408, 0),
    (128, 208, "pingpong"): (24, 240, 5, 8704, 0),
    (192, 144, "pingpong"): (24, 240, 5, 8704, 2080),
    (128, 224, "pingpong"): (24, 240, 4, 17408, 3328),
    (64, 256, "pingpong"): (40, 232, 5, 17408, 0),
}
NARROW, WIDE, SPILLING = (Tile(256, n, 64, "cooperative") for n in (192, 208, 224))


@pytest.mark.parametrize("tile", COMPILED)
def test_limits_match_what_the_compiler_reports(tile):
    m, n, schedule = tile
    producer, consumer, stages, epilogue, spilled = COMPILED[tile]
    registers = sm90_registers(*tile)
    assert (registers.producer, registers.consumer) == (producer, consumer)
    assert registers.spills is (spilled > 0)
    assert sm90_stages(m, n, 64, schedule) == stages
    assert formulas.epilogue_bytes(m, n, schedule == "pingpong") == epilogue


def test_formulas_take_arrays():
    accumulators = formulas.accumulators(
        np.array([256, 128]), np.array([192, 224]), np.array([0, 1])
    )
    assert accumulators.tolist() == [192, 224]
    assert formulas.spills(accumulators).tolist() == [False, True]


def test_stages_follow_the_type_and_the_epilogue():
    assert sm90_stages(128, 128, 64, "cooperative", epilogue_bytes=0) == 7
    assert sm90_stages(128, 128, 64, "cooperative", epilogue_bytes=0, dtype="fp8") == 14
    assert sm90_stages(128, 128, 64, "cooperative", epilogue_bytes=10**6) == 0


def test_one_more_tile_costs_a_whole_wave():
    assert wave_quantisation(12 * 128, 11 * 128, 128, 128) == Waves(132, 1, 1.0)
    assert wave_quantisation(12 * 128, 11 * 128, 128, 128, sm_count=114).waves == 2
    assert wave_quantisation(129, 128, 128, 128, sm_count=3, batch=2) == Waves(4, 2, 129 / 384)


def test_feasible_tiles_neither_spill_nor_overflow():
    tiles = list(sm90_tiles())
    assert {NARROW, WIDE, Tile(128, 208, 64, "pingpong")} <= set(tiles)
    assert SPILLING not in tiles and Tile(128, 224, 64, "pingpong") not in tiles
    assert min(sm90_stages(*tile) for tile in tiles) >= 2
    assert {tile.k for tile in sm90_tiles(dtype="fp8")} == {128}


@pytest.mark.parametrize("waves", [1, 2, 3, 4])
def test_the_wide_tile_wins_where_it_saves_a_wave(waves):
    assert sm90_rank(waves * 12 * 256, 11 * 208, 8192)[0] == WIDE


def test_the_wide_tile_loses_where_it_saves_none():
    assert sm90_rank(12 * 256, 11 * 192, 8192, [WIDE, NARROW]) == [NARROW, WIDE]


def test_a_small_problem_gets_a_small_tile():
    assert sm90_rank(64, 4096, 4096)[0].m == 64


def test_tiles_that_spill_or_do_not_fit_go_last():
    too_deep = (128, 128, 512, "cooperative")
    ranked = sm90_rank(12 * 256, 11 * 224, 8192, [too_deep, SPILLING, NARROW])
    assert ranked == [NARROW, SPILLING, too_deep]


def test_features():
    assert sm90_features(3072, 2288, WIDE) == {
        "accumulators": 208,
        "consumer_registers": 240,
        "spills": False,
        "stages": 3,
        "tiles": 132,
        "waves": 1,
        "wave_efficiency": 1.0,
    }


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: sm90_registers(64, 128, "cooperative"), "tile_m must be a multiple of 128"),
        (lambda: sm90_registers(128, 100, "pingpong"), "tile_n must be a multiple of 8"),
        (lambda: sm90_registers(128, 0, "pingpong"), "tile_n must be from 1"),
        (lambda: sm90_registers(128.0, 64, "pingpong"), "tile_m must be a whole number"),
        (lambda: sm90_registers(np.ones(2), 64, "pingpong"), "tile_m must be a whole number"),
        (lambda: sm90_registers(128, 128, "streamk"), "cooperative or pingpong"),
        (lambda: sm90_stages(128, 128, 8, "pingpong"), "tile_k must be a multiple of 16"),
        (lambda: sm90_tiles(dtype="fp64"), "dtype 'fp64'"),
        (lambda: sm90_rank(8, 8, -1), "k must be"),
        (lambda: sm90_rank(8, 8, 8, sm_count=0), "sm_count"),
        (lambda: sm90_rank(8, 8, 8, [(128, 128)]), "a tile is"),
    ],
)
def test_bad_input_is_named(call, named):
    with pytest.raises(HeurcacheError, match=named):
        call()


def test_a_type_is_spelt_as_in_a_table():
    torch = pytest.importorskip("torch")
    for ours, spellings in {
        "bf16": [torch.bfloat16, "torch.bfloat16", "BFloat16"],
        "fp32": [torch.float32, np.float32, np.dtype("float32"), "float"],
        "fp8": [torch.float8_e4m3fn, "e5m2"],
    }.items():
        for dtype in spellings:
            assert sm90_rank(512, 512, 512, dtype=dtype) == sm90_rank(512, 512, 512, dtype=ours)
    with pytest.raises(HeurcacheError, match="float64"):
        sm90_rank(512, 512, 512, dtype=torch.float64)
