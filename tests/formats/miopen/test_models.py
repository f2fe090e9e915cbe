"""Loading MIOpen's sets of files through the cache, and stored models that use their recipes."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heurcache import ModelCache, ModelCorrupt, ModelNotFound
from heurcache.formats.miopen.models import load_any
from heurcache.ranking.verification import verify
from tests import toy
from tests.formats.miopen import sets
from tests.formats.miopen.sets import FWD, WRW

STORED = Path(__file__).parents[2] / "fixtures" / "miopen-recipes"
INSTANCES = ["Plain<64, 32, Default>", "Varying<256l+128m, 32, Default, 16, Version: v1>+2"]


@pytest.mark.parametrize("solver", [None, FWD])
def test_threads_on_a_cold_cache_cause_one_load(tmp_path, solver):
    sets.write_tunanet(tmp_path)
    sets.write_two_tower(tmp_path, engineered=True)
    cache, barrier = ModelCache([tmp_path]), Barrier(32)

    def encode(_):
        barrier.wait(toy.HANG_S)
        model, results = cache.get_model("gfx942", solver), set()
        for _ in range(8):
            problem = model.encode_input(dict.fromkeys(model.input_params, 1.0))
            configs = model.encode_configs(np.zeros((16, model.config_width)))
            assert problem.size and np.isfinite(problem).all() and np.isfinite(configs).all()
            results.add(problem.tobytes() + configs.tobytes())
        return results

    with ThreadPoolExecutor(32) as pool:
        assert len(set.union(*pool.map(encode, range(32)))) == 1
    assert cache.stats().loads == 1


def test_any_file_of_a_set_names_the_set_and_the_digest_covers_all(tmp_path):
    sets.write_two_tower(tmp_path)
    paths = sorted(tmp_path.iterdir())
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
    assert {load_any(path).digest for path in paths} == {digest}


def test_an_incomplete_set_lists_the_missing_files(tmp_path):
    sets.write_two_tower(tmp_path)
    first, *others = sorted(tmp_path.iterdir())
    for path in others:
        path.unlink()
    for load in (lambda: load_any(first), lambda: ModelCache([tmp_path]).get_model("gfx942", FWD)):
        with pytest.raises(ModelNotFound, match=f"missing: {others[0].name}, {others[1].name}"):
            load()


def test_refresh_takes_up_a_new_set_and_a_packed_file_wins(tmp_path):
    sets.write_tunanet(tmp_path)
    cache = ModelCache([tmp_path])
    before = cache.rank("gfx942", toy.PROBLEM).scores
    sets.write_tunanet(tmp_path, seed=1)
    cache.refresh()
    assert cache.rank("gfx942", toy.PROBLEM).scores != before
    packed = toy.write(tmp_path)
    cache.refresh()
    assert cache.get_model("gfx942").path == packed


def test_compute_units_that_the_set_never_saw_are_out_of_domain(tmp_path):
    sets.write_tunanet(tmp_path)
    cache, names = ModelCache([tmp_path]), ("gfx942", "MI300X", "MI308X")
    assert [cache.rank(name, toy.PROBLEM).in_domain for name in names] == [True, True, False]


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "empty"),
        (b'{"architecture": {"con', "JSON cannot be read"),
        (b"[1]", "not a JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, content, named):
    sets.write_tunanet(tmp_path)
    (tmp_path / "gfx942.tn.model").write_bytes(content)
    with pytest.raises(ModelCorrupt, match=f"gfx942.tn.model: .*{named}"):
        ModelCache([tmp_path]).get_model("gfx942")


@settings(max_examples=100)
@given(
    st.integers(0, 4),
    st.lists(st.integers(0, 99), min_size=1, max_size=8),
    st.sampled_from([None, True, -1, 0, 1.5, 10**40, "", "x", [], [[]], ["x"], {}, {"x": 1}]),
)
def test_any_wrong_value_gives_a_working_model_or_model_corrupt(tmp_path, file, steps, value):
    sets.write_tunanet(tmp_path)
    sets.write_two_tower(tmp_path, engineered=True)
    path = sorted(tmp_path.iterdir())[file]
    node = document = json.loads(path.read_text())
    for step in steps:
        if node and isinstance(node, (dict, list)):
            keys = list(node) if isinstance(node, dict) else range(len(node))
            parent, key = node, keys[step % len(node)]
            node = parent[key]
    parent[key] = value
    sets.save(path, document)
    try:
        ranking = ModelCache([tmp_path]).rank(
            "gfx942", toy.PROBLEM, FWD if FWD in path.name else None, [*INSTANCES, "fft"]
        )
    except ModelCorrupt as error:
        assert ".tn.model" in str(error)
    else:
        assert sorted(ranking.order) == [0, 1, 2]


@pytest.mark.parametrize(
    ("solver", "candidates", "scores"),
    [
        (None, sets.SOLVERS[:2], [-1.4705, -2.1164]),
        (FWD, INSTANCES, [0.6004, -1.5977]),
        (WRW, INSTANCES, [-0.5493, -3.4214]),
    ],
)
def test_stored_models_give_the_answers_that_they_always_gave(solver, candidates, scores):
    cache = ModelCache([STORED])
    ranking = cache.rank("gfx942", toy.PROBLEM, solver, candidates)
    assert ranking.scores == pytest.approx(np.take(scores, ranking.order), abs=1e-3)
    assert verify(cache.get_model("gfx942", solver)) == 3


def test_refresh_waits_for_the_rest_of_a_set_that_is_being_replaced(tmp_path, caplog):
    served, incoming = tmp_path / "served", tmp_path / "incoming"
    served.mkdir(), incoming.mkdir()
    sets.write_tunanet(served)
    sets.write_tunanet(incoming, seed=1)
    cache = ModelCache([served])
    old = cache.get_model("gfx942")
    weights, metadata = sorted(incoming.iterdir())

    weights.replace(served / weights.name)
    for _ in range(2):
        swapped, (error,) = cache.refresh()
        assert not swapped and f"but not {metadata.name}" in str(error)
    assert cache.get_model("gfx942") is old and len(caplog.records) == 1

    metadata.replace(served / metadata.name)
    assert cache.refresh().swapped and cache.get_model("gfx942") is not old
