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

_log = logging.getLogger(__name__)


def perf_db_lines(picks: Iterable[tuple[ConvProblem, str, str]]) -> list[str]:
    """Return one line a key, with no line end, for (problem, solver, configuration) picks.

    Problems can share a key, which records neither casts nor a backward problem's input size.
    As in MIOpen, the first pick for a key and solver counts. A pick whose solver runs in another
    direction than its problem is left out.
    """
    records: dict[str, dict[str, str]] = {}
    displaced = misdirected = 0
    for given, solver, configuration in picks:
        problem = CONV.accept(given)
        # The format has no escapes, so these characters would start another item or record.
        for text, forbidden in ((solver, ":;="), (configuration, ";")):
            if not re.fullmatch("[ -~]+", text) or set(text) & set(forbidden):
                raise InvalidInput(f"{brief(text)} cannot be written into a perf-db")
        if problem.direction not in directions_of(solver):
            misdirected += 1
            continue
        items = records.setdefault(format_perf_key(problem), {})
        displaced += items.setdefault(solver, configuration) != configuration
    if misdirected:
        _log.warning("left out %d picks whose solver is for another direction", misdirected)
    if displaced:
        _log.warning("left out %d picks whose perf-db key an earlier problem has", displaced)
    return [
        f"{key}={';'.join(f'{solver}:{one}' for solver, one in items.items())}"
        for key, items in records.items()
    ]
