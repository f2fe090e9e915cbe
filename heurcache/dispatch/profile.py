"""`Profile`: where a dispatcher's time went."""

import os
import threading
from collections import deque
from collections.abc import Sequence
from json import dumps
from time import perf_counter
from typing import Any

from heurcache._runtime.forking import reset_after_fork
from heurcache._runtime.text import aligned
from heurcache.families.conv.problem import ConvProblem

Path = tuple[str, ...]
Span = tuple[Path, float, float]  # A place in the tree, and `perf_counter` at its start and end.
_Ended = tuple[int, str, ConvProblem, str | None, int, Sequence[Span]]  # A thread, and its call.
_Key = tuple[str, int, object, str]  # Arch, dimensions, problem, and the kernel that answered.

DISPATCH = ("dispatch",)
RANK = (*DISPATCH, "rank")
MODEL_LOAD = (*RANK, "model load")
MODEL_SEARCH = (*RANK, "model search")
APPLIES = (*DISPATCH, "applies")
KERNEL = (*DISPATCH, "kernel")
CLEANUP = (*DISPATCH, "cleanup")
WAIT = (*DISPATCH, "wait for device")

MOST_ROWS = 4096  # Further problems share one row.
MOST_TRACED = 10_000  # The trace holds the latest calls.
# A kernel leaves the processor's caches cold, and counting is several times as quick in batches.
_MOST_PENDING = 64

_FAILED = "(failed)"
_OTHERS = "(other problems)"


