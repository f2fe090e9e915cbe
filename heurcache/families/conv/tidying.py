"""Undoing what terminals, editors, mail and web pages do to a command.

Where a command goes on in the next line, the line break is replaced by a carriage return. The text
is read with its line ends translated, so it holds no other carriage returns, and counting them
gives the original line numbers back.
"""

import re

from heurcache._runtime.text import pattern
from heurcache.families.conv.arguments import LONG_NAMES

# Typographic dashes and quotes, and characters without width, with what they stand for.
_LOOKALIKES = {
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-"),
    **dict.fromkeys("\u2014\u2015", "--"),
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d", '"'),
    **dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", ""),
}
_LOOKALIKE = pattern(f"[{''.join(_LOOKALIKES)}]")

_INVISIBLE = pattern(
    # A terminal's colour code.
    r"\x1b\[[0-9;?]{0,32}[A-Za-z]"
    # A backslash that protects a flag from a shell or from Markdown, or whose line break a web page
    # has dropped.
    r"|\\(?=[_!$#@^% ])"
    # The break in a number that goes on in the next line.
    r"|\r(?<=[0-9]\r)(?=[0-9])"
)
_SPACE = pattern(
    # A continued line's break, with any marks of a quotation or a comment that start the next line.
    r"\s*\r[ \t]*(?:(?:>+|#)[ \t]*)*"
    # Any other white space that is not a single space.
    r"|\s{2,}|[^\S ]"
)

# The marks with which a Unix shell, PowerShell and cmd continue a line.
_CONTINUATIONS = {
    "\\": pattern(r"\\[ \t]*\n"),
    "`": pattern(r"`(?<=[ \t]`)[ \t]*\n"),
    "^": pattern(r"\^(?<=[ \t]\^)[ \t]*\n"),
}
# Mail and PowerShell wrap long lines without a mark. The start of the next line reveals this.
_ANY_FLAG = "|".join(map(re.escape, LONG_NAMES))
_WRAPPED_LINE_BREAK = pattern(
    # It starts with a flag, perhaps after the value of the previous flag.
    r"\n(?=[ \t>]{0,80}(?:(?:[0-9]{1,12}|N[A-Z]{3,4}|default|trans) )?"
    rf"[-\u2013\u2014]-?(?:{_ANY_FLAG})\s"
    # Or it starts with the value of the flag that ends the line above.
    r"|(?<= -[A-Za-z]\n)[0-9]+\s|(?:(?<= -m\n)|(?<=-mode\n))conv\s)"
)


def join_continued_lines(text: str) -> str:
    """Replace each line break that falls within a command by a carriage return."""
    for mark, regex in _CONTINUATIONS.items():
        if mark in text:
            text = regex.sub("\r", text)
    return _WRAPPED_LINE_BREAK.sub(" \r", text)


def tidy(line: str) -> str:
    """Return the line with plain dashes and quotes, no colours, and one space between words."""
    # The tests before each substitution are much faster than it, and most lines fail them.
    if not line.isascii():
        line = _LOOKALIKE.sub(lambda match: _LOOKALIKES[match[0]], line)
    if "\\" in line or not line.isprintable():
        line = _SPACE.sub(" ", _INVISIBLE.sub("", line))
    return re.sub("  +", " ", line) if "  " in line else line
