"""What a ranker remembers is never stale and stays bounded; its shortcuts change no answer."""

import operator
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import heurcache as hc
from heurcache.families.conditions import all_hold
from heurcache.formats.miopen.databases import read_database
from heurcache.model.model import network_of
from heurcache.model.regions import Regions
from heurcache.ranking import memo
from tests import toy

TABLES = Path(__file__).parents[1] / "fixtures" / "table-1"


@pytest.fixture
def table():
    cache = hc.ModelCache([TABLES])
    model = cache.get_model("sm90", "mm")
    problem = dict(network_of(model).metadata.checks[0]["problem"])
    return lambda *given: cache.rank("sm90", given[0], "mm", given[1]), problem, model


def test_a_list_of_names_changed_in_place_gets_a_new_answer(tmp_path):
    toy.write(tmp_path)
    cache, names = hc.ModelCache([tmp_path]), ["FwdA", "Wino"]
    first = cache.rank("gfx942", toy.PROBLEM, None, names)
    assert cache.rank("gfx942", toy.PROBLEM, None, names) is first
    names[1] = "FwdB"
    assert cache.rank("gfx942", toy.PROBLEM, None, names).names == ["FwdB", "FwdA"]
    assert first.names == ["FwdA", "Wino"]


def test_mappings_changed_in_place_get_a_new_answer(table):
    rank, problem, model = table
    configs = [dict(config) for config in model.candidates]
    first = rank(problem, configs)
    assert rank(dict(problem), configs) is first
    best, worst = first.order[0], first.order[-1]
    kept = dict(configs[best])
    configs[best].update(configs[worst])
    configs[worst].update(kept)
    swapped = rank(problem, configs)
    assert swapped.best is configs[worst]
    problem[next(name for name, value in problem.items() if type(value) is int)] *= 3
    assert rank(problem, configs).scores != swapped.scores
    configs[0][next(iter(kept))] = np.ones(2)
    with pytest.raises(hc.InvalidProblem, match="plain values"):
        rank(problem, configs)


def test_an_equal_list_gets_its_own_objects_back(table):
    rank, problem, model = table
    for _ in range(3):
        configs = [dict(config) for config in model.candidates]
        ranking = rank(problem, configs)
        assert ranking.best is configs[ranking.order[0]]


def test_a_value_that_can_change_is_read_each_time(table):
    rank, problem, _ = table
    name = next(name for name, value in problem.items() if type(value) is int)

    class Size:
        def __str__(self):
            return str(self.value)

    size, scores = Size(), []
    for size.value in (64, 4096):
        scores.append(rank(problem | {name: size}, None).scores)
    assert scores[0] != scores[1]


def test_remembered_rankings_and_lists_stay_within_their_bytes(table, monkeypatch):
    rank, problem, model = table
    name = next(name for name, value in problem.items() if type(value) is int)
    monkeypatch.setattr(memo, "MAX_BYTES", max_bytes := 2**18)
    rank(problem, [dict(config) for config in model.candidates * 10])
    tracemalloc.start()
    try:
        for size in range(1, 150):
            assert rank(
                problem | {name: size}, [dict(config) for config in model.candidates * 10]
            ).names
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * max_bytes


def toy_problem(batch):
    return hc.ConvProblem((batch, 8, 8, 8), (8, 8, 3, 3))


@pytest.mark.parametrize("candidates", [None, ["FwdA", "Wino"]])
def test_a_full_memo_forgets_only_its_oldest_rankings(tmp_path, monkeypatch, candidates):
    monkeypatch.setattr(memo, "MAX_ENTRIES", 40)
    toy.write(tmp_path)
    cache, rankings = hc.ModelCache([tmp_path]), {}
    for newest in range(1, 200):
        rankings[newest] = cache.rank("gfx942", toy_problem(newest), None, candidates)
        for batch in range(max(1, newest - 25), newest):
            assert cache.rank("gfx942", toy_problem(batch), None, candidates) is rankings[batch]
        assert len(cache._ready_ranker("gfx942").memo) <= 40
    assert cache.rank("gfx942", toy_problem(1), None, candidates) is not rankings[1]


def test_a_sweep_over_token_counts_is_remembered_even_by_a_full_memo():
    cache = hc.ModelCache(hc.default_cache().folders)

    def sweep(token_counts):
        layers = [{"m": tokens, "experts": 8, "n": 7168} for tokens in token_counts]
        return [cache.rank("H200", layer, "fused_moe") for layer in layers]

    sweep(range(1000, 1600))
    first = sweep(range(1, 301))
    assert len(cache._ready_ranker("H200", "fused_moe").memo) < 900  # It did have to evict.
    assert all(map(operator.is_, sweep(range(1, 301)), first))


def test_racing_threads_leave_the_memo_bounded(monkeypatch):
    monkeypatch.setattr(memo, "MAX_ENTRIES", 16)
    shared = memo.Memo(None)

    def fill(seed):
        for key in random.Random(seed).choices(range(100), k=5000):
            shared.remember(key, str(key), 100, None)
            assert shared.get(key) in (None, str(key))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, range(4)))
    shared.remember(100, "100", 100, None)
    assert shared._values.keys() <= shared._sizes.keys()
    assert len(shared) <= 16


def some_problems(count):
    choose, sizes = random.Random(0).choice, (1, 3, 8, 32, 64, 256, 1024)
    for _ in range(count):
        groups, side, image = choose((1, 1, 1, 8)), choose((1, 3)), choose((4, 14, 56, 3000))
        inputs, outputs = choose(sizes), choose(sizes)
        yield hc.ConvProblem(
            (choose(sizes), inputs * groups, image, image),
            (outputs * groups, inputs, side, side),
            *(choose((1, 2)), side // 2, 1, groups),
            dtype=choose(("fp32", "fp16", "bf16")),
            layout=choose(("NCHW", "NHWC")),
            direction=choose(("forward", "backward_data", "backward_weights")),
        )


def test_the_quick_pick_is_the_first_of_the_full_order():
    choices, known = random.Random(1), [*hc.get_model("gfx942").candidates, "ConvNew"]
    for problem in some_problems(300):
        for passed in (None, choices.sample(known, 6)):
            single = hc.rank("gfx942", problem, None, passed)
            [batched] = hc.rank_many("gfx942", [problem], None, passed)
            assert (single.best, batched.best) == (single.names[0], batched.names[0])
            assert single.scores == sorted(single.scores, reverse=True)


def test_regions_hold_exactly_where_their_conditions_do():
    network = network_of(hc.get_model("gfx942"))
    odd = [{"batch": {"multiple_of": 8, "min": 9}}, {"fil_h": [1], "flops": {"not": 2}}, {}]
    regions = [*network.metadata.domain, *network.metadata.rules.last_resort_wins, *odd]
    quick, found = Regions(regions, network.input), set()
    for problem in some_problems(300):
        facts = problem.facts() | {"flops": network.family.flops(problem)}
        expected = [number for number, region in enumerate(regions) if all_hold(region, facts)]
        assert list(quick.containing(problem)) == expected
        found.update(expected)
    assert len(found) > 10


def test_a_measured_winner_leads_any_list_that_holds_it(data):
    [dataset] = read_database(next(data.glob("user-db/gfx942*.ufdb.txt")))
    known = hc.get_model("gfx942").candidates
    for problem in [
        record.problem for record in dataset.records[::3] if len(record.candidates) > 1
    ]:
        own = hc.rank("gfx942", problem)
        for passed in (own.names[::-1], known):
            ranking = hc.rank("gfx942", problem, None, passed)
            assert (ranking.best, ranking.measured) == (own.best, True)
