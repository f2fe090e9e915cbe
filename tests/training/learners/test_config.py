import numpy as np
import pytest

from heurcache import HeurcacheError
from heurcache.devices.names import Arch
from heurcache.families.base import Record
from heurcache.families.conv import CONV
from heurcache.model.build import open_package
from heurcache.model.package import pack
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.verification import verify
from heurcache.training import pipeline
from heurcache.training.folds import fold
from heurcache.training.learners import config
from heurcache.training.learners.base import TooFewRecords, TrainingJob
from heurcache.training.learners.config.winner_table import Win, WinGroup, WinnerTable
from tests.training.winners import ASSEMBLY, SOLVER, TWIN, by_width, ck, conv, winners
from tests.training.world import dataset

torch = pytest.importorskip("torch")

MINE, THEIRS = "gfx942130.udb.txt", "gfx950100.udb.txt"


def train(records, solver=SOLVER, steps=40, twin=(), related=(), progress=None, **options):
    job = TrainingJob(Arch("gfx942"), solver, settings={"steps": steps}, **options)
    datasets = [dataset(records, MINE, solver), dataset(twin, MINE, TWIN)]
    return pipeline.train(job, datasets, [dataset(related, THEIRS, solver)], progress)


@pytest.fixture(scope="module")
def package():
    return train(winners())


def test_it_beats_the_most_popular_order_on_unseen_layers(package):
    (score,) = package.metadata.held_out
    assert score["model"]["records"] == 60
    assert score["model"]["top1"] > 0.9 > 0.6 > score["fixed_order"]["top1"]
    assert list(package.metadata.trained_compute_units) == [304]
    assert verify(open_package(package)) == 3


def test_a_configuration_never_seen_is_placed_by_its_parameters(package):
    ranker, unseen = Ranker(open_package(package)), [ck(16), ck(512)]
    assert ranker.rank(conv(64, 16), unseen).best == ck(16)
    assert ranker.rank(conv(64, 1024), unseen).best == ck(512)


def test_the_same_seed_gives_the_same_file():
    calls = []
    first = pack(train(winners(), steps=2, progress=lambda *call: calls.append(call)))
    assert first == pack(train(winners(), steps=2)) != pack(train(winners(), steps=2, seed=1))
    assert calls == [(done, 12) for done in range(1, 13)]


@pytest.mark.parametrize("rule", [by_width, lambda outputs, _: str(outputs)])
def test_the_graphs_score_as_the_network_does(rule, monkeypatch):
    from heurcache.training.learners.config.network import ConfigNetwork

    networks, graphs = [], ConfigNetwork.graphs
    monkeypatch.setattr(ConfigNetwork, "graphs", lambda n, a: networks.append(n) or graphs(n, a))
    job = TrainingJob(Arch("gfx942"), SOLVER, settings={"steps": 5, "detail": 0.3})
    own, related = ([dataset(winners(rule), name, SOLVER)] for name in (MINE, THEIRS))
    learner = config.ConfigLearner(job, own, related)
    model = open_package(learner.fit(own, related, lambda: None, final=True))
    network, contest = networks[0].eval(), networks[0]._winner_table
    for index in (0, 25, 59):
        expected = network(torch.tensor([index]))[0].detach().numpy()
        ranking = Ranker(model).rank(contest.wins[index].problem)
        places = [contest.names.index(name) for name in ranking.names]
        assert list(ranking.scores) == pytest.approx(expected[places], abs=2e-3)


def test_no_held_out_layer_comes_in_through_another_device(monkeypatch):
    fits, real = [], config.WinnerTable
    monkeypatch.setattr(config, "WinnerTable", lambda wins: fits.append(wins) or real(wins))
    train(winners(), twin=winners(dims=3), steps=2, related=winners())
    assert {len({win.group for win in wins}) for wins in fits} == {3}
    missing = [set(range(5)) - {fold(CONV, win.problem) for win in wins} for wins in fits]
    assert missing == [{0}, {1}, {2}, {3}, {4}, set()]


def test_it_offers_a_twins_winners_but_not_another_archs():
    twin = winners(lambda _, window: ck(64, "OddC" if window == 1 else "Default"), dims=3)
    related = winners(lambda *_: ck(128))
    model = open_package(train(winners(), twin=twin, steps=2, related=related))
    assert set(model.candidates) == {r.candidates[0] for r in winners()} | {ck(64)}


