import functools

import pytest

from heurcache.export.measure import run

_cached_candidates = functools.cache(run.Candidates)


@pytest.fixture(autouse=True)
def shared_candidates(monkeypatch):
    """Encode each layer's candidates once for all tests, since that takes most of a short run."""
    monkeypatch.setattr(run, "Candidates", _cached_candidates)
