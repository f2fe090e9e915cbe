"""`ChildProcess` runs calls in another process, which is killed and replaced if a call overruns.

The parent sends pickled calls to the child's standard input and reads pickled answers from its
standard output. The child exits when its standard input closes.
"""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO, Any, NamedTuple

from heurcache.errors import HeurcacheError

# This is long enough to start Python and import torch from a slow shared disk.
_START_TIMEOUT_S = 600.0
# We wait only this long after a kill, since a process stuck in a driver may survive even SIGKILL.
_KILL_TIMEOUT_S = 10.0
# We start the child with this code rather than with multiprocessing, for two reasons. It does not
# import the caller's main script, and a daemonic process such as a Dask worker is allowed to run
# it.
_BOOTSTRAP_CODE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"

# Normally the parent kills a child whose call is overdue. If the parent has died and the call holds
# the GIL, the child ends itself this long after the timeout.
_ORPHAN_GRACE_S = 30.0
# Each message is preceded by its length, as a big-endian integer of this many bytes.
_LENGTH_BYTES = 8


class TaskFailed(HeurcacheError):
    """A task gave no result.

    `kind` says why: "error" if the task raised, "timeout" if it overran, "crash" if its process
    died, and "lost" if its pool, worker or machine went away.
    """

    def __init__(self, message: str, kind: str = "error") -> None:
        super().__init__(message)
        self.kind = kind


class Setup(NamedTuple):
    """How to run tasks in a child process.

    `prepare` runs once in each new process. `timeout` is the limit for each item, in seconds.
    """

    prepare: Callable[[], Any] | None = None
    timeout: float | None = None


class Done(NamedTuple):
    """The outcome of one item: its value or its error.

    `machine` is what `Setup.prepare` returned in the process that ran the item.
    """

    item: Any
    value: Any
    error: TaskFailed | None = None
    machine: Any = None


class ChildProcess:
    """A process that runs calls one at a time. It is started on first use.

    Only one thread at a time may call `run` or `start`. Any thread may call `close`. `_lock` guards
    changes to `_process` and `_closed`, so that no process is started after `close`.
    """

    def __init__(self, setup: Setup, environment: Mapping[str, str] | None = None) -> None:
        self._setup, self._environment = setup, environment
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._answers: SimpleQueue[bytes | None] = SimpleQueue()
        self._machine: Any = None

    def start(self) -> Any:
        """Start and prepare a process if none is running. Return the result of `Setup.prepare`."""
        if (process := self._process) is not None and process.poll() is None:
            return self._machine
        self._kill()
        with self._lock:
            if self._closed:
                raise TaskFailed("the pool is closed", "lost")
            self._process = process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP_CODE, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=self._environment,
            )
        self._answers = SimpleQueue()
        threading.Thread(
            target=_relay_answers, args=(process.stdout, self._answers), daemon=True
        ).start()
        try:
            self._machine = self._call(self._setup.prepare or _do_nothing, (), _START_TIMEOUT_S)
        except TaskFailed as error:
            self._kill()
            raise TaskFailed(f"a worker process could not start: {error}", error.kind) from error
        return self._machine

    def run(self, function: Callable[[Any], Any], item: Any) -> Done:
        """Call `function(item)` in the child, and block until it ends.

        A failure of the call is reported in the result. This raises `TaskFailed` only if no process
        can be started.
        """
        machine = self.start()
        try:
            return Done(item, self._call(function, (item,), self._setup.timeout), None, machine)
        except TaskFailed as error:
            return Done(item, None, error.with_traceback(None), machine)

    def close(self) -> None:
        """Kill the process, and never start another."""
        with self._lock:
            self._closed = True
        self._kill()

    def _call(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout: float | None
    ) -> Any:
        call, process = pickle.dumps((function, arguments, timeout)), self._process
        if process is None or process.stdin is None:
            raise TaskFailed("the pool is closed", "lost")
        # A write fails only if the child has died, and `_relay_answers` reports that.
        with suppress(OSError, ValueError):
            _send(process.stdin, call)
        try:
            answer = self._answers.get(timeout=timeout)
        except Empty:
            self._kill()
            raise TaskFailed(f"still running after {timeout:g} s, so killed", "timeout") from None
        if answer is None:
            self._kill()
            status = process.returncode or 0
            how = f"of signal {-status}" if status < 0 else f"with status {status}"
            raise TaskFailed(f"its process died {how}", "lost" if self._closed else "crash")
        value, failure = pickle.loads(answer)
        if failure is not None:
            raise TaskFailed(failure)
        return value

    def _kill(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process is not None and process.stdin is not None:
            process.kill()
            with suppress(OSError):
                process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_KILL_TIMEOUT_S)


def _relay_answers(stream: IO[bytes], answers: SimpleQueue[bytes | None]) -> None:
    """Put each of the child's answers in the queue, followed by `None` when the child ends."""
    with stream:
        while (answer := _receive(stream)) is not None:
            answers.put(answer)
    answers.put(None)


def _do_nothing() -> None:
    pass


def _send(stream: IO[bytes], message: bytes) -> None:
    stream.write(len(message).to_bytes(_LENGTH_BYTES, "big") + message)
    stream.flush()


def _receive(stream: IO[bytes]) -> bytes | None:
    """Return the next message, or `None` once the other side is gone."""
    length = int.from_bytes(stream.read(_LENGTH_BYTES), "big")
    message = stream.read(length)
    return message if length and len(message) == length else None


def serve() -> None:
    """Answer the parent's calls until it goes away. This is the child's main function."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # Send what a task prints to standard error, away from the answers.
    inbox: SimpleQueue[bytes] = SimpleQueue()

    def listen() -> None:
        while (message := _receive(calls)) is not None:
            inbox.put(message)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    with open(os.devnull, "w") as null_file:
        while True:
            answer = _answer(inbox.get(), null_file)
            sys.stdout.flush()
            try:
                _send(answers, answer)
            except OSError:
                os._exit(0)


def _answer(call: bytes, null_file: IO[str]) -> bytes:
    """Run a pickled call, and return the pickled pair of its value and its error message."""
    try:
        function, arguments, timeout = pickle.loads(call)
        if timeout is not None:
            faulthandler.dump_traceback_later(timeout + _ORPHAN_GRACE_S, exit=True, file=null_file)
        return pickle.dumps((function(*arguments), None))
    except BaseException as error:  # A task that calls `sys.exit` fails; the child goes on.
        kind = "" if isinstance(error, HeurcacheError) else f"{type(error).__name__}: "
        return pickle.dumps((None, f"{kind}{error}"))
    finally:
        faulthandler.cancel_dump_traceback_later()
