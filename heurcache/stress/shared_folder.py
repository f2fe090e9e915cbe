"""The user folder of the `advisor` scenario: what MIOpen writes to it, and what must stay true."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from random import Random

from heurcache.families.conv import solvers
from heurcache.families.conv.keys import format_perf_key
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.miopen.guesses import JOURNAL, journal_line, spell_guess
from heurcache.miopen.installation import Installation
from heurcache.miopen.locks import LOCK_FOLDER
from heurcache.miopen.user_db import UserDatabase, UserFolder
from heurcache.stress.fake_miopen import FakeDatabase, temp_lock_name
from heurcache.stress.harness import require

# The scenario lowers the advisors' limit on running guesses to this. Every process reads the files
# again whenever one is replaced, so at the real limit most of the time would go on reading.
MAX_GUESSES = 200

_FIND_DB_NAME = "gfx942130.HIP.3_5_2_stress.ufdb.txt"
# Every made-up Find has the same clear winner, so an advisor always has grounds for a guess.
_WINNER = "ConvHipImplicitGemmGroupFwdXdlops"
_RUNNER_UP = "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC"
_RUNNER_UP_SLOWDOWN = 5
_MEASURED_AT_START = 8
# The folder starts with room for this many guesses, so the oldest must soon be dropped.
_ROOM_AT_START = 20
# The image of problem 0 has this height and width. Later problems are a little larger.
_SMALLEST_SIDE = 48
_WIDTHS = 32

_FIND_DB_ITEM = r"\w+:[0-9.]+,[0-9]+,miopenConvolutionFwdAlgo(?:ImplicitGEMM|GEMM|Winograd|Direct)"
_PERF_DB_ITEM = r"\w+:[^;=]+>"
_FIND_DB_LINE = re.compile(rf"[\w-]+={_FIND_DB_ITEM}(?:;{_FIND_DB_ITEM})*\n")
_PERF_DB_LINE = re.compile(rf"\w+={_PERF_DB_ITEM}(?:;{_PERF_DB_ITEM})*\n")


def problem_numbered(number: int, batch: int = 32) -> ConvProblem:
    """Return one convolution layer, on an image whose size depends on `number`."""
    height, width = (_SMALLEST_SIDE + extra for extra in divmod(number, _WIDTHS))
    shape = (batch, 64, height, width)
    return ConvProblem(shape, (64, 64, 3, 3), padding=1, dtype="fp16", layout="NHWC")


class SharedFolder:
    """A user folder, and the MIOpen that measures into it. Only one thread may use this object.

    It remembers every measurement, and so can tell whether the files have lost or gained any.
    """

    def __init__(self, folder: Path, random: Random, *, lock_in_temp_folder: bool) -> None:
        self.installation = replace(Installation.find(folder / _FIND_DB_NAME), system_databases=())
        self.lock_in_temp_folder, self._random = lock_in_temp_folder, random
        self._write_old_guesses()
        self.find_db, self.perf_db = (
            FakeDatabase(path, lock_in_temp_folder=lock_in_temp_folder)
            for path in (self.installation.find_db, self.installation.perf_db)
        )
        # What MIOpen has written: the items of each key, by solver.
        self._timings: dict[str, dict[str, str]] = {}
        self._tunings: dict[str, dict[str, str]] = {}
        for number in range(_MEASURED_AT_START):
            self.measure_locked(problem_numbered(number * _WIDTHS, batch=31))

    def close(self) -> None:
        self.find_db.close()
        self.perf_db.close()
        # An advisor also makes lock files in /tmp, whatever its own temp folder is.
        for database in (self.find_db, self.perf_db):
            with suppress(OSError):
                Path("/tmp", LOCK_FOLDER, temp_lock_name(database.path)).unlink()

    def measure_locked(self, problem: ConvProblem) -> None:
        """Store a Find's result. The caller holds the find-db's lock."""
        time_ms = self._random.uniform(0.1, 0.11)
        times_ms = {_WINNER: time_ms, _RUNNER_UP: _RUNNER_UP_SLOWDOWN * time_ms}
        items = {name: _find_db_item(name, f"{ms:g}", problem) for name, ms in times_ms.items()}
        self.find_db.store_locked(problem.key, list(items.values()), merge=False)
        self._timings[problem.key] = items

    def tune_locked(self, problem: ConvProblem) -> None:
        """Store one solver's tuned configuration. The caller holds the perf-db's lock."""
        key, solver = format_perf_key(problem), self._random.choice((_WINNER, _RUNNER_UP))
        item = f"{solver}:Tuned<{self._random.randrange(1000)}>"
        self.perf_db.store_locked(key, [item], merge=True)
        self._tunings.setdefault(key, {})[solver] = item

    def check_locked(self, database: FakeDatabase) -> None:
        """Raise `BrokenPromise` unless one database is sound. The caller holds its lock."""
        read = UserFolder(database.path.parent).database(database.path.name)
        if database is self.perf_db:
            _check_lines("perf-db", read, _PERF_DB_LINE)
            _check_measurements("perf-db", read, self._tunings)
            return
        _check_lines("find-db", read, _FIND_DB_LINE)
        _check_measurements("find-db", read, self._timings)
        require(
            len(read.guessed) <= MAX_GUESSES,
            f"the find-db holds {len(read.guessed)} guesses; the limit is {MAX_GUESSES}",
        )

    def _write_old_guesses(self) -> None:
        """Fill the folder almost to the limit, as an earlier job would have left it."""
        count = MAX_GUESSES - _ROOM_AT_START
        problems = [problem_numbered(number, batch=1) for number in range(count)]
        item = _find_db_item(_WINNER, spell_guess(100_000), problems[0])
        configurations = [f"{format_perf_key(problem)}={_WINNER}:Old<1>" for problem in problems]
        perf_db = self.installation.perf_db
        _write_lines(self.installation.find_db, [f"{problem.key}={item}" for problem in problems])
        _write_lines(perf_db, configurations)
        journal = [journal_line(perf_db.name, line) for line in configurations]
        _write_lines(perf_db.parent / JOURNAL, journal)


def _find_db_item(solver: str, time_ms: str, problem: ConvProblem) -> str:
    workspace_bytes = solvers.workspace_bytes(solver, problem) or 0
    return f"{solver}:{time_ms},{workspace_bytes},{solvers.algorithm(solver, problem)}"


def _write_lines(path: Path, lines: Sequence[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines))


def _check_lines(name: str, database: UserDatabase, whole_line: re.Pattern[str]) -> None:
    lines = (database.content or b"").decode(errors="replace").splitlines(keepends=True)
    for line in lines:
        require(whole_line.fullmatch(line), f"the {name} has a torn line: {line!r}")
    # MIOpen reads only the first line with a key, so a second one is hidden or hides another.
    for key, count in Counter(line.partition("=")[0] for line in lines).most_common(1):
        require(count == 1, f"the {name} has {count} lines for {key}")


def _check_measurements(
    name: str, database: UserDatabase, written: Mapping[str, Mapping[str, str]]
) -> None:
    """Check that the items which heurcache takes for measurements are exactly MIOpen's."""
    expected = {f"{key}={item}" for key, items in written.items() for item in items.values()}
    found = {f"{key}={item}" for key, items in database.measured.items() for item in items}
    lost, invented = sorted(expected - found), sorted(found - expected)
    require(not lost, f"the {name} has lost a measurement: {lost[:1]}")
    require(not invented, f"a guess in the {name} passes for a measurement: {invented[:1]}")
