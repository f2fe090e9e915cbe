"""The advisor learns from each record that MIOpen's Find adds."""

import pytest

from heurcache import ConvProblem, ModelCache
from heurcache.miopen import Advisor
from heurcache.miopen.decision import TRIALS_OF_EACH_KIND
from tests.miopen.folder import CK, GEMM, GTC, NAIVE, layer, measure, records, solvers_in

NO_MODEL = "gfx120140.HIP.3_5_2_a.ufdb.txt"
LEARNT = "gfx942130.HIP.3_5_2_a.ufdb.txt"
UNLEARNT = "gfx942130.HIP.3_5_9_a.ufdb.txt"
NEW, DIRECT = "ConvFromTheFuture", "miopenConvolutionFwdAlgoDirect"


@pytest.fixture
def start(tmp_path, models):
    def advisor_of(name, errata=None):
        path = tmp_path / "live" / name
        path.parent.mkdir(exist_ok=True)
        path.touch()
        return Advisor(path, cache=ModelCache([models], errata=errata)), path

    return advisor_of


def teach(path, times_ms, batches=(8, 10, 12), **options):
    for batch in batches:
        measure(path, layer(batch), times_ms, **{"algorithm": DIRECT} | options)


def test_with_no_model_a_find_informs_the_next_decision(start):
    advisor, path = start(NO_MODEL)
    assert advisor.prepare(layer(8)).action == "find"
    teach(path, {NEW: 1, GEMM: 3})
    assert advisor.prepare(layer(8)).action == "measured"
    advice = advisor.prepare(layer(9))
    assert (advice.action, advice.reason) == (
        "guessed",
        f"the nearest measured problems pick {NEW}",
    )
    ((solver, _, workspace, algorithm),) = records(path)[layer(9).key]
    assert (solver, workspace, algorithm) == (NEW, "0", DIRECT)


@pytest.mark.parametrize(
    "problem",
    [
        layer(9, direction="backward_data"),
        layer(9, dtype="fp16"),
        ConvProblem((9, 64, 8, 8), (64, 64, 1, 1)),
        ConvProblem((512, 3, 512, 512), (1024, 3, 3, 3), padding=1),
    ],
    ids=["direction", "type", "pointwise", "far away"],
)
@pytest.mark.parametrize("times_ms", [{NEW: 1, GEMM: 3}, {NEW: 1}], ids=["rivalled", "alone"])
def test_what_is_unlike_the_measured_problems_is_left_to_find(start, problem, times_ms):
    advisor, path = start(NO_MODEL)
    teach(path, times_ms)
    assert advisor.prepare(problem).action == "find"


def test_neighbours_that_disagree_leave_the_problem_to_find(start):
    advisor, path = start(NO_MODEL)
    teach(path, {NEW: 1, GEMM: 2}, batches=(8, 12))
    teach(path, {NEW: 2, GEMM: 1}, batches=(7, 10))
    assert advisor.prepare(layer(9)).action == "find"


def test_a_solver_that_could_run_no_neighbour_is_given_its_chance(start):
    advisor, path = start(NO_MODEL)
    for batch in (8, 10, 12):  # No Winograd solver runs a dilated layer.
        measure(path, layer(batch, dilation=2), {GEMM: 1, NAIVE: 50})
    assert advisor.prepare(layer(9, dilation=2)).action == "guessed"
    assert "Winograd" in advisor.prepare(layer(9)).reason


def test_errata_bind_a_guess_from_neighbours(start, tmp_path):
    errata = tmp_path / "errata.toml"
    errata.write_text(
        f'[[erratum]]\narch = "gfx1201"\nkernel = "{NEW}"\nreason = "wrong results"\n'
    )
    advisor, path = start(NO_MODEL, errata)
    teach(path, {NEW: 1, GEMM: 3, NAIVE: 100})
    advisor.prepare(layer(9))
    assert solvers_in(path, layer(9)) == [GEMM]


def test_a_new_solvers_workspace_is_learnt_if_a_formula_fits(start):
    advisor, path = start(NO_MODEL)
    for side in (8, 10, 12):
        problem = ConvProblem((2, 64, side, side), (64, 64, 3, 3), padding=1)
        measure(path, problem, {NEW: 1, NAIVE: 50}, 4 * 64 * 9 * side * side, DIRECT)
    problem = ConvProblem((2, 64, 9, 9), (64, 64, 3, 3), padding=1)
    advisor.prepare(problem)
    assert records(path)[problem.key][0][2] == str(4 * 64 * 9 * 81)


def test_an_unknown_workspace_matters_only_if_immediate_mode_may_be_on(start):
    advisor, path = start(NO_MODEL)
    for batch in (8, 10, 12):
        measure(path, layer(batch), {NEW: 1, NAIVE: 50}, 1001 * batch, DIRECT)
    assert "unknown workspace" in advisor.prepare(layer(9)).reason
    assert advisor.prepare(layer(9), immediate=False).action == "guessed"
    assert advisor.prepare(layer(9), immediate=True).action == "find"
    assert layer(9).key not in records(path)


def test_a_model_is_trusted_at_once_only_on_the_version_that_it_learnt_from(start):
    advisor, _ = start(LEARNT)
    assert advisor.prepare(layer(2)).action == "guessed"
    advisor, _ = start(UNLEARNT)
    actions = [advisor.prepare(layer(batch)).action for batch in range(1, 6)]
    assert actions == ["find"] * TRIALS_OF_EACH_KIND + ["guessed"] * 2
    assert advisor.prepare(layer(1, direction="backward_weights"), immediate=False).action == "find"


@pytest.mark.parametrize("name", [LEARNT, UNLEARNT])
def test_measurements_overrule_a_model_that_they_contradict(start, name):
    advisor, path = start(name)
    teach(path, {GTC: 1, CK: 3, GEMM: 3})
    assert advisor.prepare(layer(9)).guess.solver == GTC


def test_a_model_that_agrees_with_the_measurements_carries_them_further(start, tmp_path):
    far = ConvProblem((64, 256, 28, 28), (256, 256, 3, 3), padding=1)
    advisor, path = start(UNLEARNT)
    teach(path, {CK: 1, GTC: 4})
    assert advisor.prepare(far).reason.startswith("the model and the nearest measured problems")
    path.write_text("")
    teach(path, {CK: 1, GTC: 4})
    assert Advisor(path, cache=ModelCache([tmp_path / "none"])).prepare(far).action == "find"


def test_an_earlier_jobs_guess_is_judged_again_by_later_measurements(start):
    advisor, path = start(LEARNT)
    assert advisor.prepare(layer(9)).guess.solver == CK
    teach(path, {GTC: 1, CK: 3, GEMM: 3})
    assert advisor.prepare(layer(9)).guess.solver == CK  # This job may be about to use it.
    later, _ = start(LEARNT)
    assert later.prepare(layer(9)).guess.solver == GTC
    assert solvers_in(path, layer(9))[0] == GTC
    assert path.read_text().count(layer(9).key) == 1


def test_a_deterministic_job_gets_no_pick_that_miopen_would_refuse(start):
    advisor, path = start(LEARNT)
    assert advisor.prepare(layer(2), deterministic=True).action == "find"
    assert records(path) == {}
    pointwise = ConvProblem((2, 64, 8, 8), (64, 64, 1, 1))
    assert advisor.prepare(pointwise, deterministic=True).guess.solver == "GemmFwd1x1_0_1"
