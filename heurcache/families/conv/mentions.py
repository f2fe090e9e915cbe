"""What one line of a log or paste mentions: convolutions, by command or key, and other things."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from heurcache.errors import InvalidProblem
from heurcache.families.conv.arguments import read_arguments
from heurcache.families.conv.convolution import Convolution
from heurcache.families.conv.driver import INT8_OUTPUT, PROGRAM, SUBCOMMANDS, driver_problems
from heurcache.families.conv.keys import is_find_key, is_perf_key, parse_find_key, parse_perf_key

_LOOKALIKES = {
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-"),
    **dict.fromkeys("\u2014\u2015", "--"),
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d", '"'),
    **dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", ""),
}
_LOOKALIKE = re.compile(f"[{''.join(_LOOKALIKES)}]")
# Colour codes; a backslash that protects a flag from a shell or Markdown, or whose line break a web
# page has dropped; the break in a number that goes on in the next line.
_INVISIBLE = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]|\\(?=[_!$#@^% ])|\r(?<=[0-9]\r)(?=[0-9])")
_SPACE = re.compile(r"\s*\r[ \t]*(?:(?:>+|#)[ \t]*)*|\s{2,}|[^\S ]")

_OTHER_OPERATIONS = (
    "activ|adam|adamw|addlayernorm|ampadam|argmax|bnorm|cat|CBAInfer|ctc|dropout|gemm|getitem|glu|"
    "groupnorm|kthvalue|layernorm|lrn|pool|prelu|reduce|reducecalculation|reduceextreme|rnn|"
    "rnn_seq|rope|softmax|sum|t5layernorm|tensorop"
)
# `cat -n` is more likely the shell's.
_OTHER = re.compile(
    rf"(?:[$>] )?(?!cat |sum )((?:{_OTHER_OPERATIONS})(?:b?fp[0-9]+|int8)?(?= +-)|aten::\w{{1,60}})"
)
# The program and its sub-command, or a sub-command alone. Matching the first letter outside the
# alternatives lets `re` skip to it.
_COMMAND = re.compile(
    rf"[Mmc](?:(?<!c)(?i:{PROGRAM[1:]})[\w.-]{{0,32}}[\"'`*]{{0,2}},? "
    r"([\"']?)(?P<named>[A-Za-z]\w{0,59})\1"
    r"|onv(?<=conv)(?<![\w./\\-]conv)(?<!-m conv)(?<!-mode[ =]conv)(?:b?fp[0-9]+|int[0-9]+)?"
    r"(?= ['\"]?-\S|$))"
)
_FIRST_FLAG = re.compile(r""",? ['"]?--?[A-Za-z!@$#^%_]""")
_SIZE_FLAG = re.compile(r" (?:-[nckHWyxF]|--(?:batchsize|forw|(?:in|out|fil)_\w+)) [0-9]")
_PROMPT = re.compile(r"[$#>%:\]][^A-Za-z]*$")
_KEY_HINT = re.compile("[xX][0-9]+[-xX\u2010-\u2013\u2212]")
_TOKEN = re.compile(r"[A-Za-z0-9-][\w-]*(?:\.[0-9][\w-]*)*", re.ASCII)
# Enough of a key that it can be nothing else. MIOpen logs other x-joined names of 12 numbers.
_LIKE_A_KEY = re.compile(
    r"-?[0-9]+(?:-[0-9]+){2,3}-[0-9]+(?:x[0-9]+){1,2}-[0-9]|[0-9]+(?:x-?[0-9]+){12}.*"
    r"|[0-9-][\w.-]*-[01]-(?:NC|NH|ND|CH)[\w-]*-[FBW](?:_\w*)?$",
    re.IGNORECASE,
)
# How a saved workload counts, at the end of a line. A spreadsheet may add quotes and separators.
_CALLS = re.compile(r"# ([1-9][0-9]{0,17}) calls[\s\"',;]*$")
_LONGEST_KEY = 400
_LONGEST_REMEMBERED = 2048


class Mentions(NamedTuple):
    """Each problem comes with the calls that it stands for: none for a key within a log's message.

    `damaged` says what is wrong with each key that a file may skip, such as a database's.
    """

    problems: tuple[tuple[Convolution, int], ...] = ()
    operations: tuple[str, ...] = ()
    unknown_flags: tuple[str, ...] = ()
    damaged: tuple[str, ...] = ()


_NOTHING = Mentions()


def mentions_in(line: str) -> Mentions | None:
    """Read one line, in which `\\r` stands where it was continued. Raises `InvalidProblem`."""
    at = line.find(PROGRAM)
    if at > 0 and not _hints_at_convolution(line[:at]):
        line = line[at:]  # Without its timestamp, it is probably a line seen before.
    elif at < 0 and not may_mention(line):
        return None
    return _remembered(line) if len(line) <= _LONGEST_REMEMBERED else _read(line)


def may_mention(text: str) -> bool:
    """A quick test that most unrelated text fails."""
    return _hints_at_convolution(text) or "river" in text or bool(_OTHER.match(text.lstrip()))


def tidy(line: str) -> str:
    """Undo what terminals, editors and web pages do to a line. Words end up one space apart."""
    if not line.isascii():
        line = _LOOKALIKE.sub(lambda match: _LOOKALIKES[match[0]], line)
    if "\\" in line or not line.isprintable():
        line = _SPACE.sub(" ", _INVISIBLE.sub("", line))
    return re.sub("  +", " ", line) if "  " in line else line


def last_command(line: str, start: int) -> int:
    """Return where the last command in a tidy line begins, or -1 if that is before `start`."""
    return max((match.start() for match in _COMMAND.finditer(line, start)), default=-1)


def _hints_at_convolution(text: str) -> bool:
    return "conv" in text or (("x" in text or "X" in text) and bool(_KEY_HINT.search(text)))


def _read(line: str) -> Mentions:
    counted = _CALLS.search(line)
    if not counted:
        return _read_once(line)
    found = _read_once(line[: counted.start()])
    return found._replace(problems=tuple((one, int(counted[1])) for one, _ in found.problems))


def _read_once(line: str) -> Mentions:
    parts = [part for part in _parts(tidy(line).strip()) if part is not _NOTHING]
    if len(parts) == 1:
        return parts[0]
    return Mentions(*(tuple(one for each in field for one in each) for field in zip(*parts)))  # noqa: B905


_remembered = lru_cache(maxsize=2048)(_read)


def _parts(line: str) -> Iterator[Mentions]:
    commands = list(_COMMAND.finditer(line))
    ends = [command.start() for command in commands] + [len(line)]
    if other := _OTHER.match(line):
        yield Mentions(operations=(other[1],))
    yield from _keys(line[: ends[0]], starts_line=True)
    for command, end in zip(commands, ends[1:], strict=True):
        rest = line[command.end() : end]
        if command["named"]:
            read = _remembered_command if len(rest) <= _LONGEST_REMEMBERED else _named_command
            yield read(command["named"], rest)
        else:
            before = line[max(0, command.start() - 80) : command.start()]
            yield _bare_command(command[0], before, rest)
        yield from _keys(rest, starts_line=False)


def _named_command(name: str, rest: str) -> Mentions:
    subcommand = name.lower()
    has_flags = _FIRST_FLAG.match(rest)
    if subcommand in SUBCOMMANDS or (has_flags and subcommand.startswith("conv")):
        return _convolution(subcommand, rest)
    if has_flags or _OTHER.match(f"{name} -"):
        return Mentions(operations=(name,))
    return _NOTHING  # Prose, as in "MIOpenDriver fails".


_remembered_command = lru_cache(maxsize=2048)(_named_command)


def _bare_command(subcommand: str, before: str, rest: str) -> Mentions:
    """Without the program's name, `conv` may be any word, as in `grep conv -n notes.txt`."""
    if not rest:
        certain = before in ("", "$ ", "> ")
    elif subcommand != "conv" or not re.search("[A-Za-z]", before):
        certain = bool(_FIRST_FLAG.match(rest))
    else:
        certain = len(_SIZE_FLAG.findall(rest)) >= (1 if _PROMPT.search(before) else 2)
    return _convolution(subcommand, rest) if certain else _NOTHING


def _convolution(subcommand: str, rest: str) -> Mentions:
    arguments = read_arguments(rest)
    is_prose = not arguments.flag_count and (arguments.trailing or rest.startswith((":", "[", "/")))
    if is_prose or arguments.asks_for_help:
        return _NOTHING
    problems = driver_problems(subcommand, arguments.values, int8_output=INT8_OUTPUT in rest)
    return Mentions(tuple((one, 1) for one in problems), unknown_flags=tuple(arguments.unknown))


def _keys(text: str, *, starts_line: bool) -> Iterator[Mentions]:
    if not _KEY_HINT.search(text):
        return
    for match in _TOKEN.finditer(text):
        token = match[0][:_LONGEST_KEY].rstrip("_-")
        if not token:
            continue
        spelt_well = is_find_key(token) or is_perf_key(token)
        if spelt_well or _LIKE_A_KEY.match(token):
            try:
                yield Mentions(((parse_key(token), int(starts_line)),))
            except InvalidProblem as error:
                is_record = text.startswith("=", match.end())
                if not is_record and (spelt_well or starts_line):
                    raise
                yield Mentions(damaged=(str(error),))
        starts_line = False


def parse_key(key: str) -> Convolution:
    """Read one key of either kind."""
    return parse_find_key(key) if "-" in key else parse_perf_key(key)