def test_a_name_with_another_suffix_is_not_borrowed_from_a_twin():
    twin = winners(lambda *_: ck(64) + "+4", dims=3)
    assert ck(64) + "+4" not in open_package(train(winners(), twin=twin, steps=2)).candidates


@pytest.mark.parametrize(("other", "is_borrowed"), [("gfx950100", True), ("gfx90a6e", False)])
def test_assembly_kernels_are_borrowed_from_archs_that_share_them(other, is_borrowed):
    solver = "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC"
    theirs = ASSEMBLY.removesuffix("205") + "207"
    own_dataset = dataset(winners(lambda *_: ASSEMBLY), MINE, solver)
    other_dataset = dataset(winners(lambda *_: theirs + "[1]"), f"{other}.udb.txt", solver)
    own = [own_dataset._replace(device=Arch("gfx942"))]
    related = [other_dataset._replace(device=Arch(other[:6]))]
    learner = config.ConfigLearner(
        TrainingJob(Arch("gfx942"), solver, settings={"steps": 2}), own, related
    )
    known = learner.fit(own, related, lambda: None, final=True).metadata.candidates
    expected = [ASSEMBLY, theirs] if is_borrowed else [ASSEMBLY]
    assert [candidate.name for candidate in known] == expected


@pytest.mark.parametrize(("count", "dtypes"), [(10, ["bf16", "fp16"]), (1000, ["bf16"])])
def test_a_type_with_many_wins_is_offered_only_its_own_kernels(count, dtypes):
    device = Arch("gfx942")
    wins = [Win(conv(8, 8), ck(32), SOLVER, device)]
    wins += [Win(conv(8, 8, dtype="fp16"), ck(64), SOLVER, device)] * count
    known = WinnerTable(wins).known[WinGroup("gfx942", SOLVER, is_guess=False)]
    seen = {candidate.name: candidate.seen for candidate in known}
    assert seen[ck(32)] == {"dtype": dtypes}


def test_the_first_database_counts_where_two_differ():
    job = TrainingJob(Arch("gfx942"), SOLVER, settings={"steps": 2})
    new, old = (winners(lambda *_, tile=tile: ck(tile)) for tile in (32, 64))
    datasets = [dataset(new, MINE, SOLVER), dataset(old, "gfx942130.db", SOLVER)]
    assert list(open_package(pipeline.train(job, datasets)).candidates) == [ck(32)]


def test_a_recorded_win_overrules_the_name():
    odd = Record(conv(3, 16), (ck(32),), None)
    ranker = Ranker(open_package(train([*winners(), odd], steps=2)))
    assert list(ranker.rank(conv(3, 16)).names) == [ck(32)]


@pytest.mark.parametrize("spell", ["{}".format, "1,{},4".format, "plan <{}> of mine".format])
def test_numbers_and_opaque_text_are_learnt(spell):
    records = winners(lambda outputs, _: spell(8 if outputs <= 64 else 300))
    ranker = Ranker(open_package(train(records, "Mine", steps=25)))
    assert [ranker.rank(conv(48, outputs)).best for outputs in (20, 700)] == [spell(8), spell(300)]
    assert ranker.rank(conv(48, 20), ["what?", spell(300)]).scores[1] == -np.inf


def test_one_winner_everywhere_is_no_better_than_the_fixed_order():
    (score,) = train(winners(lambda *_: "only"), "Mine", steps=2).metadata.held_out
    assert not score["beats_fixed_order"]


def test_a_starting_model_teaches_what_few_records_lack(package):
    wide = [record for record in winners() if record.problem.weight_shape[0] > 64]
    started = train(wide, start=Ranker(open_package(package)))
    assert Ranker(open_package(started)).rank(conv(64, 16)).best == ck(32)
    assert started.metadata.provenance["records"] == len(wide)
    with pytest.raises(HeurcacheError, match="not a model of Mine"):
        train(winners(), "Mine", start=Ranker(open_package(package)))


def test_too_few_winners():
    with pytest.raises(TooFewRecords, match=f"{SOLVER}: 9 with"):
        train(winners()[:9], twin=winners(dims=3))
