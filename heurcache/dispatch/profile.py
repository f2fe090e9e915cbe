"""`Profile` records where a dispatcher's time goes."""

import os
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from json import dumps
from time import perf_counter
from typing import Any

from heurcache._runtime.forking import renew_after_fork
from heurcache._runtime.lock import SignalSafeLock
from heurcache._runtime.text import aligned
from heurcache.families.conv.problem import ConvProblem

# The names of a stage and of the stages around it, outermost first.
Path = tuple[str, ...]
# A stage, with the readings of `perf_counter` at its start and its end.
Span = tuple[Path, float, float]
# The thread, followed by the arguments of `Profile.add_call`.
_EndedCall = tuple[int, str, ConvProblem, str | None, int, Sequence[Span]]
# The arch, the number of spatial dimensions, the problem, and the kernel that gave the result.
_RowKey = tuple[str, int, object, str]

DISPATCH = ("dispatch",)
RANK = (*DISPATCH, "rank")
MODEL_LOAD = (*RANK, "model load")
MODEL_SEARCH = (*RANK, "model search")
APPLIES = (*DISPATCH, "applies")
KERNEL = (*DISPATCH, "kernel")
CLEANUP = (*DISPATCH, "cleanup")
WAIT = (*DISPATCH, "wait for device")

MAX_ROWS = 4096  # Problems beyond this many share a single row of the summary.
MAX_TRACED_CALLS = 10_000  # The trace keeps only the latest calls.
# Calls are counted in batches of this size. That is several times as fast as counting each one when
# it ends, because a kernel leaves the processor's caches cold.
_MAX_PENDING = 64

_FAILED = "(failed)"
_OTHERS = "(other problems)"

_US_PER_S = 1e6


@dataclass(slots=True)
class _Totals:
    """The totals of a stage or of a row of the summary. Only rows count kernel runs."""

    calls: int = 0
    kernel_runs: int = 0
    seconds: float = 0.0


