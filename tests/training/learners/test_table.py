import csv
import json
import math
import zipfile

import numpy as np
import pytest

import heurcache as hc
from heurcache.devices.names import Arch
from heurcache.families.table import TABLE
from heurcache.formats.base import ReadOptions
from heurcache.formats.reading import read_datasets, read_for
from heurcache.formats.tables.measurements import read_records
from heurcache.model.build import open_package
from heurcache.model.model import network_of
from heurcache.model.package import pack
from heurcache.onnx_graph.reading import adds_its_inputs
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.verification import save
from heurcache.training import folds, pipeline
from heurcache.training.learners import table
from heurcache.training.learners.base import TrainingJob
from heurcache.training.learners.table.lists import MAX_LIST_LENGTH, Lists
from heurcache.training.learners.table.measurements import measurements_of
from tools import simulate_table as simulated

CONFIGS = simulated.configs(36)
SEEN, UNSEEN = CONFIGS[:28], CONFIGS[28:]
PROBLEM = {"m": 1000, "k": 512, "n": 4096, "dtype": "float16"}
COLUMNS = {"problem": simulated.PROBLEM, "config": simulated.CONFIG, "time": "time_ms"}


def write(path, rows):
    with open(path, "w", newline="") as stream:
        csv.writer(stream).writerows(rows)
    return path


def trained(path, steps=20, seed=0, start=None, progress=None, **options):
    pytest.importorskip("torch")
    datasets = read_datasets([path], ReadOptions("mm", **COLUMNS | options))
    job = TrainingJob(Arch("sm90"), "mm", seed, start, settings={"steps": steps})
    return pipeline.train(job, datasets, progress=progress)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    table = write(folder / "mm.csv", simulated.rows(simulated.problems(250), SEEN))
    save(trained(table, steps=250), folder)
    return folder


@pytest.fixture
def rank(folder):
    cache = hc.ModelCache([folder])
    return lambda problem, candidates=None: cache.rank("sm90", problem, "mm", candidates)


@pytest.fixture
def small(tmp_path):
    return write(tmp_path / "small.csv", simulated.rows(simulated.problems(20), SEEN[:5]))


@pytest.mark.parametrize(("candidates", "min_speed"), [(SEEN, 0.95), (UNSEEN, 0.9)])
def test_it_beats_any_fixed_pick_on_new_problems(rank, candidates, min_speed):
    speeds, picks, errors = [], [], []
    for problem in simulated.problems(100, seed=1):
        times = simulated.times_ms(problem, [list(config.values()) for config in candidates])
        ranking = rank(problem, candidates)
        speeds.append(times.min() / times)
        picks.append(speeds[-1][ranking.order[0]])
        errors.append(abs(math.log(ranking.times_ms[0] / times[ranking.order[0]])))
    assert np.mean(picks) > min_speed > np.mean(speeds, axis=0).max()
    assert np.median(errors) < 0.3


def test_a_problem_ranks_the_same_alone_and_in_a_batch(folder, rank):
    problems, cache = simulated.problems(5, seed=2), hc.ModelCache([folder])
    assert adds_its_inputs(zipfile.ZipFile(next(folder.glob("*.hcm"))).read("scorer.onnx"))
    for passed in (None, ["fast", *CONFIGS]):
        for in_batch, problem in zip(
            cache.rank_many("sm90", problems, "mm", passed), problems, strict=True
        ):
            alone = rank(problem, passed)
            assert alone.scores == pytest.approx(in_batch.scores, abs=1e-4)
            assert alone.times_ms[:-1] == pytest.approx(in_batch.times_ms[:-1], rel=1e-3)


def test_a_measured_problem_gets_its_winner_from_any_list(rank):
    for problem in simulated.problems(250)[:60]:
        winner = rank(problem).best
        respelt = problem | {"m": str(problem["m"]), "dtype": f"torch.{problem['dtype']}"}
        ranking = rank(respelt, CONFIGS[::-1])
        assert (ranking.best, ranking.measured) == (winner, True)


