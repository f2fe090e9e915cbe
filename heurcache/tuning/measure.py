"""The code that runs in a worker process. It names the device, and times kernels on problems."""

import importlib
import math
import os
import platform
import re
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from heurcache._runtime.text import brief, counted
from heurcache.devices.detection import detect
from heurcache.dispatch.kernel import Kernel
from heurcache.dispatch.kernels import builtin_kernels
from heurcache.dispatch.kernels.pieces import thread_count
from heurcache.errors import InvalidInput
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.timings import OK, Device
from heurcache.tuning.trial import Trial

# A kernel that is this many times slower than the problem's best so far is not repeated.
_MAX_SLOWDOWN = 3.0
# A short run is repeated for at least the minimum time. A long run is not repeated once the maximum
# time has been spent.
_MIN_TIMING_S = 0.003
_MAX_TIMING_S = 2.0
# The longest wait for a thread pool to stop spinning.
_MAX_IDLE_WAIT_S = 0.1
# The process counts as idle if it uses less than this much processor time during one poll.
_IDLE_POLL_S = 0.001
_IDLE_CPU_S = 0.0003


class Task(NamedTuple):
    """One kernel, by name, to time on one problem."""

    problem: ConvProblem
    kernel: str


class Measurement(NamedTuple):
    """The outcome of a task. The time is infinite unless the status is `OK`."""

    status: str
    time_ms: float = math.inf
    note: str = ""


@cache
def load_kernels(source: str | None) -> dict[str, Kernel]:
    """Return kernels by name: those that `source` refers to, or else the built-in ones.

    `source` has the form `module:name`. It may name a kernel, a list of kernels, or a function that
    returns either.
    """
    if source is None:
        return {kernel.name: kernel for kernel in builtin_kernels()}
    module, _, name = source.partition(":")
    if not (module and name):
        raise InvalidInput(f"--kernels: {brief(source)} is not MODULE:NAME, as in my_kernels:ALL")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = getattr(importlib.import_module(module), name)
        found = found() if callable(found) else found
        kernels = [found] if isinstance(found, Kernel) else list(found)
    except Exception as error:  # The user's module can raise anything.
        raise InvalidInput(f"--kernels {source}: {type(error).__name__}: {error}") from error
    if not kernels or not all(isinstance(kernel, Kernel) for kernel in kernels):
        raise InvalidInput(f"--kernels {source}: it is not a list of heurcache.dispatch.Kernel")
    by_name = {kernel.name: kernel for kernel in kernels}
    if len(by_name) < len(kernels):
        raise InvalidInput(f"--kernels {source}: two kernels have the same name")
    return by_name


def prepare(source: str | None, arch: str, names: frozenset[str]) -> Device:
    """Import the kernels and return this machine's device.

    The import happens here so that it does not count against the first task's timeout.
    """
    if missing := names - load_kernels(source).keys():
        raise InvalidInput(
            f"{platform.node()} lacks the kernels {', '.join(sorted(missing))}. Install what they "
            "need there, or leave them out with --only."
        )
    name = os.environ.get("HEURCACHE_DEVICE", "").strip()
    if not name and arch != "cpu":
        name = _gpu_name()
    threads = thread_count()
    return Device(arch, name or f"{_cpu_name()}, {counted(threads, 'thread')}")


def _gpu_name() -> str:
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_available():
        return str(torch.cuda.get_device_name())
    return str(detect() or "")


def _cpu_name() -> str:
    fields: dict[str, str] = {}
    with suppress(OSError):
        first_core = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0]
        fields = dict(re.findall(r"^(.+?)\s*: *(.*)$", first_core, re.MULTILINE))
    name = fields.get("model name") or platform.processor() or platform.machine()
    # We add the model numbers, because virtual machines give one name to several generations of
    # processor, and Arm's cores have only numbers.
    numbers = [fields[key] for key in ("cpu family", "model", "CPU part") if key in fields]
    words = name.split()
    if numbers:
        words.append(f"[{'/'.join(numbers)}]")
    return " ".join(words)


class _CurrentProblem:
    """The arrays and the best time of the problem that this process timed last.

    A problem's kernels arrive one after another, so they can share its arrays. Only the worker
    process's main thread uses this.
    """

    trial: Trial | None = None
    best_s = math.inf


def measure(source: str | None, repeats: int, task: Task) -> Measurement:
    """Check the kernel's first result, then return its fastest time over `repeats` more runs."""
    if _CurrentProblem.trial is None or _CurrentProblem.trial.problem != task.problem:
        _CurrentProblem.trial = None  # This frees the old arrays before the new ones are made.
        _CurrentProblem.best_s = math.inf
        _CurrentProblem.trial = Trial(task.problem)
    trial, run = _CurrentProblem.trial, load_kernels(source)[task.kernel].run
    try:
        settle()
        y = run(trial.problem, trial.x, trial.w)
        fault = trial.fault(y)
        del y
        fastest_s, spent_s, runs = math.inf, 0.0, 0
        while fault is None:
            start = time.perf_counter()
            y = run(trial.problem, trial.x, trial.w)
            took_s = time.perf_counter() - start
            fastest_s = min(fastest_s, took_s)
            spent_s += took_s
            runs += 1
            too_slow = fastest_s > _MAX_SLOWDOWN * _CurrentProblem.best_s
            enough = runs >= repeats or spent_s > _MAX_TIMING_S or too_slow
            if enough and spent_s >= _MIN_TIMING_S:
                break
            del y
    finally:
        if trial.inputs_changed():
            _CurrentProblem.trial, fault = None, "it changed its inputs"
    if fault is not None:
        return Measurement("wrong", note=fault)
    _CurrentProblem.best_s = min(_CurrentProblem.best_s, fastest_s)
    return Measurement(OK, float(f"{max(fastest_s, 1e-9) * 1e3:.5g}"))


def settle() -> None:
    """Wait until this process is idle. Thread pools spin for a while after their last job."""
    deadline = time.monotonic() + _MAX_IDLE_WAIT_S
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_IDLE_POLL_S)
        if time.process_time() - before < _IDLE_CPU_S:
            return
