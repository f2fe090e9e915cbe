"""A pool of processes on this machine."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from heurcache.cluster.tasks import Done, Setup
from heurcache.cluster.worker import Worker
from heurcache.errors import InvalidInput


class LocalPool:
    def __init__(self, setup: Setup, workers: int) -> None:
        if workers < 1:
            raise InvalidInput(f"the number of workers must be at least 1, not {workers}")
        self._workers = [Worker(setup) for _ in range(workers)]

    def survey(self) -> list[Any]:
        return [self._workers[0].start()]

    def run(
        self, function: Callable[[Any], Any], batches: Sequence[Sequence[Any]]
    ) -> Iterator[Done]:
        if len(self._workers) == 1:  # The caller's work on one result never overlaps the next.
            for batch in batches:
                yield from (self._workers[0].run(function, item) for item in batch)
            return
        waiting = deque(batches)  # `popleft` is atomic.
        results: SimpleQueue[Done | BaseException] = SimpleQueue()

        def drive(worker: Worker) -> None:
            try:
                for batch in _taken_from(waiting):
                    for item in batch:
                        results.put(worker.run(function, item))
            except BaseException as error:
                results.put(error)

        for worker in self._workers:
            threading.Thread(target=drive, args=[worker], daemon=True).start()
        for _ in range(sum(map(len, batches))):
            result = results.get()
            if isinstance(result, BaseException):
                raise result
            yield result

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def _taken_from(waiting: deque[Sequence[Any]]) -> Iterator[Sequence[Any]]:
    with suppress(IndexError):
        while True:
            yield waiting.popleft()
