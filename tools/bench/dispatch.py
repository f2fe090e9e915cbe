"""Measure what dispatch adds to a kernel, from one thread and from 32.

One real layer is timed. In the other rows, the kernels only allocate their result or sleep. They
carry the built-in kernels' names, so that the shipped model ranks them. Example:

  OMP_NUM_THREADS=1 python tools/bench/dispatch.py --data DIR
"""

import argparse
import json
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from heurcache import ConvProblem
from heurcache.dispatch import Dispatcher, Kernel
from heurcache.dispatch.kernels import builtin_kernels
from tools.bench.timing import Bare

CALLS = 4000
THREADS = 32
DEVICE_S = 0.005  # How long the sleeping kernel sleeps.

W = np.ones((8, 8, 3, 3), np.float32)
X = np.ones((1, 8, 8, 8), np.float32)


def allocate(problem: ConvProblem, x: Any, w: Any) -> Any:
    return np.empty(problem.output_shape, np.float32)


def wait_for_device(problem: ConvProblem, x: Any, w: Any) -> Any:
    time.sleep(DEVICE_S)
    return allocate(problem, x, w)


def dispatcher_with(run: Callable[..., Any], **options: Any) -> Dispatcher:
    """Return a warmed-up dispatcher in which every kernel calls `run`."""
    kernels = [Kernel(kernel.name, run, kernel.applies) for kernel in builtin_kernels(torch=False)]
    dispatcher = Dispatcher(kernels=kernels, **options)
    dispatcher.conv(X, W)
    return dispatcher


def report_added_time(label: str, dispatcher: Dispatcher, inputs: Sequence[Any]) -> None:
    """Time each input through the kernel alone and then through the dispatcher."""
    added_us = []
    for x in inputs:
        problem = ConvProblem(x.shape, W.shape)
        started = time.perf_counter()
        allocate(problem, x, W)
        kernel_ended = time.perf_counter()
        dispatcher.conv(x, W)
        dispatched_s, kernel_s = time.perf_counter() - kernel_ended, kernel_ended - started
        added_us.append((dispatched_s - kernel_s) * 1e6)
    median, mean = statistics.median(added_us), statistics.mean(added_us)
    tail = np.percentile(added_us, 99)
    print(f"{label:34}adds {median:.0f} µs (median), {mean:.0f} (mean), {tail:.0f} (99%)")


class KernelTimer:
    """Tells the time spent inside a kernel from the time spent around it, by `clock`."""

    def __init__(self) -> None:
        self.clock: Callable[[], float] = time.perf_counter
        self._kernel_s = 0.0  # The duration of the latest kernel run.

    def wrap(self, kernel: Kernel) -> Kernel:
        def run(*arguments: Any) -> Any:
            started = self.clock()
            output = kernel.run(*arguments)
            self._kernel_s = self.clock() - started
            return output

        return replace(kernel, run=run)

    def overhead_s(self, call: Callable[[], object]) -> float:
        """Make a call that runs one wrapped kernel, and return the time that it seconds besides."""
        started = self.clock()
        output = call()
        seconds = self.clock() - started - self._kernel_s
        del output  # It was kept until now, so that the time to free it is not counted.
        return seconds


def on_another_thread(run: Callable[[], object]) -> Callable[[], object]:
    """Return a function that has a waiting thread call `run`, and waits for the result."""
    requests: SimpleQueue[None] = SimpleQueue()
    results: SimpleQueue[object] = SimpleQueue()

    def serve() -> None:
        while True:
            requests.get()
            results.put(run())

    def hand_over() -> object:
        requests.put(None)
        return results.get()

    threading.Thread(target=serve, daemon=True).start()
    return hand_over


def bare_run_s(bare: Bare, clock: Callable[[], float]) -> float:
    bare.run(range(5))  # This warms the processor's caches.
    started = clock()
    bare.run(range(20))
    return (clock() - started) / 20


def report_beside_a_real_kernel(bare: Bare | None) -> None:
    """Measure the time added to a real kernel, which leaves the processor's caches cold.

    The rival is the least that any watchdog must do: hand the kernel to a thread, and wait for it.
    """
    x, w = np.ones((4, 64, 56, 56), np.float32), np.ones((64, 64, 3, 3), np.float32)
    problem, timer = ConvProblem(x.shape, w.shape, padding=1), KernelTimer()
    kernels = {kernel.name: timer.wrap(kernel) for kernel in builtin_kernels()}
    dispatcher = Dispatcher(kernels=kernels.values())
    dispatcher.conv(x, w, padding=1)
    pick = kernels[json.loads(dispatcher.profile.json())["summary"][0]["problems"][0]["kernel"]]
    calls: dict[str, Callable[[], object]] = {
        "a real 3x3 layer at batch 4": partial(dispatcher.conv, x, w, padding=1),
        "  a mere hand-over to a thread": on_another_thread(partial(pick.run, problem, x, w)),
    }
    for unit, clock in (("µs", time.perf_counter), ("µs of CPU time", time.process_time)):
        timer.clock = clock
        added_s: dict[str, list[float]] = {label: [] for label in calls}
        bare_s = []
        for _ in range(100):
            for label, call in calls.items():
                added_s[label].append(timer.overhead_s(call))
            if bare is not None:
                bare_s.append(bare_run_s(bare, clock))
        for label, samples in added_s.items():
            median = statistics.median(samples)
            ratio = f", {median / statistics.median(bare_s):.1f} times bare" if bare_s else ""
            print(f"{label:34}adds {median * 1e6:.0f} {unit} (median){ratio}")


def seconds_on_threads(call: Callable[[], object], calls_per_thread: int) -> float:
    def work(_: int) -> None:
        for _ in range(calls_per_thread):
            call()

    with ThreadPoolExecutor(THREADS) as pool:
        started = time.perf_counter()
        list(pool.map(work, range(THREADS)))
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="as for picks.py; adds ratios to its bare run")
    data = parser.parse_args().data
    dispatcher = dispatcher_with(allocate)
    print(dispatcher.explain(ConvProblem(X.shape, W.shape)).splitlines()[2])
    report_added_time("a problem seen before", dispatcher, [X] * CALLS)
    with tempfile.TemporaryDirectory() as folder:
        with_state = dispatcher_with(allocate, reset=lambda: None, state_dir=folder)
        report_added_time("  with reset and state_dir", with_state, [X] * CALLS)
    new_shapes = [np.empty((1, 8, h, w), np.float32) for h in range(9, 34) for w in range(9, 29)]
    report_added_time("a problem's first call", dispatcher, new_shapes)
    report_beside_a_real_kernel(Bare(data) if data else None)

    calls_per_thread = 200
    seconds = seconds_on_threads(lambda: dispatcher.conv(X, W), calls_per_thread)
    label = f"{THREADS} threads, empty kernel"
    print(f"{label:34}{seconds / calls_per_thread / THREADS * 1e6:.0f} µs a call")
    sleeping, problem = dispatcher_with(wait_for_device), ConvProblem(X.shape, W.shape)
    ratios = [
        seconds_on_threads(lambda: sleeping.conv(X, W), 50)
        / seconds_on_threads(lambda: wait_for_device(problem, X, W), 50)
        for _ in range(5)
    ]
    label = f"{THREADS} threads, {DEVICE_S * 1e3:g} ms kernel"
    print(f"{label:34}{statistics.median(ratios):.2f} times as long as without dispatch")


if __name__ == "__main__":
    main()
