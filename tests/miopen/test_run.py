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
if sys.argv[1] == "3":  # This one calls `enable` too, which is then the first to import torch.
    from heurcache.miopen import enable
    enable().disable()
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


def run_in_shell(redirections, *words, **options):
    shell = ["sh", "-c", f'exec "$@" {redirections}', "sh", *command(*words)]
    return subprocess.run(shell, capture_output=True, text=True, timeout=HANG_S, **options)


def test_a_file_that_took_the_place_of_a_closed_standard_error_gets_no_warning(tmp_path):
    program = (
        "from heurcache.miopen.run.tally import tell; import sitecustomize;"
        "log = open('log', 'w'); tell('a'); sitecustomize._warn_once('.', 'b'); print(log.fileno())"
    )
    done = run_in_shell("2>&-", sys.executable, "-c", program, cwd=tmp_path)
    assert (done.stdout, (tmp_path / "log").read_text()) == ("2\n", "")


def test_closed_standard_streams_stay_closed():
    done = run_in_shell("<&- >&-", "sh", "-c", "if (true 9>&1) 2>/dev/null; then exit 1; fi")
    assert (done.returncode, done.stderr) == (0, NOTHING_SEEN)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the last child is waited for")
def test_a_child_that_outlives_the_program_does_not_hold_up_the_summary():
    reading, writing = os.pipe()
    try:
        script = f"cat /dev/fd/{reading} >/dev/null 2>&1 &"
        done = subprocess.run(
            command("sh", "-c", script), capture_output=True, pass_fds=[reading], timeout=HANG_S
        )
    finally:
        os.close(reading), os.close(writing)
    assert done.stderr.decode() == NOTHING_SEEN


def test_a_run_inside_a_run_shares_its_line():
    done = run("--", *command(sys.executable, "-c", "pass"))
    assert (done.returncode, done.stderr) == (0, NOTHING_SEEN)


def test_a_script_without_a_first_line_runs_in_sh_and_miopen_is_given_the_folder(tmp_path):
    script = tmp_path / "job"
    script.write_text('echo "$MIOPEN_USER_DB_PATH" "$1"')
    script.chmod(0o755)
    done = run("--db", "db", script, "word", cwd=tmp_path)
    assert (done.stdout, done.stderr) == (f"{tmp_path / 'db'} word\n", NOTHING_SEEN)


def test_a_parent_that_ignores_its_children_is_no_fault():
    done = run("true", preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN))
    assert (done.returncode, done.stderr) == (0, NOTHING_SEEN)
