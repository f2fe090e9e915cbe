"""The worker process: it answers pickled calls from its parent until its standard input closes."""

import faulthandler
import os
import pickle
import signal
import sys
import threading
from queue import SimpleQueue
from typing import IO

from heurcache.errors import HeurcacheError

# The parent ends an overdue call. This is for one that holds the GIL and has outlived its parent.
_ORPHAN_GRACE_S = 30.0


def send(stream: IO[bytes], message: bytes) -> None:
    stream.write(len(message).to_bytes(8, "big") + message)
    stream.flush()


def receive(stream: IO[bytes]) -> bytes | None:
    """Return the next message, or `None` once the other side is gone."""
    length = int.from_bytes(stream.read(8), "big")
    message = stream.read(length)
    return message if length and len(message) == length else None


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What a task prints must not land among the answers.
    inbox: SimpleQueue[bytes] = SimpleQueue()

    def listen() -> None:
        while (message := receive(calls)) is not None:
            inbox.put(message)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    with open(os.devnull, "w") as nowhere:
        while True:
            answer = _answer(inbox.get(), nowhere)
            sys.stdout.flush()
            try:
                send(answers, answer)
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
