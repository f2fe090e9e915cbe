"""`KernelTunerStrategy` in Kernel Tuner's simulation mode, which replays times and needs no GPU."""

import itertools
import math

import numpy as np
import pytest

import heurcache as hc
from heurcache.search import KernelTunerStrategy
from tools.bench.search_rivals import Space, simulate

BEST = {"block_size_x": 96, "tile": 5, "unroll": "most"}
FAILING_TILE = 8


def made_up_time(block_size_x, tile, unroll):
    if tile == FAILING_TILE:
        return math.inf
    unroll_cost = 0 if unroll == "most" else 1
    return 1 + math.log(block_size_x / 96) ** 2 + (tile - 5) ** 2 / 9 + unroll_cost


@pytest.fixture
def tune(tmp_path):
    """A function that runs `tune_kernel`, and returns its results and its best configuration."""
    pytest.importorskip("kernel_tuner")
    choices = itertools.product(range(32, 513, 32), range(1, 9), ("none", "some", "most"))
    candidates = [
        {"block_size_x": block_size_x, "tile": tile, "unroll": unroll}
        for block_size_x, tile, unroll in choices
        if block_size_x * tile <= 2048
    ]
    times = np.array([made_up_time(**candidate) for candidate in candidates])
    space = Space("kernel", "GPU", candidates, times)

    def run(prior=(), options=None, **arguments):
        strategy = KernelTunerStrategy(prior)
        results, environment = simulate(
            space, tmp_path, strategy=strategy, strategy_options=options, **arguments
        )
        return results, {name: environment["best_config"][name] for name in BEST}

    return run


def test_it_finds_the_best_within_max_fevals_and_earlier_results_guide_it(tune):
    results, best = tune(options={"max_fevals": 40})
    assert len(results) == 40
    assert best == BEST
    _, first_pick = tune(prior=[results], options={"max_fevals": 1})
    assert first_pick == BEST


def test_a_rate_is_maximised_and_a_hundred_are_timed_by_default(tune):
    metrics = {"GFLOP/s": lambda result: 1 / result["time"]}
    by_rate, best = tune(metrics=metrics, objective="GFLOP/s")
    assert len(by_rate) == 100
    assert best == BEST
    by_time, _ = tune(options={"max_fevals": 20})
    assert [result["time"] for result in by_rate[:20]] == [result["time"] for result in by_time]


def test_x0_is_timed_first_and_may_fail(tune):
    results, _ = tune(options={"max_fevals": 9, "x0": [32, FAILING_TILE, "none"]})
    assert len(results) == 9
    assert results[0]["tile"] == FAILING_TILE
    assert "__error__" in results[0]


def test_an_unknown_option_is_refused(tune):
    with pytest.raises(hc.InvalidInput, match="popsize"):
        tune(options={"popsize": 5})


def test_the_results_of_another_kernel_are_refused_as_a_prior(tune):
    with pytest.raises(hc.InvalidInput, match="none of this space's"):
        tune(prior=[[{"other": 1, "time": 1.0}]])
