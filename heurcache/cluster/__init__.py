"""Runs tasks in processes that can be killed: on this machine, or on a Dask cluster's."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

from heurcache.cluster.local import LocalPool
from heurcache.cluster.tasks import Done as Done
from heurcache.cluster.tasks import Pool as Pool
from heurcache.cluster.tasks import Setup as Setup
from heurcache.cluster.tasks import TaskFailed as TaskFailed
from heurcache.errors import InvalidInput


def open_pool(scheduler: str | None, setup: Setup, *, workers: int = 1) -> Pool:
    """Return the Dask cluster at `scheduler`, or else `workers` local processes. Close it."""
    if scheduler is None:
        return LocalPool(setup, workers)
    try:
        from heurcache.cluster.remote import DaskPool
    except ImportError as error:
        raise InvalidInput(
            f"a scheduler needs Dask ({error}). In heurcache's checkout: pip install '.[dask]'"
        ) from error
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
