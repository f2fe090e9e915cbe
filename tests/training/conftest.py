import pytest

from heurcache.training.learners import solver
from tests.training.world import QUICK


@pytest.fixture
def quick(monkeypatch):
    """Train tiny networks, briefly."""
    pytest.importorskip("torch")
    usual = solver.settings_for
    monkeypatch.setattr(solver, "settings_for", lambda *a, **k: usual(*a, **k)._replace(**QUICK))
    monkeypatch.setattr(solver.SolverLearner, "cross_validate_below", 0)
    monkeypatch.setattr("heurcache.training.learners.solver.start._REHEARSED_PROBLEMS", 300)
