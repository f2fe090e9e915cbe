import math

import numpy as np
import pytest

from heurcache import ConvProblem
from heurcache.devices.names import Arch
from heurcache.errors import InvalidInput
from heurcache.families.base import Record
from heurcache.families.conv import CONV
from heurcache.formats.records import winner_of
from heurcache.model.build import open_package
from heurcache.model.model import load_model
from heurcache.model.package import pack
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.verification import save
from heurcache.training import pipeline
from heurcache.training.folds import fold
from heurcache.training.learners import solver
from heurcache.training.learners.base import TooFewRecords, TrainingJob
from tests import toy
from tests.training.world import QUICK, conv, dataset, records, score_model

pytest.importorskip("torch")

ARCH = Arch("gfx942")


def train(found, related=(), progress=None, **options):
    own = [dataset(found, "gfx942130.HIP.fdb.txt")]
    return pipeline.train(TrainingJob(ARCH, **options), own, [dataset(related)], progress)


@pytest.fixture(scope="module")
def trained():
    steps = []
    found = records() + records("backward_weights")
    return train(found, settings=QUICK, progress=lambda *step: steps.append(step)), steps


def test_it_learns_the_rule_and_the_times(trained):
    figures = score_model(open_package(trained[0]), records(channels=(40, 104, 200)))
    assert figures.slowdown == 0
    assert figures.open == 1
    assert figures.time_error < 0.25


def test_a_small_database_is_cross_validated(trained):
    (entry,) = trained[0].metadata.held_out
    assert entry["model"]["records"] == 2 * len(records())
    assert entry["model"]["slowdown"] < 0.05 < entry["fixed_order"]["slowdown"]


def test_progress_counts_every_step_once(trained):
    total = 6 * QUICK["steps"]
    assert trained[1] == [(done, total) for done in range(1, total + 1)]


def test_it_knows_its_device_and_domain(trained):
    ranker = Ranker(open_package(trained[0]))
    assert trained[0].metadata.trained_compute_units == [304]
    assert sorted(ranker.rank(conv()).names) == ["ConvLargeFwd", "ConvSmallFwd"]
    assert ranker.rank(conv()).in_domain
    assert "dtype is int8" in ranker.rank(conv(dtype="int8")).caveats[0]


def test_scores_are_finite_for_the_largest_sizes(trained):
    largest = 2**31 - 1
    problem = ConvProblem((largest,) * 4, (largest, largest, 1, 1), direction="backward_weights")
    assert np.isfinite(Ranker(open_package(trained[0])).rank(problem).scores).all()


def test_the_seed_alone_decides_the_file(quick):
    first, again, other = (pack(train(records(), seed=seed)) for seed in (3, 3, 4))
    assert first == again != other


def test_no_fit_that_is_scored_sees_the_held_out_layers(quick, monkeypatch):
    seen, examples_of = [], solver.examples_of

    def spy(found, *rest):
        seen.append({fold(CONV, record.problem) for record in found})
        return examples_of(found, *rest)

    monkeypatch.setattr(solver, "examples_of", spy)
    train(records(), related=records("backward_data"))
    assert seen == [{1, 2, 3, 4}, {0, 1, 2, 3, 4}]


def test_related_records_add_solvers_but_no_domain(quick):
    package = train(records(), related=records("backward_data"))
    ranking = Ranker(open_package(package)).rank(conv(batch=128, direction="backward_data"))
    assert (ranking.best, ranking.in_domain) == ("ConvLargeBwd", False)


def test_a_borrowed_domain_has_our_times_and_a_higher_expected_slowdown(quick):
    def upset(record):  # Its winner is our runner-up.
        return record._replace(times_ms=tuple(reversed(record.times_ms)))

    theirs = records(slow=3)
    lent = [*map(upset, theirs[:20]), *theirs[20:], *records("backward_data", slow=3)]
    ours = records(channels=range(16, 400, 8))
    package = train(ours, related=lent, settings={**QUICK, "borrow_domain": True})
    ranking = Ranker(open_package(package)).rank(conv(batch=128, direction="backward_data"))
    assert (ranking.in_domain, ranking.measured) == (True, False)
    assert ranking.times_ms[0] == pytest.approx(64 * 128 / 1000, rel=0.5)
    assert ranking.expected_slowdown >= package.metadata.doubt.lent_loss > 0.05


def test_a_measured_winner_is_stored_but_does_not_improve_the_held_out_score(quick):
    found = records()
    place = [fold(CONV, record.problem) for record in found].index(0)
    problem, names, times = found[place]
    found[place] = Record(problem, names, (times[0], min(times) / 2, *times[2:]))
    package = train(found)
    ranker = Ranker(open_package(package))
    rankings = ranker.rank_many([record.problem for record in found])
    assert [ranking.best for ranking in rankings] == list(map(winner_of, found))
    assert not ranker.rank(conv(batch=3)).measured
    assert package.metadata.held_out[0]["model"]["top1"] < 1


def test_offer_apart_prefers_a_solver_that_is_usually_listed(quick):
    found = records()
    for place in range(0, len(found), 5):
        problem, names, times = found[place]
        found[place] = Record(problem, (*names, "Rare"), (*times, min(times) / 2))
    apart = {**QUICK, "offer_apart": True}
    ranker = Ranker(open_package(train(found, settings=apart)))
    unseen = [record.problem for record in records(channels=(40, 104))]
    assert "Rare" not in {ranking.best for ranking in ranker.rank_many(unseen)}
    with_candidates = ranker.rank_many(unseen, ["ConvLargeFwd", "Rare"])
    assert {ranking.best for ranking in with_candidates} == {"Rare"}


def test_a_kernel_that_fails_goes_last(quick):
    found = [Record(p, (*names, "broken"), (*times, math.inf)) for p, names, times in records()]
    found.append(Record(conv(7), ("broken", "ConvSmallFwd"), (math.inf, math.inf)))
    assert Ranker(open_package(train(found))).rank(conv()).names[-1] == "broken"


def test_starting_from_a_model_takes_over_its_weights(quick, trained, tmp_path):
    start = load_model(save(trained[0], tmp_path))
    same = open_package(train(records(), start=Ranker(start), settings={"rate": 0.0, "steps": 1}))
    before, after = (Ranker(model).rank(conv(side=1)) for model in (start, same))
    np.testing.assert_allclose(after.scores, before.scores, atol=0.01)
    np.testing.assert_allclose(after.times_ms, before.times_ms, rtol=0.01)


def test_starting_from_a_model_learns_the_new_and_keeps_the_old(quick, trained, tmp_path):
    start = load_model(save(trained[0], tmp_path))
    own = records("backward_data", channels=range(16, 200, 16), slow=5)
    package = train(own, start=Ranker(start))
    model = open_package(package)
    assert score_model(model, own).slowdown < 0.02
    assert score_model(model, records("backward_weights")).slowdown < 0.1
    assert "may have seen them" in package.metadata.held_out[0]["method"]
    assert package.metadata.provenance["started_from"]["sha256"] == start.digest


def test_a_model_with_another_architecture_is_refused_as_a_start(quick, tmp_path):
    with pytest.raises(InvalidInput, match="cannot start from"):
        train(records(), start=Ranker(load_model(toy.write(tmp_path))))


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (records()[:10], "10 with two or more times"),
        ([Record(p, names[:1], times[:1]) for p, names, times in records()], ": 0 with two"),
        (
            [record for record in records() if fold(CONV, record.problem) == 1],
            "none can be held out",
        ),
    ],
)
def test_too_little_data_is_refused(found, message):
    with pytest.raises(TooFewRecords, match=message):
        train(found)
