"""Every command that takes a workload accepts every kind of file that `Workload.read` does."""

import json

import onnx
import pytest
from onnx import parser

from heurcache import ConvProblem

NETWORK = """
<ir_version: 9, opset_import: ["" : 18]>
g (float[batch,4,9,9] x, float[6,4,3,3] w) => (float[] y) { y = Conv(x, w) }
"""
PROBLEM = ConvProblem((2, 4, 9, 9), (6, 4, 3, 3))


@pytest.fixture
def network(tmp_path):
    onnx.save(parser.parse_model(NETWORK), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def test_rank_reads_an_onnx_file(cli, network):
    status, out, _ = cli("rank", "--arch", "gfx942", "--file", network, "--size=batch=2", "--json")
    assert (status, json.loads(out)["problem"]) == (0, PROBLEM.key)


def test_tune_reads_an_onnx_file(cli, network, tmp_path):
    options = "--size=batch=2", "--only", "im2col_gemm", "--json"
    status, out, _ = cli("tune", network, "-o", tmp_path / "timings.jsonl", *options)
    assert (status, json.loads(out)["problem"]) == (0, PROBLEM.key)


def test_diff_reads_an_onnx_file(cli, network):
    status, out, _ = cli("diff", "gfx942", "gfx942", network, "--size=batch=2")
    assert (status, out) == (0, "0 of 1 picks change.\n")


def test_a_missing_size_is_asked_for_and_a_needless_one_is_refused(cli, network):
    status, _, err = cli("rank", "--arch", "gfx942", "--file", network)
    assert (status, "--size batch=" in err) == (2, True)
    status, _, err = cli("rank", "--arch", "gfx942", PROBLEM.key, "--size=batch=2")
    assert (status, err) == (2, "error: --size goes with an ONNX file\n")


def test_what_was_passed_over_is_noted_once(cli, tmp_path):
    log = tmp_path / "run.log"
    log.write_text("MIOpenDriver conv -F 1\nMIOpenDriver pool -n 1\n")
    status, _, err = cli("rank", "--arch", "gfx942", "--file", log)
    assert (status, err) == (0, f"note: {log}: passed over other operations: pool (1)\n")
