import json

import pytest

from heurcache.cache import source
from heurcache.dispatch import Kernel, NoKernel, profile
from tests.dispatch.rig import PROBLEM, QUICK, W, X, batch, eventually, gives, write_model
from tests.toy import HANG_S


def nodes(dispatcher):
    def walk(node, parent):
        path = f"{parent}/{node['name']}"
        yield path, node
        for child in node["children"]:
            yield from walk(child, path)

    (root,) = json.loads(dispatcher.profile.json())["tree"]
    return dict(walk(root, ""))


def test_a_model_is_loaded_once_however_many_threads_wait_for_it(
    make, tmp_path, callers, block, monkeypatch
):
    write_model(tmp_path, ["k"])
    slow, load, arrived = block(), source.load_model, []
    monkeypatch.setattr(source, "load_model", lambda *a: slow() or load(*a))
    dispatcher = make(gives("k", 1))

    def work():
        arrived.append(None)
        for _ in range(10):
            dispatcher.conv(X, W)

    calls = [callers.submit(work) for _ in range(32)]
    eventually(lambda: len(arrived) == 32)
    slow.release.set()
    for call in calls:
        call.result(HANG_S)
    tree = nodes(dispatcher)
    assert {path: node["calls"] for path, node in tree.items()} == {
        "/dispatch": 320,
        "/dispatch/rank": 320,
        "/dispatch/rank/model load": 1,
        "/dispatch/kernel": 320,
        "/dispatch/kernel/k": 320,
    }
    whole = tree["/dispatch"]["total_us"]
    assert sum(node["self_us"] for node in tree.values()) == pytest.approx(whole)
    assert tree["/dispatch/rank"]["share"] == tree["/dispatch/rank"]["total_us"] / whole
    lines = dispatcher.profile.tree().splitlines()
    assert " ".join(lines[0].split()) == "Stage Calls Total µs Per call µs Self µs Share"
    assert lines[3].startswith("    model load ") and lines[3].split()[2] == "1"


def test_the_summary_counts_calls_and_kernel_runs_apart(make):
    dispatcher = make(Kernel("raises", lambda *_: 1 / 0), gives("good", 1))
    for _ in range(4):
        dispatcher.conv(X, W)
    header, op, problem = (line.split() for line in dispatcher.profile.summary().splitlines())
    assert " ".join(header) == "Op Target Runs Kernel runs Total µs Avg µs"
    assert op[:4] == ["conv2d", "cpu", "4", "5"]
    assert problem[:4] == [PROBLEM.key, "good", "4", "5"]
    assert float(op[5]) == pytest.approx(float(op[4]) / 4, abs=0.1)
    dispatcher.profile.clear()
    assert json.loads(dispatcher.profile.json()) == {"format": 1, "summary": [], "tree": []}


def test_a_failed_call_is_counted(make):
    dispatcher = make(Kernel("raises", lambda *_: 1 / 0))
    with pytest.raises(NoKernel):
        dispatcher.conv(X, W)
    assert "(failed)" in dispatcher.profile.summary()


def test_the_trace_shows_a_hang_and_its_cleanup_inside_the_call(make, block):
    dispatcher = make(Kernel("hangs", block()), gives("good", 1), deadlines=QUICK)
    dispatcher.conv(X, W)
    call, *inner = json.loads(dispatcher.profile.chrome_trace())["traceEvents"]
    assert [event["name"] for event in inner] == [
        "rank",
        "model search",
        "hangs",
        "cleanup",
        "good",
    ]
    assert call["args"] == {"problem": PROBLEM.key} and inner[2]["dur"] >= QUICK.kernel * 1e6
    for event in inner:
        assert (event["ph"], event["tid"]) == ("X", call["tid"])
        assert call["ts"] <= event["ts"] <= event["ts"] + event["dur"] <= call["ts"] + call["dur"]


def test_memory_is_bounded_and_counts_stay_exact(make, monkeypatch):
    monkeypatch.setattr(profile, "MAX_ROWS", 3)
    monkeypatch.setattr(profile, "MAX_TRACED_CALLS", 2)
    dispatcher = make(gives("k", 1))
    for n in range(1, 11):
        dispatcher.conv(batch(n), W)
    (op,) = json.loads(dispatcher.profile.json())["summary"]
    assert op["runs"] == 10 and len(op["problems"]) == 4
    assert dispatcher.profile.chrome_trace().count('"name": "dispatch"') == 2
