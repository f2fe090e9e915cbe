"""Runs tasks in processes that can be killed, on this machine or on a Dask cluster."""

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
# This bounds both the scheduler's memory and the work that is lost if the client dies.
_MAX_BATCHES_IN_FLIGHT = 1024
_MALLOC_TRIM_VARIABLE = "MALLOC_TRIM_THRESHOLD_"
# Dask sets these variables, unless they are set already, in its workers and in any process that
# starts a cluster. They spoil timings. With the first, malloc returns each large array to the
# system, which can make a kernel take several times as long.
_SET_BY_DASK = {
    _MALLOC_TRIM_VARIABLE: "65536",
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
}

_log = logging.getLogger("heurcache")


class Pool(Protocol):
    """A set of worker processes, on one machine or several."""

    def survey(self) -> list[Any]:
        """Return what `Setup.prepare` returns on each machine."""

    def run(
        self, function: Callable[[Any], Any], batches: Sequence[Sequence[Any]]
    ) -> Iterator[Done]:
        """Yield one `Done` for each item. A batch's items run in order, on one machine."""

    def close(self) -> None:
        """End the processes, whatever they are doing."""


def open_pool(scheduler: str | None, setup: Setup, *, workers: int = 1) -> Pool:
    """Return a pool on the Dask cluster at `scheduler`, or else of `workers` local processes.

    The caller must close the pool.
    """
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
    """Call `function` on each item, and yield a `Done` for each call as it finishes.

    `function`, the items and the results are pickled, so `function` must be importable wherever it
    runs. A call is repeated if its machine is lost, so `function` should return its result rather
    than store it.
    """
    with closing(open_pool(scheduler, Setup(timeout=timeout), workers=workers)) as pool:
        yield from pool.run(function, [[item] for item in items])


def _without_dask_defaults(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if _SET_BY_DASK.get(name) != value}


def _environment_for_children() -> dict[str, str]:
    """Return this process's environment, without any defaults that Dask has added to it.

    A user may well ask for one thread, so only the malloc setting shows that Dask has been here.
    """
    if os.environ.get(_MALLOC_TRIM_VARIABLE) == _SET_BY_DASK[_MALLOC_TRIM_VARIABLE]:
        return _without_dask_defaults(os.environ)
    return dict(os.environ)


class LocalPool:
    """A pool of `workers` processes on this machine."""

    def __init__(self, setup: Setup, workers: int) -> None:
        if workers < 1:
            raise InvalidInput(f"the number of workers must be at least 1, not {workers}")
        self._children = [ChildProcess(setup, _environment_for_children()) for _ in range(workers)]

    def survey(self) -> list[Any]:
        return [self._children[0].start()]

    def run(
        self, function: Callable[[Any], Any], batches: Sequence[Sequence[Any]]
    ) -> Iterator[Done]:
        if len(self._children) == 1:
            # With no thread, the caller's work on one result never disturbs the next item's timing.
            for batch in batches:
                yield from (self._children[0].run(function, item) for item in batch)
            return
        waiting = deque(batches)  # The threads share this without a lock; `popleft` is atomic.
        results: SimpleQueue[Done | BaseException] = SimpleQueue()

        def drive(child: ChildProcess) -> None:
            try:
                for batch in _drain(waiting):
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


def _drain(waiting: deque[Sequence[Any]]) -> Iterator[Sequence[Any]]:
    with suppress(IndexError):
        while True:
            yield waiting.popleft()


class _ClusterRun(NamedTuple):
    """What a Dask worker needs in order to start a child process for one pool.

    `settings` are the client's environment variables. They replace the defaults that Dask gave the
    worker.
    """

    run_id: str
    setup: Setup
    settings: dict[str, str]


