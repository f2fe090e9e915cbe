import json
import subprocess

import pytest

from heurcache import ConvProblem, ModelCache, Ranking, default_cache
from heurcache.cache.view import CacheView
from heurcache.workload import Workload
from heurcache.workload.plan import Plan
from heurcache.workload.report import bar_labels, summary
from tests import fixed, toy

GTC = "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC"


def layer(batch, **options):
    return ConvProblem((batch, 64, 8, 8), (64, 64, 3, 3), **options)


SMALL, LARGE, ODD = layer(1), layer(2), layer(3, dtype="fp16", layout="NHWC")


@pytest.fixture
def plan(cli, tmp_path):
    fixed.write(tmp_path, {GTC: 0.5}, domain=[{"dtype": ["fp32", "bf16"], "layout": "NCHW"}])
    path = tmp_path / "<b>net.txt"
    Workload({SMALL: 1, LARGE: 6, ODD: 3}).save(path)

    def run(*more):
        status, out, err = cli("plan", path, "--arch", "gfx942", "--models", tmp_path, *more)
        assert status == 0, err
        return out

    return run


def test_problems_are_sorted_by_their_share_of_the_time(plan):
    lines = [" ".join(line.split()) for line in plan().splitlines()]
    assert lines[1:4] == [
        f"60.0% 6 0.5000 0.2 MiB unknown {LARGE.key} {GTC}",
        f"30.0% 3 0.5000 0.1 MiB out of domain {ODD.key} {GTC}",
        f"10.0% 1 0.5000 0.2 MiB unknown {SMALL.key} {GTC}",
    ]
    assert lines[5].startswith("Total: 5.00 ms")
    assert "1 problems with 30% of that time" in lines[6]
    # The change to fp32 alters 30% of the time, but none of that is in the domain.
    assert lines[8:] == [
        "with problems known time covered total ms change",
        "bf16 2 of 3 70% 5.00 +0%",
    ]
    document = json.loads(plan("--json", "--top", "1", "--budget", "1"))
    assert document["total_ms"] == pytest.approx(5)
    assert [(row["problem"], row["calls"]) for row in document["problems"]] == [(LARGE.key, 6)]
    assert document["tune"] == [LARGE.driver_line]


def test_a_change_predicts_the_plan_of_the_changed_workload(tmp_path):
    toy.write(tmp_path)
    ranker = CacheView(ModelCache([tmp_path]), "gfx942").ranker()
    backward = layer(1, direction="backward_weights")
    plan = Plan(Workload({SMALL: 2, ODD: 5, backward: 1}), ranker)
    assert list(plan.unranked) == [backward]
    change = next(change for change in plan.changes() if change.name == "channels-last")
    after = Plan(Workload({layer(1, layout="NHWC"): 2, ODD: 5}), ranker)
    assert (change.affected, change.known) == (1, 1)
    assert change.after_ms != change.before_ms
    assert plan.total_ms + change.after_ms - change.before_ms == pytest.approx(after.total_ms)


def test_a_budget_gives_a_script_that_tunes_the_largest_expected_savings(plan, monkeypatch):
    slowdowns = {SMALL: 0.25, LARGE: 0.001, ODD: 0.25}
    monkeypatch.setattr(
        Ranking, "expected_slowdown", property(lambda ranking: slowdowns[ranking._problem])
    )
    script = plan("--budget", "2")
    assert "expected to save 0.4000 of 5.00 ms" in script
    assert ConvProblem.parse_all(script) == [ODD, SMALL]
    driver = 'MIOpenDriver() { printenv MIOPEN_FIND_ENFORCE; echo MIOpenDriver "$@"; }\n'
    ran = subprocess.run(["sh", "-c", driver + script], capture_output=True, text=True, check=True)
    assert ran.stdout.splitlines() == [
        line for problem in (ODD, SMALL) for line in ("SEARCH_DB_UPDATE", problem.driver_line)
    ]


def test_the_report_is_one_page_with_names_escaped(plan, tmp_path):
    pytest.importorskip("matplotlib")
    plan("--report", tmp_path / "plan.html", "--budget", "1")
    page = (tmp_path / "plan.html").read_text()
    assert "&lt;b&gt;net.txt on gfx942" in page
    assert 'alt="3 of 3 problems take 100% of the time" src="data:image/png' in page
    assert all(text in page for text in (SMALL.key, LARGE.driver_line, "Total: 5.00 ms"))


def test_bars_name_layers_and_naive_picks_are_marked(tmp_path):
    fixed.write(tmp_path, {"ConvDirectNaiveConvFwd": 1})
    depthwise = ConvProblem((8, 32, 20, 30), (32, 1, 5, 3), 2, groups=32, dtype="fp16")
    workload = Workload({depthwise: 4, SMALL: 1})
    plan = Plan(workload, CacheView(ModelCache([tmp_path]), "gfx942").ranker())
    labels = [label.replace("\N{MULTIPLICATION SIGN}", "x") for label in bar_labels(plan.steps)]
    assert labels == [
        "5x3 32→32, stride 2, depthwise, input 20x30, batch 8, fp16, 4 calls (naive)",
        "3x3 64→64, input 8x8, batch 1, fp32 (naive)",
    ]
    assert "naive solver, its last resort, for 2 problems with 100%" in summary(plan)[-1]


def test_mistakes_are_named(cli, tmp_path):
    path = tmp_path / "net.txt"
    Workload({SMALL: 1}).save(path)
    toy.write(tmp_path, times=False)
    for more, words in [
        ([], "give a workload's file"),
        ([path, "--size", "batch"], "--size is as batch=8"),
        ([path, "--size", "batch=8"], "--size goes with an ONNX file"),
        ([path, "--models", tmp_path], "predicts no times"),
    ]:
        status, _, err = cli("plan", "--arch", "gfx942", *more)
        assert (status, words in err) == (2, True), err


def test_tf32_counts_as_fp32_on_a_gpu_without_it():
    workload = Workload({SMALL: 2, layer(1, tf32=True): 3})
    (step,) = Plan(workload, CacheView(default_cache(), "MI250").ranker()).steps
    assert (step.problem, step.calls) == (SMALL, 5)
