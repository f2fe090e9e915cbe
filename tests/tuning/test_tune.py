import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heurcache import ConvProblem, ModelCache
from heurcache.formats.timings import read_timings
from heurcache.tuning.trial import Trial
from heurcache.tuning.tuner import runnable
from tests import toy
from tests.dispatch.kernels.test_kernels import problems, reference

TOYS = "tests.tuning.toys:"


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def table(tmp_path):
    return tmp_path / "out" / "timings.jsonl"


def test_the_built_in_kernels_on_a_driver_line(cli, table):
    line = "MIOpenDriver convbfp16 -n 64 -c 8 -H 9 -W 9 -k 8 -p 1 -q 1"
    status, out, err = cli("tune", line, "-o", table, "--max-batch", 2, "--json")
    assert status == 0
    (shown,) = map(json.loads, out.splitlines())
    assert shown["problem"] == "8-9-9-3x3-8-9-9-2-1x1-1x1-1x1-0-NCHW-FP32-F"
    assert shown["failed"] == {}
    assert {"onnxruntime", "im2col_gemm", "winograd_4x4"} <= shown["times_ms"].keys()
    assert shown["times_ms"][shown["winner"]] == min(shown["times_ms"].values())
    assert "2 of 3 problems: backward" in err and "100%" in err
    (record,) = read_timings(table).records
    assert dict(zip(record.candidates, record.times_ms, strict=True)) == shown["times_ms"]


def test_each_fault_is_recorded_and_spares_the_next_kernel(cli, table, workload):
    command = ["tune", workload(1)[0], "-o", table, "--kernels", TOYS + "FAULTY"]
    status, out, err = cli(*command)
    assert status == 0 and " right " in out
    assert [(row["kernel"], row["status"]) for row in rows(table)] == [
        ("scribbles", "wrong"),
        ("one_wrong", "wrong"),
        ("raises", "error"),
        ("crashes", "crash"),
        ("right", "ok"),
    ]
    assert "MemoryError: no room" in err and "with status 7" in err and "\x1b" not in err
    assert np.isinf(read_timings(table).records[0].times_ms).tolist() == [True] * 4 + [False]
    assert cli(*command, "--retry", "--only", "raises,right")[0] == 0
    assert [row["kernel"] for row in rows(table)[5:]] == ["raises"]


def test_a_hung_kernel_is_killed_and_no_winner_fails_the_run(cli, table, workload):
    options = ["--kernels", TOYS + "HANGING", "--only", "hangs", "--timeout", 0.2]
    status, _, err = cli("tune", workload(2)[0], "-o", table, *options)
    assert status == 1 and "2 of 2 problems have no kernel that works" in err
    assert [row["status"] for row in rows(table)] == ["timeout", "timeout"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT] if sys.platform == "linux" else [])
def test_resumes_after_a_kill(cli, table, workload, marker, until, stop):
    path, keys = workload(4)
    command = ["tune", str(path), "-o", str(table), "--kernels", TOYS + "STALLING"]
    boot = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from heurcache.cli import main; main()"
    )
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", boot, *command], cwd=root) as first:
        try:
            until(marker.exists)
            assert "another `heurcache tune` is writing" in cli(*command)[2]
        finally:
            first.send_signal(stop)
    assert first.returncode == (130 if stop == signal.SIGINT else -stop)
    until(lambda: not alive(marker.read_text().split()[1]))
    before = table.read_bytes()
    assert before.count(b"\n") == 5
    table.write_bytes(before[:-20])

    status, _, err = cli(*command)
    assert status == 0 and "added 4 results" in err and "skipped 1 torn" in err
    assert table.read_bytes().startswith(before[:-20] + b"\n")
    assert len(table.read_text().splitlines()) == 9
    assert [(r.problem.key, len(r.candidates)) for r in read_timings(table).records] == [
        (key, 2) for key in keys
    ]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_another_device_reuses_nothing(cli, table, workload, monkeypatch):
    for device in ("old box", "new box"):
        monkeypatch.setenv("HEURCACHE_DEVICE", device)
        _, out, err = cli("tune", workload(1)[0], "-o", table, "--kernels", TOYS + "SOUND")
        assert "added 2 results" in err and len(out.splitlines()) == 2
    assert "unlike devices" in err
    assert [row["device"] for row in rows(table)] == ["old box"] * 2 + ["new box"] * 2


