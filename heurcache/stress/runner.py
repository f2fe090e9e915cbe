"""Running the scenarios. No model is loaded here, so no crash or hang in one can end the run."""

import itertools
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from heurcache.errors import InvalidInput
from heurcache.stress.report import Finding, Report, StressOptions, Tally
from heurcache.stress.targets import ModelFiles, Target, copy_models

# A child ends itself at its deadline. This much later, it is past doing even that.
_GRACE_S = 30.0
# An exit round starts a whole process.
_ROUNDS_AN_EXIT = 4
_MOST_STACK_BYTES = 2**20

Progress = Callable[[Tally], object]


class ScenarioJob(NamedTuple):
    """One child process's work. `until` is a `time.time()`; `copy_models` has filled `scratch`."""

    options: StressOptions
    targets: tuple[Target, ...]
    scratch: str
    scenario: str
    number: int
    until: float | None


def run(options: StressOptions, models: ModelFiles, progress: Progress = lambda _: None) -> Report:
    """Run each scenario until it ends or finds something, calling `progress` after each round.

    Raises a `HeurcacheError` if a model cannot be used even by one thread.
    """
    end = None if options.duration_s is None else time.time() + options.duration_s
    with tempfile.TemporaryDirectory(prefix="heurcache-stress-") as scratch:
        report = Report(options, copy_models(Path(scratch), models))
        for index, name in enumerate(options.scenarios):
            now = time.time()
            until = None if end is None else now + (end - now) / (len(options.scenarios) - index)
            report.tallies.append(tally := Tally(name))
            if name == "fork" and not hasattr(os, "fork"):
                tally.skipped = "this system has no fork"
                continue
            progress(tally)
            for job in _jobs(ScenarioJob(options, report.targets, scratch, name, 0, until)):
                if finding := _supervise(job, tally, progress):
                    report.findings.append(finding)
                    break
    return report


def _jobs(first: ScenarioJob) -> Iterator[ScenarioJob]:
    yield first
    if first.scenario == "exit":
        for number in itertools.count(1):
            if (
                first.options.rounds is not None
                and number * _ROUNDS_AN_EXIT >= first.options.rounds
            ):
                return
            if first.until is not None and time.time() >= first.until:
                return
            yield first._replace(number=number)


def _supervise(job: ScenarioJob, tally: Tally, progress: Progress) -> Finding | None:
    last: dict[str, Any] = {}
    patience_s = job.options.round_deadline_s + _GRACE_S
    with tempfile.TemporaryFile(dir=job.scratch) as stderr:
        child = _start(job, stderr)
        try:
            for last in _messages(child, patience_s):
                if "loads" in last:
                    _count(tally, last)
                    progress(tally)
            status = child.wait(patience_s)
        except (queue.Empty, subprocess.TimeoutExpired):
            status = None
        finally:
            child.kill()
            child.wait()
        stderr.seek(0)
        stacks = stderr.read(_MOST_STACK_BYTES).decode(errors="replace")
    if "unusable" in last:
        raise InvalidInput(last["unusable"])
    if "done" in last and status == 0:
        return None
    number = tally.rounds + ("done" not in last)
    if "finding" in last:
        return Finding(job.scenario, number, "broken", last["finding"], last["traceback"] + stacks)
    what = "the interpreter's exit" if "done" in last else "the round"
    if status is None or "Timeout (" in stacks:
        message = f"{what} did not end within {job.options.round_deadline_s:g} s"
        return Finding(job.scenario, number, "hang", message, stacks)
    return Finding(job.scenario, number, "crash", f"{what} ended with {_ending(status)}", stacks)


def _start(job: ScenarioJob, stderr: IO[bytes]) -> subprocess.Popen[bytes]:
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "heurcache.stress.child"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )
    assert child.stdin is not None
    with suppress(BrokenPipeError), child.stdin as stdin:  # Its status will tell why.
        stdin.write(pickle.dumps(job))
    return child


def _messages(child: subprocess.Popen[bytes], patience_s: float) -> Iterator[dict[str, Any]]:
    """Yield the child's messages. Raises `queue.Empty` if it falls silent."""
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read() -> None:
        assert child.stdout is not None
        with child.stdout as stdout:
            for line in stdout:
                lines.put(line)
        lines.put(b"")

    threading.Thread(target=read, name="heurcache stress reader", daemon=True).start()
    while line := lines.get(timeout=patience_s):
        if line.startswith(b'{"') and line.endswith(b"\n"):  # A crash may cut one short.
            yield json.loads(line)


def _count(tally: Tally, message: dict[str, Any]) -> None:
    tally.rounds += 1
    tally.loads += message["loads"]
    tally.seconds += message["seconds"]
    tally.latencies.update(dict(message["latencies"]))
    tally.resident_bytes = message["resident_bytes"]


def _ending(status: int) -> str:
    with suppress(ValueError):
        return f"the signal {signal.Signals(-status).name}"
    return f"exit status {status}"