def test_candidates_keep_their_types_and_identity(rank):
    own = sorted(rank(PROBLEM).names, key=lambda config: list(config.values()))
    assert json.dumps(own) == json.dumps(sorted(SEEN, key=lambda config: list(config.values())))
    respelt = [{k.upper(): f"{v}.0" for k, v in config.items()} | {"other": 1} for config in SEEN]
    ranking = rank({"m": "1000", "k": 512.0, "n": 4096, "dtype": "torch.half", "x": []}, respelt)
    assert ranking.in_domain
    assert ranking.best is respelt[ranking.order[0]]
    assert ranking.scores == pytest.approx(rank(PROBLEM, SEEN).scores, abs=1e-4)


@pytest.mark.parametrize(
    "change", [{"dtype": "int8"}, {"dtype": 3}, {"m": 2**62}, {"m": 0}, {"k": -5}], ids=str
)
def test_a_strange_problem_is_ranked_but_not_in_domain(rank, change):
    ranking = rank(PROBLEM | change)
    assert np.isfinite(ranking.scores).all()
    assert [next(iter(change)) in caveat for caveat in ranking.caveats] == [True]


def test_extreme_candidates_get_scores_and_unreadable_ones_go_last(rank):
    huge, zero = dict.fromkeys(SEEN[0], 2**62), dict.fromkeys(SEEN[0], 0)
    unreadable = [{"block_m": 64}, "fast", SEEN[0] | {"block_m": "wide"}]
    ranking = rank(PROBLEM, [*unreadable, huge, zero])
    assert ranking.names[2:] == unreadable
    assert np.isfinite(ranking.scores).tolist() == [True, True, False, False, False]


