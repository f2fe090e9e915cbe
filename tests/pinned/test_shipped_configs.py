"""What the shipped configuration models offer, and what they must never offer."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest

import heurcache as hc
from heurcache.evaluation.judging import rank_each
from heurcache.families.base import Record
from heurcache.families.conv.solvers import directions_of
from heurcache.formats.miopen.databases import read_database
from heurcache.model.model import network_of
from heurcache.ranking.ranker import Ranker
from tests.training.winners import SOLVER, TWIN, ck, conv
from tools.bench import configs as bench_configs

MODELS = Path(__file__).parents[2] / "models"
FILES = sorted(MODELS.glob("gfx*.Conv*.hcm"))
CK = [
    (arch, solver, dims)
    for arch in ("gfx942", "gfx950")
    for solver, dims in ((SOLVER, 2), (TWIN, 3))
]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_extreme_values_encode_finitely(path):
    model = hc.get_model(*path.stem.split("."))
    for value in (0.0, 1.0, 2.0**31):
        assert np.isfinite(model.encode_input(dict.fromkeys(model.input_params, value))).all()
        assert np.isfinite(model.encode_configs(np.full((16, model.config_width), value))).all()
    assert network_of(model).metadata.trained_compute_units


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


def test_an_ineligible_candidate_ranks_lower_and_a_new_type_is_out_of_domain():
    passed = ["nonsense", ck(192, "Filter1x1Pad0"), ck(16)]
    assert list(hc.rank("gfx950", conv(64, 192), SOLVER, candidates=passed).order) == [2, 1, 0]
    assert hc.rank("gfx950", conv(64, 192), SOLVER).in_domain
    assert not hc.rank("gfx950", conv(64, 192, dtype="fp32"), SOLVER).in_domain


def test_the_largest_problem_has_finite_scores():
    size = 2**31 - 32
    problem = hc.ConvProblem((size,) * 5, (size, size, *[size // 2] * 3), dtype="bf16")
    assert np.isfinite(hc.rank("gfx942", problem, TWIN).scores).all()


@pytest.mark.parametrize("path", sorted(MODELS.glob("gfx*.ConvHip*.hcm")), ids=lambda p: p.stem)
def test_in_domain_the_first_pick_is_built_for_the_type(path):
    """CK's names leave the type out, and where no kernel of a type fits, others are offered."""
    arch, solver = path.stem.split(".")
    candidates = network_of(hc.get_model(arch, solver)).metadata.candidates
    seen = {candidate.name: candidate.seen["dtype"] for candidate in candidates}
    depth = [1] if "3D" in solver else []
    direction = directions_of(solver)[0]
    cases = product((3, 6, 20, 64), (3, 6, 20, 64), (1, 3), ("fp32", "fp16", "bf16"))
    problems = [
        hc.ConvProblem(
            (2, c, *depth, 32, 32), (k, c, *depth, y, y), dtype=dtype, direction=direction
        )
        for c, k, y, dtype in cases
    ]
    rankings = rank_each(Ranker(hc.get_model(arch, solver)), problems)
    picks = [(p, r.best) for p, r in zip(problems, rankings, strict=True) if r and r.in_domain]
    assert picks
    assert [(p, best) for p, best in picks if p.dtype not in seen[best]] == []


def test_the_user_databases_winners_come_back_first(data):
    for path in data.glob("user-db/*.udb.txt"):
        for dataset in read_database(path):
            if MODELS / f"{dataset.device.name}.{dataset.solver}.hcm" in FILES:
                problems, winners, _ = zip(*dataset.records, strict=True)
                rankings = hc.rank_many(dataset.device.name, problems, dataset.solver)
                assert [(r.best,) for r in rankings if r.measured] == list(winners)


def test_the_nearest_problem_baseline_names_distinct_winners_that_can_serve():
    ranker = Ranker(hc.get_model("gfx942", SOLVER))
    first, second = ranker.rank(conv(64, 64)).names[:2]
    learnt = [(64, "unknown"), (72, first), (80, first), (512, second)]
    learnt, asked = (
        [Record(conv(64, outputs), (name,), None) for outputs, name in some]
        for some in (learnt, [(64, first), (64, second), (1024, second), (64, "other")])
    )
    assert bench_configs.nearest_places(ranker, learnt, asked) == [1, 2, 1, 6]
