"""`Mention`: one thing that a line of a log, or of pasted text, refers to."""

from typing import NamedTuple

from heurcache.families.conv.convolution import Convolution
from heurcache.families.conv.unread import UnreadForm


class Mention(NamedTuple):
    """A driver command, a database key, another operation, or a convolution that we cannot read."""

    problems: tuple[Convolution, ...] = ()
    # The number of calls that this stands for. It is 0 for a key in the middle of a log message.
    calls: int = 1
    # The name of an operation that is not a convolution.
    operation: str | None = None
    unread: UnreadForm | None = None
    # Says why this gives no problem. A fault makes us refuse a whole file, unless `is_damaged`.
    fault: str | None = None
    # Whether the faulty text is a database's record, or was written by a program and then cut or
    # garbled. Nobody can correct such text, so a file's reader skips it with a warning.
    is_damaged: bool = False
    # What had to be assumed in order to read it, in words for a warning.
    assumptions: tuple[str, ...] = ()
    unknown_flags: tuple[str, ...] = ()

    # The remaining fields let a file's reader compare this with the lines above it, to see whether
    # it was cut short. `flags` are set only for a command that lacks the tag of MIOpen's log.
    flags: tuple[str, ...] | None = None
    key: str | None = None
    # Whether the key is followed by `=`, as in a database.
    is_record: bool = False


def cut_short(why: str) -> Mention:
    """Return the mention of a command or key of which a part is missing."""
    return Mention(fault=f"cut short: {why}", is_damaged=True)
