"""What one line of a log or paste mentions: convolutions, by command or key, and other things."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from heurcache._runtime.text import brief, pattern
from heurcache.errors import InvalidProblem
from heurcache.families.conv.arguments import VARIABLE, Arguments, read_arguments, variable_fault
from heurcache.families.conv.convolution import Convolution
from heurcache.families.conv.driver import PROGRAM, SUBCOMMANDS, driver_problems
from heurcache.families.conv.keys import is_key, parse_key, without_strides
from heurcache.families.conv.unread import UnreadForm, unread_form

_LOOKALIKES = {
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-"),
    **dict.fromkeys("\u2014\u2015", "--"),
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d", '"'),
    **dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", ""),
}
_LOOKALIKE = pattern(f"[{''.join(_LOOKALIKES)}]")
# Colour codes; a backslash that protects a flag from a shell or Markdown, or whose line break a web
# page has dropped; the break in a number that goes on in the next line.
_INVISIBLE = pattern(r"\x1b\[[0-9;?]{0,32}[A-Za-z]|\\(?=[_!$#@^% ])|\r(?<=[0-9]\r)(?=[0-9])")
_SPACE = pattern(r"\s*\r[ \t]*(?:(?:>+|#)[ \t]*)*|\s{2,}|[^\S ]")

_OTHER_OPERATIONS = (
    "activ|adam|adamw|addlayernorm|ampadam|argmax|bnorm|cat|CBAInfer|ctc|dropout|gemm|getitem|glu|"
    "groupnorm|kthvalue|layernorm|lrn|pool|prelu|reduce|reducecalculation|reduceextreme|rnn|"
    "rnn_seq|rope|softmax|sum|t5layernorm|tensorop"
)
# `cat -n` is more likely the shell's.
_OTHER = pattern(
    rf"(?:[$>] )?(?!cat |sum )((?:{_OTHER_OPERATIONS})(?:b?fp[0-9]+|int8)?(?= +-)"
    r"|aten::(?!\w{0,20}conv(?!ert))\w{1,60})"
)
# The program and its sub-command, or a sub-command alone. Matching the first letter outside the
# alternatives lets `re` skip to it.
_COMMAND = pattern(
    rf"[Mmc](?:(?<!c)(?i:{PROGRAM[1:]})[\w.-]{{0,32}}[\"'`*]{{0,2}},? "
    rf"(?:([\"']?)(?P<named>[A-Za-z]\w{{0,59}})\1|[\"']?(?P<variable>{VARIABLE.pattern}))"
    r"|onv(?<=conv)(?<![\w./\\-]conv)(?<!-m conv)(?<!mode[ =]conv)(?:b?fp[0-9]+|int[0-9]+)?"
    rf"(?= ['\"]?-\S|$|(?:b?fp)? ?\"?(?:{VARIABLE.pattern})))"
)
_GLUED = pattern(rf"(?:b?fp)?[\"']?(?:{VARIABLE.pattern})")
# What MIOpen writes before a command: `MIOpen(HIP): Command [LogCmdConvolution]`, or part of it.
_LOG_TAG = pattern(r"LogCmd|MIOpen(?:\(\w+\)[ 0-9.]*:|[ 0-9.]*: Command)")
_LONGEST_PREFIX = 120
# A line that has lost its start looks like more flags for the line above.
_TWO_ENDS = pattern(r"((?>.*? -F [0-9] -t 1(?: -[MS] [0-9]+)*)) .*-t 1")
_LOGGED_ORDER = (
    *("batchsize", "in_channels", "in_h", "in_w", "out_channels", "fil_h", "fil_w", "pad_h"),
    *("pad_w", "conv_stride_h", "conv_stride_w", "dilation_h", "dilation_w", "mode"),
    *("group_count", "forw"),
)
_FIRST_FLAG = pattern(r""",? ['"]?--?[A-Za-z!@$#^%_]""")
_SIZE_FLAG = pattern(r" (?:-[nckHWyxF]|--(?:batchsize|forw|(?:in|out|fil)_\w+)) [0-9$%{]")
_PROMPT = pattern(r"[$#>%:\]][^A-Za-z]*$")
_KEY_HINT = pattern("[xX][0-9]+[-xX\u2010-\u2013\u2212]")
_TOKEN = pattern(r"[A-Za-z0-9-][\w-]*(?:\.[0-9][\w-]*)*", re.ASCII)
# Enough of a key that it can be nothing else. MIOpen logs other x-joined names of 12 numbers.
_LIKE_A_KEY = pattern(
    r"-?[0-9]+(?:-[0-9]+){2,3}-[0-9]+(?:x[0-9]+){1,2}-[0-9]|[0-9]+(?:x-?[0-9]+){12}.*"
    r"|[0-9-][\w.-]*-[01]-(?:NC|NH|ND|CH)[\w-]*-[FBW](?:_\w*)?$",
    re.IGNORECASE,
)
_CALLS = pattern(r"(?<!^)# ([1-9][0-9]{0,17}) calls\b")  # After a line of a saved workload.
# A key that has its end, or a number that no key has, was mistyped and not cut.
_WHOLE_KEY = pattern(r"[0-9][-x][FBW](?:_g[0-9]+)?$|\.", re.IGNORECASE)
_LONGEST_KEY = 400
_LONGEST_REMEMBERED = 2048

_PACKED = "keys with tensor strides (_si_, _so_, _sw_) are read as if the tensors were packed"
_NO_OUTPUT_PADDING = "MIOpen does not log a transposed layer's output padding, so it is taken as 0"
_HEADLESS = "skipped the end of a logged command whose start is missing"
_K_PER_GROUP = "a transposed layer's -k is read as for one group, as MIOpen logs it"
_K_IN_ALL = (
    "a transposed layer's -k is read as the total, as the driver takes it; MIOpen logs it for one "
    "group, so keep the [LogCmdConvolution] tag on lines from a log"
)


class Mention(NamedTuple):
    """One command, key or other thing.

    `fault` says why it gives no problem. A file is refused for that, unless it is `damaged`:
    written by a program and then cut or garbled, or one of a database's records.
    """

    problems: tuple[Convolution, ...] = ()
    calls: int = 1  # 0 for a key in a log's message.
    operation: str | None = None
    unread: UnreadForm | None = None
    fault: str | None = None
    damaged: bool = False
    guesses: tuple[str, ...] = ()
    unknown_flags: tuple[str, ...] = ()
    # What a file's other lines are compared with, to see whether this one is cut short.
    flags: tuple[str, ...] | None = None  # Of a command that no log's tag vouches for.
    key: str | None = None
    is_record: bool = False


def mentions_in(line: str) -> tuple[Mention, ...]:
    """Read one line, in which `\\r` stands where it was continued."""
    at = line.find(PROGRAM)
    if at > 0 and not _hints_at_convolution(before := line[:at]):
        # Without its timestamp, it is probably a line seen before.
        tag = "LogCmd" in before or _LOG_TAG.search(before[-_LONGEST_PREFIX:])
        line = f"LogCmd {line[at:]}" if tag else line[at:]
    elif at < 0 and not may_mention(line):
        return _unread(line)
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
    at = max((match.start() for match in _COMMAND.finditer(line, start)), default=-1)
    tag = _LOG_TAG.search(line, max(0, at - _LONGEST_PREFIX), at)
    return tag.start() if tag else at


def cut_short(why: str) -> Mention:
    """Stand for a command or key of which a part is missing."""
    return Mention(fault=f"cut short: {why}", damaged=True)


def _hints_at_convolution(text: str) -> bool:
    return "conv" in text or (("x" in text or "X" in text) and bool(_KEY_HINT.search(text)))


def _unread(line: str) -> tuple[Mention, ...]:
    form = unread_form(line)
    return (Mention(unread=form),) if form else ()


def _read(line: str) -> tuple[Mention, ...]:
    line = tidy(line).strip()
    if counted := _CALLS.search(line):
        found = filter(None, _parts(line[: counted.start()].rstrip()))
        rest = filter(None, _parts(line[counted.end() :]))
        return (*(one._replace(calls=int(counted[1])) for one in found), *rest)
    return tuple(filter(None, _parts(line))) or _unread(line)


_remembered = lru_cache(maxsize=2048)(_read)


def _parts(line: str) -> Iterator[Mention | None]:
    commands = list(_COMMAND.finditer(line))
    ends = [command.start() for command in commands] + [len(line)]
    if other := _OTHER.match(line):
        yield Mention(operation=other[1])
    yield from _keys(line[: ends[0]], starts_line=True)
    start = 0
    for command, end in zip(commands, ends[1:], strict=True):
        before = line[max(start, command.start() - _LONGEST_PREFIX) : command.start()]
        rest, start = line[command.end() : end], command.end()
        if command["variable"]:
            yield Mention(fault=variable_fault(command["variable"]))
        elif command["named"]:
            read = _remembered_command if len(rest) <= _LONGEST_REMEMBERED else _named_command
            yield read(command["named"], rest, bool(_LOG_TAG.search(before)))
        else:
            yield _bare_command(command[0], before, rest)
        yield from _keys(rest, starts_line=False)


def _named_command(name: str, rest: str, logged: bool) -> Mention | None:
    subcommand = name.lower()
    has_flags = _FIRST_FLAG.match(rest)
    is_start = any(one.startswith(subcommand) for one in SUBCOMMANDS)
    if is_start and _GLUED.match(rest):
        return _glued(name, rest)
    if subcommand in SUBCOMMANDS or (has_flags and subcommand.startswith("conv")):
        return _convolution(subcommand, rest, logged=logged)
    if has_flags or _OTHER.match(f"{name} -"):
        return Mention(operation=name)
    if is_start and (logged or not rest):
        return cut_short(f"{brief(name)} is not a whole sub-command")
    return None  # Prose, as in "MIOpenDriver fails".


_remembered_command = lru_cache(maxsize=2048)(_named_command)


def _bare_command(subcommand: str, before: str, rest: str) -> Mention | None:
    """Without the program's name, `conv` may be any word, as in `grep conv -n notes.txt`."""
    if not rest:
        certain = before in ("", "$ ", "> ")
    elif _GLUED.match(rest):
        return _glued(subcommand, rest) if _SIZE_FLAG.search(rest) else None
    elif subcommand != "conv" or not re.search("[A-Za-z]", before):
        certain = bool(_FIRST_FLAG.match(rest) or VARIABLE.match(rest.lstrip(' "')))
    else:
        certain = len(_SIZE_FLAG.findall(rest)) >= (1 if _PROMPT.search(before) else 2)
    return _convolution(subcommand, rest, logged="LogCmd" in before) if certain else None


def _glued(subcommand: str, rest: str) -> Mention:
    return Mention(fault=variable_fault(subcommand + rest.partition(" ")[0]))


def _convolution(subcommand: str, rest: str, *, logged: bool) -> Mention | None:
    if logged and (glued := _TWO_ENDS.match(rest)):
        whole = _convolution(subcommand, glued[1], logged=True)
        return whole and whole._replace(guesses=(*whole.guesses, _HEADLESS))
    arguments = read_arguments(rest)
    values, flags = arguments.values, arguments.flags
    if arguments.cut and (flags or logged or "-" in rest):  # Otherwise prose, with an ellipsis.
        return cut_short(str(arguments.fault))
    if arguments.cut:
        return None
    if arguments.has_variable:
        return Mention(fault=arguments.fault)
    is_finished = "forw" in flags or "time" in flags
    if logged and flags[:1] in ((), ("batchsize",)) and not is_finished:
        return cut_short("MIOpen ends a logged command with -F and -t, and this one has neither")
    if arguments.fault:
        return Mention(fault=arguments.fault, damaged=logged)
    if not (flags or arguments.unknown):
        if arguments.trailing or rest.startswith((":", "[", "/", "..", "\N{HORIZONTAL ELLIPSIS}")):
            return None  # Prose.
        if not rest.startswith(" ") and _SIZE_FLAG.search(rest.partition(". ")[0]):
            return Mention(fault=f"{brief(subcommand + rest)} is not a sub-command and its flags")
    if "help" in flags:
        return None
    k_per_group, guesses = _transposed(arguments, logged=logged)
    found = Mention(unknown_flags=arguments.unknown, flags=None if logged else flags)
    try:
        problems = driver_problems(subcommand, values, rest, k_per_group=k_per_group)
    except InvalidProblem as error:
        return found._replace(fault=str(error))
    return found._replace(problems=tuple(problems), guesses=guesses)


def _transposed(arguments: Arguments, *, logged: bool) -> tuple[bool, tuple[str, ...]]:
    """Say whether `-k` is for one group, and what has to be guessed."""
    values = arguments.values
    if values.get("mode", "").lower() != "trans":
        return False, ()
    # `cut` and `sed` take a log's tag away, and leave its order of flags.
    order = tuple(flag for flag in arguments.flags if flag in _LOGGED_ORDER)
    if not (logged or order == _LOGGED_ORDER):
        return False, ()
    strided = any(values.get(f"conv_stride_{axis}", "1") != "1" for axis in "dhw")
    padded = any(flag.startswith("trans_output_pad") for flag in values)
    guesses = [_NO_OUTPUT_PADDING] if logged and strided and not padded else []
    numbers = values.get("out_channels", ""), values.get("group_count", "")
    if logged or not all(re.fullmatch("[1-9][0-9]{0,9}", one) for one in numbers):
        return logged, tuple(guesses)
    channels, groups = map(int, numbers)
    if groups > 1:
        guesses.append(_K_PER_GROUP if channels % groups else _K_IN_ALL)
    return channels % groups != 0, tuple(guesses)


def _keys(text: str, *, starts_line: bool) -> Iterator[Mention]:
    if not _KEY_HINT.search(text):
        return
    for match in _TOKEN.finditer(text):
        token = match[0][:_LONGEST_KEY].rstrip("_-")
        if not token:
            continue
        key = without_strides(token)
        spelt_well = is_key(key)
        if spelt_well or _LIKE_A_KEY.match(key):
            is_record = text.startswith("=", match.end())
            try:
                yield Mention(
                    (parse_key(key),),
                    int(starts_line),
                    guesses=() if key == token else (_PACKED,),
                    key=token,
                    is_record=is_record,
                )
            except InvalidProblem as error:
                is_typo = starts_line and _WHOLE_KEY.search(key)
                damaged = is_record or not (spelt_well or is_typo)
                yield Mention(fault=str(error), damaged=damaged, key=token, is_record=is_record)
        starts_line = False
