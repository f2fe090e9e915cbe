"""Runs tasks in processes that can be killed: on this machine, or on a Dask cluster's."""

import importlib
import itertools
import logging
import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

from heurcache._runtime.process import ChildProcess, Done, Setup, TaskFailed
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput

_CONNECT_S = 10.0
# How long a cluster may have no worker, at the start or in mid-run, before the run gives up.
_NO_WORKER_S = 300.0
_POLL_S = 2.0
# Batches submitted at once. It bounds the scheduler's memory, and the work lost with a client.
_IN_FLIGHT = 1024
_TRIM = "MALLOC_TRIM_THRESHOLD_"
# What Dask gives its workers, and any process that starts a cluster, where they are not set. With
# the first, malloc hands each large array back, and a kernel can take several times as long.
_SET_BY_DASK = {
    _TRIM: "65536",
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
}

_log = logging.getLogger("heurcache")


class Pool(Protocol):
    def survey(self) -> list[Any]:
        """Return what `Setup.prepare` gives on each machine."""

    def run(
        self, function: Callable[[Any], Any], batches: Sequence[Sequence[Any]]
    ) -> Iterator[Done]:
        """Yield one `Done` for each item. A batch's items run in order, on one machine."""

    def close(self) -> None:
        """End the processes, whatever they are doing."""


def open_pool(scheduler: str | None, setup: Setup, *, workers: int = 1) -> Pool:
    """Return the Dask cluster at `scheduler`, or else `workers` local processes. Close it."""
    if scheduler is None:
        return LocalPool(setup, workers)
    return DaskPool(setup, scheduler)


def run_tasks(
    function: Callable[[Any], Any],
    items: Iterable[Any],
    *,
    scheduler: str | None = None,
    workers: int = 1,
    timeout: float | None = None,
) -> Iterator[Done]:
    """Yield one `Done` for each item, as they finish.

    `function`, the items and the results are pickled, so `function` must be importable wherever it
    runs. It is run again if its machine is lost, so it should return its result, not store it.
    """
    with closing(open_pool(scheduler, Setup(timeout=timeout), workers=workers)) as pool:
        yield from pool.run(function, [[item] for item in items])


def _without_dasks(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: one for name, one in environment.items() if _SET_BY_DASK.get(name) != one}


def _own_environment() -> dict[str, str]:
    """A user may well ask for one thread, so it is malloc's setting that shows Dask's hand."""
    touched = os.environ.get(_TRIM) == _SET_BY_DASK[_TRIM]
    return _without_dasks(os.environ) if touched else dict(os.environ)


class LocalPool:
    """`workers` processes on this machine."""

    def __init__(self, setup: Setup, workers: int) -> None:
        if workers < 1:
            raise InvalidInput(f"the number of workers must be at least 1, not {workers}")
        self._children = [ChildProcess(setup, _own_environment()) for _ in range(workers)]

    def survey(self) -> list[Any]:
        return [self._children[0].start()]

    def run(
        self, function: Callable[[Any], Any], batches: Sequence[Sequence[Any]]
    ) -> Iterator[Done]:
        if len(self._children) == 1:  # The caller's work on one result never overlaps the next.
            for batch in batches:
                yield from (self._children[0].run(function, item) for item in batch)
            return
        waiting = deque(batches)  # `popleft` is atomic.
        results: SimpleQueue[Done | BaseException] = SimpleQueue()

        def drive(child: ChildProcess) -> None:
            try:
                for batch in _taken_from(waiting):
                    for item in batch:
                        results.put(child.run(function, item))
            except BaseException as error:
                results.put(error)

        for child in self._children:
            threading.Thread(target=drive, args=[child], daemon=True).start()
        for _ in range(sum(map(len, batches))):
            result = results.get()
            if isinstance(result, BaseException):
                raise result
            yield result

    def close(self) -> None:
        for child in self._children:
            child.close()


def _taken_from(waiting: deque[Sequence[Any]]) -> Iterator[Sequence[Any]]:
    with suppress(IndexError):
        while True:
            yield waiting.popleft()


class _ClusterRun(NamedTuple):
    """`settings` are the client's, and take the place of those that Dask gave a worker."""

    run_id: str
    setup: Setup
    settings: dict[str, str]


