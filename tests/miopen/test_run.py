"""`heurcache run`: the program is its own, and one line sums up the whole job."""

import os
import signal
import subprocess
import sys

import pytest

from tests.miopen.folder import FIND, records

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it uses signals and sh")

HANG_S = 240
NOTHING_SEEN = "heurcache: 0 Finds skipped, 0 ran; no PyTorch convolution was seen\n"

JOB = """
import multiprocessing, os, subprocess, sys
import torch

def convolve(batch):
    torch.nn.Conv2d(64, 64, 3, padding=1)(torch.ones(batch, 64, 8, 8))

torch.set_num_threads(1)
os.chdir("/")
convolve(int(sys.argv[1]))
if sys.argv[1] == "1":
    worker = multiprocessing.get_context("fork").Process(target=convolve, args=(2,))
    worker.start()
    worker.join()
    subprocess.run([sys.executable, __file__, "3"], check=True)
    print("done")
else:
    convolve(1)
"""


def command(*words):
    return [sys.executable, "-m", "heurcache", "run", *map(str, words)]


def run(*words, **options):
    return subprocess.run(
        command(*words), capture_output=True, text=True, timeout=HANG_S, **options
    )


def test_a_job_and_its_children_fill_the_folder_and_get_one_line(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "db").mkdir()
    (tmp_path / "db" / FIND).touch()
    (tmp_path / "job.py").write_text(JOB)
    variables = os.environ | {"MIOPEN_FIND_MODE": "NORMAL", "TMPDIR": str(tmp_path)}
    words = ("--db", "db", "--rehearse", "--", sys.executable, "job.py", 1)
    done = run(*words, cwd=tmp_path, env=variables)
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert done.stderr == (
        "heurcache: rehearsal: 3 Finds skipped, 0 left to run; MIOPEN_FIND_MODE=NORMAL tells "
        "MIOpen to ignore records, so it may have run Find anyway\n"
    )
    assert len(records(tmp_path / "db" / FIND)) == 3
    assert not list(tmp_path.glob("heurcache-run-*"))


def test_a_fault_in_several_processes_gives_one_warning(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / FIND).write_bytes(b"\0")
    (tmp_path / "job.py").write_text(JOB)
    done = run("--db", tmp_path, "--rehearse", sys.executable, tmp_path / "job.py", 1)
    warning, summary = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert warning.startswith("heurcache: warning:") and FIND in warning
    assert "0 Finds skipped, 3 left to run" in summary


def test_a_program_without_torch_imports_nothing_and_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWN = 'mine'")
    program = (
        "import sitecustomize, sys;"
        "print(sitecustomize.OWN, {'torch', 'heurcache', 'numpy'} & set(sys.modules), input());"
        "sys.exit(7)"
    )
    folders = os.pathsep.join([str(tmp_path), *sys.path])
    variables = os.environ | {"PYTHONPATH": folders}
    done = run("--", sys.executable, "-c", program, input="typed\n", env=variables)
    assert (done.returncode, done.stdout, done.stderr) == (7, "mine set() typed\n", NOTHING_SEEN)


def test_any_command_keeps_its_arguments_and_its_status():
    done = run("sh", "-c", 'echo "$@"; yes | head -n 0; exit 3', "sh", "--help", "$HOME")
    assert (done.returncode, done.stdout, done.stderr) == (3, "--help $HOME\n", NOTHING_SEEN)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_the_program_itself(number):
    program = "import os, signal; print(os.getpid(), flush=True); signal.pause()"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command("--", sys.executable, "-c", program), **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
        _, errors = process.communicate(timeout=HANG_S)
    assert (process.returncode, errors) == (-number, NOTHING_SEEN)


def test_a_missing_command_is_one_error(cli):
    status, _, errors = cli("run", "--", "no-such-program")
    assert (status, errors) == (
        2,
        "error: no-such-program: no such command, or it is not executable\n",
    )
