"""Made-up spaces, unlike the real ones on which the settings were chosen."""

import itertools
import math
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import heurcache as hc
from heurcache.search import Search
from heurcache.search.space import MAX_CANDIDATES
from tools import simulate_table

HANG_S = 60
TILES = simulate_table.configs(1000)


def simulated(size, dtype="float16"):
    problem = {"m": size, "n": size, "k": size, "dtype": dtype}
    return simulate_table.times_ms(problem, [list(one.values()) for one in TILES])


def run(candidates, times, count, batch=1, **options):
    """Return the places that were asked for, `batch` at a time."""
    search, asked = Search(candidates, **options), []
    places = {id(one): place for place, one in enumerate(candidates)}
    while len(asked) < count:
        asked += [places[id(search.ask())] for _ in range(batch)]
        for place in asked[-batch:]:
            search.tell(candidates[place], None if times[place] == math.inf else times[place])
    assert len(set(asked)) == len(asked)
    assert times[places[id(search.best)]] == min(times[place] for place in asked)
    return asked


def ranks(candidates, times, count, **options):
    """Return how many candidates beat the best found, over three seeds."""
    times = np.asarray(times)
    found = (times[run(candidates, times, count, seed=seed, **options)].min() for seed in range(3))
    return sum((times < best).sum() for best in found) / 3


@pytest.mark.parametrize("batch", [1, 8])
def test_it_learns(batch):
    # As many draws at random leave about 18 ahead.
    assert ranks(TILES, simulated(512), 56, batch=batch) < 6


def test_it_learns_from_text_and_missing_keys():
    kinds = itertools.product((16, 32, 48, 64, 96, 128), range(1, 9), "abcd", (None, 2, 3, [1]))
    candidates, times = [], []
    for tile, depth, mode, split in kinds:
        optional = {"split": split} if split else {}
        candidates.append({"name": f"gemm_t{tile}x{depth}", "mode": mode * 2, **optional})
        times.append(
            1 + math.log(tile / 48) ** 2 + (depth - 6) ** 2 / 9 + (mode != "c") + bool(split)
        )
    assert ranks(candidates, times, 40) < 2


def test_it_learns_to_avoid_failures():
    times = np.where(
        [one["block_m"] * one["num_stages"] > 64 for one in TILES], np.inf, simulated(512)
    )
    assert np.isinf(times).mean() > 0.7
    assert np.isinf(times[run(TILES, times, 40)][10:]).mean() < 0.5


def test_priors_give_a_head_start_even_with_most_times_unknown():
    times, other = simulated(2048), simulated(3000)
    assert ranks(TILES, times, 5, prior=[other]) < 5
    sparse = [time if place % 10 == 0 else None for place, time in enumerate(other.tolist())]
    assert ranks(TILES, times, 5, prior=[sparse]) < ranks(TILES, times, 5) / 3


def test_a_prior_predicts_the_times_that_it_lacks():
    sizes = [{"size": size} for size in range(1000, 1020)]
    known = [None if size % 3 else 1 + (size - 10) ** 2 / 9 for size in range(20)]
    assert set(run(sizes, [1] * 20, 3, prior=[known])) == {9, 10, 11}


@pytest.mark.parametrize(
    "mislead", [lambda t: 1 / np.minimum(t, 99), np.random.default_rng(0).permutation]
)
def test_a_misleading_prior_is_outgrown(mislead):
    times = simulated(2048)
    assert times.min() / times[run(TILES, times, 60, prior=[mislead(times)])].min() > 0.97


def test_a_ranking_is_matched_by_candidate_whatever_their_order():
    cache = hc.ModelCache([Path(__file__).parents[1] / "fixtures/table-1"])
    model = cache.get_model("sm90", "mm")
    ranking = cache.rank("sm90", {"m": 64, "dtype": "fp16", "causal": True}, "mm")
    assert Search(model.candidates[::-1], [ranking]).ask() == ranking.best
    with pytest.raises(hc.InvalidInput, match="prior 0 ranks other candidates"):
        Search([{"other": 1}], [ranking])


def test_the_same_seed_gives_the_same_asks():
    times = simulated(512)
    first, again, other = (run(TILES, times, 16, batch=2, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    "candidates",
    [
        [],
        [{}],
        [{"a": 1}, {"b": 1}],
        [
            {"a": value}
            for value in (0, -1, None, "x", "", 1e308, math.inf, 2**80, (1, 2), [3], 0.5)
        ],
        [{"a": value} for value in range(140)],
    ],
)
@pytest.mark.parametrize("time", [None, 1.0])
def test_each_is_asked_for_once(candidates, time):
    search, asked = Search([*candidates, *map(dict, candidates)]), []
    with np.errstate(all="raise", under="ignore"):
        while (one := search.ask()) is not None:
            asked.append(one)
            search.tell(dict(one), time)
    assert sorted(map(id, asked)) == sorted(map(id, candidates))
    assert search.best is (asked[0] if time and asked else None)


def test_a_thread_that_asks_while_another_chooses_gets_another_candidate(monkeypatch):
    search, choose = Search(TILES), Search._choose
    chosen, arrived, lock = threading.Event(), threading.Event(), search._lock

    class Watched:
        def __enter__(self):
            if not lock.acquire(blocking=False):
                arrived.set()
                lock.acquire()

        def __exit__(self, *_):
            lock.release()

    def held(self):
        index = choose(self)
        if chosen.is_set():
            arrived.set()
        chosen.set()
        assert arrived.wait(HANG_S)
        return index

    search._lock = Watched()
    monkeypatch.setattr(Search, "_choose", held)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(search.ask)
        assert chosen.wait(HANG_S)
        assert pool.submit(search.ask).result(HANG_S) != first.result(HANG_S)


def test_misuse_is_refused():
    two = [{"a": 1}, {"a": 2}]
    for arguments, cause in [
        ([itertools.repeat({})], "at most 500,000"),
        ([[{}] * (MAX_CANDIDATES + 1)], "at most 500,000"),
        ([{"a": [1, 2]}], "list of mappings"),
        ([[{}, "a"]], "candidate 1 must be a mapping"),
        ([[dict.fromkeys(map(str, range(65)))]], "64 parameters"),
        ([two, [1.0, 2.0]], r"prior=\[times\]"),
        ([two, [[1.0]]], "1 times for 2 candidates"),
        ([two, [[1.0, -1]]], "-1 for candidate 1"),
        ([two, [[1.0, 2.0]] * 65], "at most 64 priors"),
        ([two, (), -1], "seed"),
    ]:
        with pytest.raises(hc.InvalidInput, match=cause):
            Search(*arguments)
    search = Search(two)
    search.tell(two[0], 2)
    for candidate, time, cause in [
        (two[0], 1, "told already"),
        ({"a": 3}, 1, "not one of"),
        ({"a": 2, "b": 1}, 1, "not one of"),
        *((two[1], time, "above zero") for time in (0, -1, math.nan, "1", True)),
    ]:
        with pytest.raises(hc.InvalidInput, match=cause):
            search.tell(candidate, time)
    assert (search.best, search.ask(), search.ask()) == (two[0], two[1], None)


def test_it_imports_no_heavy_package():
    code = "import sys, heurcache.search, heurcache.triton; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "heurcache.search" in modules.split()
    assert not {"torch", "triton", "scipy", "kernel_tuner"} & set(modules.split())
