"""Showing users' text without letting it act on a terminal."""

import reprlib

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 160
_brief.maxlong = 40


def printable(text: object) -> str:
    """Return `text` with control characters, other than line breaks, spelt as escapes."""
    return "".join(c if c in "\n\xa0" or c.isprintable() else repr(c)[1:-1] for c in str(text))


def brief(value: object) -> str:
    """Return a `repr` of `value` that is short enough for an error message."""
    try:
        return _brief.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a very large number"
