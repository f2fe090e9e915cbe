"""Starting a program so that its Python processes enable the hook.

On POSIX this process becomes the program, so that its process id, signals and exit status are the
program's own. The summary is printed by a small detached process, the reporter. The program
inherits one end of a socket. A Python program writes to it as it exits and waits for the reporter,
so that the summary comes before the shell's next prompt. For any other end, the reporter watches
the program's process, or, where the system cannot do that, waits until the socket is closed.
"""

import errno
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from heurcache.errors import InvalidInput
from heurcache.miopen.installation import user_folder_and_name
from heurcache.miopen.run.tally import summary, tell

# Holds the settings as JSON. startup/sitecustomize.py reads it.
VARIABLE = "HEURCACHE_RUN"

_MIN_DESCRIPTOR = 10  # Shell scripts may use those below for their own redirections.
_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))


def launch(
    command: Sequence[str],
    *,
    db: Path | None,
    system_db: Sequence[Path],
    arch: str | None,
    rehearse: bool,
) -> NoReturn:
    """Run the command under the hook. Raises `InvalidInput` if it cannot be started."""
    program = shutil.which(command[0])
    if program is None:
        raise InvalidInput(f"{command[0]}: no such command, or it is not executable")
    settings: dict[str, Any] = {
        # The program may change its working folder before its first convolution.
        "db": db and _absolute(db),
        "system_db": list(map(_absolute, system_db)),
        "arch": arch,
        "rehearse": rehearse,
    }
    variables = dict(os.environ)
    outer_tally = _tally_of_outer_run(rehearse=rehearse)
    try:
        if db is not None and not rehearse:
            variables |= _pointing_miopen_at(Path(settings["db"]))
        settings |= outer_tally or _start_tally(rehearse=rehearse)
    except OSError as error:
        tell(f"warning: MIOpen runs Find as usual, because of this fault: {error}")
    else:
        folders = [_STARTUP_FOLDER, *filter(None, [variables.get("PYTHONPATH")])]
        variables |= {VARIABLE: json.dumps(settings), "PYTHONPATH": os.pathsep.join(folders)}
    if os.name != "posix":
        status = subprocess.call([program, *command[1:]], env=variables)
        if "tally" in settings and not outer_tally:
            _report(Path(settings["tally"]), rehearse=rehearse)
        sys.exit(status)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, command, variables)  # type: ignore[arg-type]
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # As a shell does for a script that has no `#!` line.
            os.execve("/bin/sh", ["sh", program, *command[1:]], variables)
        raise InvalidInput(f"{command[0]}: cannot run it: {error.strerror}") from error


def _absolute(path: Path) -> str:
    return str(Path(os.path.expanduser(path)).absolute())


def _pointing_miopen_at(db: Path) -> dict[str, str]:
    """Return the variable that makes MIOpen read the folder, unless it could not write there."""
    folder, _ = user_folder_and_name(db, None)
    nearest = next(filter(os.path.exists, (folder, *folder.parents)))
    return {"MIOPEN_USER_DB_PATH": str(folder)} if os.access(nearest, os.W_OK) else {}


def _tally_of_outer_run(*, rehearse: bool) -> dict[str, Any]:
    """Return the settings with which to join a `heurcache run` around this one, if there is one."""
    outer = json.loads(os.environ.get(VARIABLE) or "{}")
    if outer.get("rehearse") != rehearse or not os.path.isdir(outer["tally"]):
        return {}
    return {name: outer[name] for name in ("tally", "reporter") if name in outer}


def _start_tally(*, rehearse: bool) -> dict[str, Any]:
    tally = Path(tempfile.mkdtemp(prefix="heurcache-run-"))
    if os.name != "posix":
        return {"tally": str(tally)}
    return {"tally": str(tally), "reporter": _start_reporter(tally, rehearse=rehearse)}


def _start_reporter(tally: Path, *, rehearse: bool) -> dict[str, int]:
    """Return how the program can reach the reporter."""
    reporters_end, programs_end = (_moved_up(end.detach()) for end in socket.socketpair())
    process = None
    with suppress(AttributeError, OSError):  # Only Linux has this, from 5.3 on.
        process = _moved_up(os.pidfd_open(os.getpid()))
    # Forking twice keeps the reporter out of the program's children and out of its process group.
    if (child := os.fork()) == 0:
        try:
            os.setsid()
            if os.fork() == 0:
                os.close(programs_end)
                # Whoever reads the program's output, or feeds it, must not wait for us.
                os.closerange(0, 2)
                with suppress(OSError):
                    _wait_for_program(reporters_end, process)
                _report(tally, rehearse=rehearse)
        finally:
            os._exit(0)
    with suppress(ChildProcessError):  # Our own parent may have told us to ignore SIGCHLD.
        os.waitpid(child, 0)
    os.close(reporters_end)
    os.set_inheritable(programs_end, True)
    return {"pid": os.getpid(), "descriptor": programs_end, "inode": os.fstat(programs_end).st_ino}


def _moved_up(descriptor: int) -> int:
    """Keep a descriptor from passing for a closed standard stream, or for one of a script's."""
    import fcntl

    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _MIN_DESCRIPTOR)
    os.close(descriptor)
    return moved


def _wait_for_program(connection: int, process: int | None) -> None:
    """A program may close the socket long before it ends, and a daemon may keep it long after."""
    if process is None:
        os.read(connection, 1)
        return
    ready, _, _ = select.select([connection, process], [], [])
    if process not in ready and not os.read(connection, 1):
        select.select([process], [], [])


def _report(tally: Path, *, rehearse: bool) -> None:
    line = summary(tally, rehearse=rehearse)
    shutil.rmtree(tally, ignore_errors=True)
    tell(line)
