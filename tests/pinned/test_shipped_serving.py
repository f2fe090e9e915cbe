"""The shipped fused_moe and block_gemm models. After retraining one, pin its answers anew:

REPIN=1 pytest tests/pinned/test_shipped_serving.py
"""

import pytest

import heurcache as hc
from tests.pinned.pins import ROOT, golden

# No tuned file has these shapes, so every answer is the network's and its neighbours'.
LAYERS = {"fused_moe": {"experts": 48, "n": 2560}, "block_gemm": {"n": 5120, "k": 3072}}
DEVICES = ("A100", "H20", "H200", "B200", "L40S", "MI300X")


@pytest.fixture(scope="module")
def cache():
    return hc.ModelCache([ROOT / "models"])


def test_they_answer_as_they_did(cache):
    rankings = {
        f"{solver} {device} {m}": cache.rank(device, layer | {"m": m}, solver)
        for solver, layer in LAYERS.items()
        for device in DEVICES
        for m in (1, 128, 4096)
    }
    found = {case: [dict(r.best), round(r.scores[0], 2)] for case, r in rankings.items()}
    for case, (best, score) in golden("serving.json", found).items():
        ranking = rankings[case]
        now = ranking.scores[0], ranking.scores[ranking.names.index(best)]  # Two may nearly tie.
        assert now == pytest.approx((score, score), abs=0.05), case


@pytest.mark.parametrize("solver", LAYERS)
@pytest.mark.parametrize("device", ["A100", "H200", "MI300X"])
def test_tiles_grow_with_the_batch(cache, solver, device):
    few, many = (cache.rank(device, LAYERS[solver] | {"m": m}, solver).best for m in (1, 4096))
    small, large = (config["BLOCK_SIZE_M"] * config["BLOCK_SIZE_N"] for config in (few, many))
    assert small < large and small <= 64 * 64 <= large


def test_what_cannot_launch_goes_last(cache):
    layer = LAYERS["fused_moe"] | {"m": 4096, "dtype": "fp8_w8a8", "block_n": 128, "block_k": 128}
    good = dict(cache.rank("L40S", layer, "fused_moe").best)
    faults = {"wrong numbers": {"BLOCK_SIZE_K": 256, "BLOCK_SIZE_M": 16, "num_stages": 2}}
    faults |= {"shared memory": {"BLOCK_SIZE_M": 256, "num_stages": 5}, "AMD": {"kpack": 2}}
    for reason, change in faults.items():
        ranking = cache.rank("L40S", layer, "fused_moe", [good | change, good])
        assert (ranking.best, reason in ranking.reasons[1]) == (good, True)


def test_they_are_small():
    assert sum(path.stat().st_size for path in (ROOT / "models").glob("any.*.hcm")) < 2_000_000
