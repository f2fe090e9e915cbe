import subprocess
import sys

import pytest

from heurcache import ConvProblem, InvalidInput, read_problems
from heurcache.workload import Workload

SHAPES = ((2, 4, 9, 9), (8, 4, 3, 3))
COUNTS = {
    ConvProblem(*SHAPES, direction="backward_weights", layout="NHWC"): 10**12,
    ConvProblem(*SHAPES): 1,
    ConvProblem(*SHAPES, dtype="int8"): 3,
    ConvProblem(*SHAPES, bias=True): 7,  # No driver line spells it.
}


def test_a_saved_workload_comes_back_with_its_counts_and_order(tmp_path):
    path = tmp_path / "net.txt"
    Workload(COUNTS).save(path)
    assert list(Workload.read(path).counts.items()) == list(COUNTS.items())
    assert read_problems(path) == list(COUNTS)
    assert path.read_text().splitlines()[1] == ConvProblem(*SHAPES).driver_line
    path.write_bytes(path.read_text().replace("calls\n", "calls, the stem\r\n").encode("utf-16"))
    assert Workload.read(path).counts == COUNTS


def test_workloads_add_up():
    single = Workload({ConvProblem(*SHAPES): 2})
    total = single + Workload(COUNTS)
    assert next(iter(total.counts.items())) == (ConvProblem(*SHAPES), 3)
    assert len(total.counts) == len(COUNTS)


def test_mistakes_are_named(tmp_path):
    with pytest.raises(InvalidInput, match="calls from 1"):
        Workload({ConvProblem(*SHAPES): 0})
    with pytest.raises(InvalidInput, match="cannot read it"):
        Workload.read(tmp_path / "absent.onnx")
    (tmp_path / "net.pt").write_bytes(b"PK\3\4")
    with pytest.raises(InvalidInput, match="from_module"):
        Workload.read(tmp_path / "net.pt")
    with pytest.raises(InvalidInput, match="no ONNX file"):
        Workload.read(tmp_path / "net.pt", sizes={"batch": 1})


def test_the_import_needs_no_torch():
    script = "import sys, heurcache.workload; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
