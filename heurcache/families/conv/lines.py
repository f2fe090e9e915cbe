"""Reading one line of a log, or of pasted text, for the commands and keys that it mentions."""

import re
from collections.abc import Iterator
from functools import lru_cache

from heurcache._runtime.text import pattern
from heurcache.errors import InvalidProblem
from heurcache.families.conv.commands import (
    COMMAND,
    LOG_TAG,
    MAX_CACHED_LENGTH,
    MAX_TAG_DISTANCE,
    OTHER_OPERATION,
    read_command,
)
from heurcache.families.conv.driver import PROGRAM
from heurcache.families.conv.keys import is_key, parse_key, without_strides
from heurcache.families.conv.mentions import Mention
from heurcache.families.conv.tidying import tidy
from heurcache.families.conv.unread import unread_form

MAX_KEY_LENGTH = 400

# Every key holds something like `x3-` or `x3x`, and this is quick to search for.
_KEY_HINT = pattern("[xX][0-9]+[-xX\u2010-\u2013\u2212]")
_TOKEN = pattern(r"[A-Za-z0-9-][\w-]*(?:\.[0-9][\w-]*)*", re.ASCII)
# Enough of a key that the token can be nothing else, even if the key is not valid.
_LOOKS_LIKE_KEY = pattern(
    # The start of a find-db key.
    r"-?[0-9]+(?:-[0-9]+){2,3}-[0-9]+(?:x[0-9]+){1,2}-[0-9]"
    # At least 13 numbers joined by x. MIOpen logs other names that join 12.
    r"|[0-9]+(?:x-?[0-9]+){12}.*"
    # The end of a find-db key.
    r"|[0-9-][\w.-]*-[01]-(?:NC|NH|ND|CH)[\w-]*-[FBW](?:_\w*)?$",
    re.IGNORECASE,
)
# An invalid key was mistyped, and not cut short, if it has its end or if it has a decimal point.
_MISTYPED_KEY = pattern(r"[0-9][-x][FBW](?:_g[0-9]+)?$|\.", re.IGNORECASE)
# The comment that follows a command in a saved workload.
_CALL_COUNT = pattern(r"(?<!^)# ([1-9][0-9]{0,17}) calls\b")

_STRIDES_IGNORED = (
    "keys with tensor strides (_si_, _so_, _sw_) are read as if the tensors were packed"
)


def mentions_in(line: str) -> tuple[Mention, ...]:
    """Read one line, in which a carriage return stands for each break of a continued line."""
    program_start = line.find(PROGRAM)
    if program_start < 0 and not may_mention(line):
        return _unread_mentions(line)
    if program_start > 0 and not _hints_at_convolution(before := line[:program_start]):
        # Drop the timestamp and other prefixes. What remains is probably in the cache.
        is_logged = "LogCmd" in before or LOG_TAG.search(before[-MAX_TAG_DISTANCE:])
        line = f"LogCmd {line[program_start:]}" if is_logged else line[program_start:]
    return _cached_read_line(line) if len(line) <= MAX_CACHED_LENGTH else _read_line(line)


def may_mention(text: str) -> bool:
    """Say quickly whether text may hold a command or a key. Most unrelated text fails this."""
    # "river" finds the program's name, whether it is written with "Driver" or with "driver".
    return (
        _hints_at_convolution(text) or "river" in text or bool(OTHER_OPERATION.match(text.lstrip()))
    )


def _hints_at_convolution(text: str) -> bool:
    return "conv" in text or (("x" in text or "X" in text) and bool(_KEY_HINT.search(text)))


def _unread_mentions(line: str) -> tuple[Mention, ...]:
    form = unread_form(line)
    return (Mention(unread=form),) if form else ()


def _read_line(line: str) -> tuple[Mention, ...]:
    line = tidy(line).strip()
    if comment := _CALL_COUNT.search(line):
        calls = int(comment[1])
        counted = _find_mentions(line[: comment.start()].rstrip())
        after_comment = _find_mentions(line[comment.end() :])
        return (*(mention._replace(calls=calls) for mention in counted), *after_comment)
    return tuple(_find_mentions(line)) or _unread_mentions(line)


_cached_read_line = lru_cache(maxsize=2048)(_read_line)


def _find_mentions(line: str) -> Iterator[Mention]:
    """Cut a tidy line at each command, and read the commands and the keys between them."""
    if other := OTHER_OPERATION.match(line):
        yield Mention(operation=other[1])
    commands = list(COMMAND.finditer(line))
    cuts = [command.start() for command in commands] + [len(line)]
    yield from _find_keys(line[: cuts[0]], starts_line=True)
    previous_end = 0
    for command, next_start in zip(commands, cuts[1:], strict=True):
        before = line[max(previous_end, command.start() - MAX_TAG_DISTANCE) : command.start()]
        rest = line[command.end() : next_start]
        if mention := read_command(command, before, rest):
            yield mention
        yield from _find_keys(rest, starts_line=False)
        previous_end = command.end()


def _find_keys(text: str, *, starts_line: bool) -> Iterator[Mention]:
    if not _KEY_HINT.search(text):
        return
    for match in _TOKEN.finditer(text):
        token = match[0][:MAX_KEY_LENGTH].rstrip("_-")
        if not token:
            continue
        key = without_strides(token)
        if is_key(key) or _LOOKS_LIKE_KEY.match(key):
            is_record = text.startswith("=", match.end())
            yield _read_key(key, token, starts_line=starts_line, is_record=is_record)
        starts_line = False


def _read_key(key: str, token: str, *, starts_line: bool, is_record: bool) -> Mention:
    """Read one key. `token` is the key as it was written, with any tensor strides."""
    try:
        problem = parse_key(key)
    except InvalidProblem as error:
        is_writers_mistake = is_key(key) or (starts_line and _MISTYPED_KEY.search(key))
        is_damaged = is_record or not is_writers_mistake
        return Mention(fault=str(error), is_damaged=is_damaged, key=token, is_record=is_record)
    return Mention(
        problems=(problem,),
        calls=1 if starts_line else 0,
        assumptions=() if key == token else (_STRIDES_IGNORED,),
        key=token,
        is_record=is_record,
    )
