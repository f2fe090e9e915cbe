"""Finding MIOpenDriver commands in a line, and telling them from prose that uses the same words.

A command is called logged if it follows the tag that MIOpen writes in its log. A logged command was
written by a program, so it is known to be complete in ways that a typed one is not. In this module,
`rest` is the text from the end of a sub-command to the next command or the end of the line.
"""

import re
from functools import lru_cache

from heurcache._runtime.text import brief, pattern
from heurcache.errors import InvalidProblem
from heurcache.families.conv.arguments import VARIABLE, Arguments, read_arguments, variable_fault
from heurcache.families.conv.driver import PROGRAM, SUBCOMMANDS, driver_problems
from heurcache.families.conv.mentions import Mention, cut_short

# Logs repeat themselves, so what a piece of text means is cached, unless it is longer than this.
MAX_CACHED_LENGTH = 2048

# The start of a command. Matching the first letter outside the alternatives lets `re` skip to it.
COMMAND = pattern(
    # The program's name, perhaps with an extension, closing quotes or a comma.
    rf"[Mmc](?:(?<!c)(?i:{PROGRAM[1:]})[\w.-]{{0,32}}[\"'`*]{{0,2}},? "
    # After it comes a sub-command, or a variable that stands for one.
    rf"(?:([\"']?)(?P<named>[A-Za-z]\w{{0,59}})\1|[\"']?(?P<variable>{VARIABLE.pattern}))"
    # Or a convolution's sub-command stands alone: not in a path, and not as the value of -m.
    r"|onv(?<=conv)(?<![\w./\\-]conv)(?<!-m conv)(?<!mode[ =]conv)(?:b?fp[0-9]+|int[0-9]+)?"
    # After that comes a flag, the end of the line, or a variable.
    rf"(?= ['\"]?-\S|$|(?:b?fp)? ?\"?(?:{VARIABLE.pattern})))"
)

# What MIOpen writes before a command, `MIOpen(HIP): Command [LogCmdConvolution]`, or a part of it.
LOG_TAG = pattern(r"LogCmd|MIOpen(?:\(\w+\)[ 0-9.]*:|[ 0-9.]*: Command)")
# The tag is looked for within this many characters before the command.
MAX_TAG_DISTANCE = 120

_OTHER_SUBCOMMANDS = (
    "activ|adam|adamw|addlayernorm|ampadam|argmax|bnorm|cat|CBAInfer|ctc|dropout|gemm|getitem|glu|"
    "groupnorm|kthvalue|layernorm|lrn|pool|prelu|reduce|reducecalculation|reduceextreme|rnn|"
    "rnn_seq|rope|softmax|sum|t5layernorm|tensorop"
)
# One of the driver's or PyTorch's operations that is not a convolution, at the start of a line.
# A bare `cat` or `sum` is more likely the shell's command.
OTHER_OPERATION = pattern(
    rf"(?:[$>] )?(?!cat |sum )((?:{_OTHER_SUBCOMMANDS})(?:b?fp[0-9]+|int8)?(?= +-)"
    r"|aten::(?!\w{0,20}conv(?!ert))\w{1,60})"
)

# A variable that completes a sub-command, as in `conv$TYPE` or `convfp${BITS}`.
_VARIABLE_SUFFIX = pattern(rf"(?:b?fp)?[\"']?(?:{VARIABLE.pattern})")
# A logged command that has lost its start looks like more flags for the command above it. This
# matches a command with two ends, and captures up to the first.
_TWO_ENDS = pattern(r"((?>.*? -F [0-9] -t 1(?: -[MS] [0-9]+)*)) .*-t 1")
_FIRST_FLAG = pattern(r""",? ['"]?--?[A-Za-z!@$#^%_]""")
_SIZE_FLAG = pattern(r" (?:-[nckHWyxF]|--(?:batchsize|forw|(?:in|out|fil)_\w+)) [0-9$%{]")
_ENDS_IN_PROMPT = pattern(r"[$#>%:\]][^A-Za-z]*$")
# After a sub-command, these show that it is being talked about and not run.
_PROSE_MARKS = (":", "[", "/", "..", "\N{HORIZONTAL ELLIPSIS}")

# The order in which MIOpen logs a convolution's flags.
_LOGGED_ORDER = (
    *("batchsize", "in_channels", "in_h", "in_w", "out_channels", "fil_h", "fil_w", "pad_h"),
    *("pad_w", "conv_stride_h", "conv_stride_w", "dilation_h", "dilation_w", "mode"),
    *("group_count", "forw"),
)

_NO_OUTPUT_PADDING = "MIOpen does not log a transposed layer's output padding, so it is taken as 0"
_START_IS_MISSING = "skipped the end of a logged command whose start is missing"
_K_IS_PER_GROUP = "a transposed layer's -k is read as for one group, as MIOpen logs it"
_K_IS_TOTAL = (
    "a transposed layer's -k is read as the total, as the driver takes it; MIOpen logs it for one "
    "group, so keep the [LogCmdConvolution] tag on lines from a log"
)


def read_command(command: re.Match[str], before: str, rest: str) -> Mention | None:
    """Read a match of `COMMAND`, given the text around it. Return `None` if it is only prose."""
    if command["variable"]:
        return Mention(fault=variable_fault(command["variable"]))
    if command["named"]:
        read = _cached_named_command if len(rest) <= MAX_CACHED_LENGTH else _named_command
        return read(command["named"], rest, bool(LOG_TAG.search(before)))
    return _bare_command(command[0], before, rest)


