"""Learning several models at once. Training uses one core, so each further core gets a process."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from queue import SimpleQueue

from heurcache._runtime.process import ChildProcess, Setup, TaskFailed
from heurcache.miopen.adapt.one_model import Learnt, ModelTask, learn
from heurcache.training.pipeline import Progress

# Gives a context in which one model is trained, for a title.
ShowProgress = Callable[[str], AbstractContextManager[Progress]]

# Each process takes over half a gigabyte, and seconds to start, so small jobs get none.
_MAX_CHILDREN = 3
_MIN_RECORDS_FOR_CHILDREN = 10_000


def learn_all(
    tasks: Sequence[ModelTask], show_progress: ShowProgress
) -> Generator[Learnt, None, None]:
    """Yield each task's result as it is ready. This process takes the first task itself.

    If a child fails, this process does its task again, so any real error is raised here. Children
    write no file, and one that outlives this process ends after its present task.
    """
    waiting = deque(tasks)  # Threads share it without a lock, since `popleft` is atomic.
    from_children: SimpleQueue[Learnt | ModelTask] = SimpleQueue()

    def next_task() -> ModelTask | None:
        with suppress(IndexError):
            return waiting.popleft()
        return None

    def feed(child: ChildProcess) -> None:
        while task := next_task():
            result: Learnt | ModelTask = task
            try:
                with suppress(TaskFailed):
                    result = child.run(learn, task).value or task
            finally:
                from_children.put(result)

    def learn_here(task: ModelTask) -> Learnt:
        with show_progress(f"learning {task.solver or 'the solvers'}") as progress:
            return learn(task, progress)

    own_task = next_task()
    with ExitStack() as stack:
        stack.callback(waiting.clear)
        for _ in range(_child_count(waiting)):
            child = stack.enter_context(closing(ChildProcess(Setup())))
            threading.Thread(target=feed, args=(child,), daemon=True).start()
        for _ in tasks:
            if own_task is None and from_children.empty():
                own_task = next_task()
            result = own_task or from_children.get()
            own_task = None
            yield learn_here(result) if isinstance(result, ModelTask) else result


def _child_count(tasks: Sequence[ModelTask]) -> int:
    if sum(task.record_count for task in tasks) < _MIN_RECORDS_FOR_CHILDREN:
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min((cores or 1) - 1, _MAX_CHILDREN, len(tasks))
