"""Telling a driver command's arguments from the quotes, shell syntax and prose around them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from heurcache._runtime.text import brief, pattern
from heurcache.families.conv.driver import RUN_FLAGS, SHAPE_FLAGS

# Each long and short name, without its dashes, to the long name.
LONG_NAMES = {
    spelling: name
    for name, short in ({n: s for n, (s, _) in SHAPE_FLAGS.items()} | RUN_FLAGS).items()
    for spelling in (name, short)
} | {"h": "help", "help": "help"}

# What a shell, cmd, `printf` or a format string would have replaced.
VARIABLE = pattern(
    r"\$\{\{[^{}]{0,80}\}\}|\$\{[^{}]{0,80}\}|\$\(\(?[^()]{0,80}\)\)?|\$(?:env:)?[\w@*]+"
    r"|\{\{[\w .]{0,80}\}\}|\{[\w.\[\]*/+]{0,80}\}|%\w{1,80}%|%%?[A-Za-z0-9]\b|![A-Za-z_]\w{0,80}!"
)
# A quoted word, or a plain one up to whatever ends a command in a shell, in Markdown or in JSON.
# A variable, an aside in brackets and the star of `2*28` end nothing: the flags after them must not
# be lost.
_WORD = pattern(
    r""",? (?:(\\?["'])((?:(?!\1).){0,1024})\1|(?![12]>|#)("""
    rf"(?:{VARIABLE.pattern}|"
    r"""\([^()]{0,80}\)|\[[^][]{0,80}\]|\*[0-9]|[^ "'`|;&<>()\]}*\\])++))"""
)
# These would end a command anywhere else: `-n <N>`, `-n 1"$N"`, a value in backquotes, `<options>`.
_STAND_IN = pattern(
    r"(?<= -[A-Za-z] )(?:`[^`]{1,80}`|<[A-Za-z][\w -]{0,40}>)|(?<=[0-9])\"\$[^\"]{1,80}\""
    r"|(?<= )<[a-z_ ]{0,20}(?:arg|flag|option|param)[a-z_ ]{0,20}>"
)
_FLAG = pattern(r"--?((?:[A-Za-z_][\w-]*)|\$|[!@#^%][0-9]*)(?:=(.*))?", re.ASCII)
_FUSED = pattern("[A-Za-z][0-9]+")
_OMISSION = pattern(r"\.{3,}|\N{HORIZONTAL ELLIPSIS}|\[(?:\.{3}|\N{HORIZONTAL ELLIPSIS}|trunc)")
_OMITTED = "..."
_IS_VARIABLE = "holds a shell variable or placeholder; paste its value instead"


class Arguments(NamedTuple):
    """`flags` are the known ones in order, and `values` the last value of each shape flag.

    `trailing` says that other words follow. `fault` says why the command must be refused, and
    `cut` that the reason is text that is missing.
    """

    values: dict[str, str]
    flags: tuple[str, ...]
    unknown: tuple[str, ...]
    trailing: bool
    fault: str | None
    cut: bool

    @property
    def has_variable(self) -> bool:
        return self.fault is not None and self.fault.endswith(_IS_VARIABLE)


def read_arguments(text: str) -> Arguments:
    """Read what follows a sub-command. Words are one space apart, and `text` starts with one."""
    values: dict[str, str] = {}
    flags: list[str] = []
    unknown: dict[str, None] = {}
    stray = None

    def result(fault: str | None = None, *, cut: bool = False) -> Arguments:
        return Arguments(values, tuple(flags), tuple(unknown), stray is not None, fault, cut)

    text = _STAND_IN.sub(lambda match: "${" + match[0].strip('`<>"${}') + "}", text)
    words = list(_words(text))[::-1]
    while words:
        word = words.pop()
        flag = _FLAG.fullmatch(word)
        if flag is None:
            if stray is None and VARIABLE.search(word):
                return result(variable_fault(word))
            if stray is None and _is_gap(word, words, "forw" in values):
                return result(f"it breaks off at {brief(word)}", cut=True)
            stray = word if stray is None else stray
            continue
        spelling, value = flag.groups()
        if value is None and _FUSED.fullmatch(spelling) and spelling[0] in LONG_NAMES:
            spelling, value = spelling[0], spelling[1:]
        name = LONG_NAMES.get(spelling) or LONG_NAMES.get(spelling.replace("-", "_"))
        if stray is not None:
            if name in SHAPE_FLAGS and (flags or unknown):  # Stopping would give another shape.
                return result(f"{brief(stray)} stands where a flag should, before {word}")
            continue
        if value is None and words and words[-1] != _OMITTED and not _FLAG.fullmatch(words[-1]):
            value = words.pop()
        if name not in RUN_FLAGS and VARIABLE.search(value or ""):
            return result(variable_fault(value or ""))
        is_last = not words or words[-1] == _OMITTED
        if value is None and (name in SHAPE_FLAGS or (is_last and _starts_a_flag(word))):
            return result(f"{word} has no value", cut=is_last)
        if name is None:
            unknown[word.partition("=")[0]] = None
        else:
            flags.append(name)
        if name in SHAPE_FLAGS and value is not None:
            values[name] = value
    return result()


def variable_fault(word: str) -> str:
    """Say what is wrong with a word that holds a variable."""
    return f"{brief(word)} {_IS_VARIABLE}"


def _is_gap(word: str, later: list[str], has_direction: bool) -> bool:
    """After a direction, which usually comes last, dots may only mean that a run goes on."""
    if word == _OMITTED:
        return any(map(_FLAG.fullmatch, later)) or not (has_direction or later)
    return word in ("-", "--") and not later and not has_direction


def _starts_a_flag(word: str) -> bool:
    return word.startswith("--") and any(name.startswith(word[2:]) for name in SHAPE_FLAGS)


def _words(text: str) -> Iterator[str]:
    at = 0
    while match := _WORD.match(text, at):
        at = match.end()
        if match[1]:
            yield match[2]
            continue
        word = match[3]
        if omission := _OMISSION.search(word):
            yield from filter(None, (word[: omission.start()], _OMITTED))
            continue
        is_whole = (len(word) == 2 and word[0] == "-") or (word[0] == "!" and VARIABLE.match(word))
        bare = word if is_whole else word.rstrip(".,:!?_")
        if bare:
            yield bare
        if word[len(bare) :] not in ("", ","):  # The sentence ends here.
            return