def last_command_start(line: str, start: int) -> int:
    """Return where the last command in a tidy line begins, with its tag if it has one.

    The result is -1 if there is no command from `start` on.
    """
    position = max((match.start() for match in COMMAND.finditer(line, start)), default=-1)
    tag = LOG_TAG.search(line, max(0, position - MAX_TAG_DISTANCE), position)
    return tag.start() if tag else position


def _named_command(word: str, rest: str, is_logged: bool) -> Mention | None:
    """Read a command that starts with the program's name, given the word after that name."""
    subcommand = word.lower()
    has_flags = _FIRST_FLAG.match(rest)
    begins_a_subcommand = any(name.startswith(subcommand) for name in SUBCOMMANDS)
    if begins_a_subcommand and _VARIABLE_SUFFIX.match(rest):
        return _variable_in_subcommand(word, rest)
    if subcommand in SUBCOMMANDS or (has_flags and subcommand.startswith("conv")):
        return _convolution(subcommand, rest, is_logged=is_logged)
    if has_flags or OTHER_OPERATION.match(f"{word} -"):
        return Mention(operation=word)
    if begins_a_subcommand and (is_logged or not rest):
        return cut_short(f"{brief(word)} is not a whole sub-command")
    return None  # It is prose, as in "MIOpenDriver fails".


_cached_named_command = lru_cache(maxsize=2048)(_named_command)


def _bare_command(subcommand: str, before: str, rest: str) -> Mention | None:
    """Read a command that lacks the program's name.

    This takes more evidence, because `conv` may be any word, as in `grep conv -n notes.txt`.
    """
    if not rest:
        is_command = before in ("", "$ ", "> ")
    elif _VARIABLE_SUFFIX.match(rest):
        return _variable_in_subcommand(subcommand, rest) if _SIZE_FLAG.search(rest) else None
    elif subcommand != "conv" or not re.search("[A-Za-z]", before):
        is_command = bool(_FIRST_FLAG.match(rest) or VARIABLE.match(rest.lstrip(' "')))
    else:
        min_size_flags = 1 if _ENDS_IN_PROMPT.search(before) else 2
        is_command = len(_SIZE_FLAG.findall(rest)) >= min_size_flags
    return _convolution(subcommand, rest, is_logged="LogCmd" in before) if is_command else None


def _variable_in_subcommand(subcommand: str, rest: str) -> Mention:
    return Mention(fault=variable_fault(subcommand + rest.partition(" ")[0]))


def _convolution(subcommand: str, rest: str, *, is_logged: bool) -> Mention | None:
    """Read the flags of a convolution's sub-command."""
    if is_logged and (two_ends := _TWO_ENDS.match(rest)):
        first = _convolution(subcommand, two_ends[1], is_logged=True)
        return first and first._replace(assumptions=(*first.assumptions, _START_IS_MISSING))

    arguments = read_arguments(rest)
    flags = arguments.flags
    if arguments.is_cut_short:
        if flags or is_logged or "-" in rest:
            return cut_short(str(arguments.fault))
        return None  # It is prose with an ellipsis.
    if arguments.has_variable:
        return Mention(fault=arguments.fault)
    starts_as_logged = not flags or flags[0] == "batchsize"
    ends_as_logged = "forw" in flags or "time" in flags
    if is_logged and starts_as_logged and not ends_as_logged:
        return cut_short("MIOpen ends a logged command with -F and -t, and this one has neither")
    if arguments.fault:
        return Mention(fault=arguments.fault, is_damaged=is_logged)
    if not (flags or arguments.unknown_flags):
        if arguments.has_trailing_words or rest.startswith(_PROSE_MARKS):
            return None
        first_sentence = rest.partition(". ")[0]
        if not rest.startswith(" ") and _SIZE_FLAG.search(first_sentence):
            return Mention(fault=f"{brief(subcommand + rest)} is not a sub-command and its flags")
    if "help" in flags:
        return None

    k_is_per_group, assumptions = _interpret_transposed(arguments, is_logged=is_logged)
    mention = Mention(unknown_flags=arguments.unknown_flags, flags=None if is_logged else flags)
    try:
        problems = driver_problems(subcommand, arguments.values, rest, k_per_group=k_is_per_group)
    except InvalidProblem as error:
        return mention._replace(fault=str(error))
    return mention._replace(problems=tuple(problems), assumptions=assumptions)


def _interpret_transposed(arguments: Arguments, *, is_logged: bool) -> tuple[bool, tuple[str, ...]]:
    """Say whether `-k` counts one group's channels, and list what had to be assumed.

    For a transposed layer, MIOpen logs `-k` for one group, but the driver takes the total.
    """
    values = arguments.values
    if values.get("mode", "").lower() != "trans":
        return False, ()
    if is_logged:
        is_strided = any(values.get(f"conv_stride_{axis}", "1") != "1" for axis in "dhw")
        has_output_padding = any(flag.startswith("trans_output_pad") for flag in values)
        return True, (_NO_OUTPUT_PADDING,) if is_strided and not has_output_padding else ()

    # `cut` or `sed` may have removed the tag from a log's line. The order of flags then remains.
    order = tuple(flag for flag in arguments.flags if flag in _LOGGED_ORDER)
    numbers = values.get("out_channels", ""), values.get("group_count", "")
    if order != _LOGGED_ORDER or not all(re.fullmatch("[1-9][0-9]{0,9}", n) for n in numbers):
        return False, ()
    channels, groups = map(int, numbers)
    if groups == 1:
        return False, ()
    if channels % groups:  # Then it cannot be the total.
        return True, (_K_IS_PER_GROUP,)
    return False, (_K_IS_TOTAL,)
