"""The yardsticks of the speed benchmarks, and ways to time a call against one."""

import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

# This comes first, because importing heurcache turns onnxruntime's telemetry off.
import heurcache  # noqa: F401

# isort: split
import cachetools
import numpy as np
import onnxruntime

# Does some work, and returns the seconds that it took for each item.
Measure = Callable[[], float]
# Does some work for each of a sequence of items.
Work = Callable[[Any], object]
# For each round, our time and the yardstick's.
Samples = list[tuple[float, float]]

TABLE_HEADER = "| What | Time | Against | Time | Ratio |\n|---|--:|---|--:|---|"


class Yardstick(NamedTuple):
    """What a call is compared with."""

    name: str
    measure: Measure


class Bare:
    """MIOpen's gfx942 TunaNet as a plain ONNX graph on one thread, with no features or cache."""

    def __init__(self, data: Path) -> None:
        from heurcache.formats.miopen.fdeep import translate

        document = json.loads((data / "miopen-models" / "gfx942.tn.model").read_text())
        self._graph = translate(document).graph
        self._session = self.create()
        (graph_input,) = self._session.get_inputs()
        self._feed = {graph_input.name: np.ones((1, graph_input.shape[1]), np.float32)}

    def create(self) -> Any:
        """Return a new session for the graph."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        return onnxruntime.InferenceSession(self._graph, options, ["CPUExecutionProvider"])

    def run(self, items: Sequence[object]) -> None:
        """Run the graph once for each item."""
        run, feed = self._session.run, self._feed
        for _ in items:
            run(None, feed)


@cachetools.cached(cachetools.LRUCache(4096), condition=threading.Condition())
def _cached(arch: str, _key: tuple[int, ...]) -> str:
    return arch


def hit_cachetools(keys: Sequence[tuple[int, ...]]) -> None:
    """Call a function that `cachetools` has memoized, once for each key."""
    for key in keys:
        _ = _cached("gfx942", key)


def time_per_item(work: Work, items: Sequence[Any]) -> float:
    started = time.perf_counter()
    work(items)
    return (time.perf_counter() - started) / len(items)


def time_in_threads(thread_count: int, work: Work, items: Sequence[Any]) -> float:
    """Like `time_per_item`, with the items divided among threads that start together."""
    started: list[float] = []
    barrier = threading.Barrier(thread_count, action=lambda: started.append(time.perf_counter()))

    def run(share: Sequence[Any]) -> None:
        barrier.wait()
        work(share)

    shares = [items[number::thread_count] for number in range(thread_count)]
    threads = [threading.Thread(target=run, args=(share,)) for share in shares]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return (time.perf_counter() - started[0]) / len(items)


def time_once(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - started
    del result  # It was kept until now, because freeing it is not part of making it.
    return seconds


def time_new_process(code: str) -> float:
    # An installed package has its bytecode cached, so a checkout must be free to cache its own.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", code]
    return time_once(partial(subprocess.run, command, check=True, env=environment))


def alternate(ours: Measure, theirs: Measure, rounds: int) -> Samples:
    """Take the two measures in turn, so that both see the same drift in the machine's speed."""
    ours()  # A first round warms both up, and does not count.
    theirs()
    return [(ours(), theirs()) for _ in range(rounds)]


def print_row(what: str, against: str, samples: Samples) -> None:
    """Print the median times, and the median ratio with its quartiles."""
    low, ratio, high = statistics.quantiles([ours / theirs for ours, theirs in samples])
    ours, theirs = (_duration(statistics.median(side)) for side in zip(*samples, strict=True))
    cells = (what, ours, against, theirs, f"**{ratio:.2f}** ({low:.2f} to {high:.2f})")
    print(f"| {' | '.join(cells)} |", flush=True)


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"
