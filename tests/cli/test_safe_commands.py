"""No command loses a user's file, or drops one of the values that it was given."""

import csv
import json
import shutil
from pathlib import Path

import onnx
import pytest

from heurcache import ConvProblem
from heurcache.formats.tables.append import Appender
from heurcache.formats.timings import Device, Result
from heurcache.formats.tuners.gathering import gather
from heurcache.tuning.selection import is_file_of_winners, write_winners
from tests import toy

FIXTURES = Path(__file__).parents[1] / "fixtures"
KEY = "4-9-9-3x3-2-7-7-1-0x0-1x1-1x1-0-NCHW-FP32-F"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy.write(tmp_path / "models")
    Path("net.txt").write_text(f"{KEY}\n")


def another_network():
    graph = onnx.helper.make_graph([], "mine", [], [])
    return onnx.helper.make_model(graph).SerializeToString()


@pytest.mark.parametrize(
    ("arguments", "output", "mine"),
    [
        ("export onnx --arch gfx942 --models models -o", "net.onnx", another_network()),
        ("export onnx --arch gfx942 --models models -o", "net.onnx", b"\xff not a graph"),
        (f"convert {FIXTURES}/tuners/cutlass.csv -o", "runs.csv", b"problem,configuration\n1,2\n"),
    ],
    ids=["a network", "binary", "a table"],
)
def test_a_command_replaces_only_its_own_output(cli, arguments, output, mine):
    Path(output).write_bytes(mine)
    status, _, err = cli(*arguments.split(), output)
    assert (status, Path(output).read_bytes()) == (2, mine)
    assert f"{output} exists" in err and "--force" in err
    assert cli(*arguments.split(), output, "--force")[0] == 0
    assert Path(output).read_bytes() != mine
    assert cli(*arguments.split(), output)[0] == 0


@pytest.mark.parametrize("arguments", ["plan net.txt", "eval gfx942.ufdb.txt"])
def test_a_report_replaces_only_a_report(cli, arguments, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # It is slow.
    Path("gfx942.ufdb.txt").write_text(f"{KEY}=FwdA:1,0,miopenA;FwdB:2,0,miopenB\n")
    command = [*arguments.split(), "--arch", "gfx942", "--models", "models", "--report", "a.html"]
    Path("a.html").write_text("<!doctype html><title>Mine</title>")
    assert "a.html exists" in cli(*command)[2]
    assert "Mine" in Path("a.html").read_text()
    assert (cli(*command, "--force")[0], cli(*command)[0]) == (0, 0)
    shutil.copy(FIXTURES / "report-1.html", "a.html")
    assert cli(*command)[0] == 0


def test_tune_refuses_to_replace_a_file_before_it_times_anything(cli):
    Path("w.json").write_text('{"lr": "0.1"}')
    assert "w.json exists" in cli("tune", "net.txt", "-o", "t.jsonl", "--winners", "w.json")[2]
    assert not Path("t.jsonl").exists()
    write_winners("w.json", [Result(Device("cpu", "a"), ConvProblem.parse(KEY), "direct", "ok", 1)])
    assert is_file_of_winners("w.json")


def test_an_empty_file_is_replaced_but_never_an_input(cli):
    shutil.copy(FIXTURES / "tuners" / "cutlass.csv", "in.csv")
    Path("out.csv").touch()
    assert cli("convert", "in.csv", "-o", "out.csv")[0] == 0
    assert "which is an input" in cli("convert", "in.csv", "-o", "in.csv", "--force")[2]


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        (f"rank --arch gfx942 --arch=gfx90a {KEY}", "--arch"),
        ("rank --arch gfx942 --file net.txt --file other.txt", "--file"),
        ("export vllm --device H100 --model m --tp 4 --tp 8 -o out", "--tp"),
        ("export onnx --arch gfx942 -o a.onnx --output b.onnx", "--output"),
        ("plan net.onnx --arch gfx942 --size batch=1 --size batch=2", "--size"),
    ],
)
def test_an_option_that_is_repeated_with_another_value_is_refused(cli, arguments, option):
    status, out, err = cli(*arguments.split())
    assert (status, out) == (2, "")
    assert err.startswith(f"error: {option} ") and "more than" in err


def test_an_option_may_be_repeated_with_the_same_value(cli):
    options = ["--arch", "gfx942", "--models", "models", "--json"]
    assert cli("rank", *options, *options, KEY)[:2] == cli("rank", *options, KEY)[:2]
    assert cli("rank", *options, *options, KEY)[0] == 0


@pytest.mark.parametrize("line_break", ["\r", "\n", "\r\n"])
def test_a_line_break_in_a_cell_starts_no_row(cli, line_break):
    text = f"a{line_break}=1+1"
    cache = {
        "kernel_name": "\t=2+2",
        "problem_size": 8,
        "tune_params_keys": [text],
        "cache": {"0": {text: text, "time": 1.5}, "1": {text: "b", "time": 2.5}},
    }
    Path("cache.json").write_text(json.dumps(cache))
    assert cli("convert", "cache.json", "-o", "runs.csv")[0] == 0
    for time_ms in (1.5, 2.5):
        Appender("recorded.csv").append({"mode": text, "time_ms": time_ms})
    for name in ("runs.csv", "recorded.csv"):
        with open(name, newline="") as stream:
            rows = list(csv.reader(stream))
        assert len(rows) == 3 and text in rows[1]
        assert not any(cell.lstrip().startswith("=") for row in rows for cell in row)
    assert [run.time_ms for run in gather(["runs.csv"]).runs] == [1.5, 2.5]
