"""`ChildProcess`: runs calls in a process that is killed when one overruns, and then replaced.

The child answers pickled calls from its parent, and ends when its standard input closes.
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

# For starting Python and importing torch from a slow shared disk.
_START_S = 600.0
# A process that is stuck in a driver may not die even of SIGKILL.
_KILL_S = 10.0
# Unlike multiprocessing, this imports nothing of the caller's main script, and a daemonic process,
# as Dask's workers are, may start it.
_BOOT = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"

# The parent ends an overdue call. This is for one that holds the GIL and has outlived its parent.
_ORPHAN_GRACE_S = 30.0


class TaskFailed(HeurcacheError):
    """`kind` is `error` (it raised), `timeout`, `crash` (its process died) or `lost` (machines)."""

    def __init__(self, message: str, kind: str = "error") -> None:
        super().__init__(message)
        self.kind = kind


class Setup(NamedTuple):
    """`prepare` runs once in each new process. `timeout` bounds each item, in seconds."""

    prepare: Callable[[], Any] | None = None
    timeout: float | None = None


class Done(NamedTuple):
    """One item's value or error. `machine` is what `Setup.prepare` returned where it ran."""

    item: Any
    value: Any
    error: TaskFailed | None = None
    machine: Any = None


class ChildProcess:
    """One thread at a time may `run` or `start`. Any thread may `close`.

    `_lock` guards changes to `_process` and `_closed`, so that no process is started after `close`.
    """

    def __init__(self, setup: Setup, environment: Mapping[str, str] | None = None) -> None:
        self._setup, self._environment = setup, environment
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._answers: SimpleQueue[bytes | None] = SimpleQueue()
        self._machine: Any = None

    def start(self) -> Any:
        """Have a prepared process, and return what preparing it gave."""
        if (process := self._process) is not None and process.poll() is None:
            return self._machine
        self._kill()
        with self._lock:
            if self._closed:
                raise TaskFailed("the pool is closed", "lost")
            self._process = process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=self._environment,
            )
        self._answers = SimpleQueue()
        threading.Thread(target=_relay, args=(process.stdout, self._answers), daemon=True).start()
        try:
            self._machine = self._call(self._setup.prepare or _nothing, (), _START_S)
        except TaskFailed as error:
            self._kill()
            raise TaskFailed(f"a worker process could not start: {error}", error.kind) from error
        return self._machine

    def run(self, function: Callable[[Any], Any], item: Any) -> Done:
        """Raises only if no process can be started; the item's own failure is in the result."""
        machine = self.start()
        try:
            return Done(item, self._call(function, (item,), self._setup.timeout), None, machine)
        except TaskFailed as error:
            return Done(item, None, error.with_traceback(None), machine)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._kill()

    def _call(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout: float | None
    ) -> Any:
        call, process = pickle.dumps((function, arguments, timeout)), self._process
        if process is None or process.stdin is None:
            raise TaskFailed("the pool is closed", "lost")
        with suppress(OSError, ValueError):  # It has died, which `_relay` reports.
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
                process.wait(_KILL_S)


def _relay(stream: IO[bytes], answers: SimpleQueue[bytes | None]) -> None:
    with stream:
        while (answer := _receive(stream)) is not None:
            answers.put(answer)
    answers.put(None)


def _nothing() -> None:
    pass


def _send(stream: IO[bytes], message: bytes) -> None:
    stream.write(len(message).to_bytes(8, "big") + message)
    stream.flush()


def _receive(stream: IO[bytes]) -> bytes | None:
    """Return the next message, or `None` once the other side is gone."""
    length = int.from_bytes(stream.read(8), "big")
    message = stream.read(length)
    return message if length and len(message) == length else None


def serve() -> None:
    """Be the child."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What a task prints must not land among the answers.
    inbox: SimpleQueue[bytes] = SimpleQueue()

    def listen() -> None:
        while (message := _receive(calls)) is not None:
            inbox.put(message)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    with open(os.devnull, "w") as nowhere:
        while True:
            answer = _answer(inbox.get(), nowhere)
            sys.stdout.flush()
            try:
                _send(answers, answer)
            except OSError:
                os._exit(0)


def _answer(call: bytes, nowhere: IO[str]) -> bytes:
    try:
        function, arguments, timeout = pickle.loads(call)
        if timeout is not None:
            faulthandler.dump_traceback_later(timeout + _ORPHAN_GRACE_S, exit=True, file=nowhere)
        return pickle.dumps((function(*arguments), None))
    except BaseException as error:  # Also a task's `sys.exit`, which is its failure and not ours.
        kind = "" if isinstance(error, HeurcacheError) else f"{type(error).__name__}: "
        return pickle.dumps((None, f"{kind}{error}"))
    finally:
        faulthandler.cancel_dump_traceback_later()
