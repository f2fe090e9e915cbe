"""Telling from a column's name whether it holds times, and in which unit, or holds rates.

The difference matters, because the best run has the lowest time but the highest rate.
"""

import re
from itertools import pairwise

MS_PER_UNIT = {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6}

_MAX_UNIT_CHARS = 16

# Each group is named after the unit whose spellings it matches.
_TIME_UNIT = re.compile(
    r"(?P<ms>m(?:s|secs?)|mill?i(?:s|secs?|seconds?))"
    r"|(?P<ns>n(?:s|secs?)|nano(?:s|secs?|seconds?))"
    r"|(?P<us>[u\N{GREEK SMALL LETTER MU}](?:s|secs?|seconds?)|micro(?:s|secs?|seconds?))"
    r"|(?P<s>s|secs?|seconds?)"
)
# Times cannot be read in these units, but something "per" one of them is still a rate.
_OTHER_TIME_UNIT = re.compile(r"min(?:ute)?s?|h|hrs?|hours?|cycles?|clk")
_TIME_WORD = re.compile(r".*time|latency|duration|elapsed|t|lat|dur|cost")
_RATE_ANYWHERE = re.compile(r"flop|throughput|bandwidth|speed.?up|[kgmt]i?bps|per.?sec")
_RATE_WORD = re.compile(
    r"bw|[fqirstw]ps|[kmgt]ops|[kmg]?hz|tput|thr(?:u?put|pt)|speed|rate|efficiency|eff|mfu"
    r"|util(?:i[sz]ation)?|occupancy|[kmgt]i?bs"
)
_SIZE_UNIT = re.compile(r"[kmgt]i?(?:b|bits?|bytes?)|bytes?")
# One of these words followed by `s` is a rate, as in `img_s`. The singular `step` is not listed,
# because `step_s` is the time of a step.
_COUNTED_THINGS = re.compile(
    r"imgs?|images|toks?|tokens|its?|iters|iterations|samples|[kmgt]?ops|reqs?|requests|frames"
    r"|[kmg]?elem(?:ent)?s|items|queries|rows|seqs?|sequences|examples|batches|steps|calls"
)


def named_unit(word: str) -> str | None:
    """Return `s`, `ms`, `us` or `ns` if `word` is a spelling of that unit, and otherwise `None`."""
    match = _TIME_UNIT.fullmatch(word.strip().casefold())
    return match.lastgroup if match else None


def unit_in_name(name: str) -> str | None:
    """Return the unit in a name such as `us`, `time_ms`, `timeNs`, `Time (s)` or `ms/step`."""
    numerator, denominator = _split_fraction(name)
    for word in (*reversed(numerator), *reversed(denominator)):
        if unit := named_unit(word):
            return unit
    return None


def is_rate(name: str) -> bool:
    """Say whether a name is like `TFLOPS`, `img/sec` or `GB_s`, and unlike `s/it` or `time/ms`."""
    if _RATE_ANYWHERE.search(name.lower()):
        return True
    numerator, denominator = _split_fraction(name)
    if any(_TIME_WORD.fullmatch(word) for word in numerator):
        return False
    if denominator and (named_unit(denominator[0]) or _OTHER_TIME_UNIT.fullmatch(denominator[0])):
        return True
    for word, next_word in pairwise(numerator):
        unit = named_unit(next_word)
        if unit and _SIZE_UNIT.fullmatch(word):
            return True
        if unit == "s" and _COUNTED_THINGS.fullmatch(word):
            return True
    return any(map(_RATE_WORD.fullmatch, numerator)) and not any(map(named_unit, numerator))


def is_unit(cell: str) -> bool:
    """Say whether a cell holds a unit and nothing else, such as `us`, `[ms]`, `GB/s` or `%`."""
    text = cell.strip("[]() ").casefold()
    if not text or len(text) > _MAX_UNIT_CHARS or re.search(r"[\d\s_]", text):
        return False
    return bool(named_unit(text) or _SIZE_UNIT.fullmatch(text) or text == "%" or is_rate(text))


def _split_fraction(name: str) -> tuple[list[str], list[str]]:
    """Return the words of a name that come before its last `/` or `per`, and those after it."""
    camel_case_split = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name)
    words = re.findall(r"[^\W\d_]+", camel_case_split.casefold().replace("/", " per "))
    bar = max((index for index, word in enumerate(words) if word == "per"), default=len(words))
    return words[:bar], words[bar + 1 :]
