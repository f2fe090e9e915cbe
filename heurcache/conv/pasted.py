"""Reading the problems in text that people paste."""

from heurcache.conv.keys import parse_find_key
from heurcache.conv.problem import ConvProblem


def parse_all(text: str) -> list[ConvProblem]:
    """Read every distinct problem that `text` means, in order."""
    return list(dict.fromkeys(map(parse_find_key, text.split())))
