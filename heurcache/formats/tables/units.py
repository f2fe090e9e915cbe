"""What a column's name or unit says: a time in some unit, or a rate, of which more is better."""

import re
from itertools import pairwise

MILLISECONDS = {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6}

_UNIT = re.compile(
    r"(?P<ms>m(?:s|secs?)|mill?i(?:s|secs?|seconds?))|(?P<ns>n(?:s|secs?)|nano(?:s|secs?|seconds?))"
    r"|(?P<us>[u\N{GREEK SMALL LETTER MU}](?:s|secs?|seconds?)|micro(?:s|secs?|seconds?))"
    r"|(?P<s>s|secs?|seconds?)"
)
_LONG_UNIT = re.compile(r"min(?:ute)?s?|h|hrs?|hours?|cycles?|clk")
_TIME = re.compile(r".*time|latency|duration|elapsed|t|lat|dur|cost")
_RATE_ANYWHERE = re.compile(r"flop|throughput|bandwidth|speed.?up|[kgmt]i?bps|per.?sec")
_RATE_WORD = re.compile(
    r"bw|[fqirstw]ps|[kmgt]ops|[kmg]?hz|tput|thr(?:u?put|pt)|speed|rate|efficiency|eff|mfu"
    r"|util(?:i[sz]ation)?|occupancy|[kmgt]i?bs"
)
_BYTES = re.compile(r"[kmgt]i?(?:b|bits?|bytes?)|bytes?")
# Before `s`, these make a rate, as in img_s. A `step_s` is the time of a step.
_COUNTED = re.compile(
    r"imgs?|images|toks?|tokens|its?|iters|iterations|samples|[kmgt]?ops|reqs?|requests|frames"
    r"|[kmg]?elem(?:ent)?s|items|queries|rows|seqs?|sequences|examples|batches|steps|calls"
)


def named_unit(word: str) -> str | None:
    """Return `s`, `ms`, `us` or `ns`, if `word` is a spelling of one."""
    match = _UNIT.fullmatch(word.strip().casefold())
    return match.lastgroup if match else None


def unit_of(column: str) -> str | None:
    """Return the unit in a name such as `us`, `time_ms`, `timeNs`, `Time (s)` or `ms/step`."""
    above, below = _fraction(column)
    return next(filter(None, map(named_unit, [*reversed(above), *reversed(below)])), None)


def is_rate(column: str) -> bool:
    """Say whether a name is like `TFLOPS`, `img/sec` or `GB_s`, and not `s/it` or `time/ms`."""
    above, below = _fraction(column)
    is_time = any(_TIME.fullmatch(word) for word in above)
    if _RATE_ANYWHERE.search(column.lower()):
        return True
    if is_time:
        return False
    if below and (named_unit(below[0]) or _LONG_UNIT.fullmatch(below[0])):
        return True
    for word, after in pairwise(above):
        unit = named_unit(after)
        if (unit and _BYTES.fullmatch(word)) or (unit == "s" and _COUNTED.fullmatch(word)):
            return True
    return any(map(_RATE_WORD.fullmatch, above)) and not any(map(named_unit, above))


def is_unit(cell: str) -> bool:
    """Say whether a cell is like `us`, `[ms]`, `GB/s` or `%`."""
    bare = cell.strip("[]() ").casefold()
    if len(bare) > 16 or not bare or re.search(r"[\d\s_]", bare):
        return False
    return bool(named_unit(bare) or _BYTES.fullmatch(bare) or bare == "%" or is_rate(bare))


def _fraction(column: str) -> tuple[list[str], list[str]]:
    """Return a name's words before and after its last `/` or `per`."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", column).casefold().replace("/", " per ")
    words = re.findall(r"[^\W\d_]+", spaced)
    cut = max((i for i, word in enumerate(words) if word == "per"), default=len(words))
    return words[:cut], words[cut + 1 :]
