"""Telling a driver command's arguments from the quotes, shell syntax and prose around them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from heurcache._runtime.text import brief
from heurcache.errors import InvalidProblem
from heurcache.families.conv.driver import RUN_FLAGS, SHAPE_FLAGS

# Each long and short name, without its dashes, to the long name.
LONG_NAMES = {
    spelling: name
    for name, short in ({n: s for n, (s, _) in SHAPE_FLAGS.items()} | RUN_FLAGS).items()
    for spelling in (name, short)
} | {"h": "help", "help": "help"}

# A quoted word, or a plain one up to whatever ends a command in a shell, in Markdown or in JSON.
# An aside in brackets and the star of `2*28` end nothing: the flags after them must not be lost.
_WORD = re.compile(
    r""",? (?:(\\?["'])((?:(?!\1).){0,1024})\1"""
    r"""|(?![12]>|#)((?:\([^()]{0,80}\)|\[[^][]{0,80}\]|\*[0-9]|[^ "'`|;&<>()\]}*\\])++))"""
)
_FLAG = re.compile(r"--?([A-Za-z!@$#^%_][\w-]*)(?:=(.*))?", re.ASCII)
_FUSED = re.compile("[A-Za-z][0-9]+")


class Arguments(NamedTuple):
    """`values` holds the last value of each shape flag; `trailing` says that other words follow."""

    values: dict[str, str]
    unknown: list[str]
    flag_count: int
    trailing: bool
    asks_for_help: bool


def read_arguments(text: str) -> Arguments:
    """Read what follows a sub-command. Words are one space apart, and `text` starts with one."""
    values: dict[str, str] = {}
    unknown: dict[str, None] = {}
    count, stray, asks_for_help = 0, None, False
    words = list(_words(text))[::-1]
    while words:
        word = words.pop()
        flag = _FLAG.fullmatch(word)
        if flag is None:
            if count and stray is None and re.match(r"\$[\w{@]", word):
                raise InvalidProblem(f"{brief(word)} is a shell variable; paste its value instead")
            stray = word if stray is None else stray
            continue
        spelling, value = flag.groups()
        if value is None and _FUSED.fullmatch(spelling) and spelling[0] in LONG_NAMES:
            spelling, value = spelling[0], spelling[1:]
        name = LONG_NAMES.get(spelling) or LONG_NAMES.get(spelling.replace("-", "_"))
        if stray is not None:
            if name in SHAPE_FLAGS and count:  # Stopping short would give another shape.
                raise InvalidProblem(f"{brief(stray)} stands where a flag should, before {word}")
            continue
        count += 1
        if value is None and words and not _FLAG.fullmatch(words[-1]):
            value = words.pop()
        if name in SHAPE_FLAGS:
            if value is None:
                raise InvalidProblem(f"{word} has no value")
            values[name] = value
        elif name is None:
            unknown[word.partition("=")[0]] = None
        asks_for_help |= name == "help"
    return Arguments(values, list(unknown), count, stray is not None, asks_for_help)


def _words(text: str) -> Iterator[str]:
    at = 0
    while match := _WORD.match(text, at):
        at = match.end()
        if match[1]:
            yield match[2]
            continue
        word = match[3]
        bare = word if len(word) == 2 and word[0] == "-" else word.rstrip(".,:!?_")
        if bare:
            yield bare
        if word[len(bare) :] not in ("", ","):  # The sentence ends here.
            return
