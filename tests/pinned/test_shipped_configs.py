from pathlib import Path

import numpy as np
import pytest

import heurcache as hc
from heurcache.model.model import metadata_of
from tests.training.winners import SOLVER, TWIN, ck, conv
from tools import bench_configs

FILES = sorted((Path(__file__).parents[2] / "models").glob("gfx*.*.hcm"))
CK = [(arch, *one) for arch in ("gfx942", "gfx950") for one in ((SOLVER, 2), (TWIN, 3))]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_extreme_values_encode_finitely(path):
    model = hc.get_model(*path.stem.split("."))
    for value in (0.0, 1.0, 2.0**31):
        assert np.isfinite(model.encode_input(dict.fromkeys(model.input_params, value))).all()
        assert np.isfinite(model.encode_configs(np.full((16, model.config_width), value))).all()
    assert metadata_of(model).trained_compute_units


@pytest.mark.parametrize(("arch", "solver", "dims"), CK)
def test_only_what_can_serve_is_offered(arch, solver, dims):
    def offered(*sizes, **options):
        return "\n".join(hc.rank(arch, conv(*sizes, dims=dims, **options), solver).names)

    assert "Filter1x1" not in offered(64, 64, 3)
    assert "Filter1x1" not in offered(64, 64, 1, padding=1)
    assert "Filter1x1Stride1Pad0" in offered(64, 64, 1)
    assert "Filter1x1Stride1Pad0" not in offered(64, 64, 1, stride=2)
    assert ", 8, 8, " not in offered(3, 64)
    for problem in (conv(64, 64, dims=5 - dims), conv(8, 8, dims=dims, direction="backward_data")):
        with pytest.raises(hc.InvalidProblem, match="nothing to rank"):
            hc.rank(arch, problem, solver)


def test_a_passed_misfit_follows_what_fits_and_a_new_type_is_flagged():
    passed = ["nonsense", ck(192, "Filter1x1Pad0"), ck(16)]
    assert list(hc.rank("gfx950", conv(64, 192), SOLVER, candidates=passed).order) == [2, 1, 0]
    assert hc.rank("gfx950", conv(64, 192), SOLVER).in_domain
    assert not hc.rank("gfx950", conv(64, 192, dtype="fp32"), SOLVER).in_domain


def test_the_largest_problem_has_finite_scores():
    most = 2**31 - 32
    problem = hc.ConvProblem((most,) * 5, (most, most, *[most // 2] * 3), dtype="bf16")
    assert np.isfinite(hc.rank("gfx942", problem, TWIN).scores).all()


def test_scores_pool_by_records():
    def score(records, share):
        figures = dict.fromkeys(("top1", "top5", "in_domain"), share) | {"records": records}
        return {"model": figures, "fixed_order": figures | {"top1": 0}}

    row = bench_configs.line("both", [score(10, 1.0), score(30, 0.0)])
    assert row == "| both | 40 | 25.0% | 25.0% | 0.0% | 25.0% | 25.0% |"
