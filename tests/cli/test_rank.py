import io
import json
import subprocess
import sys

import numpy as np
import pytest

import heurcache as hc
from heurcache.model.build import assemble
from heurcache.model.metadata import KnownCandidate, Metadata, RecipeSpec
from heurcache.ranking.verification import save
from tests import toy

LINE = "convfp16 -n 128 -c 64 -H 56 -W 56 -k 64 -p 1 -q 1"
KEY = toy.PROBLEM.key
CK = "ConvHipImplicitGemmGroupFwdXdlops"


@pytest.fixture
def rank(cli, tmp_path):
    toy.write(tmp_path, "toy", domain=[{"dtype": "fp16"}])
    return lambda *arguments: cli("rank", "--models", tmp_path, "--arch", "toy", *arguments)


def documents(text):
    return [json.loads(line) for line in text.splitlines()]


def test_the_table_shows_the_ranking(rank):
    assert rank(KEY, "--top", 2) == (
        0,
        f"{KEY} on toy, by toy.hcm\n"
        "in domain: yes\n"
        "#  score  time ms  candidate\n"
        "1   4.72   0.2374  FwdB\n"
        "2   1.04   0.0131  FwdA\n"
        "and 1 more; see --top\n",
        "",
    )
    assert (
        "in domain: no; unlike the training data: dtype is bf16" in rank(KEY.replace("FP", "BF"))[1]
    )


def test_json_has_the_promised_fields(rank, tmp_path):
    status, out, _ = rank("--json", KEY, "--candidate", "new", "--candidate", "FwdA")
    expected = hc.ModelCache([tmp_path]).rank("toy", toy.PROBLEM, candidates=["FwdA"])
    (document,) = documents(out)
    first, second = document.pop("candidates")
    assert status == 0
    assert document == {
        "problem": KEY,
        "arch": "toy",
        "solver": None,
        "model": expected.model,
        "in_domain": True,
        "measured": False,
        "expected_slowdown": None,
    }
    assert first.pop("workspace_bytes") is None
    assert first == {"name": "FwdA", "score": expected.scores[0], "time_ms": expected.times_ms[0]}
    assert (second["name"], second["score"], second["time_ms"]) == ("new", None, None)


def test_a_driver_line_needs_no_quotes(rank):
    assert rank("./bin/MIOpenDriver", *LINE.split(), "--forw", "1", "--json") == rank(KEY, "--json")


def test_stdin_ranks_each_problem_once_and_counts_those_with_no_candidate(rank, monkeypatch):
    log = f"noise\nMIOpenDriver {LINE}\nMIOpenDriver {LINE} -F 1\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(log.encode())))
    status, out, err = rank("--file", "-", "--json")
    assert (status, [document["problem"][-1] for document in documents(out)]) == (0, ["F", "B"])
    assert "passed over 1 of 3 problems" in err


def test_candidates_from_a_file(rank, tmp_path):
    (tmp_path / "names").write_bytes("# mine\r\nWino \r\n\r\nFwdA\r\n".encode("utf-8-sig"))
    (document,) = documents(rank(KEY, "--json", "--candidates", tmp_path / "names")[1])
    assert [row["name"] for row in document["candidates"]] == ["FwdA", "Wino"]


@pytest.mark.parametrize("problem", [["m=3,n=4"], ["m=3", "n=4"], ['{"m": 3, "n": 4}']])
def test_mappings_as_problem_and_candidates(rank, tmp_path, problem):
    sides = RecipeSpec("fields-1", ["m", "n"]), RecipeSpec("fields-1", ["a", "b"])
    metadata = Metadata("toy", "mm", *sides, [KnownCandidate({"a": 1, "b": 0})])
    save(assemble(metadata, toy.linear(np.eye(2)), toy.linear(np.eye(2))), tmp_path)
    (tmp_path / "configs.csv").write_text("a,b\n1,0\n2,2\n")
    given = ["--candidates", tmp_path / "configs.csv", "--candidate", "a=0, b=1"]
    (document,) = documents(rank("--solver", "mm", "--json", *given, *problem)[1])
    assert document["problem"] == {"m": 3, "n": 4}
    ranked = [(row["name"], row["score"]) for row in document["candidates"]]
    assert ranked == [({"a": 2, "b": 2}, 14), ({"a": 0, "b": 1}, 4), ({"a": 1, "b": 0}, 3)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a PROBLEM or --file"),
        ([KEY, "--file", "log"], "either a PROBLEM or --file"),
        (["--file", "absent.log"], "absent.log"),
        ([KEY, "--jsn"], "no such option: '--jsn'"),
        (["conv -c 30 -k 64 -g 4"], "group"),
        ([f"{LINE} -F 4"], "nothing to rank"),
        ([KEY, "--solver", "Absent"], "toy.Absent.hcm"),
        ([KEY, "--arch", "../toy"], "arch"),
        ([KEY, "--top", "0"], "--top"),
        ([KEY, "--format", "perf-db"], "is not one of"),
    ],
)
def test_bad_input_is_one_message_and_status_2(rank, arguments, message):
    status, out, err = rank(*arguments)
    assert (status, out) == (2, "")
    assert message in err
    assert err.lower().count("error:") == 1


