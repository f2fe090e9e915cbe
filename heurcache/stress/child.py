"""One scenario's process: a job on standard input, a line of JSON a round on standard output."""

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

from heurcache.stress import contention, preemption, processes
from heurcache.stress.harness import Harness, Rounds, Unusable, describe, first_traceback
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
}

# At Python's own 5 ms, a thread would make all its calls without once being interrupted.
_SWITCH_INTERVALS_S = (2e-5, 2e-4, 2e-3)


def main() -> None:
    job = pickle.load(sys.stdin.buffer)
    faulthandler.enable()
    logging.getLogger("heurcache").addHandler(logging.NullHandler())  # Damage is expected here.
    try:
        _run(job)
    except Unusable as error:
        _send(unusable=str(error))
    except Exception as error:
        _send(finding=describe(error), traceback=first_traceback(error))
    else:
        return
    os._exit(0)  # Whatever its other threads are stuck in, the finding is complete.


def _run(job: ScenarioJob) -> None:
    def begin_round() -> None:
        # It prints every thread's stack and ends the process, and needs no GIL to do so.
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
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return None


if __name__ == "__main__":
    main()
