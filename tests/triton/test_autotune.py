"""Tests of the search that `autotune` runs, and of its standing in for Triton's own autotuner."""

import inspect
import math

import pytest

import heurcache as hc
from heurcache.triton import autotune
from tests.triton.kernels import FAILING_BLOCK, Doubler, Matmul, Stub, block_configs, torch, triton


def drop_failing(configs, *_, **__):
    return [config for config in configs if config.kwargs["BLOCK"] != FAILING_BLOCK]


def test_it_times_the_budget_once_and_launches_the_fastest():
    matmul = Matmul()
    assert matmul(2048) > 0.95
    assert len(matmul.times_ms) == len(matmul.kernel.configs_timings) == 30
    assert matmul.launched_time_ms == min(matmul.times_ms)
    matmul(2048)
    assert len(matmul.times_ms) == 30


def test_tuned_keys_guide_the_next(tmp_path):
    Matmul()(2048)
    assert Matmul(budget=1)(2304) > 0.9
    assert Matmul(budget=1, folder=tmp_path / "empty")(2304) < 0.9


@pytest.mark.parametrize(("size", "best"), [(14, 16), (800, 1024)])
def test_the_model_guides_the_first_key(model_folder, size, best):
    double = Doubler(autotune=autotune, budget=1, cache=hc.ModelCache([model_folder]))
    assert double(size) == [best]


def test_it_goes_past_the_budget_until_a_configuration_runs():
    stub = Stub(budget=1, timer=lambda block: block if len(stub.timed) > 2 else math.inf)
    assert len(stub()) == 3
    assert stub.block == stub.timed[-1]


@pytest.mark.parametrize(("option", "start"), [("restore_value", 1), ("reset_to_zero", 0)])
def test_timing_leaves_no_trace_in_the_output(option, start):
    matmul, out = Matmul(budget=3, **{option: ["out"]}), torch.ones(1)
    matmul.kernel[(1,)](out, N=64)
    assert out.item() == start + matmul.tile["block_m"]


def test_a_hook_that_is_wrapped_later_still_restores_the_output():
    matmul, out, calls = Matmul(budget=3, restore_value=["out"]), torch.ones(1), []
    save_copies = matmul.kernel.pre_hook

    def pre_hook(arguments, reset_only=False):
        calls.append(reset_only)
        save_copies(arguments, reset_only)

    matmul.kernel.pre_hook = pre_hook
    matmul.kernel[(1,)](out, N=64)
    assert calls == [False, False, False, True]
    assert out.item() == 1 + matmul.tile["block_m"]


def test_tritons_pruning_runs_before_the_search():
    pruning = {"early_config_prune": drop_failing, "perf_model": lambda BLOCK, **_: -BLOCK}
    two_left = Doubler(autotune=autotune, prune_configs_by={**pruning, "top_k": 2})
    assert sorted(two_left(20)) == [256, 1024]
    assert Doubler(autotune=autotune, prune_configs_by={**pruning, "top_k": 1})(30) == []


@pytest.mark.parametrize("new_parameters", [{}, {"SPLIT": 2}])
def test_a_pruner_may_make_new_configurations(new_parameters, caplog):
    def make_configs(*_, **__):
        return [triton.Config({"BLOCK": block, **new_parameters}) for block in (7, 2, 5)]

    first, second = (Stub(prune_configs_by={"early_config_prune": make_configs}) for _ in range(2))
    assert (first(), first.block) == ([2, 5, 7], 2)
    assert (second(), second.block) == ([], 2)
    assert not caplog.text


def test_the_configurations_and_the_pruner_may_be_reassigned():
    stub = Stub()
    stub(key=1)
    stub.kernel.configs = block_configs(9, 3)
    assert stub(key=2) == [3, 9]
    stub.kernel.configs.append(triton.Config({"BLOCK": 5}))
    assert stub(key=3) == [3, 5, 9]
    stub.kernel.early_config_prune = lambda configs, *_, **__: configs[1:]
    assert stub(key=4) == [3, 5]
    stub.kernel.configs = block_configs(6)
    assert (stub(key=4), stub.block) == ([], 6)


def test_it_can_be_assigned_to_tritons_name(monkeypatch):
    tritons_parameters = list(inspect.signature(triton.autotune).parameters)
    assert list(inspect.signature(autotune).parameters)[: len(tritons_parameters)] == (
        tritons_parameters
    )
    for module in (triton, triton.runtime, triton.runtime.autotuner):
        monkeypatch.setattr(module, "autotune", autotune)
    assert len(Doubler(budget=2)(20)) == 2


def test_what_the_problem_function_returns_is_part_of_the_key():
    stub = Stub(problem=lambda arguments: {"layout": [arguments["other"]]})
    assert stub(other="row") == [1, 2, 3, 4]
    stub.timer = lambda block: 1 / block
    assert (stub(other="column"), stub.block) == ([1, 2, 3, 4], 4)
    assert (stub(other="row"), stub.block) == ([], 1)


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match="bugdet"):
        autotune([], [], bugdet=3)
    with pytest.raises(hc.InvalidInput, match="budget"):
        autotune([], [], budget=0)


def test_a_launch_that_only_compiles_times_nothing():
    matmul = Matmul()
    matmul.kernel.run(torch.zeros(1), 64, grid=(1,), warmup=True)
    assert not matmul.times_ms and not matmul.kernel.cache


def test_a_triton_that_lists_before_it_times_is_refused(monkeypatch):
    prune_configs = triton.runtime.Autotuner.prune_configs

    def prune_to_list(self, keywords):
        return list(prune_configs(self, keywords))

    monkeypatch.setattr(triton.runtime.Autotuner, "prune_configs", prune_to_list)
    with pytest.raises(hc.HeurcacheError, match="lists its configurations"):
        Stub()()