def test_top_times_the_models_first_and_keeps_the_winner(cli, table, workload, tmp_path):
    path, keys = workload(3)
    toy.write(tmp_path / "models", "toy")
    cache, names = ModelCache([tmp_path / "models"]), ["FwdA", "FwdB", "Fwd1x1"]
    options = ["--arch", "toy", "--models", tmp_path / "models", "--kernels", TOYS + "RANKED"]
    assert cli("tune", path, "-o", table, *options, "--top", 2, "--winners", tmp_path / "w")[0] == 0
    winners = json.loads((tmp_path / "w").read_text())
    assert list(winners) == keys
    for record in read_timings(table).records:
        first = cache.rank("toy", record.problem, candidates=names).names[:2]
        assert list(record.candidates) == first
        assert winners[record.problem.key] == first[np.argmin(record.times_ms)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["missing.log"], "'missing.log': no such file"),
        (["--only", "fast"], "no kernel is named 'fast'; there are slow, right, never"),
        (["--only", "never"], "no kernel applies"),
        (["--max-gib", "1e-9"], "(--max-gib)"),
        (["--timeout", "nan"], "--timeout"),
        (["--kernels", "nowhere:ALL"], "No module named 'nowhere'"),
        (["--kernels", "os:sep"], "not a list of"),
        (["--kernels", "os"], "MODULE:NAME"),
        (["--top", "1", "--arch", "gfx1"], "gfx1"),
        (["--scheduler", ""], "scheduler"),
        (["--winners", "workload.txt"], "would overwrite"),
        (["-o", "workload.txt"], "left alone"),
        (["-o", "."], "regular file"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(cli, workload, monkeypatch, options, cause):
    path, _ = workload(1)
    before = path.read_bytes()
    monkeypatch.chdir(path.parent)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for flag, default in (("-o", "t.jsonl"), ("--kernels", TOYS + "SOUND")):
        if flag not in options:
            options = [*options, flag, default]
    status, _, err = cli("tune", path, *options)
    assert status == 2 and cause in err
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


def test_a_workload_becomes_what_the_dispatcher_runs():
    def layer(batch=4, **form):
        return ConvProblem((batch, 8, 9, 9), (8, 4, 3, 3), 2, 1, 1, 2, **form)

    given = [layer(), layer(dtype="fp16", layout="NHWC"), layer(direction="backward_data")]
    given += [layer(64, dtype="int8"), ConvProblem((1, 8, 999, 999), (8, 8, 1, 1)), layer()]
    found, notes = runnable(given, max_batch=6, max_bytes=2**20)
    assert found == [layer(), layer(dtype="fp16"), layer(6)]
    assert list(notes.values()) == [1] * 6


@settings(max_examples=60)
@given(problems("any"), st.integers(0, 10**6), st.sampled_from([0.2, np.nan, np.inf]))
def test_the_check_passes_the_definition_and_sees_any_one_wrong_output(problem, where, error):
    trial = Trial(problem)
    y = reference(problem, trial.x, trial.w).astype(trial.x.dtype)
    assert trial.fault(y) is None
    assert "float64" in trial.fault(y.astype(float)) and "shape" in trial.fault(y[None])
    y.flat[where % y.size] += error
    assert "off by" in trial.fault(y)


def test_a_kernel_that_errata_forbid_is_not_run(cli, table, workload, tmp_path, monkeypatch):
    (errata := tmp_path / "errata.toml").write_text(
        '[[erratum]]\narch = "cpu"\nkernel = "right"\nreason = "hangs"\nwhen = { batch = 2 }\n'
    )
    monkeypatch.setenv("HEURCACHE_ERRATA", str(errata))
    path, keys = workload(2)
    _, _, err = cli("tune", path, "-o", table, "--kernels", TOYS + "FAULTY", "--only", "right")
    assert [row["problem"] for row in rows(table)] == keys[:1]
    assert "1 of 2 problems: not timed with right, which errata forbid" in err
