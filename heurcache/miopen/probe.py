"""Learning the name of MIOpen's user databases, by having it run one tiny convolution."""

import importlib.util
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from heurcache.devices import detection
from heurcache.formats.miopen.guesses import USER_DATABASE
from heurcache.miopen.folders import rocm_folder

_log = logging.getLogger(__name__)

TIMEOUT_S = 180  # MIOpen compiles a few kernels first, and PyTorch is slow to import.

# The sizes are odd, so that no system database has the problem and MIOpen must store a record.
_TORCH_PROGRAM = """
import torch
torch.backends.cudnn.benchmark = True
torch.nn.Conv2d(3, 5, 3).cuda()(torch.ones(1, 3, 9, 11).cuda())
torch.cuda.synchronize()
"""
_DRIVER_ARGUMENTS = "conv -n 1 -c 3 -H 9 -W 11 -k 5 -y 3 -x 3 -F 1 -V 0 -i 1"


def probe_database_names() -> list[str]:
    """Return the names of the databases that the local MIOpen writes; none if it cannot be run.

    The convolution runs in a child process and a scratch folder, so nothing of it is left.
    """
    for program, command in _commands():
        _log.warning("running one tiny convolution with %s, to learn MIOpen's build", program)
        if names := _names_written_by(program, command):
            return names
    return []


def _commands() -> Iterator[tuple[str, list[str]]]:
    """PyTorch comes first, since the MIOpen in its wheel may not be the one that ROCm has."""
    if importlib.util.find_spec("torch"):
        gpu = detection.detect()
        if gpu is not None and gpu.name.startswith("gfx"):
            yield "PyTorch", [sys.executable, "-P", "-c", _TORCH_PROGRAM]
    installed = rocm_folder() / "bin" / "MIOpenDriver"
    if driver := shutil.which("MIOpenDriver") or shutil.which(installed):
        yield driver, [driver, *_DRIVER_ARGUMENTS.split()]


def _names_written_by(program: str, command: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "MIOPEN_USER_DB_PATH": scratch,
            "MIOPEN_CUSTOM_CACHE_DIR": os.path.join(scratch, "kernels"),
            "MIOPEN_FIND_MODE": "HYBRID",
            "MIOPEN_FIND_ENFORCE": "NONE",
            "HEURCACHE_RUN": "",  # Under `heurcache run`, the probe must not ask for a probe.
        }
        try:
            done = subprocess.run(
                command,
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=TIMEOUT_S,
                check=False,
            )
            last_message = done.stderr.strip().rpartition("\n")[2]
        except (OSError, subprocess.TimeoutExpired) as error:
            last_message = str(error)
        names = list(filter(USER_DATABASE.fullmatch, os.listdir(scratch)))
    if not names:
        _log.warning("%s made MIOpen write no database: %s", program, last_message or "no message")
    return names
