"""One running MIOpen process, to which convolutions are sent one at a time."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

from heurcache import ConvProblem
from heurcache.families.conv.layouts import strides_by_axis
from tools.real_miopen.build import LIBRARIES

FOLDER_VARIABLE = "HEURCACHE_REAL_MIOPEN"
# The variables that turn MIOpen's log off.
QUIET = {"MIOPEN_LOG_LEVEL": "1", "MIOPEN_ENABLE_LOGGING_CMD": "0"}


class Card(NamedTuple):
    """The GPU that the stand-in describes. A Radeon's compute units are counted in pairs."""

    target: str
    compute_units: int
    memory_gib: int


CARDS = {
    "gfx942": Card("gfx942:sramecc+:xnack-", 304, 192),
    "gfx90a": Card("gfx90a:sramecc+:xnack-", 104, 64),
    "gfx908": Card("gfx908:sramecc+:xnack-", 120, 32),
    "gfx906": Card("gfx906:sramecc+:xnack-", 60, 16),
    "gfx1030": Card("gfx1030", 36, 16),
}


class Outcome(NamedTuple):
    """What became of one convolution.

    `offered` maps the solvers that immediate mode offered to their workspaces, in MIOpen's order.
    """

    failure: str | None
    offered: dict[str, int]
    log: str

    @property
    def key(self) -> str:
        """MIOpen's own find-db key for the problem."""
        return str(re.findall(r"Looking for key (\d+-\S+)", self.log)[0])

    @property
    def ran_find(self) -> bool:
        return "Find-db regenerating." in self.log

    @property
    def solver(self) -> str | None:
        """The solver that ran."""
        chosen = re.search(r"Chosen Algorithm: (\S+)", self.log)
        return chosen[1] if chosen else next(iter(self.offered), None)

    @property
    def loaded_configuration(self) -> bool:
        return "Perf Db: record loaded" in self.log

    @property
    def rejected_configuration(self) -> bool:
        return "Invalid config loaded" in self.log


def built_folder() -> Path | None:
    """Return the folder in which `build.py` set MIOpen up, if the environment names one."""
    named = os.environ.get(FOLDER_VARIABLE)
    return Path(named) if named else None


def driver_command(folder: Path) -> list[str]:
    """Return the command that starts the driver under sid's loader, with sid's libraries."""
    libraries = folder / LIBRARIES
    loader = libraries / "ld-linux-x86-64.so.2"
    words = (loader, "--library-path", libraries, "--preload", folder / "no_compiler.so")
    return [*map(str, words), str(folder / "driver")]


def card_variables(card: Card) -> dict[str, str]:
    """Return the environment in which the driver sees this card."""
    return {
        "STAND_IN_ARCH": card.target,
        "STAND_IN_COMPUTE_UNITS": str(card.compute_units),
        "STAND_IN_MEMORY_BYTES": str(card.memory_gib << 30),
        "MIOPEN_DISABLE_CACHE": "1",
        "MIOPEN_DEBUG_CONV_DIRECT_ASM_1X1U_AI_HEUR": "0",  # Debian leaves out that model.
    }


class MIOpenProcess:
    """A running MIOpen. Use it as a context manager, and from only one thread.

    After a crash, the next request starts a new process. Find stores made-up times in
    `user_folder`, so give each process a scratch folder.
    """

    def __init__(
        self, folder: Path, card: Card, user_folder: Path, variables: Mapping[str, str] = {}
    ) -> None:
        self._command = driver_command(folder)
        self._variables = {
            **{name: text for name, text in os.environ.items() if not name.startswith("MIOPEN_")},
            **card_variables(card),
            "MIOPEN_USER_DB_PATH": str(user_folder),
            "MIOPEN_LOG_LEVEL": "6",
            "MIOPEN_ENABLE_LOGGING_CMD": "1",
            **variables,
        }
        self._process: subprocess.Popen[str] | None = None

    def __enter__(self) -> Self:
        self._log = tempfile.TemporaryFile("w+", errors="replace")
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._log.close()

    def run(self, problem: ConvProblem, mode: str, *, deterministic: bool = False) -> Outcome:
        """Send one convolution. `mode` is `find`, `immediate` or `list`, as driver.cpp explains."""
        self.send(problem, mode, deterministic=deterministic)
        return self.receive()

    def time_pick(self, problem: ConvProblem) -> float:
        """Return the seconds that immediate mode takes to rank its solvers for a problem.

        The driver measures this itself, so the pipe does not count. Logging does count, so start
        the process with `QUIET` among its variables.
        """
        outcome = self.run(problem, "time")
        if "nanoseconds" not in outcome.offered:
            cause = outcome.failure or "the driver is too old, so run build.py again"
            raise RuntimeError(f"MIOpen's pick for {problem} could not be timed: {cause}")
        return outcome.offered["nanoseconds"] / 1e9

    def send(self, problem: ConvProblem, mode: str, *, deterministic: bool = False) -> None:
        """Start a convolution without waiting for it. `receive` must follow."""
        if self._process is None:
            self._process = subprocess.Popen(
                self._command,
                env=self._variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                text=True,
            )
        print(request(problem, mode, deterministic), file=self._process.stdin, flush=True)

    def receive(self) -> Outcome:
        """Wait for the convolution that `send` started, and return what became of it."""
        assert self._process is not None and self._process.stdout is not None
        reply = self._process.stdout.readline().strip() or f"crashed with status {self._stop()}"
        self._log.seek(0)
        log = self._log.read()
        self._log.seek(0)  # The process shares this position, and writes its next line there.
        self._log.truncate()
        status, *solutions = reply.split()
        if status != "ok":
            return Outcome(reply, {}, log)
        pairs = (solution.split(":") for solution in solutions)
        return Outcome(None, {solver: int(size) for solver, size in pairs}, log)

    def _stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        process.communicate()
        return process.returncode


def request(problem: ConvProblem, mode: str, deterministic: bool = False) -> str:
    """Spell a problem as the driver reads it, with the strides that PyTorch's tensors have."""
    words: list[object] = [mode, problem.direction, problem.dtype, int(deterministic)]
    words += [problem.groups, problem.spatial_dim]
    shapes = (problem.input_shape, problem.weight_shape, problem.output_shape)
    layouts = [problem.layout] * 3 if isinstance(problem.layout, str) else problem.layout
    for shape, layout in zip(shapes, layouts, strict=True):
        words += [*shape, *strides_by_axis(shape, layout).values()]
    words += [*problem.padding, *problem.stride, *problem.dilation]
    return " ".join(map(str, words))