def test_control_characters_in_a_name_are_escaped(rank):
    assert "\\x1b[2J[bold]" in rank(KEY, "--candidate", "\x1b[2J[bold]")[1]


def test_without_an_arch_the_local_gpu_is_used_or_the_archs_are_listed(cli, monkeypatch):
    monkeypatch.setattr("heurcache.devices.detection.detect", lambda: None)
    status, _, err = cli("rank", KEY)
    assert (status, "--arch" in err, "gfx942" in err) == (2, True, True)
    monkeypatch.setattr(
        "heurcache.devices.detection.detect", lambda: hc.devices.names.Arch("gfx942", 80)
    )
    (document,) = documents(cli("rank", KEY, "--json")[1])
    assert (document["arch"], document["in_domain"]) == ("gfx942", False)


def test_explain_shows_errata(cli, tmp_path):
    toy.write(tmp_path, "toy")
    (tmp_path / "bad.toml").write_text('[[erratum]]\narch="toy"\nkernel="FwdB"\nreason="hangs"')
    options = ["--arch", "toy", "--models", tmp_path, "--errata", tmp_path / "bad.toml"]
    status, out, _ = cli("explain", KEY, *options)
    assert (status, "3. FwdB: errata: hangs" in out, "toy.hcm" in out) == (0, True, True)


def test_a_reader_that_leaves_early_causes_no_traceback(tmp_path):
    (tmp_path / "log").write_text("".join(f"{LINE} -F 1 -n {n}\n" for n in range(1, 900)))
    command = [sys.executable, "-m", "heurcache", "rank", "--arch", "gfx942", "--file", "log"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        assert b"gfx942" in process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_name_prints_in_an_ascii_locale(rank, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    assert rank(KEY, "--candidate", "Zoë")[0] == 0
    assert b"Zo\\xeb" in stream.buffer.getvalue()


@pytest.mark.parametrize(("arch", "count"), [("MI300X", 2), ("MI250", 1)])
def test_tf32_is_fp32_on_a_gpu_without_it(cli, arch, count):
    _, out, err = cli("rank", "--json", "--arch", arch, "conv -F 1 -M 0\nconv -F 1 -M 1")
    endings = [document["problem"].rpartition("-")[2] for document in documents(out)]
    assert endings == ["F_cxTF32", "F"][-count:]
    assert ("gfx90a runs" in err) == (count == 1)


def test_batches_keep_the_order_and_count_what_has_nothing_to_rank(cli, tmp_path):
    path = tmp_path / "run.log"
    path.write_text("".join(f"{LINE} -n {batch}\n" for batch in range(1, 101)))
    status, out, err = cli("rank", "--json", "--arch", "gfx942", "--solver", CK, "--file", path)
    forward = [problem for problem in hc.read_problems(path) if problem.direction == "forward"]
    picks = [(found["problem"], found["candidates"][0]["name"]) for found in documents(out)]
    assert picks == [(problem.key, hc.rank("gfx942", problem, CK).best) for problem in forward]
    assert status == 0
    assert "passed over 200 of 300 problems" in err


@pytest.mark.parametrize(
    ("solver", "row"), [([], b"FwdA\n"), ([], b"a"), (["mm"], b"64\n"), (["mm"], b'{"tile": 64}\n')]
)
def test_endless_candidates_are_refused_before_they_end(cli, tmp_path, monkeypatch, solver, row):
    class Endless(io.RawIOBase):
        given = 0

        def readable(self):
            return True

        def readinto(self, buffer):
            assert self.given < 2**25
            chunk = row * (len(buffer) // len(row))
            buffer[: len(chunk)] = chunk
            self.given += len(chunk)
            return len(chunk)

    toy.write(tmp_path, "toy")
    sides = RecipeSpec("fields-1", ["m"]), RecipeSpec("fields-1", ["tile"])
    metadata = Metadata("toy", "mm", *sides, [KnownCandidate({"tile": 64})])
    save(assemble(metadata, toy.linear(np.eye(1)), toy.linear(np.eye(1))), tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Endless())))
    asked = ["--solver", *solver, "m=1"] if solver else [KEY]
    status, _, err = cli("rank", "--models", tmp_path, "--arch", "toy", "--candidates", "-", *asked)
    assert (status, "too long for a list of 100000 candidates" in err) == (2, True)


def test_a_long_ck_kernel_name_gets_a_warning(rank):
    name = "void ck::kernel_grouped_conv_fwd_xdl_cshuffle<ck::GridwiseGemm<float>>()"
    assert "1 of the candidates are CK's long" in rank(KEY, "--candidate", name)[2]
