"""Errata hold for `autotune` and `prune` on every path, whether or not the kernel has a model."""

import pytest

import heurcache as hc
from heurcache.triton import autotune, prune
from tests.triton.kernels import FAILING_BLOCK, Doubler, Stub, block_configs

ERRATUM = '[[erratum]]\narch = "cpu"\nkernel = "{kernel}"\nreason = "wrong sums"\n{conditions}\n'


@pytest.fixture
def cache_with(tmp_path):
    def make(conditions, kernel="stub", models=tmp_path):
        path = tmp_path / "errata.toml"
        path.write_text(ERRATUM.format(kernel=kernel, conditions=conditions))
        return hc.ModelCache([models], errata=path)

    return make


@pytest.mark.parametrize(("has_model", "size"), [(True, 60), (True, 1100), (False, 60)])
def test_a_forbidden_configuration_is_never_timed(cache_with, model_folder, has_model, size):
    models = model_folder if has_model else model_folder / "missing"
    cache = cache_with("config = { BLOCK = 64 }", "double", models)
    allowed = [16, 256, 1024, FAILING_BLOCK]
    assert sorted(Doubler(autotune=autotune, cache=cache)(size)) == allowed
    assert sorted(Doubler(prune_configs_by=prune("double", 9, cache=cache))(size)) == allowed


def test_a_winner_is_dropped_once_an_erratum_forbids_it(cache_with):
    cache = cache_with("config = { BLOCK = 99 }")
    stub = Stub(cache=cache)
    stub()
    cache_with("config = { BLOCK = 1 }")
    cache.refresh()
    assert (stub(), stub.block) == ([], 2)


def test_an_erratum_may_depend_on_an_argument_outside_the_key(cache_with):
    stub = Stub(cache=cache_with("config = { BLOCK = 1 }\nwhen_fields = { other = 7 }"))
    for other, block in [(0, 1), (7, 2), (0, 1)]:
        stub(other=other)
        assert stub.block == block


@pytest.mark.parametrize(
    "pruning",
    [
        {"perf_model": lambda BLOCK, **_: BLOCK, "top_k": 1},
        {"early_config_prune": lambda *_, **__: block_configs(1, 2)},
    ],
)
def test_pruning_cannot_bring_a_forbidden_configuration_back(cache_with, pruning):
    stub = Stub(cache=cache_with("config = { BLOCK = 1 }"), prune_configs_by=pruning)
    assert (stub(), stub.block) == ([], 2)


@pytest.mark.parametrize("blocks", [[1], [1, 2]])
def test_nothing_is_launched_if_everything_is_forbidden(cache_with, blocks):
    stub = Stub(blocks, cache=cache_with("config = { BLOCK = { max = 2 } }"))
    with pytest.raises(hc.InvalidProblem, match="wrong sums"):
        stub()
    assert not stub.function.launches


def test_nothing_is_launched_if_the_errata_cannot_be_read(cache_with):
    stub = Stub(cache=cache_with("config = {"))
    with pytest.raises(hc.InvalidInput, match="not valid TOML"):
        stub()
    assert not stub.function.launches
