import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import heurcache as hc
from heurcache.model.model import network_of
from tests import toy
from tests.formats.miopen import sets

FIXTURES = Path(__file__).parents[1] / "fixtures"
UNMEASURED = hc.ConvProblem((13, 72, 30, 30), (88, 72, 3, 3), padding=1, dtype="fp16")


@pytest.mark.parametrize(
    ("folder", "arch", "solver"),
    [
        (None, "gfx942", None),
        (None, "gfx906", None),
        (None, "gfx942", "ConvHipImplicitGemmGroupFwdXdlops"),
        (FIXTURES / "table-1", "sm90", "mm"),
        (FIXTURES / "format-1", "gfx942", None),
        ("tunanet", "gfx942", None),
    ],
)
def test_the_graph_scores_as_rank_does(cli, tmp_path, folder, arch, solver):
    if folder == "tunanet":
        folder = tmp_path
        sets.write_tunanet(folder)
    options = []
    if folder:
        options += ["--models", folder]
    if solver:
        options += ["--solver", solver]
    status, _, err = cli("export", "onnx", "--arch", arch, *options, "-o", tmp_path / "m.onnx")
    assert (status, "left to the caller" in err) == (0, True)
    onnx.checker.check_model(tmp_path / "m.onnx")
    cache = hc.ModelCache([folder]) if folder else hc.default_cache()
    model = cache.get_model(arch, solver)
    network = network_of(model)
    problem = UNMEASURED if network.family.name == "conv" else network.metadata.checks[0]["problem"]
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    stated = session.get_modelmeta().custom_metadata_map
    assert json.loads(stated["fields"]) == list(model.input_params)
    assert json.loads(stated["candidates"]) == list(model.candidates)
    row = network.input.rows([network.accept(problem)])
    scores, *times = session.run(None, {"problem": np.vstack([row * 2, row, row])})
    ranking = cache.rank(arch, problem, solver)
    # `rank` lowers the naive solver's score by a rule, which the graph leaves to its caller.
    kept = [index for index, name in enumerate(ranking.names) if "Naive" not in str(name)]
    expected = np.array(ranking.scores)[kept]
    np.testing.assert_allclose(scores[1, ranking.order][kept], expected, atol=1e-3)
    assert bool(times) == (ranking.times_ms is not None)
    if times:
        assert times[0][1, ranking.order[0]] == pytest.approx(ranking.times_ms[0], rel=1e-3)


def test_it_never_replaces_a_model_and_needs_candidates(cli, tmp_path):
    path = toy.write(tmp_path)
    before = path.read_bytes()
    assert cli("export", "onnx", "--arch", "gfx942", "-o", path)[0] == 2
    assert path.read_bytes() == before
    options = "--models", FIXTURES / "miopen-recipes", "-o", tmp_path / "m.onnx"
    solver = "ConvHipImplicitGemmGroupFwdXdlops"
    _, _, err = cli("export", "onnx", "--arch", "gfx942", "--solver", solver, *options)
    assert "holds no candidates" in err
