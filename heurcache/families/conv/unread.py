"""Ways of writing a convolution that are recognised but not read, and what to do instead."""

import re
from typing import NamedTuple

from heurcache._runtime.text import pattern

_LOG_COMMANDS = "run the program with MIOPEN_ENABLE_LOGGING_CMD=1, which logs a command a call"
_REWRITE = "give the same sizes as a MIOpenDriver command"


class UnreadForm(NamedTuple):
    """A line is searched for `regex` only if it holds one of `hints`, which is far quicker."""

    name: str
    hints: tuple[str, ...]
    regex: re.Pattern[str]
    instead: str


LONG_KERNEL_NAME = pattern(r"ck(?:_tile)?::.{0,200}?(?:_conv|Conv)|_ZN[0-9]ck.{0,200}?[_d][Cc]onv")

_FORMS = (
    UnreadForm(
        "ckProfiler lines",
        ("ckProfiler", "example_"),
        pattern(r"ckProfiler(?:\.exe)?[\"']?\s+\w+\s+[0-9$-]|example_\w{0,40}conv\w*\s+[0-9-]"),
        _REWRITE,
    ),
    UnreadForm(
        "test-program lines",
        ("test_", "cmode"),
        pattern(
            r"test_\w{0,40}conv[\w.]{0,40}\s+--(?!gtest)\w|--cmode\s|gtest_filter=\S{0,200}Conv"
        ),
        _LOG_COMMANDS,
    ),
    UnreadForm(
        "API-call logs",
        ("miopen", "convDesc"),
        pattern(r"miopen\w{0,20}Conv\w{0,60}[({]|\bconvDesc = "),
        _LOG_COMMANDS,
    ),
    UnreadForm(
        "PyTorch source or operators",
        ("d(", "d (", "aten"),
        pattern(r"[Cc]onv(?:Transpose|_transpose)?[123]d ?\(|aten(?:::|\.)\w{0,20}conv(?!ert)"),
        "use heurcache.workload.Workload.from_module, or a profiler trace with shapes",
    ),
    UnreadForm(
        "CK kernel names",
        ("ck::", "ck_tile::", "_ZN", "kernel_", "Device"),
        pattern(rf"{LONG_KERNEL_NAME.pattern}|kernel_grouped_conv|Device\w{{0,20}}Conv\w{{0,80}}<"),
        f"they hold no problem's sizes, so {_LOG_COMMANDS}",
    ),
    UnreadForm(
        "cuDNN, oneDNN or CUTLASS lines",
        ("cudnn", "_verbose,", "cutlass_profiler"),
        pattern(r"cudnnConvolution\w{0,60}\(|_verbose,.{0,80},convolution,|--operation=(?i:conv)"),
        _REWRITE,
    ),
    UnreadForm(
        "commands or invoker keys that are cut short, or from an old MIOpen",
        ("-m ", "LogCmd", "xN"),
        pattern(
            r"-m (?:conv|trans) -g [0-9]+ -F|LogCmd(?:\w*Convolution\])? ?[\w./]{0,24}\s*$"
            r"|(?<!\w)(?:[0-9]+x){9,12}N[CDH]"
        ),
        f"give whole lines, or {_LOG_COMMANDS}",
    ),
)


def unread_form(line: str) -> UnreadForm | None:
    """Return the form of a line in which no convolution could be read, if it has a known one."""
    if not ("onv" in line or "ckP" in line or "xN" in line or "Cmd" in line or " trans " in line):
        return None  # As most of a log's lines do.
    for form in _FORMS:
        for hint in form.hints:
            if hint in line:
                if form.regex.search(line):
                    return form
                break
    return None
