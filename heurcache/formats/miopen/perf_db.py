"""Writing picked configurations as the lines of a MIOpen user perf-db."""

import logging
import re
from collections.abc import Iterable

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.conv import CONV
from heurcache.families.conv.keys import format_perf_key
from heurcache.families.conv.problem import ConvProblem
from heurcache.families.conv.solvers import directions_of

_PRINTABLE_ASCII = re.compile("[ -~]+")

_log = logging.getLogger(__name__)


def perf_db_lines(picks: Iterable[tuple[ConvProblem, str, str]]) -> list[str]:
    """Return a perf-db's lines, without line ends, for picks of (problem, solver, configuration).

    Each line holds one key. Different problems can share a key, because a key records neither casts
    nor the input size of a backward problem. As in MIOpen, the first pick for a key and a solver is
    the one that counts. A pick is left out if its solver does not run in its problem's direction.
    """
    configs_by_key: dict[str, dict[str, str]] = {}
    wrong_direction_count = 0
    key_taken_count = 0
    for given, solver, config in picks:
        problem = CONV.accept(given)
        _check_writable(solver, separators=":;=")
        _check_writable(config, separators=";")
        if problem.direction not in directions_of(solver):
            wrong_direction_count += 1
            continue
        config_by_solver = configs_by_key.setdefault(format_perf_key(problem), {})
        if config_by_solver.setdefault(solver, config) != config:
            key_taken_count += 1
    if wrong_direction_count:
        _log.warning(
            "left out %d picks whose solver is for another direction", wrong_direction_count
        )
    if key_taken_count:
        _log.warning("left out %d picks whose perf-db key an earlier problem has", key_taken_count)

    lines = []
    for key, config_by_solver in configs_by_key.items():
        items = ";".join(f"{solver}:{config}" for solver, config in config_by_solver.items())
        lines.append(f"{key}={items}")
    return lines


def _check_writable(text: str, separators: str) -> None:
    """Refuse text that would start another item or record, since the format has no escapes."""
    if not _PRINTABLE_ASCII.fullmatch(text) or any(separator in text for separator in separators):
        raise InvalidInput(f"{brief(text)} cannot be written into a perf-db")
