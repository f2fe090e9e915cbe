"""The launch rules hold however a configuration is spelt, and whoever asked before."""

import math
import pickle
from decimal import Decimal
from itertools import product

import numpy as np
import pytest

import heurcache as hc
from heurcache.families.serving.launch import KEYS
from heurcache.search import Search

LAYER = {"m": 4096, "experts": 48, "n": 2560, "dtype": "fp8_w8a8", "block_n": 128, "block_k": 128}
# The model prefers the second, whose tile is deeper than the scales' block.
SLOW = dict(zip(KEYS, (16, 16, 32, 1, 1, 1), strict=True))
WRONG = dict(zip(KEYS, (64, 128, 256, 16, 4, 3), strict=True))
GRID = [
    dict(zip(KEYS, values, strict=True))
    for values in product((16, 64), (64, 128), (128, 256), (1,), (4,), (2, 3))
]
RIGHT = [config for config in GRID if config["BLOCK_SIZE_K"] == 128]


def with_values(convert):
    return lambda config: {key: convert(value) for key, value in config.items()}


SPELLINGS = {
    "np.int64": with_values(np.int64),
    "np.float32": with_values(np.float32),
    "float": with_values(float),
    "text": with_values(str),
    "padded text": with_values(lambda value: f" {value}.0 "),
    "Decimal": with_values(Decimal),
    "lower case": lambda config: {key.lower(): value for key, value in config.items()},
    "empty AMD options": lambda config: config | {"kpack": math.nan, "waves_per_eu": ""},
    "True for 1": with_values(lambda value: True if value == 1 else value),
}


def rank(candidates=None, cache=None):
    return (cache or hc.default_cache()).rank("H200", LAYER, "fused_moe", candidates)


def all_asks(search):
    asked = []
    while (config := search.ask()) is not None:
        asked.append(config)
        search.tell(config, 1 + len(asked))
    return asked


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_a_wrong_tile_goes_last_in_any_spelling_and_for_later_callers(spell):
    # Each spelling has a list of its own, so that the first call is the one that encodes it.
    wrong = WRONG | {"GROUP_SIZE_M": 16 + list(SPELLINGS.values()).index(spell)}
    for candidates in ([spell(wrong), spell(SLOW)], [wrong, SLOW]):
        ranking = rank(candidates)
        assert ranking.order == [1, 0]
        assert "wrong numbers" in ranking.reasons[1]
        assert "needs" not in (ranking.reasons[0] or "")


@pytest.mark.parametrize("size", [64.5, "64.5", "large", math.inf])
def test_a_size_that_is_no_whole_number_cannot_launch(size):
    ranking = rank([RIGHT[0] | {"BLOCK_SIZE_M": size}, SLOW])
    assert ranking.best == SLOW
    assert "needs a whole number for BLOCK_SIZE_M" in ranking.reasons[1]


@pytest.mark.parametrize(
    "make_prior",
    [
        lambda: rank(GRID),
        lambda: rank(RIGHT[:2]),
        lambda: rank(),
        lambda: pickle.loads(pickle.dumps(rank(GRID))),
    ],
    ids=["all candidates", "some candidates", "the model's own", "pickled"],
)
def test_a_search_never_asks_for_what_its_ranking_rules_out(make_prior):
    asked = all_asks(Search(GRID, [make_prior()]))
    assert sorted(asked, key=GRID.index) == RIGHT


def test_a_search_rules_out_a_wrong_tile_that_the_model_cannot_encode():
    tiles = [{key: config[key] for key in KEYS[:3]} for config in (WRONG, RIGHT[0])]
    assert all_asks(Search(tiles, [rank(tiles)])) == tiles[1:]


def test_a_search_follows_errata(tmp_path):
    errata = tmp_path / "errata.toml"
    errata.write_text(
        '[[erratum]]\narch="sm90"\nkernel="fused_moe"\nconfig={num_stages=3}\nreason="hangs"'
    )
    cache = hc.ModelCache(hc.default_cache().folders, errata=errata)
    asked = all_asks(Search(GRID, [rank(GRID, cache)]))
    assert sorted(asked, key=GRID.index) == [c for c in RIGHT if c["num_stages"] == 2]


def test_a_wrong_tile_is_not_the_best_even_if_it_is_told_as_the_fastest():
    search = Search([WRONG, SLOW], [rank([WRONG, SLOW])])
    search.tell(WRONG, 1.0)
    assert search.best is None
    search.tell(SLOW, 9.0)
    assert search.best == SLOW