class DaskPool:
    """A pool with one child process beside each worker of a Dask cluster.

    Dask runs a task again when its worker is lost, even if the task had finished and only its
    result was not yet fetched. Each batch has one future, which is read once, so no result is lost
    or delivered twice.
    """

    def __init__(self, setup: Setup, address: str) -> None:
        try:
            self._dask = importlib.import_module("distributed")
        except ImportError as error:
            raise InvalidInput(
                f"a scheduler needs Dask ({error}). In heurcache's checkout: pip install '.[dask]'"
            ) from error
        self._address = address
        client_settings = {
            name: value
            for name, value in _environment_for_children().items()
            if name in _SET_BY_DASK
        }
        self._cluster_run = _ClusterRun(uuid.uuid4().hex, setup, client_settings)
        if not address.strip():  # With no address, Dask would start a cluster of its own.
            raise InvalidInput("the scheduler's address is empty; it looks like tcp://host:8786")
        try:
            self._client = self._dask.Client(address, timeout=_CONNECT_S, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise InvalidInput(f"no Dask scheduler answers at {brief(address)}: {error}") from error

    def survey(self) -> list[Any]:
        self._wait_for_a_worker()
        addresses = list(self._client.nthreads())
        if len({address.rpartition(":")[0] for address in addresses}) < len(addresses):
            _log.warning("several Dask workers share a machine, so they will slow each other")
        # Each of these tasks prefers one worker, but moves to another if that worker is lost.
        start = partial(_start_child, self._cluster_run)
        futures = [
            self._submit(start, workers=[address], allow_other_workers=True)
            for address in addresses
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
            for batch in itertools.islice(waiting, _MAX_BATCHES_IN_FLIGHT - len(running)):
                # The items are hidden inside a `partial`. If they were passed as arguments, Dask
                # would look into them and rebuild their tuples and lists.
                future = self._submit(partial(_run_batch, self._cluster_run, function, batch))
                running[future] = batch
                future.add_done_callback(ended.put)
            if not running:
                return
            try:
                future = ended.get(timeout=_POLL_S)
            except Empty:
                self._wait_for_a_worker()
                continue
            batch = running.pop(future)
            try:
                results = self._result(future)
            except self._dask.KilledWorker:
                lost = TaskFailed("every Dask worker that ran it died", "lost")
                results = [Done(None, None, lost)] * len(batch)
            yield from (done._replace(item=item) for done, item in zip(results, batch, strict=True))

    def close(self) -> None:
        # A worker that we cannot reach closes its child when the next run begins, or when it exits.
        with suppress(Exception):
            if self._client.status == "running":
                self._client.run(_close_child, self._cluster_run.run_id, on_error="ignore")
        self._client.close()

    def _submit(self, task: Callable[[], Any], **options: Any) -> Any:
        if self._client.status == "closed":
            raise self._scheduler_lost(OSError("the connection is closed"))
        return self._client.submit(task, key=f"heurcache-{uuid.uuid4().hex}", **options)

    def _result(self, future: Any) -> Any:
        while True:
            try:
                return future.result(_POLL_S)
            except TimeoutError:
                # The task is still running, or its worker has just died and it is being rerun.
                self._wait_for_a_worker()
            except ImportError as error:
                raise InvalidInput(f"a Dask worker lacks a package: {error}") from error
            except (OSError, CancelledError) as error:
                raise self._scheduler_lost(error) from error

    def _wait_for_a_worker(self) -> None:
        """Block until the cluster has a worker. Raises `TaskFailed` if none appears in time."""
        deadline = None
        while True:
            try:
                if self._client.status != "running":
                    raise OSError("the connection is closed")
                if self._client.nthreads():
                    return
            except OSError as error:
                raise self._scheduler_lost(error) from error
            if deadline is None:
                _log.warning("the Dask cluster at %s has no worker; waiting", self._address)
                deadline = time.monotonic() + _NO_WORKER_S
            if time.monotonic() > deadline:
                raise TaskFailed(
                    f"the Dask cluster at {self._address} had no worker for {_NO_WORKER_S:g} s",
                    "lost",
                )
            time.sleep(0.2)

    def _scheduler_lost(self, error: BaseException) -> TaskFailed:
        return TaskFailed(f"lost the Dask scheduler at {self._address}: {error}", "lost")


# The rest of this module runs on Dask's workers. `_worker_lock` lets only one of a worker's threads
# run tasks at a time, so that timings never overlap. It also guards changes to `_children`, which
# holds the child process of the latest run under that run's id.
_worker_lock = threading.Lock()
_children: dict[str, ChildProcess] = {}


def _child_for_locked(cluster_run: _ClusterRun) -> ChildProcess:
    """Return the child process for this run, closing that of any earlier run."""
    if cluster_run.run_id not in _children:
        while _children:
            _children.popitem()[1].close()
        _children[cluster_run.run_id] = ChildProcess(
            cluster_run.setup, cluster_run.settings | _without_dask_defaults(os.environ)
        )
    return _children[cluster_run.run_id]


def _start_child(cluster_run: _ClusterRun) -> Any:
    with _worker_lock:
        return _child_for_locked(cluster_run).start()


def _run_batch(
    cluster_run: _ClusterRun, function: Callable[[Any], Any], batch: Sequence[Any]
) -> list[Done]:
    with _worker_lock:
        child = _child_for_locked(cluster_run)
        return [child.run(function, item)._replace(item=None) for item in batch]


def _close_child(run_id: str) -> None:
    if (child := _children.get(run_id)) is not None:
        child.close()
