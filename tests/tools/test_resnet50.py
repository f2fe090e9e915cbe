"""tools/resnet50.py, on a narrow network with random weights."""

import importlib
import threading

import pytest

from heurcache.dispatch import Dispatcher
from tools.resnet50_layers import layers

SMALL = ["--small", "--batch", "2"]
HANG = ["--hang-after", "layer2.0.conv1:layer2.0.conv2", "--deadline", "1"]


@pytest.fixture
def tool(monkeypatch):
    pytest.importorskip("torch")
    tool = importlib.import_module("tools.resnet50")
    monkeypatch.setattr(tool, "NEVER", threading.Event())
    yield tool
    tool.NEVER.set()  # A kernel still hung at exit would cut this process's teardown short.


def test_the_layers_are_resnet50s():
    problems = [layer.problem for layer in layers(1)]
    work = sum(
        p.output_shape[2] ** 2 * p.weight_shape[0] * p.weight_shape[1] * p.weight_shape[2] ** 2
        for p in problems
    )
    assert (len(problems), len(set(problems)), round(work / 1e7)) == (53, 23, 409)


@pytest.mark.parametrize("part", [[], ["--layers", "layer1.2.conv3:layer2.0.conv3"]])
def test_a_soak_with_a_hang_ends_with_the_right_logits(tool, capsys, tmp_path, part):
    trace = ["--trace", str(tmp_path / "trace.json")]
    assert tool.main([*SMALL, "--soak", "2", "--threads", "3", *HANG, *part, *trace]) == 0
    out = capsys.readouterr().out
    assert "6 loops on 3 threads" in out and "batch 2: right" in out and "cleanup" in out
    assert "traceEvents" in (tmp_path / "trace.json").read_text()


def test_one_slightly_wrong_layer_is_noticed(tool, capsys, monkeypatch):
    conv = Dispatcher.conv
    monkeypatch.setattr(
        Dispatcher, "conv", lambda *a: conv(*a) * (1.01 if tool.trail.get()[-1] == "conv1" else 1)
    )
    assert tool.main(SMALL) == 1 and "WRONG" in capsys.readouterr().out


def test_the_attached_module_gives_the_same_logits_and_gradients(tool, capsys):
    assert tool.main([*SMALL, "--attach"]) == 0
    assert "right; 53 layers dispatched" in capsys.readouterr().out
