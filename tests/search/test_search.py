"""`Search` on made-up spaces, which differ from the real ones that its settings were chosen on.

`tests/families/test_serving_launch.py` tests that it keeps to launch rules and errata.
"""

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
SEEDS = range(3)
TILES = simulate_table.configs(1000)
TWO = [{"a": 1}, {"a": 2}]


def simulated_times(size):
    """Return the time of each of `TILES` on a square GEMM."""
    problem = {"m": size, "n": size, "k": size, "dtype": "float16"}
    return simulate_table.times_ms(problem, [list(tile.values()) for tile in TILES])


def run_search(candidates, times, count, batch=1, **options):
    """Ask for `count` candidates, `batch` before each round of telling. Return their indexes."""
    search = Search(candidates, **options)
    index_by_id = {id(candidate): index for index, candidate in enumerate(candidates)}
    asked = []
    while len(asked) < count:
        indexes = [index_by_id[id(search.ask())] for _ in range(batch)]
        for index in indexes:
            search.tell(candidates[index], None if times[index] == math.inf else times[index])
        asked += indexes
    assert len(set(asked)) == len(asked)
    assert times[index_by_id[id(search.best)]] == min(times[index] for index in asked)
    return asked


def faster_count(candidates, times, count, **options):
    """Return how many candidates are faster than the best that was found, as a mean over seeds."""
    times = np.asarray(times)
    counts = []
    for seed in SEEDS:
        best_found = times[run_search(candidates, times, count, seed=seed, **options)].min()
        counts.append((times < best_found).sum())
    return np.mean(counts)


@pytest.mark.parametrize("batch", [1, 8])
def test_it_beats_random_sampling(batch):
    # After as many random draws, about 18 candidates are faster.
    assert faster_count(TILES, simulated_times(512), 56, batch=batch) < 6


def test_it_learns_from_text_and_missing_keys():
    choices = itertools.product((16, 32, 48, 64, 96, 128), range(1, 9), "abcd", (None, 2, 3, [1]))
    candidates, times = [], []
    for tile, depth, mode, split in choices:
        candidate = {"name": f"gemm_t{tile}x{depth}", "mode": mode * 2}
        time = 1 + math.log(tile / 48) ** 2 + (depth - 6) ** 2 / 9
        if mode != "c":
            time += 1
        if split is not None:
            candidate["split"] = split
            time += 1
        candidates.append(candidate)
        times.append(time)
    assert faster_count(candidates, times, 40) < 2


def test_it_learns_to_avoid_failures():
    fails = np.array([tile["block_m"] * tile["num_stages"] > 64 for tile in TILES])
    times = np.where(fails, np.inf, simulated_times(512))
    later_asks = run_search(TILES, times, 40)[10:]
    assert np.isinf(times).mean() > 0.7
    assert np.isinf(times[later_asks]).mean() < 0.5


def test_a_prior_gives_a_head_start():
    assert faster_count(TILES, simulated_times(2048), 5, prior=[simulated_times(3000)]) < 5


def test_a_prior_helps_even_if_most_of_its_times_are_unknown():
    times = simulated_times(2048)
    sparse = [None] * len(TILES)
    sparse[::10] = simulated_times(3000)[::10].tolist()
    assert faster_count(TILES, times, 5, prior=[sparse]) < faster_count(TILES, times, 5) / 3


def test_the_times_that_a_prior_lacks_are_predicted():
    sizes = [{"size": size} for size in range(1000, 1020)]
    # Every third time is known, and they lie on a parabola whose minimum is at index 10.
    known = [None if index % 3 else 1 + (index - 10) ** 2 / 9 for index in range(20)]
    assert set(run_search(sizes, [1] * 20, 3, prior=[known])) == {9, 10, 11}


@pytest.mark.parametrize(
    "mislead",
    [lambda times: 1 / np.minimum(times, 99), np.random.default_rng(0).permutation],
    ids=["reversed", "shuffled"],
)
def test_it_recovers_from_a_misleading_prior(mislead):
    times = simulated_times(2048)
    best_found = times[run_search(TILES, times, 60, prior=[mislead(times)])].min()
    assert times.min() / best_found > 0.97


def test_a_ranking_is_matched_to_the_candidates_whatever_their_order():
    cache = hc.ModelCache([Path(__file__).parents[1] / "fixtures/table-1"])
    model = cache.get_model("sm90", "mm")
    ranking = cache.rank("sm90", {"m": 64, "dtype": "fp16", "causal": True}, "mm")
    assert Search(model.candidates[::-1], [ranking]).ask() == ranking.best
    with pytest.raises(hc.InvalidInput, match="prior 0 ranks other candidates"):
        Search([{"other": 1}], [ranking])