class Profile:
    """Exact counts, summed over threads. Any thread may read it while calls go on.

    `_lock` guards all the tables. A call that ends only joins `_pending`, which is atomic
    with or without the GIL, and every reader counts those first.
    """

    def __init__(self) -> None:
        self._zero = perf_counter()
        self._nodes: dict[Path, list[float]] = {}  # calls, seconds
        self._rows: dict[_Key, list[float]] = {}  # runs, kernel runs, seconds
        self._calls: deque[tuple[int, ConvProblem, Sequence[Span]]] = deque(maxlen=MOST_TRACED)
        self._loads: deque[tuple[int, None, Sequence[Span]]] = deque(maxlen=MOST_TRACED)
        self._pending: deque[_Ended] = deque()
        self.reset_thread_state()
        reset_after_fork(self)

    def reset_thread_state(self) -> None:
        self._lock = threading.Lock()

    def add_call(
        self, arch: str, problem: ConvProblem, kernel: str | None, runs: int, spans: Sequence[Span]
    ) -> None:
        """Enter a call. Its last span is the whole of it."""
        self._pending.append((threading.get_ident(), arch, problem, kernel, runs, spans))
        if len(self._pending) >= _MOST_PENDING:
            with self._lock:
                self._count_pending_locked()

    def add_span(self, span: Span, thread: int | None) -> None:
        """Enter a worker's work, as that of the `thread` that waits for it, if any."""
        with self._lock:
            self._count_locked([span])
            self._loads.append((thread or threading.get_ident(), None, [span]))

    def clear(self) -> None:
        """Start afresh, as after a warm-up."""
        with self._lock:
            for table in (self._nodes, self._rows, self._calls, self._loads, self._pending):
                table.clear()

    def summary(self) -> str:
        """Return a table: each op and arch, then its problems by the kernel that answered."""
        rows = []
        for op in self._summary():
            rows.append(_summary_row(op["op"], op["target"], op))
            rows += [_summary_row(f"  {p['problem']}", p["kernel"], p) for p in op["problems"]]
        figures = ("Runs", "Kernel runs", "Total µs", "Avg µs")
        return aligned(("Op", "Target", *figures), rows, right=figures)

    def tree(self) -> str:
        """Return the nested stages of all calls. Self is a stage's time less its children's."""
        rows = []

        def visit(node: dict[str, Any], depth: int) -> None:
            times = (f"{node[name]:.1f}" for name in ("total_us", "per_call_us", "self_us"))
            share = f"{node['share']:.1%}"
            rows.append(("  " * depth + node["name"], str(node["calls"]), *times, share))
            for child in node["children"]:
                visit(child, depth + 1)

        for root in self._tree():
            visit(root, 0)
        figures = ("Calls", "Total µs", "Per call µs", "Self µs", "Share")
        return aligned(("Stage", *figures), rows, right=figures)

    def json(self) -> str:
        """Return the summary and the tree as a JSON document."""
        return dumps({"format": 1, "summary": self._summary(), "tree": self._tree()})

    def chrome_trace(self) -> str:
        """Return the latest calls in the Trace Event format, for Perfetto or chrome://tracing."""
        with self._lock:
            self._count_pending_locked()
            entries = [*self._loads, *self._calls]
        events = []
        for thread, problem, spans in entries:
            args = {} if problem is None else {"problem": problem.key}
            for path, start, end in spans:
                events.append(
                    {
                        "name": path[-1],
                        "cat": path[:2][-1],
                        "ph": "X",
                        "ts": (start - self._zero) * 1e6,
                        "dur": (end - start) * 1e6,
                        "pid": os.getpid(),
                        "tid": thread,
                        "args": args,
                    }
                )
        events.sort(key=lambda event: (event["ts"], -event["dur"]))  # type: ignore[operator]
        return dumps({"traceEvents": events, "displayTimeUnit": "ms"})

    def _count_pending_locked(self) -> None:
        for _ in range(len(self._pending)):
            thread, arch, problem, kernel, runs, spans = self._pending.popleft()
            key: _Key = (arch, problem.spatial_dim, problem, kernel or _FAILED)
            row = self._rows.get(key)
            if row is None:
                if len(self._rows) >= MOST_ROWS:
                    key = (*key[:2], _OTHERS, key[3])
                row = self._rows.setdefault(key, [0, 0, 0.0])
            row[0] += 1
            row[1] += runs
            row[2] += spans[-1][2] - spans[-1][1]
            self._count_locked(spans)
            self._calls.append((thread, problem, spans))

    def _count_locked(self, spans: Sequence[Span]) -> None:
        for path, start, end in spans:
            node = self._nodes.get(path) or self._nodes.setdefault(path, [0, 0.0])
            node[0] += 1
            node[1] += end - start

    def _summary(self) -> list[dict[str, Any]]:
        with self._lock:
            self._count_pending_locked()
            rows = [(key, tuple(row)) for key, row in self._rows.items()]
        groups: dict[tuple[str, int], list[tuple[object, str, tuple[float, ...]]]] = {}
        for (arch, dimensions, problem, kernel), row in sorted(rows, key=lambda one: -one[1][2]):
            groups.setdefault((arch, dimensions), []).append((problem, kernel, row))
        return [
            {
                "op": f"conv{dimensions}d",
                "target": arch,
                **_figures(*(sum(row[i] for _, _, row in group) for i in range(3))),
                "problems": [
                    {"problem": str(problem), "kernel": kernel, **_figures(*row)}
                    for problem, kernel, row in group
                ],
            }
            for (arch, dimensions), group in groups.items()
        ]

    def _tree(self) -> list[dict[str, Any]]:
        with self._lock:
            self._count_pending_locked()
            nodes = {path: tuple(node) for path, node in self._nodes.items()}
        paths = {path[:depth] for path in nodes for depth in range(1, len(path) + 1)}
        whole = nodes.get(DISPATCH, (0, 0.0))[1] * 1e6

        def children(parent: Path) -> list[dict[str, Any]]:
            found = [describe(path) for path in sorted(paths) if path[:-1] == parent]
            return sorted(found, key=lambda node: (node["name"] != RANK[-1], -node["total_us"]))

        def describe(path: Path) -> dict[str, Any]:
            below = children(path)
            inner = sum(child["total_us"] for child in below)
            calls, seconds = nodes.get(path, (0, 0.0))
            total = seconds * 1e6
            if path == KERNEL:  # It is the sum of the kernels, by name.
                calls, total = sum(child["calls"] for child in below), inner
            return {
                "name": path[-1],
                "calls": calls,
                "total_us": total,
                "per_call_us": total / calls if calls else 0.0,
                "self_us": max(total - inner, 0.0),  # A load can outlast the call that began it.
                "share": total / whole if whole else 0.0,
                "children": below,
            }

        return children(())


def _figures(runs: float, kernel_runs: float, seconds: float) -> dict[str, float]:
    total = seconds * 1e6
    return {"runs": runs, "kernel_runs": kernel_runs, "total_us": total, "avg_us": total / runs}


def _summary_row(op: str, target: str, row: dict[str, Any]) -> tuple[str, ...]:
    times = (f"{row['total_us']:.1f}", f"{row['avg_us']:.1f}")
    return (op, target, str(row["runs"]), str(row["kernel_runs"]), *times)
