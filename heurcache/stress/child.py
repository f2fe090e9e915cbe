"""The process that runs one scenario.

It reads a pickled `ScenarioJob` from standard input, and writes one line of JSON to standard output
after each round. A last line says that it is done, or what went wrong.
"""

import faulthandler
import json
import logging
import os
import pickle
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from heurcache.stress import advising, contention, preemption, processes
from heurcache.stress.harness import CannotTest, Harness, Rounds, describe, first_traceback
from heurcache.stress.report import histogram
from heurcache.stress.runner import ScenarioJob

_SCENARIOS: dict[str, Callable[[Harness], Rounds]] = {
    "latch": contention.latch,
    "mixed": contention.mixed,
    "churn": contention.churn,
    "damaged": contention.damaged,
    "preempt": preemption.preempt_each_line,
    "fork": processes.fork,
    "exit": processes.exit_while_busy,
    "advisor": advising.advisor,
}

# Each round uses one of these thread switch intervals. At Python's default of 5 ms, a thread would
# make all of its calls without being interrupted once.
_SWITCH_INTERVALS_S = (2e-5, 2e-4, 2e-3)


def main() -> None:
    job = pickle.load(sys.stdin.buffer)
    faulthandler.enable()
    # The scenarios damage files on purpose, so the cache's warnings about that are not shown.
    logging.getLogger("heurcache").addHandler(logging.NullHandler())
    try:
        _run(job)
    except CannotTest as error:
        _send(unusable=str(error))
    except Exception as error:
        _send(finding=describe(error), traceback=first_traceback(error))
    else:
        return
    os._exit(0)  # The report is complete, so do not wait for threads that may be stuck.


def _run(job: ScenarioJob) -> None:
    def begin_round() -> None:
        # At the deadline, this prints every thread's stack and ends the process. It works even if a
        # stuck thread holds the GIL.
        faulthandler.dump_traceback_later(job.options.round_deadline_s, exit=True)
        sys.setswitchinterval(harness.random.choice(_SWITCH_INTERVALS_S))

    harness = Harness(job)
    begin_round()
    started = time.perf_counter()
    for loads in _SCENARIOS[job.scenario](harness):
        latencies, harness.latencies_ns = harness.latencies_ns, []
        now = time.perf_counter()
        _send(
            loads=loads,
            seconds=now - started,
            latencies=histogram(latencies),
            resident_bytes=_resident_bytes(),
        )
        started = now
        begin_round()
        if job.until is not None and time.time() >= job.until:
            break
    _send(done=True)


def _send(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def _resident_bytes() -> int | None:
    """Return this process's resident memory, or None on a system that does not report it."""
    with suppress(OSError):
        _, resident_pages, *_ = Path("/proc/self/statm").read_text().split()
        return int(resident_pages) * os.sysconf("SC_PAGE_SIZE")
    return None


if __name__ == "__main__":
    main()
