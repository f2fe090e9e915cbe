"""Tells whether the running code was called by a signal handler."""

import inspect
import threading
from types import FrameType

# A signal handler waits for another thread for at most this long. The code that it interrupted may
# hold something which that thread needs, such as the lock of an import or of a log.
MAX_HANDLER_WAIT_S = 2.0


def in_signal_handler() -> bool:
    """Say whether a signal handler is on this thread's stack.

    Python keeps no record of that, but it calls a handler with the interrupted frame, which is also
    the frame below the handler's own. This inspects every frame, so it is for rare use.
    """
    if threading.current_thread() is not threading.main_thread():
        return False
    frame = inspect.currentframe()
    while frame is not None and frame.f_back is not None:
        if any(argument is frame.f_back for argument in _positional_arguments(frame)):
            return True
        frame = frame.f_back
    return False


def _positional_arguments(frame: FrameType) -> list[object]:
    names, star_name, _ = inspect.getargs(frame.f_code)
    if not names and star_name is None:
        return []
    values = frame.f_locals
    starred = values.get(star_name or "")
    return [*map(values.get, names), *(starred if isinstance(starred, tuple) else ())]
