"""Every shipped model is small, valid, credited and scored on held-out data."""

import re

import pytest

import heurcache as hc
from heurcache.cache.locate import available
from heurcache.cache.settings import SHIPPED
from heurcache.miopen import Advisor
from heurcache.model.model import network_of
from heurcache.model.versions import learnt_versions
from heurcache.ranking.verification import verify
from tests.toy import PROBLEM

# A model must be scored on this many records of at least one source. Another source may hold
# only a dozen for the same solver.
MIN_SCORED_RECORDS = 30
# This model learnt mostly from gfx942's records, as docs/reference/config-models.md says.
FEW_RECORDS = {"gfx950.ConvAsmImplicitGemmGTCDynamicBwdXdlopsNHWC": 10}


@pytest.mark.parametrize("key", available([SHIPPED]), ids=str)
def test_a_shipped_model_is_small_sound_credited_and_scored(key):
    """The model's answers are checked in test_shipped_rankings.py."""
    model = hc.ModelCache([SHIPPED]).get_model(str(key.arch), key.solver)
    metadata = network_of(model).metadata
    assert model.path.stat().st_size <= 1_000_000
    assert verify(model) > 0
    assert metadata.provenance["credit"]
    assert bool(learnt_versions(metadata)) == key.arch.name.startswith("gfx")
    scored = max(entry["model"]["records"] for entry in metadata.held_out)
    assert scored >= FEW_RECORDS.get(model.path.stem, MIN_SCORED_RECORDS)


@pytest.mark.parametrize("arch", ["gfx906", "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030"])
def test_a_forward_2d_problem_gets_only_solvers_that_could_serve_it(arch):
    ranking = hc.rank(arch, PROBLEM)
    assert len(ranking.names) > 1
    assert not [name for name in ranking.names if re.search("Bwd|Wr[wW]|3D|1x1", name)]
    for time_ms, reason in zip(ranking.times_ms, ranking.reasons, strict=True):
        assert "no score" in reason if reason else 0 < time_ms < 1e4


@pytest.mark.parametrize("device", ["gfx942130", "gfx950100"])
@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_a_layer_of_a_video_vae_gets_a_record(device, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("MIOPEN_SYSTEM_DB_PATH", str(tmp_path))
    (tmp_path / f"{device}.HIP.3_5_2_abc.ufdb.txt").touch()
    layer = hc.ConvProblem((1, 192, 6, 242, 418), (192, 192, 3, 3, 3), dtype=dtype)
    assert Advisor(tmp_path).prepare(layer, runs_find=False).action == "guessed"
