import pytest

from heurcache.training.learners import solver
from tests.solver.world import QUICK


@pytest.fixture
def quick(monkeypatch):
    """Train tiny networks, briefly."""
    pytest.importorskip("torch")
    plan_for = solver.plan_for
    monkeypatch.setattr(solver, "plan_for", lambda *a, **k: plan_for(*a, **k)._replace(**QUICK))
    monkeypatch.setattr(solver, "_CROSS_VALIDATE_BELOW", 0)
    monkeypatch.setattr("heurcache.training.learners.solver.start._REHEARSED_PROBLEMS", 300)
