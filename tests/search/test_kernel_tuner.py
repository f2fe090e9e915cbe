"""In Kernel Tuner's simulation mode, which replays a cache and needs no GPU."""

import itertools
import math

import numpy as np
import pytest

import heurcache as hc
from heurcache.search import KernelTunerStrategy
from tools.bench.search_rivals import Space, simulate

BEST = {"block_size_x": 96, "tile": 5, "unroll": "most"}


@pytest.fixture
def tune(tmp_path):
    pytest.importorskip("kernel_tuner")
    kinds = itertools.product(range(32, 513, 32), range(1, 9), ("none", "some", "most"))
    candidates = [dict(zip(BEST, one, strict=True)) for one in kinds if one[0] * one[1] <= 2048]
    times = [
        math.inf if tile == 8 else 1 + math.log(x / 96) ** 2 + (tile - 5) ** 2 / 9 + (u != "most")
        for x, tile, u in map(dict.values, candidates)
    ]
    space = Space("kernel", "GPU", candidates, np.array(times))

    def tune(prior=(), options=None, **more):
        strategy = KernelTunerStrategy(prior)
        results, env = simulate(
            space, tmp_path, strategy=strategy, strategy_options=options, **more
        )
        return results, {name: env["best_config"][name] for name in BEST}

    return tune


def test_it_finds_the_best_within_max_fevals_and_earlier_results_guide_it(tune):
    results, best = tune(options={"max_fevals": 40})
    assert (len(results), best) == (40, BEST)
    assert tune([results], {"max_fevals": 1})[1] == BEST


def test_a_rate_is_maximised_and_a_hundred_are_timed_by_default(tune):
    results, best = tune(metrics={"GFLOP/s": lambda p: 1 / p["time"]}, objective="GFLOP/s")
    assert (len(results), best) == (100, BEST)
    by_time, _ = tune(options={"max_fevals": 20})
    assert [one["time"] for one in results[:20]] == [one["time"] for one in by_time]


def test_x0_is_timed_first_and_may_fail(tune):
    results, _ = tune(options={"max_fevals": 9, "x0": [32, 8, "none"]})
    assert (len(results), results[0]["tile"], "__error__" in results[0]) == (9, 8, True)


def test_misuse_is_refused(tune):
    with pytest.raises(hc.InvalidInput, match="popsize"):
        tune(options={"popsize": 5})
    with pytest.raises(hc.InvalidInput, match="none of this space's"):
        tune([[{"other": 1, "time": 1.0}]])
