"""Closed and full standard streams.

Every command's output passes through the same guard, so a few commands stand for all of them.
"""

import os
import subprocess
import sys

import pytest

from tests import toy

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")

RANK = ("rank", "--arch", "gfx942", toy.PROBLEM.key)
FULL = "error: cannot write to standard output: No space left on device\n"


@pytest.mark.parametrize("buffering", [1, -1], ids=["at once", "at the end"])
@pytest.mark.parametrize("arguments", [RANK, (*RANK, "--json"), ("--version",), ("rank", "--help")])
def test_a_full_disk_gives_one_line_of_error(cli, monkeypatch, arguments, buffering):
    with open("/dev/full", "w", buffering) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert cli(*arguments) == (2, "", FULL)


@pytest.mark.parametrize(
    ("arguments", "ranks"),
    [((*RANK[:3], "conv -F 1 --new 1"), True), (RANK[:3], False), (("nonsense",), False)],
)
def test_a_full_stderr_shows_in_the_status_but_does_not_stop_the_command(
    cli, monkeypatch, arguments, ranks
):
    with open("/dev/full", "w", 1) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", full)
        status, out, _ = cli(*arguments)
    assert (status, "in domain" in out) == (2, ranks)


def test_a_closed_standard_input_gives_one_line_of_error(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    said = "error: standard input: cannot read it: it is closed\n"
    assert cli(*RANK[:3], "--file", "-") == (2, "", said)


@pytest.mark.parametrize(
    ("redirection", "said"),
    [("> /dev/full", FULL), (">&-", "error: cannot write to standard output: it is closed\n")],
)
def test_python_prints_no_error_of_its_own_at_exit(redirection, said):
    script = f'"$0" -m heurcache --version {redirection}'
    done = subprocess.run(
        ["sh", "-c", script, sys.executable], capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr) == (2, said)
