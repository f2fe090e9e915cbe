"""The `heurcache` logger, for code that a first pick runs.

`logging` is slow to import, and importing it while another thread forks upsets its fork hooks. In a
program that has not imported it nobody can have configured it, so its default is copied here.
"""

import sys

DEBUG, INFO, WARNING, ERROR = 10, 20, 30, 40


def log(level: int, message: str) -> None:
    """Log `message`. By default that writes warnings and errors to standard error."""
    logging = sys.modules.get("logging")
    if logging is not None and hasattr(logging, "NullHandler"):  # Else it is still being imported.
        logging.getLogger("heurcache").log(level, "%s", message, stacklevel=2)
    elif level >= WARNING and sys.stderr is not None:
        sys.stderr.write(f"{message}\n")
