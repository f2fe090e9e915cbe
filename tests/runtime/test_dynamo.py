"""Tests of calling the library inside a function that torch.compile traces."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

import heurcache as hc
from heurcache.triton import prune
from tests import toy

torch = pytest.importorskip("torch")


def test_rankings_are_real_and_follow_a_refresh(tmp_path):
    cache = hc.ModelCache([tmp_path])

    def facts(x):
        problem = hc.ConvProblem((x * 2).shape, (8, 8, 1, 1))
        ranking, (other,) = cache.rank("gfx942", problem), cache.rank_many("gfx942", [problem])
        return x + 1, ranking.names, ranking.scores, ranking.in_domain, other.best, ranking.model

    compiled = torch.compile(facts, backend="eager")
    for seed, batch in [(0, 2), (0, 3), (1, 3)]:
        toy.write(tmp_path, "gfx942", seed=seed)
        cache.refresh()
        x = torch.ones(batch, 8, 4, 4)
        assert compiled(x)[1:] == facts(x)[1:]


def test_prune():
    cache = hc.ModelCache(["tests/fixtures/table-1"])
    keep = prune("mm", 1, arch="sm90", cache=cache)["early_config_prune"]
    known = cache.get_model("sm90", "mm").candidates
    configs = [SimpleNamespace(all_kwargs=config.copy) for config in known]

    def launch(x):
        return x + 1, keep(configs, {"x": x * 2, "m": len(x), "causal": True})

    x = torch.ones(256, dtype=torch.float16)
    kept = torch.compile(launch, backend="eager")(x)[1]
    assert kept == launch(x)[1] and len(kept) == 1 < len(configs)


def test_ranking_imports_no_torch_and_dynamo_is_told_whichever_comes_first():
    code = """
import sys, types
rules = types.SimpleNamespace(SKIP_DIRS=[], _recompile_re=lambda: print(len(rules.SKIP_DIRS) > 9))
sys.modules["torch._dynamo.trace_rules"] = rules
import heurcache as hc
hc.rank("MI300X", hc.ConvProblem((1, 8, 4, 4), (8, 8, 1, 1)))
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "True",
        "False",
    ]
