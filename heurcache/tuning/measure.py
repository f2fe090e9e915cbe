"""What runs in the worker process: naming the device, and timing one kernel on one problem."""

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

# A kernel this many times slower than the problem's best so far is not worth more runs.
_HOPELESS = 3.0
# Short runs are repeated for at least the first of these, and long ones no longer than the second.
_LEAST_S = 0.003
_MOST_S = 2.0
# The longest wait for a thread pool to stop spinning.
_SETTLE_S = 0.1


class Task(NamedTuple):
    problem: ConvProblem
    kernel: str


class Measurement(NamedTuple):
    status: str
    time_ms: float = math.inf
    note: str = ""


@cache
def load_kernels(source: str | None) -> dict[str, Kernel]:
    """Return the kernels that `module:name` holds or returns, or else the built-in ones."""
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
    """Import the kernels, so that no timeout counts it, and name this machine's device."""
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
        first = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0]
        fields = dict(re.findall(r"^(.+?)\s*: *(.*)$", first, re.MULTILINE))
    name = fields.get("model name") or platform.processor() or platform.machine()
    # Virtual machines give one name to several generations, and Arm's cores have only numbers.
    numbers = [fields[one] for one in ("cpu family", "model", "CPU part") if one in fields]
    return " ".join([*name.split(), *([f"[{'/'.join(numbers)}]"] if numbers else [])])


class _Latest:
    """A problem's kernels arrive one after another, and share its arrays."""

    trial: Trial | None = None
    best_s = math.inf


def measure(source: str | None, repeats: int, task: Task) -> Measurement:
    """Check the kernel's first result, then return its least time over `repeats` more runs."""
    if _Latest.trial is None or _Latest.trial.problem != task.problem:
        _Latest.trial, _Latest.best_s = None, math.inf  # Free the old arrays first.
        _Latest.trial = Trial(task.problem)
    trial, run = _Latest.trial, load_kernels(source)[task.kernel].run
    try:
        settle()
        y = run(trial.problem, trial.x, trial.w)
        fault = trial.fault(y)
        del y
        least_s, spent_s, runs = math.inf, 0.0, 0
        while fault is None:
            start = time.perf_counter()
            y = run(trial.problem, trial.x, trial.w)
            took_s = time.perf_counter() - start
            least_s, spent_s, runs = min(least_s, took_s), spent_s + took_s, runs + 1
            enough = runs >= repeats or spent_s > _MOST_S or least_s > _HOPELESS * _Latest.best_s
            if enough and spent_s >= _LEAST_S:
                break
            del y
    finally:
        if trial.inputs_changed():
            _Latest.trial, fault = None, "it changed its inputs"
    if fault is not None:
        return Measurement("wrong", note=fault)
    _Latest.best_s = min(_Latest.best_s, least_s)
    return Measurement(OK, float(f"{max(least_s, 1e-9) * 1e3:.5g}"))


def settle() -> None:
    """Wait until this process is idle: thread pools spin for a while after their last job."""
    deadline = time.monotonic() + _SETTLE_S
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(0.001)
        if time.process_time() - before < 0.0003:
            return
