"""Runs tools/resnet50.py on a narrow network with random weights."""

import importlib
import math
import threading

import pytest

from heurcache.dispatch import Dispatcher
from tools.resnet50_layers import layers

SMALL = ["--small", "--batch", "2"]
HANG = ["--hang-after", "layer2.0.conv1:layer2.0.conv2", "--deadline", "1"]


@pytest.fixture
def tool(monkeypatch):
    pytest.importorskip("torch")
    end_of_hang = threading.Event()
    monkeypatch.setattr("tools.resnet50_faults.NEVER", end_of_hang)
    yield importlib.import_module("tools.resnet50")
    end_of_hang.set()  # A kernel that still hangs at exit would cut this process's teardown short.


def test_the_layers_are_resnet50s():
    problems = [layer.problem for layer in layers(1)]
    multiply_adds = sum(
        math.prod(problem.output_shape[2:]) * math.prod(problem.weight_shape)
        for problem in problems
    )
    assert (len(problems), len(set(problems))) == (53, 23)
    assert round(multiply_adds / 1e9, 2) == 4.09


@pytest.mark.parametrize("layer_options", [[], ["--layers", "layer1.2.conv3:layer2.0.conv3"]])
def test_a_soak_with_a_hang_ends_with_the_right_logits(tool, capsys, tmp_path, layer_options):
    trace = ["--trace", str(tmp_path / "trace.json")]
    soak = ["--soak", "2", "--threads", "3"]
    assert tool.main([*SMALL, *soak, *HANG, *layer_options, *trace]) == 0
    out = capsys.readouterr().out
    assert "6 loops on 3 threads" in out and "batch 2: right" in out and "cleanup" in out
    assert "traceEvents" in (tmp_path / "trace.json").read_text()


def test_one_slightly_wrong_layer_is_noticed(tool, capsys, monkeypatch):
    from tools.resnet50_networks import recent_layers

    conv = Dispatcher.conv

    def conv_with_a_wrong_first_layer(*arguments):
        output = conv(*arguments)
        return output * 1.01 if recent_layers.get()[-1] == "conv1" else output

    monkeypatch.setattr(Dispatcher, "conv", conv_with_a_wrong_first_layer)
    assert tool.main(SMALL) == 1
    assert "WRONG" in capsys.readouterr().out


def test_the_attached_module_gives_the_same_logits_and_gradients(tool, capsys):
    assert tool.main([*SMALL, "--attach"]) == 0
    assert "right; 53 layers dispatched" in capsys.readouterr().out