class Profile:
    """Exact counts and times, summed over threads. Any thread may read them while calls go on.

    `_lock` guards `_stages`, `_rows`, `_calls` and `_loads`, and taking calls out of `_pending`. A
    call that ends appends itself to `_pending` without the lock, which is atomic with or without
    the GIL. Every reader counts the pending calls first.
    """

    def __init__(self) -> None:
        self._created_at = perf_counter()
        self._stages: dict[Path, _Totals] = {}
        self._rows: dict[_RowKey, _Totals] = {}
        self._calls: deque[tuple[int, ConvProblem, Sequence[Span]]] = deque(maxlen=MAX_TRACED_CALLS)
        self._loads: deque[tuple[int, None, Sequence[Span]]] = deque(maxlen=MAX_TRACED_CALLS)
        self._pending: deque[_EndedCall] = deque()
        self.renew()
        renew_after_fork(self)

    def renew(self) -> None:
        """Make a new lock. A forked child also calls this."""
        self._lock = SignalSafeLock()

    def add_call(
        self, arch: str, problem: ConvProblem, kernel: str | None, runs: int, spans: Sequence[Span]
    ) -> None:
        """Record a call that has ended. The last of its `spans` covers the whole call."""
        self._pending.append((threading.get_ident(), arch, problem, kernel, runs, spans))
        if len(self._pending) >= _MAX_PENDING:
            with self._lock:
                self._count_pending_locked()

    def add_span(self, span: Span, thread: int | None) -> None:
        """Record a worker's work. The trace shows it on `thread`, if a thread waited for it."""
        with self._lock:
            self._count_locked([span])
            self._loads.append((thread or threading.get_ident(), None, [span]))

    def clear(self) -> None:
        """Forget everything that has been recorded, for example after a warm-up."""
        with self._lock:
            for table in (self._stages, self._rows, self._calls, self._loads, self._pending):
                table.clear()

    def summary(self) -> str:
        """Return a table with a row for each op and arch, and for each of their problems."""
        rows = []
        for op in self._summary():
            rows.append(_summary_row(op["op"], op["target"], op))
            for row in op["problems"]:
                rows.append(_summary_row(f"  {row['problem']}", row["kernel"], row))
        figures = ("Runs", "Kernel runs", "Total µs", "Avg µs")
        return aligned(("Op", "Target", *figures), rows, right=figures)

    def tree(self) -> str:
        """Return a table of the nested stages. "Self" is a stage's time less its children's."""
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
                        "cat": path[1] if len(path) > 1 else path[0],
                        "ph": "X",
                        "ts": (start - self._created_at) * _US_PER_S,
                        "dur": (end - start) * _US_PER_S,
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
            key: _RowKey = (arch, problem.spatial_dim, problem, kernel or _FAILED)
            row = self._rows.get(key)
            if row is None:
                if len(self._rows) >= MAX_ROWS:
                    key = (arch, problem.spatial_dim, _OTHERS, kernel or _FAILED)
                row = self._rows.setdefault(key, _Totals())
            _, start, end = spans[-1]
            row.calls += 1
            row.kernel_runs += runs
            row.seconds += end - start
            self._count_locked(spans)
            self._calls.append((thread, problem, spans))

    def _count_locked(self, spans: Sequence[Span]) -> None:
        for path, start, end in spans:
            stage = self._stages.get(path)
            if stage is None:
                stage = self._stages[path] = _Totals()
            stage.calls += 1
            stage.seconds += end - start

    def _summary(self) -> list[dict[str, Any]]:
        """Group the rows by arch and op, with the most time-consuming first."""
        with self._lock:
            self._count_pending_locked()
            rows = [(key, replace(totals)) for key, totals in self._rows.items()]
        rows.sort(key=lambda row: -row[1].seconds)
        op_totals: dict[tuple[str, int], _Totals] = {}
        op_problems: dict[tuple[str, int], list[dict[str, Any]]] = {}
        for (arch, dimensions, problem, kernel), totals in rows:
            op = op_totals.setdefault((arch, dimensions), _Totals())
            op.calls += totals.calls
            op.kernel_runs += totals.kernel_runs
            op.seconds += totals.seconds
            problems = op_problems.setdefault((arch, dimensions), [])
            problems.append({"problem": str(problem), "kernel": kernel, **_figures(totals)})
        return [
            {
                "op": f"conv{dimensions}d",
                "target": arch,
                **_figures(totals),
                "problems": op_problems[arch, dimensions],
            }
            for (arch, dimensions), totals in op_totals.items()
        ]

    def _tree(self) -> list[dict[str, Any]]:
        """Nest the stages. Among siblings, ranking comes first, then the most time-consuming."""
        with self._lock:
            self._count_pending_locked()
            stages = {path: replace(totals) for path, totals in self._stages.items()}
        paths = {path[:depth] for path in stages for depth in range(1, len(path) + 1)}
        dispatch_us = stages.get(DISPATCH, _Totals()).seconds * _US_PER_S

        def describe_children(parent: Path) -> list[dict[str, Any]]:
            nodes = [describe(path) for path in sorted(paths) if path[:-1] == parent]
            return sorted(nodes, key=lambda node: (node["name"] != RANK[-1], -node["total_us"]))

        def describe(path: Path) -> dict[str, Any]:
            children = describe_children(path)
            children_us = sum(child["total_us"] for child in children)
            if path == KERNEL:  # This stage has no spans of its own. It sums the named kernels.
                calls, total_us = sum(child["calls"] for child in children), children_us
            else:
                totals = stages.get(path, _Totals())
                calls, total_us = totals.calls, totals.seconds * _US_PER_S
            return {
                "name": path[-1],
                "calls": calls,
                "total_us": total_us,
                "per_call_us": total_us / calls if calls else 0.0,
                # The difference can be negative, since a load can outlast the call that began it.
                "self_us": max(total_us - children_us, 0.0),
                "share": total_us / dispatch_us if dispatch_us else 0.0,
                "children": children,
            }

        return describe_children(())


def _figures(totals: _Totals) -> dict[str, float]:
    total_us = totals.seconds * _US_PER_S
    return {
        "runs": totals.calls,
        "kernel_runs": totals.kernel_runs,
        "total_us": total_us,
        "avg_us": total_us / totals.calls,
    }


def _summary_row(op: str, target: str, row: dict[str, Any]) -> tuple[str, ...]:
    times = (f"{row['total_us']:.1f}", f"{row['avg_us']:.1f}")
    return (op, target, str(row["runs"]), str(row["kernel_runs"]), *times)
