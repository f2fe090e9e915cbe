"""What the shipped models answer. After retraining one, pin its answers anew:

REPIN=1 pytest tests/pinned/test_shipped_rankings.py
"""

import functools

import pytest

import heurcache as hc
from tests.pinned.pins import ROOT, SHIPPED, convolutions, golden

PROBLEMS = convolutions(300)
PLACES = 3  # This many of the best candidates of each ranking are pinned.
SCORE_ROUNDING = 0.02
CONVOLUTION_MODELS = [path.stem for path in SHIPPED if path.name.startswith(("cpu", "gfx"))]


@functools.cache
def rankings(stem):
    """Return the model's rankings by problem, for the problems that it serves."""
    cache = hc.ModelCache([ROOT / "models"])
    arch, _, solver = stem.partition(".")
    if not isinstance(cache.get_model(arch, solver or None).candidates[0], str):
        return {}  # It ranks a table's rows, not a convolution's kernels.
    found = {}
    for problem in PROBLEMS:
        try:
            found[problem.key] = cache.rank(arch, problem, solver or None)
        except hc.InvalidProblem:
            continue
    return found


def summary(ranking):
    times = ranking.times_ms or [None] * PLACES
    first = zip(ranking.names[:PLACES], ranking.scores, times, strict=False)
    rows = [[name, round(score, 3), ms and float(f"{ms:.4g}")] for name, score, ms in first]
    return [ranking.in_domain, len(ranking.names), rows]


@pytest.fixture(scope="module")
def pinned():
    found = {
        stem: {key: summary(ranking) for key, ranking in rankings(stem).items()}
        for stem in CONVOLUTION_MODELS
    }
    return golden("shipped.json.xz", {stem: answers for stem, answers in found.items() if answers})


def test_the_pinned_models_are_the_shipped_ones(pinned):
    assert set(pinned) == set(filter(rankings, CONVOLUTION_MODELS))


def test_every_model_ranks_as_it_did(pinned):
    for stem, answers in pinned.items():
        assert rankings(stem).keys() == answers.keys(), stem
        for key, (in_domain, count, rows) in answers.items():
            ranking, where = rankings(stem)[key], f"{stem} on {key}"
            names, scores, times = ranking.names, ranking.scores, ranking.times_ms
            assert (ranking.in_domain, len(names)) == (in_domain, count), where
            for place, (name, score, time_ms) in enumerate(rows):
                now = names.index(name)  # Rounding may swap two that nearly tie.
                near = pytest.approx([score] * 2, abs=SCORE_ROUNDING)
                assert [scores[place], scores[now]] == near, where
                expected = time_ms and pytest.approx(time_ms, rel=5e-3)
                assert (times and times[now]) == expected, where
