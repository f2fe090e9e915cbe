from types import SimpleNamespace

import numpy as np
import pytest


def test_problems_with_several_winners_are_the_last_to_be_sampled_away():
    pytest.importorskip("torch")
    from heurcache.training.learners.table.winners.neighbours import _problems_to_store

    tied = list(range(0, 100, 10))
    classes = SimpleNamespace(problems=np.arange(100), problem_of=np.sort([*range(100), *tied]))
    stored = _problems_to_store(classes, 12).tolist()
    assert len(stored) == 12 and stored == sorted(stored) and set(tied) <= set(stored)
