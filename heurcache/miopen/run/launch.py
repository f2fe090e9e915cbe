"""Starting a program so that its Python processes enable the hook.

On POSIX this process becomes the program, so that its process id, signals and exit status are the
program's own. The summary is printed by a small detached process, the reporter. The program
inherits one end of a socket, and the reporter waits at the other until it is closed. A Python
program also writes to the socket as it exits and waits for the reporter, so that the summary comes
before the shell's next prompt.
"""

import json
import os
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
from heurcache.miopen.run.tally import summary, tell

# Holds the settings as JSON. startup/sitecustomize.py reads it.
VARIABLE = "HEURCACHE_RUN"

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
        "db": db and str(db.expanduser().absolute()),
        "system_db": [str(path.expanduser().absolute()) for path in system_db],
        "arch": arch,
        "rehearse": rehearse,
    }
    variables = dict(os.environ)
    try:
        tally = Path(tempfile.mkdtemp(prefix="heurcache-run-"))
        settings["tally"] = str(tally)
        if os.name == "posix":
            settings["reporter"] = _start_reporter(tally, rehearse=rehearse)
    except OSError as error:
        tell(f"warning: MIOpen runs Find as usual, because of this fault: {error}")
    else:
        folders = [_STARTUP_FOLDER, *filter(None, [variables.get("PYTHONPATH")])]
        variables |= {VARIABLE: json.dumps(settings), "PYTHONPATH": os.pathsep.join(folders)}
    if os.name != "posix":
        status = subprocess.call([program, *command[1:]], env=variables)
        if "tally" in settings:
            _report(tally, rehearse=rehearse)
        sys.exit(status)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, command, variables)  # type: ignore[arg-type]
    except OSError as error:
        raise InvalidInput(f"{command[0]}: cannot run it: {error.strerror}") from error


def _start_reporter(tally: Path, *, rehearse: bool) -> dict[str, int]:
    """Return how the program can reach the reporter."""
    reporters_end, programs_end = socket.socketpair()
    # Forking twice keeps the reporter out of the program's children and out of its process group.
    if (child := os.fork()) == 0:
        try:
            os.setsid()
            if os.fork() == 0:
                programs_end.close()
                # Whoever reads the program's output, or feeds it, must not wait for us.
                os.closerange(0, 2)
                with suppress(OSError):
                    reporters_end.recv(1)
                _report(tally, rehearse=rehearse)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    reporters_end.close()
    descriptor = programs_end.detach()
    os.set_inheritable(descriptor, True)
    return {"pid": os.getpid(), "descriptor": descriptor, "inode": os.fstat(descriptor).st_ino}


def _report(tally: Path, *, rehearse: bool) -> None:
    line = summary(tally, rehearse=rehearse)
    shutil.rmtree(tally, ignore_errors=True)
    tell(line)
