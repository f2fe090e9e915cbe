"""Reading the problems in text that people paste."""

import io
import re

from heurcache.conv.mentions import parse_key
from heurcache.conv.problem import ConvProblem
from heurcache.conv.scan import Scan
from heurcache.errors import InvalidProblem
from heurcache.text import brief

EXPECTED = "Expected a find-db key, a perf-db key or a MIOpenDriver conv command."


def parse_all(text: str) -> list[ConvProblem]:
    """Read every distinct problem that `text` means, in order. It must mean at least one."""
    if not isinstance(text, str):
        raise InvalidProblem(f"a problem to parse must be text, not {brief(text)}")
    if re.fullmatch(r"[0-9]+[-x][\w-]*[0-9FBW]", text, re.ASCII):
        return [parse_key(text)]
    scan = Scan(None)
    scan.read(io.StringIO(text, newline=None))
    if scan.problems:
        return list(scan.problems)
    if scan.operations:
        raise InvalidProblem(f"no convolution, only other operations: {scan.other_operations()}")
    raise InvalidProblem(f"no convolution in {brief(text)}. {EXPECTED}")
