"""Measure what dispatch adds to a kernel, from one thread and from 32.

But for one real layer, the kernels only allocate their result or sleep. They carry the built-in
kernels' names, so the shipped model ranks them. Example:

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
DEVICE_S = 0.005

W = np.ones((8, 8, 3, 3), np.float32)
X = np.ones((1, 8, 8, 8), np.float32)


def allocate(problem: ConvProblem, x: Any, w: Any) -> Any:
    return np.empty(problem.output_shape, np.float32)


def wait_for_device(problem: ConvProblem, x: Any, w: Any) -> Any:
    time.sleep(DEVICE_S)
    return allocate(problem, x, w)


def dispatcher_of(run: Callable[..., Any], **options: Any) -> Dispatcher:
    kernels = [Kernel(one.name, run, one.applies) for one in builtin_kernels(torch=False)]
    dispatcher = Dispatcher(kernels=kernels, **options)
    dispatcher.conv(X, W)
    return dispatcher


def report_added(label: str, dispatcher: Dispatcher, inputs: Sequence[Any]) -> None:
    """Time the kernel alone and through the dispatcher, turn about."""
    added = []
    for x in inputs:
        problem = ConvProblem(x.shape, W.shape)
        began = time.perf_counter()
        allocate(problem, x, W)
        middle = time.perf_counter()
        dispatcher.conv(x, W)
        added.append((time.perf_counter() - middle - (middle - began)) * 1e6)
    median, mean, tail = statistics.median(added), statistics.mean(added), np.percentile(added, 99)
    print(f"{label:34}adds {median:.0f} µs (median), {mean:.0f} (mean), {tail:.0f} (99%)")


def report_beside_a_real_kernel(bare: Bare | None) -> None:
    """A real kernel leaves the processor's caches cold.

    The rival is the least that any watchdog must do: hand the kernel to a thread, and wait for it.
    """
    x, w = np.ones((4, 64, 56, 56), np.float32), np.ones((64, 64, 3, 3), np.float32)
    problem, inside = ConvProblem(x.shape, w.shape, padding=1), [0.0]

    def timed(run: Callable[..., Any], *arguments: Any) -> Any:
        began = clock()
        y = run(*arguments)
        inside[0] = clock() - began
        return y

    def serve() -> None:
        while True:
            results.put(jobs.get().run(problem, x, w))

    def hand_over() -> Any:
        jobs.put(pick)
        return results.get()

    kernels = {k.name: replace(k, run=partial(timed, k.run)) for k in builtin_kernels()}
    dispatcher = Dispatcher(kernels=kernels.values())
    clock = time.perf_counter
    dispatcher.conv(x, w, padding=1)
    pick = kernels[json.loads(dispatcher.profile.json())["summary"][0]["problems"][0]["kernel"]]
    jobs: SimpleQueue[Kernel] = SimpleQueue()
    results: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=serve, daemon=True).start()
    ways: dict[str, Callable[[], Any]] = {
        "a real 3x3 layer at batch 4": partial(dispatcher.conv, x, w, padding=1),
        "  a mere hand-over to a thread": hand_over,
    }
    for unit, clock in (("µs", time.perf_counter), ("µs of CPU time", time.process_time)):
        added: dict[str, list[float]] = {label: [] for label in ways}
        yardstick = []
        for _ in range(100):
            for label, way in ways.items():
                began = clock()
                y = way()
                added[label].append(clock() - began - inside[0])
                del y
            if bare is not None:
                bare.run(range(5))
                began = clock()
                bare.run(range(20))
                yardstick.append((clock() - began) / 20)
        for label, times in added.items():
            median = statistics.median(times)
            ratio = f", {median / statistics.median(yardstick):.1f} times bare" if yardstick else ""
            print(f"{label:34}adds {median * 1e6:.0f} {unit} (median){ratio}")


def seconds_on_threads(call: Callable[[], object], each: int) -> float:
    def work(_: int) -> None:
        for _ in range(each):
            call()

    with ThreadPoolExecutor(THREADS) as pool:
        began = time.perf_counter()
        list(pool.map(work, range(THREADS)))
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="as for bench.py; gives ratios to its bare run")
    data = parser.parse_args().data
    dispatcher = dispatcher_of(allocate)
    print(dispatcher.explain(ConvProblem(X.shape, W.shape)).splitlines()[2])
    report_added("a problem seen before", dispatcher, [X] * CALLS)
    with tempfile.TemporaryDirectory() as folder:
        keeping = dispatcher_of(allocate, reset=lambda: None, state_dir=folder)
        report_added("  with reset and state_dir", keeping, [X] * CALLS)
    fresh = [np.empty((1, 8, h, w), np.float32) for h in range(9, 34) for w in range(9, 29)]
    report_added("a problem's first call", dispatcher, fresh)
    report_beside_a_real_kernel(data and Bare(data))

    each = 200
    took = seconds_on_threads(lambda: dispatcher.conv(X, W), each)
    print(f"{f'{THREADS} threads, empty kernel':34}{took / each / THREADS * 1e6:.0f} µs a call")
    sleeping, problem = dispatcher_of(wait_for_device), ConvProblem(X.shape, W.shape)
    ratios = [
        seconds_on_threads(lambda: sleeping.conv(X, W), 50)
        / seconds_on_threads(lambda: wait_for_device(problem, X, W), 50)
        for _ in range(5)
    ]
    label = f"{THREADS} threads, {DEVICE_S * 1e3:g} ms kernel"
    print(f"{label:34}{statistics.median(ratios):.2f} times as long as without dispatch")


if __name__ == "__main__":
    main()