def test_a_tile_beyond_the_measured_range_goes_behind_with_a_reason(rank):
    problem = PROBLEM | {"m": 8192, "n": 8192}
    usual = rank(problem, SEEN).names[len(SEEN) // 2]
    spills = {"block_m": 256, "block_n": 256, "block_k": 16, "num_stages": 2, "num_warps": 2}
    too_large = usual | {"block_m": 128, "block_n": 128, "block_k": 128, "num_stages": 5}
    ranking = rank(problem, [too_large, spills, usual])
    assert (ranking.order, ranking.in_domain) == ([2, 1, 0], True)
    assert "outside what was measured" in ranking.reasons[1] and "area" in ranking.reasons[1]
    assert "needs about 321 KiB of shared memory, of 227" in ranking.reasons[2]
    assert "first pick is outside" in rank(problem, [too_large, spills]).caveats[0]


def test_runs_that_worked_overrule_the_estimate_of_shared_memory(tmp_path):
    rows = [(m, 256, 256, 128, stages, stages) for m in range(1, 9) for stages in (2, 4)]
    path = write(tmp_path / "t.csv", [("m", "bm", "bn", "bk", "stages", "ms"), *rows])
    package = trained(path, problem=["m"], config=["bm", "bn", "bk", "stages"], time="ms")
    assert Ranker(open_package(package)).rank({"m": 3}).reasons == [None, None]


def test_other_compute_units_get_a_caveat(folder):
    cache = hc.ModelCache([folder])
    assert cache.rank("H200", PROBLEM, "mm").in_domain
    assert "the device has 78 compute units" in cache.rank("H20", PROBLEM, "mm").caveats[0]


def test_the_commands_take_a_table_model(cli, folder, tmp_path):
    model, table = folder / "sm90.mm.hcm", folder / "mm.csv"
    assert cli("verify", model)[0] == 0
    status, out, _ = cli(
        "eval", model, table, "--where", "dtype=fp16", "--report", tmp_path / "r.html"
    )
    assert (status, "fixed order" in out) == (0, True)
    assert "sm90.mm.hcm" in (tmp_path / "r.html").read_text()
    assert cli("diff", model, model, table)[0] == 0


def test_the_seed_decides_the_file_and_the_order_of_rows_does_not(small):
    first = pack(trained(small))
    header, *lines = small.read_text().splitlines(keepends=True)
    small.write_text(header + "".join(reversed(lines)))
    assert pack(trained(small)) == first
    assert trained(small, seed=1).members != trained(small).members


def test_held_out_problems_are_scored_unseen_and_then_learnt(small, monkeypatch):
    fitted, ticks = [], []
    domain_of = table.domain_of
    monkeypatch.setattr(table, "domain_of", lambda found: fitted.append(found) or domain_of(found))
    package = trained(small, progress=lambda *tick: ticks.append(tick))
    held = [problem for problem in fitted[1] if folds.fold(TABLE, problem) == 0]
    assert len(fitted[1]) == 20
    assert fitted[0] == [problem for problem in fitted[1] if problem not in held]
    assert package.metadata.held_out[0]["model"]["records"] == len(held) > 0
    assert ticks == [(done, 40) for done in range(1, 41)]


def test_a_starting_model_teaches_what_a_small_table_lacks(folder, tmp_path):
    start = hc.ModelCache([folder]).get_model("sm90", "mm")
    path = write(tmp_path / "few.csv", simulated.rows(simulated.problems(3, seed=2), SEEN[:4]))
    problems = simulated.problems(60, seed=1)

    def speed(package):
        rankings = Ranker(open_package(package)).rank_many(problems, SEEN)
        rows = [list(config.values()) for config in SEEN]
        times = [simulated.times_ms(problem, rows) for problem in problems]
        return np.mean([t.min() / t[r.order[0]] for t, r in zip(times, rankings, strict=True)])

    started = trained(path, steps=150, start=Ranker(start))
    assert speed(started) > 0.9 > speed(trained(path, steps=150))
    assert len(started.metadata.candidates) == len(SEEN)
    assert (
        sum(ranking.in_domain for ranking in Ranker(open_package(started)).rank_many(problems)) < 30
    )
    with pytest.raises(hc.InvalidInput, match=r"cannot start from .* it reads m, k, n, dtype"):
        trained(path, start=Ranker(start), problem=["m", "k", "n"])


def test_a_table_of_winners_alone_is_learnt(tmp_path):
    rows = [(n, "narrow" if n < 300 else "wide_v2", n >= 300) for n in range(8, 800, 8)]
    path = write(tmp_path / "won.csv", [("n", "kernel", "split"), *rows])
    options = {"problem": ["n"], "config": ["kernel", "split"], "time": None}
    model = open_package(trained(path, steps=60, **options))
    small, large = Ranker(model).rank_many([{"n": 50}, {"n": 700}])
    assert small.best == {"kernel": "narrow", "split": False}
    assert (large.best["kernel"], large.times_ms) == ("wide_v2", None)
    path.write_text(path.read_text().upper())
    assert read_for(network_of(model), [path], ReadOptions())[0].records[0] == (
        {"n": 8},
        (small.best,),
        None,
    )


def test_runs_that_are_all_close_to_the_best_are_winners(tmp_path, caplog):
    rows = [(n, n // 8 * 2 + odd, 1 + odd / 200) for n in range(40) for odd in (0, 1)]
    path = write(tmp_path / "t.csv", [("n", "kind", "ms"), *rows])
    package = trained(path, steps=60, problem=["n"], config=["kind"], time="ms")
    ranking = Ranker(open_package(package)).rank({"n": 19.5})
    assert (ranking.best["kind"] // 2, ranking.times_ms) == (2, None)
    assert "all count as winners" in caplog.text


def test_holding_out_by_columns_shows_what_whole_problems_hide(cli, tmp_path):
    """Each n has a winner of its own, which only its other rows tell."""
    pytest.importorskip("torch")
    rows = [(m, n, f"k{n}") for m in range(1, 9) for n in range(1, 13)]
    path = write(tmp_path / "t.csv", [("m", "n", "kernel"), *rows])
    [table] = read_datasets([path], ReadOptions("mm", problem=["m", "n"], config=["kernel"]))
    job = TrainingJob(Arch("sm90"), "mm", settings={"steps": 40})
    mixed, apart = (
        pipeline.train(job, [dataset]).metadata.held_out[0]
        for dataset in (table, table.held_out_by(["N"]))
    )
    assert (mixed["model"]["top1"], apart["model"]["top1"], apart["nearest"]["top1"]) == (1, 0, 0)
    assert "(n) groups" in apart["method"] and "nearest problem 0.0%" in apart["summary"]
    columns = "--problem", "m,n", "--config", "kernel", "--hold-out-by", "kernel"
    error = cli("train", path, "--arch", "sm90", "--solver", "mm", "-o", tmp_path, *columns)[2]
    assert "'kernel' is not part of the problem, which has m, n" in error


def test_a_kernel_is_offered_only_where_the_tuner_offered_it(tmp_path):
    rows = [
        (stage, n, f"{stage}_t{tile}", n + tile)
        for stage in ("up", "down")
        for n in range(1, 12)
        for tile in (16, 32)
    ]
    path = write(tmp_path / "t.csv", [("stage", "n", "kernel", "us"), *rows])
    model = open_package(trained(path, problem=["stage", "n"], config=["kernel"], time="us"))
    up, new = Ranker(model).rank_many([{"stage": "up", "n": 3}, {"stage": "new", "n": 3}])
    assert sorted(config["kernel"] for config in up.names) == ["up_t16", "up_t32"]
    assert (len(new.names), new.in_domain) == (4, False)
    assert read_for(network_of(model), [path], ReadOptions())[0].records[
        0
    ].times_ms == pytest.approx((0.017, 0.033))


def test_a_kind_of_value_may_occur_in_held_out_problems_alone(tmp_path):
    odd = next(n for n in range(99) if folds.fold(TABLE, {"n": n, "window": None}) == 0)
    problems = [(odd, "None"), *((n, 64) for n in range(1, 12))]
    rows = [(*problem, tile, tile) for problem in problems for tile in (8, 16)]
    path = write(tmp_path / "t.csv", [("n", "window", "tile", "ms"), *rows])
    package = trained(path, problem=["n", "window"], config=["tile"], time="ms")
    assert package.metadata.held_out
    assert Ranker(open_package(package)).rank({"n": odd}).in_domain


def test_the_smallest_table_trains_with_a_warning(tmp_path, caplog):
    rows = [("n", "tile", "ms"), (1, 8, 2), (1, 16, 1), (1, 32, -1)]
    path = write(tmp_path / "t.csv", rows)
    package = trained(path, steps=60, problem=["n"], config=["tile"], time="ms")
    ranking = Ranker(open_package(package)).rank({"n": 1})
    assert [config["tile"] for config in ranking.names] == [16, 8, 32]
    assert (package.metadata.held_out, "quality is unknown" in caplog.text) == ([], True)


@pytest.mark.parametrize(
    ("rows", "message"),
    [([(1, 8, 2), (2, 8, 1)], "nothing to rank"), ([(1, 8, 2), (2, 16, 1)], "leave out --time")],
)
def test_a_table_that_teaches_nothing_is_refused(tmp_path, rows, message):
    path = write(tmp_path / "t.csv", [("n", "tile", "ms"), *rows])
    with pytest.raises(hc.InvalidInput, match=message):
        trained(path, problem=["n"], config=["tile"], time="ms")


def test_a_table_past_the_budgets_is_sampled(small, monkeypatch):
    for name, limit in {"_MAX_PROBLEMS": 9, "_MAX_CONFIGS": 4, "_MAX_KNOWN": 3}.items():
        monkeypatch.setattr(table, name, limit)
    model = open_package(trained(small))
    assert len(model.candidates) == 3
    assert all(ranking.in_domain for ranking in Ranker(model).rank_many(simulated.problems(20)))


def test_a_long_list_is_sampled_without_repeats(tmp_path):
    path = simulated.write(tmp_path / "t.csv", 3, 200)
    lists = Lists(measurements_of(read_records([path], *COLUMNS.values())))
    batch = lists.batch(lists.usable, np.random.default_rng(0))
    assert len(set(batch.pairs.tolist())) == 3 * MAX_LIST_LENGTH
    assert (batch.pairs // 200 == batch.problem_of).all()
    assert (batch.losses[batch.positions == 0] == 0).all()
