"""`History`: what one kernel has timed on one kind of device."""

import math
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from heurcache._runtime.forking import renew_after_fork
from heurcache.errors import InvalidInput
from heurcache.families.table.values import Value
from heurcache.formats.tables.append import Appender, format_cell
from heurcache.triton.history_file import HistoryReader, parse_cell
from heurcache.triton.launch import FAILED, TIME_COLUMN, Row, WarnOnce, row_of
from heurcache.triton.neighbours import Neighbours, Problem
from heurcache.triton.turns import process_turn

# A configuration's parameters, in the order of the history's columns.
ConfigKey = tuple[Value, ...]
Times = dict[ConfigKey, float]  # A failure has a time of inf.

# A failure that is known to recur is written as -1.0, and one whose cause is unknown as -1. To
# training, and to any other reader, both are simply a failure.
_LASTING_FAILURE_CELL = str(float(FAILED))


class _Results:
    """What is known of one problem. The first time that is given for a configuration stands."""

    def __init__(self) -> None:
        self.times: Times = {}
        self.lasting_failures: set[ConfigKey] = set()
        self.unexplained_failures: set[ConfigKey] = set()

    def add(self, config: ConfigKey, time_cell: str) -> None:
        try:
            time_ms = float(time_cell)
        except ValueError:
            return
        if 0 < time_ms < math.inf:
            self.times.setdefault(config, time_ms)
        elif time_cell == _LASTING_FAILURE_CELL:
            self.lasting_failures.add(config)
        else:
            self.unexplained_failures.add(config)

    def trusted(self) -> Times:
        """Return the times, with the failures that can be believed.

        If unexplained failures outnumber the successes, the fault may well have been the machine's,
        so they are left out and can be tried again.
        """
        failures = set(self.lasting_failures)
        if len(self.unexplained_failures - self.times.keys()) <= len(self.times):
            failures |= self.unexplained_failures
        return dict.fromkeys(failures, math.inf) | self.times


class History:
    """Timings by problem and configuration, kept in a file that processes may share.

    If the file cannot be used, a warning is logged and the timings are kept only in memory.
    `_lock` guards `_reader`, `_results` and `_neighbours`. No timing runs under it.
    """

    def __init__(
        self, path: Path, problem_names: Sequence[str], config_names: Sequence[str], warn: WarnOnce
    ) -> None:
        self._table = Appender(path)
        self._warn = warn
        # Triton lets `key` name a tuned parameter. That column holds the configuration's value.
        self._problem_names = [name for name in problem_names if name not in config_names]
        self._config_names = config_names
        self.renew()
        renew_after_fork(self)

    def renew(self) -> None:
        columns = [*self._problem_names, *self._config_names, TIME_COLUMN]
        self._lock = threading.Lock()
        self._reader = HistoryReader(self._table.path, columns, self._warn)
        self._results: dict[Problem, _Results] = {}
        self._neighbours = Neighbours()  # It holds the problems for which something has run.

    def config_key(self, parameters: Row) -> ConfigKey:
        return _as_stored(parameters, self._config_names)

    def times(self, problem: Row) -> Times:
        """Return what is known of a problem, including what other processes have just added."""
        with self._lock:
            self._read_new_rows_locked()
            results = self._results.get(_as_stored(problem, self._problem_names))
            return results.trusted() if results else {}

    def nearest_times(self, problem: Row, count: int) -> list[Times]:
        """Return the times of the `count` other problems that are most like this one."""
        with self._lock:
            nearest = self._neighbours.nearest(_as_stored(problem, self._problem_names), count)
            return [self._results[other].trusted() for other in nearest]

    def add(self, problem: Row, config: Any, time_ms: float, *, is_lasting: bool = False) -> None:
        """Store a time, or inf for a failure. `is_lasting` says that the failure will recur."""
        row = row_of(problem, self._config_names, config, time_ms)
        if is_lasting:
            row[TIME_COLUMN] = float(FAILED)
        try:
            self._table.append(row)
        except InvalidInput as error:
            self._warn("write", f"its timings will not outlast this process: {error}")
        with self._lock:
            # Reading first makes all processes agree on the time that reached the file first.
            self._read_new_rows_locked()
            stored_problem = _as_stored(problem, self._problem_names)
            self._add_locked(stored_problem, self.config_key(row), str(row[TIME_COLUMN]))

    def turn(self, problem: Row) -> AbstractContextManager[None]:
        """Wait while another process is tuning `problem`, and then make others wait."""
        path = self._table.path
        subject = path.name, _as_stored(problem, self._problem_names)
        # The lock's holder may be tuning another key of the file, so any new row is progress.
        return process_turn(path.parent, subject, lambda: _size_of(path), self._warn)

    def _read_new_rows_locked(self) -> None:
        is_replaced, rows = self._reader.read_new_rows()
        if is_replaced:
            self._results, self._neighbours = {}, Neighbours()
        problem_width = len(self._problem_names)
        for *cells, time_cell in rows:
            values = tuple(map(parse_cell, cells))
            self._add_locked(values[:problem_width], values[problem_width:], time_cell)

    def _add_locked(self, problem: Problem, config: ConfigKey, time_cell: str) -> None:
        results = self._results.get(problem)
        if results is None:
            results = self._results[problem] = _Results()
        had_times = bool(results.times)
        results.add(config, time_cell)
        if results.times and not had_times:
            self._neighbours.add(problem)


def _as_stored(row: Row, names: Sequence[str]) -> tuple[Value, ...]:
    """Return these columns of a row as they will be read back from the file."""
    return tuple(parse_cell(format_cell(row.get(name))) for name in names)


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
