"""Runs the scenarios, each in a child process.

No model is loaded in this process, so a crash or a hang in a scenario cannot end the run.
"""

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

# A child ends itself at its round's deadline. If it is silent for this much longer, it cannot even
# do that, and we kill it.
_GRACE_S = 30.0
# Each round of the exit scenario needs a new process, so it counts as this many ordinary rounds.
_ROUNDS_PER_EXIT = 4
_MAX_STACK_BYTES = 2**20

Progress = Callable[[Tally], object]


class ScenarioJob(NamedTuple):
    """The work of one child process.

    `scratch` is the folder that `copy_models` has filled. `number` counts the scenario's processes.
    `until` is the reading of `time.time()` after which no round should start, or None for no limit.
    """

    options: StressOptions
    targets: tuple[Target, ...]
    scratch: str
    scenario: str
    number: int
    until: float | None


def run(options: StressOptions, models: ModelFiles, progress: Progress = lambda _: None) -> Report:
    """Run each scenario until it ends or has a finding. `progress` is called after each round.

    Raises a `HeurcacheError` if a model cannot be used even by one thread.
    """
    end = None if options.duration_s is None else time.time() + options.duration_s
    with tempfile.TemporaryDirectory(prefix="heurcache-stress-") as scratch:
        report = Report(options, copy_models(Path(scratch), models))
        for index, name in enumerate(options.scenarios):
            # The time that is left is shared equally among the scenarios that are left.
            now = time.time()
            until = None if end is None else now + (end - now) / (len(options.scenarios) - index)
            tally = Tally(name)
            report.tallies.append(tally)
            tally.skipped = _reason_to_skip(name)
            if tally.skipped:
                continue
            progress(tally)
            for job in _jobs(ScenarioJob(options, report.targets, scratch, name, 0, until)):
                if finding := _supervise(job, tally, progress):
                    report.findings.append(finding)
                    break
    return report


def _reason_to_skip(scenario: str) -> str | None:
    if scenario == "fork" and not hasattr(os, "fork"):
        return "this system has no fork"
    if scenario == "advisor" and sys.platform != "linux":
        return "MIOpen's lock is known only for Linux"
    return None


def _jobs(first: ScenarioJob) -> Iterator[ScenarioJob]:
    """Yield a scenario's jobs. Only the exit scenario has more than one."""
    yield first
    if first.scenario != "exit":
        return
    rounds = first.options.rounds
    for number in itertools.count(1):
        if rounds is not None and number * _ROUNDS_PER_EXIT >= rounds:
            return
        if first.until is not None and time.time() >= first.until:
            return
        yield first._replace(number=number)


def _supervise(job: ScenarioJob, tally: Tally, progress: Progress) -> Finding | None:
    """Run a job in a child, add its rounds to `tally`, and return its finding if it has one."""
    last_message: dict[str, Any] = {}
    timeout_s = job.options.round_deadline_s + _GRACE_S
    with tempfile.TemporaryFile(dir=job.scratch) as stderr:
        child = _start(job, stderr)
        try:
            for last_message in _messages(child, timeout_s):
                if "loads" in last_message:
                    _add_round(tally, last_message)
                    progress(tally)
            status = child.wait(timeout_s)
        except (queue.Empty, subprocess.TimeoutExpired):
            status = None
        finally:
            child.kill()
            child.wait()
        stderr.seek(0)
        stacks = stderr.read(_MAX_STACK_BYTES).decode(errors="replace")
    if "unusable" in last_message:
        raise InvalidInput(last_message["unusable"])
    return _finding(job, tally.rounds, last_message, status, stacks)


def _finding(
    job: ScenarioJob, rounds: int, last_message: dict[str, Any], status: int | None, stacks: str
) -> Finding | None:
    """Judge how a child ended, after `rounds` rounds. `status` is None if we had to kill it."""
    if "done" in last_message:
        if status == 0:
            return None
        number, stage = rounds, "the interpreter's exit"
    else:
        number, stage = rounds + 1, "the round"
    if "finding" in last_message:
        details = last_message["traceback"] + stacks
        return Finding(job.scenario, number, "broken", last_message["finding"], details)
    if status is None or "Timeout (" in stacks:  # That is how faulthandler reports a deadline.
        message = f"{stage} did not end within {job.options.round_deadline_s:g} s"
        return Finding(job.scenario, number, "hang", message, stacks)
    message = f"{stage} ended with {_describe_status(status)}"
    return Finding(job.scenario, number, "crash", message, stacks)


def _start(job: ScenarioJob, stderr: IO[bytes]) -> subprocess.Popen[bytes]:
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "heurcache.stress.child"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )
    assert child.stdin is not None
    # If the child has died already, its exit status will say why.
    with suppress(BrokenPipeError), child.stdin as stdin:
        stdin.write(pickle.dumps(job))
    return child


def _messages(child: subprocess.Popen[bytes], timeout_s: float) -> Iterator[dict[str, Any]]:
    """Yield the child's messages. Raises `queue.Empty` if it is silent for `timeout_s`."""
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read() -> None:
        assert child.stdout is not None
        with child.stdout as stdout:
            for line in stdout:
                lines.put(line)
        lines.put(b"")

    threading.Thread(target=read, name="heurcache stress reader", daemon=True).start()
    while line := lines.get(timeout=timeout_s):
        if line.startswith(b'{"') and line.endswith(b"\n"):  # A crash may cut a line short.
            yield json.loads(line)


def _add_round(tally: Tally, message: dict[str, Any]) -> None:
    tally.rounds += 1
    tally.loads += message["loads"]
    tally.seconds += message["seconds"]
    tally.latencies.update(dict(message["latencies"]))
    tally.resident_bytes = message["resident_bytes"]


def _describe_status(status: int) -> str:
    with suppress(ValueError):
        return f"the signal {signal.Signals(-status).name}"
    return f"exit status {status}"