def test_the_same_seed_gives_the_same_asks():
    times = simulated_times(512)
    first, again, other = (run_search(TILES, times, 16, batch=2, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


ODD_VALUES = (0, -1, None, "x", "", 1e308, math.inf, 2**80, (1, 2), [3], 0.5)
ODD_SPACES = {
    "empty": [],
    "no parameters": [{}],
    "different keys": [{"a": 1}, {"b": 1}],
    "odd values": [{"a": value} for value in ODD_VALUES],
    "more than one fit sees": [{"a": value} for value in range(140)],
}


@pytest.mark.parametrize("candidates", ODD_SPACES.values(), ids=ODD_SPACES)
@pytest.mark.parametrize("time", [None, 1.0], ids=["all fail", "all tie"])
def test_each_distinct_candidate_is_asked_for_once(candidates, time):
    copies = [dict(candidate) for candidate in candidates]
    search = Search(candidates + copies)
    asked = []
    with np.errstate(all="raise", under="ignore"):
        while (candidate := search.ask()) is not None:
            asked.append(candidate)
            search.tell(dict(candidate), time)
    assert sorted(map(id, asked)) == sorted(map(id, candidates))
    assert search.best is (asked[0] if time and asked else None)


def test_a_thread_that_asks_while_another_is_choosing_gets_another_candidate(monkeypatch):
    search = Search(TILES)
    real_lock, real_choose = search._lock, Search._choose_locked
    first_has_chosen, second_has_arrived = threading.Event(), threading.Event()

    class ReportingLock:
        def __enter__(self):
            if not real_lock.acquire(blocking=False):
                second_has_arrived.set()
                real_lock.acquire()

        def __exit__(self, *_):
            real_lock.release()

    def choose_and_wait(self):
        """Hold the first thread until the second waits for the lock, or has got past it."""
        index = real_choose(self)
        if first_has_chosen.is_set():
            second_has_arrived.set()
        first_has_chosen.set()
        assert second_has_arrived.wait(HANG_S)
        return index

    search._lock = ReportingLock()
    monkeypatch.setattr(Search, "_choose_locked", choose_and_wait)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(search.ask)
        assert first_has_chosen.wait(HANG_S)
        second = pool.submit(search.ask)
        assert second.result(HANG_S) != first.result(HANG_S)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"candidates": itertools.repeat({})}, "at most 500,000"),
        ({"candidates": [{}] * (MAX_CANDIDATES + 1)}, "at most 500,000"),
        ({"candidates": {"a": [1, 2]}}, "list of mappings"),
        ({"candidates": [{}, "a"]}, "candidate 1 must be a mapping"),
        ({"candidates": [dict.fromkeys(map(str, range(65)))]}, "64 parameters"),
        ({"candidates": TWO, "prior": [1.0, 2.0]}, r"prior=\[times\]"),
        ({"candidates": TWO, "prior": [[1.0]]}, "1 times for 2 candidates"),
        ({"candidates": TWO, "prior": [[1.0, -1]]}, "-1 for candidate 1"),
        ({"candidates": TWO, "prior": [[1.0, 2.0]] * 65}, "at most 64 priors"),
        ({"candidates": TWO, "seed": -1}, "seed"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause):
    with pytest.raises(hc.InvalidInput, match=cause):
        Search(**arguments)


@pytest.mark.parametrize(
    ("candidate", "time", "cause"),
    [
        (TWO[0], 1, "told already"),
        ({"a": 3}, 1, "not one of"),
        ({"a": 2, "b": 1}, 1, "not one of"),
        *((TWO[1], time, "above zero") for time in (0, -1, math.nan, "1", True)),
    ],
)
def test_a_bad_result_is_refused_and_changes_nothing(candidate, time, cause):
    search = Search(TWO)
    search.tell(TWO[0], 2)
    with pytest.raises(hc.InvalidInput, match=cause):
        search.tell(candidate, time)
    assert search.best == TWO[0]
    assert [search.ask(), search.ask()] == [TWO[1], None]


def test_it_imports_no_heavy_package():
    code = "import sys, heurcache.search, heurcache.triton; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    modules = set(result.stdout.split())
    assert "heurcache.search" in modules
    assert modules.isdisjoint({"torch", "triton", "scipy", "kernel_tuner"})
