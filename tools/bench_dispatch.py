"""Measure what dispatch adds to a kernel, from one thread and from 32.

But for one real layer, the kernels only allocate their result or sleep. They carry the built-in
kernels' names, so the shipped model ranks them. Example:

  python tools/bench_dispatch.py
"""

import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from heurcache import ConvProblem
from heurcache.dispatch import Dispatcher, Kernel
from heurcache.dispatch.kernels import builtin_kernels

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


def report_beside_a_real_kernel() -> None:
    """A real kernel leaves the processor's caches cold. The profile tells its time apart."""
    dispatcher, added = Dispatcher(), []
    x, w = np.ones((4, 64, 56, 56), np.float32), np.ones((64, 64, 3, 3), np.float32)
    for _ in range(100):
        dispatcher.profile.clear()
        began = time.perf_counter()
        y = dispatcher.conv(x, w, padding=1)
        took = (time.perf_counter() - began) * 1e6
        del y
        stages = json.loads(dispatcher.profile.json())["tree"][0]["children"]
        added.append(took - next(one["total_us"] for one in stages if one["name"] == "kernel"))
    print(f"{'a real 3x3 layer at batch 4':34}adds {statistics.median(added):.0f} µs (median)")


def seconds_on_threads(call: Callable[[], object], each: int) -> float:
    def work(_: int) -> None:
        for _ in range(each):
            call()

    with ThreadPoolExecutor(THREADS) as pool:
        began = time.perf_counter()
        list(pool.map(work, range(THREADS)))
        return time.perf_counter() - began


def main() -> None:
    dispatcher = dispatcher_of(allocate)
    print(dispatcher.explain(ConvProblem(X.shape, W.shape)).splitlines()[2])
    report_added("a problem seen before", dispatcher, [X] * CALLS)
    with tempfile.TemporaryDirectory() as folder:
        keeping = dispatcher_of(allocate, reset=lambda: None, state_dir=folder)
        report_added("  with reset and state_dir", keeping, [X] * CALLS)
    fresh = [np.empty((1, 8, h, w), np.float32) for h in range(9, 34) for w in range(9, 29)]
    report_added("a problem's first call", dispatcher, fresh)
    report_beside_a_real_kernel()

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