class DaskPool:
    """One process beside each worker of a Dask cluster.

    Dask runs a task again when its worker is lost, even a finished one whose result was not yet
    fetched. Each batch has one future, read once, so no result is lost or delivered twice.
    """

    def __init__(self, setup: Setup, address: str) -> None:
        try:
            self._dask = importlib.import_module("distributed")
        except ImportError as error:
            raise InvalidInput(
                f"a scheduler needs Dask ({error}). In heurcache's checkout: pip install '.[dask]'"
            ) from error
        self._address = address
        ours = {name: one for name, one in _own_environment().items() if name in _SET_BY_DASK}
        self._cluster_run = _ClusterRun(uuid.uuid4().hex, setup, ours)
        if not address.strip():  # Dask would start a cluster of its own.
            raise InvalidInput("the scheduler's address is empty; it looks like tcp://host:8786")
        try:
            self._client = self._dask.Client(address, timeout=_CONNECT_S, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise InvalidInput(f"no Dask scheduler answers at {brief(address)}: {error}") from error

    def survey(self) -> list[Any]:
        self._await_a_worker()
        addresses = list(self._client.nthreads())
        if len({address.rpartition(":")[0] for address in addresses}) < len(addresses):
            _log.warning("several Dask workers share a machine, so they will slow each other")
        # Each prefers its own worker, but moves if that one is lost.
        start = partial(_start, self._cluster_run)
        futures = [
            self._submit(start, workers=[one], allow_other_workers=True) for one in addresses
        ]
        try:
            return [self._result(future) for future in futures]
        except self._dask.KilledWorker as error:
            raise TaskFailed("Dask's workers keep dying; see their logs", "lost") from error

    def run(
        self, function: Callable[[Any], Any], batches: Sequence[Sequence[Any]]
    ) -> Iterator[Done]:
        waiting = iter(batches)
        running: dict[Any, Sequence[Any]] = {}
        ended: SimpleQueue[Any] = SimpleQueue()
        while True:
            for batch in itertools.islice(waiting, _IN_FLIGHT - len(running)):
                # As arguments, Dask would look into the items and rebuild their tuples and lists.
                future = self._submit(partial(_run_batch, self._cluster_run, function, batch))
                running[future] = batch
                future.add_done_callback(ended.put)
            if not running:
                return
            try:
                future = ended.get(timeout=_POLL_S)
            except Empty:
                self._await_a_worker()
                continue
            batch = running.pop(future)
            try:
                results = self._result(future)
            except self._dask.KilledWorker:
                lost = TaskFailed("every Dask worker that ran it died", "lost")
                results = [Done(None, None, lost)] * len(batch)
            yield from (done._replace(item=item) for done, item in zip(results, batch, strict=True))

    def close(self) -> None:
        # A worker that cannot be told ends its process at the next run, or when it exits.
        with suppress(Exception):
            if self._client.status == "running":
                self._client.run(_end, self._cluster_run.run_id, on_error="ignore")
        self._client.close()

    def _submit(self, task: Callable[[], Any], **options: Any) -> Any:
        if self._client.status == "closed":
            raise self._lost(OSError("the connection is closed"))
        return self._client.submit(task, key=f"heurcache-{uuid.uuid4().hex}", **options)

    def _result(self, future: Any) -> Any:
        while True:
            try:
                return future.result(_POLL_S)
            except TimeoutError:  # Also if its worker has just died, and it is run again.
                self._await_a_worker()
            except ImportError as error:
                raise InvalidInput(f"a Dask worker lacks a package: {error}") from error
            except (OSError, CancelledError) as error:
                raise self._lost(error) from error

    def _await_a_worker(self) -> None:
        deadline = None
        while True:
            try:
                if self._client.status != "running":
                    raise OSError("the connection is closed")
                if self._client.nthreads():
                    return
            except OSError as error:
                raise self._lost(error) from error
            if deadline is None:
                _log.warning("the Dask cluster at %s has no worker; waiting", self._address)
                deadline = time.monotonic() + _NO_WORKER_S
            if time.monotonic() > deadline:
                raise TaskFailed(
                    f"the Dask cluster at {self._address} had no worker for {_NO_WORKER_S:g} s",
                    "lost",
                )
            time.sleep(0.2)

    def _lost(self, error: BaseException) -> TaskFailed:
        return TaskFailed(f"lost the Dask scheduler at {self._address}: {error}", "lost")


# The rest runs on Dask's workers. `_turn` lets one of a worker's threads work at a time, so that
# timings never overlap. `_children` holds the process of the latest run, and changes under `_turn`.
_turn = threading.Lock()
_children: dict[str, ChildProcess] = {}


def _child(cluster_run: _ClusterRun) -> ChildProcess:
    if cluster_run.run_id not in _children:
        while _children:
            _children.popitem()[1].close()
        _children[cluster_run.run_id] = ChildProcess(
            cluster_run.setup, cluster_run.settings | _without_dasks(os.environ)
        )
    return _children[cluster_run.run_id]


def _start(cluster_run: _ClusterRun) -> Any:
    with _turn:
        return _child(cluster_run).start()


def _run_batch(
    cluster_run: _ClusterRun, function: Callable[[Any], Any], batch: Sequence[Any]
) -> list[Done]:
    with _turn:
        child = _child(cluster_run)
        return [child.run(function, item)._replace(item=None) for item in batch]


def _end(run_id: str) -> None:
    if (child := _children.get(run_id)) is not None:
        child.close()
