"""Telling a driver command's arguments from the quotes, shell syntax and prose around them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from heurcache._runtime.text import brief, pattern
from heurcache.families.conv.flags import RUN_FLAGS, SHAPE_FLAGS

# Maps each flag's long name and short name, without the dashes, to its long name.
_SHORT_NAMES = {name: flag.short_name for name, flag in SHAPE_FLAGS.items()} | RUN_FLAGS
LONG_NAMES = {
    **{spelling: name for name, short in _SHORT_NAMES.items() for spelling in (name, short)},
    "h": "help",
    "help": "help",
}

# A placeholder that some program would have replaced by a value.
VARIABLE = pattern(
    # In a CI script, a Unix shell or PowerShell: ${{ n }}, ${n}, $(cmd), $((n)), $n and $env:n.
    r"\$\{\{[^{}]{0,80}\}\}|\$\{[^{}]{0,80}\}|\$\(\(?[^()]{0,80}\)\)?|\$(?:env:)?[\w@*]+"
    # In a template or a format string: {{ n }} and {n}.
    r"|\{\{[\w .]{0,80}\}\}|\{[\w.\[\]*/+]{0,80}\}"
    # In cmd or printf: %n%, %%n, %d and !n!.
    r"|%\w{1,80}%|%%?[A-Za-z0-9]\b|![A-Za-z_]\w{0,80}!"
)

# A space and the word after it.
_WORD = pattern(
    # A quoted word.
    r""",? (?:(?P<quote>\\?["'])(?P<quoted>(?:(?!(?P=quote)).){0,1024})(?P=quote)"""
    # Or a plain word, which does not start a redirection or a comment.
    r"|(?![12]>|#)(?P<plain>(?:"
    # It may hold a variable, an aside in brackets, or the star of `2*28`. These must not end the
    # command, or the flags after them would be lost.
    rf"{VARIABLE.pattern}|\([^()]{{0,80}}\)|\[[^][]{{0,80}}\]|\*[0-9]"
    # Otherwise it stops at whatever ends a command in a shell, in Markdown or in JSON.
    r"""|[^ "'`|;&<>()\]}*\\])++))"""
)

# Placeholders whose punctuation would end the command. They are rewritten as `${...}` first.
_PUNCTUATED_PLACEHOLDER = pattern(
    # A short flag's value in backquotes or angle brackets, as in `-n <N>`.
    r"(?<= -[A-Za-z] )(?:`[^`]{1,80}`|<[A-Za-z][\w -]{0,40}>)"
    # A quoted variable that continues a number, as in `-n 1"$N"`.
    r"|(?<=[0-9])\"\$[^\"]{1,80}\""
    # A stand-in for further flags, such as `<options>`.
    r"|(?<= )<[a-z_ ]{0,20}(?:arg|flag|option|param)[a-z_ ]{0,20}>"
)

# A flag. The groups are its name, and its value if that follows `=`.
_FLAG = pattern(r"--?((?:[A-Za-z_][\w-]*)|\$|[!@#^%][0-9]*)(?:=(.*))?", re.ASCII)
_SHORT_NAME_WITH_VALUE = pattern("[A-Za-z][0-9]+")  # As in `-n32`.

# A mark that text was left out, and the word that `_words` yields for any such mark.
_OMISSION = pattern(r"\.{3,}|\N{HORIZONTAL ELLIPSIS}|\[(?:\.{3}|\N{HORIZONTAL ELLIPSIS}|trunc)")
_ELLIPSIS = "..."

_HOLDS_VARIABLE = "holds a shell variable or placeholder; paste its value instead"


class Arguments(NamedTuple):
    """What follows a sub-command. Known flags are given by their long names."""

    # The last value of each flag that shapes the problem.
    values: dict[str, str]
    # The known flags, in order.
    flags: tuple[str, ...]
    unknown_flags: tuple[str, ...]
    # Whether words that are not arguments follow.
    has_trailing_words: bool
    # Says why the command must be refused.
    fault: str | None
    # Whether the fault is that some of the text is missing.
    is_cut_short: bool

    @property
    def has_variable(self) -> bool:
        return self.fault is not None and self.fault.endswith(_HOLDS_VARIABLE)


def read_arguments(text: str) -> Arguments:
    """Read what follows a sub-command. Each word in `text` must have one space before it."""
    values: dict[str, str] = {}
    flags: list[str] = []
    unknown_flags: dict[str, None] = {}  # An ordered set.
    stray_word: str | None = None  # The first word that is neither a flag nor a flag's value.

    def result(fault: str | None = None, *, is_cut_short: bool = False) -> Arguments:
        has_trailing_words = stray_word is not None
        return Arguments(
            values, tuple(flags), tuple(unknown_flags), has_trailing_words, fault, is_cut_short
        )

    text = _PUNCTUATED_PLACEHOLDER.sub(lambda match: "${" + match[0].strip('`<>"${}') + "}", text)
    remaining = list(_words(text))
    remaining.reverse()  # The next word is now the last, where it is cheap to pop.
    while remaining:
        word = remaining.pop()
        flag = _FLAG.fullmatch(word)
        if flag is None:
            if stray_word is None:
                if VARIABLE.search(word):
                    return result(variable_fault(word))
                if _marks_missing_text(word, remaining, has_direction="forw" in values):
                    return result(f"it breaks off at {brief(word)}", is_cut_short=True)
                stray_word = word
            continue

        name, value = _name_and_attached_value(flag)
        if stray_word is not None:
            # A stray word usually ends the command. But if a size follows it, then stopping
            # there would silently give another shape.
            if name in SHAPE_FLAGS and (flags or unknown_flags):
                return result(f"{brief(stray_word)} stands where a flag should, before {word}")
            continue
        if value is None and not _is_at_end(remaining) and not _FLAG.fullmatch(remaining[-1]):
            value = remaining.pop()
        if value is None:
            is_last = _is_at_end(remaining)
            if name in SHAPE_FLAGS or (is_last and _begins_a_shape_flag(word)):
                return result(f"{word} has no value", is_cut_short=is_last)
        elif name not in RUN_FLAGS and VARIABLE.search(value):
            return result(variable_fault(value))

        if name is None:
            unknown_flags[word.partition("=")[0]] = None
        else:
            flags.append(name)
        if name in SHAPE_FLAGS and value is not None:
            values[name] = value
    return result()


def variable_fault(word: str) -> str:
    """Say what is wrong with a word that holds a variable."""
    return f"{brief(word)} {_HOLDS_VARIABLE}"


def _name_and_attached_value(flag: re.Match[str]) -> tuple[str | None, str | None]:
    """Return a flag's long name if it is known, and its value if that is in the same word."""
    spelling, value = flag.groups()
    if value is None and _SHORT_NAME_WITH_VALUE.fullmatch(spelling) and spelling[0] in LONG_NAMES:
        spelling, value = spelling[0], spelling[1:]
    return LONG_NAMES.get(spelling) or LONG_NAMES.get(spelling.replace("-", "_")), value


def _is_at_end(remaining: list[str]) -> bool:
    return not remaining or remaining[-1] == _ELLIPSIS


def _marks_missing_text(word: str, remaining: list[str], *, has_direction: bool) -> bool:
    """Say whether a word that is not a flag shows that some of the command's flags are missing.

    The direction usually comes last, so an ellipsis after it may only mean that a run goes on.
    """
    ends_too_early = not remaining and not has_direction
    if word == _ELLIPSIS:
        return ends_too_early or any(map(_FLAG.fullmatch, remaining))
    return word in ("-", "--") and ends_too_early


def _begins_a_shape_flag(word: str) -> bool:
    return word.startswith("--") and any(name.startswith(word[2:]) for name in SHAPE_FLAGS)


def _words(text: str) -> Iterator[str]:
    """Yield the words up to the end of the command, without their quotes and punctuation."""
    position = 0
    while match := _WORD.match(text, position):
        position = match.end()
        if match["quote"]:
            yield match["quoted"]
            continue
        word = match["plain"]
        if omission := _OMISSION.search(word):
            if omission.start() > 0:
                yield word[: omission.start()]
            yield _ELLIPSIS
            continue
        # Punctuation is a part of short flags such as `-!` and `-_`, and of cmd's `!name!`.
        is_short_flag = len(word) == 2 and word[0] == "-"
        keeps_punctuation = is_short_flag or (word[0] == "!" and VARIABLE.match(word))
        bare_word = word if keeps_punctuation else word.rstrip(".,:!?_")
        if bare_word:
            yield bare_word
        if word[len(bare_word) :] not in ("", ","):  # The sentence ends here.
            return
