import time

import pytest

from heurcache import ConvProblem
from tests.toy import HANG_S


@pytest.fixture
def workload(tmp_path):
    """`workload(n)` writes 1x1 problems of batch 1 to n, and returns the file and their keys."""

    def write(count):
        keys = [ConvProblem((n, 4, 5, 5), (3, 4, 1, 1)).key for n in range(1, count + 1)]
        (tmp_path / "workload.txt").write_text("\n".join(keys))
        return tmp_path / "workload.txt", keys

    return write


@pytest.fixture
def until():
    """Wait for something that another process does."""

    def wait(condition):
        deadline = time.monotonic() + 4 * HANG_S
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return wait


@pytest.fixture
def marker(tmp_path, monkeypatch):
    """The file that the kernel `stalls_once` writes."""
    monkeypatch.setenv("TOY_MARKER", str(tmp_path / "marker"))
    return tmp_path / "marker"
