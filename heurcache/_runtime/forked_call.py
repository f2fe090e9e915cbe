"""Calls a function in a forked child, so that nothing but its result reaches this process."""

import contextlib
import faulthandler
import gc
import os
import random
import signal
import sys
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn, TypeVar

from heurcache._runtime.confinement import detach_open_files, detach_shared_memory
from heurcache._runtime.process import TaskFailed

_T = TypeVar("_T")

# The child has only the thread that forked it, so it would wait for ever for any other thread, or
# for a lock that one of them held. It therefore sends a heartbeat each time that it has used
# `_HEARTBEAT_CPU_S` of processor time, and is killed after `MAX_IDLE_S` without one.
MAX_IDLE_S = 15.0
_HEARTBEAT_CPU_S = 0.1
_STDOUT, _STDERR = 1, 2


def call_in_fork(function: Callable[[], _T]) -> _T:
    """Return `function()`, computed in a forked child. The result must be picklable.

    The child shares only standard output and standard error with this process. Raises `TaskFailed`
    if the function raises, or if the child cannot start, dies or stops making progress.
    """
    answer_reader, answer_writer = Pipe(duplex=False)
    heartbeat_reader, heartbeat_writer = Pipe(duplex=False)
    with answer_reader, answer_writer, heartbeat_reader, heartbeat_writer:
        _flush_standard_streams()  # Or else the child would print what is buffered a second time.
        pid = _fork()
        if pid == 0:
            _run_child(function, answer_writer, heartbeat_writer)
        try:
            answer_writer.close()
            answer = _await_answer(answer_reader, heartbeat_reader)
        finally:
            status = _kill_and_reap(pid)
    if answer is None:
        raise TaskFailed(f"its process {_describe_end(status)}", "crash")
    result: _T
    result, failure = answer
    if failure is not None:
        raise TaskFailed(failure)
    return result


def _fork() -> int:
    random_state = random.getstate()
    try:
        with warnings.catch_warnings():
            # Python warns that the child may deadlock, which the heartbeat takes care of.
            warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
            pid = os.fork()
    except OSError as error:
        raise TaskFailed(f"no process could be forked: {error.strerror}", "lost") from error
    if pid == 0:
        random.setstate(random_state)  # Python seeds the generator anew in every child.
    return pid


def _await_answer(answers: Connection, heartbeats: Connection) -> tuple[Any, str | None] | None:
    """Return the child's result and its error message, or None if the child has died."""
    while True:
        ready = wait([answers, heartbeats], MAX_IDLE_S)
        if not ready:
            raise TaskFailed(
                f"it did nothing for {MAX_IDLE_S:g} s, so it seems to wait for another thread or "
                "process, which a forked copy of the program does not have",
                "timeout",
            )
        if answers in ready:
            try:
                answer: tuple[Any, str | None] = answers.recv()
            except (EOFError, OSError):
                return None
            return answer
        os.read(heartbeats.fileno(), 1)


def _kill_and_reap(pid: int) -> int | None:
    """Return the child's exit status, or None if the program has collected it already."""
    try:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if not ended:
            os.kill(pid, signal.SIGKILL)
            _, status = os.waitpid(pid, 0)
    except (ChildProcessError, ProcessLookupError):
        return None
    return os.waitstatus_to_exitcode(status)


def _describe_end(status: int | None) -> str:
    if status is None:
        return "died"
    if status == -signal.SIGSEGV:
        return "crashed, as it does if it writes to a large region of shared memory"
    return f"died of signal {-status}" if status < 0 else f"ended with status {status}"


def _run_child(function: Callable[[], object], answers: Connection, beats: Connection) -> NoReturn:
    try:
        try:
            gc.freeze()  # The finalisers of the parent's garbage are the parent's to run.
            _drop_signal_handlers()
            detach_open_files(keep=(_STDOUT, _STDERR, answers.fileno(), beats.fileno()))
            detach_shared_memory()
            _start_heartbeat(beats.fileno())
            answer = (function(), None)
        except BaseException as error:
            answer = (None, f"{type(error).__name__}: {error}")  # type: ignore[assignment]
        _flush_standard_streams()
        answers.send(answer)
    finally:
        os._exit(0)  # This skips the parent's exit handlers and `finally` blocks.


def _drop_signal_handlers() -> None:
    """Keep the child from running the parent's handlers, which may save a checkpoint, say."""
    import resource  # Windows has no such module.

    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    # The parent reports a crash, so the child needs to leave neither a traceback nor a core file.
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _start_heartbeat(descriptor: int) -> None:
    """Write a byte for each interval of processor time, even while C code holds the GIL."""
    os.set_blocking(descriptor, False)
    signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
    signal.signal(signal.SIGPROF, lambda *_: None)
    signal.siginterrupt(signal.SIGPROF, False)
    signal.setitimer(signal.ITIMER_PROF, _HEARTBEAT_CPU_S, _HEARTBEAT_CPU_S)


def _flush_standard_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It is absent or closed.
            stream.flush()
