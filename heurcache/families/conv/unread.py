"""Ways of writing a convolution that we recognise but cannot read, with advice for each."""

import re
from typing import NamedTuple

from heurcache._runtime.text import pattern

_ADVISE_LOGGING = "run the program with MIOPEN_ENABLE_LOGGING_CMD=1, which logs a command a call"
_ADVISE_REWRITING = "give the same sizes as a MIOpenDriver command"


class UnreadForm(NamedTuple):
    """One way of writing a convolution that we cannot read."""

    name: str
    # A line is searched for `regex` only if it holds one of these strings, which is much faster.
    hints: tuple[str, ...]
    regex: re.Pattern[str]
    # Tells the user what to do instead.
    advice: str


# The C++ name of one of Composable Kernel's convolution kernels, plain or mangled.
LONG_KERNEL_NAME = pattern(r"ck(?:_tile)?::.{0,200}?(?:_conv|Conv)|_ZN[0-9]ck.{0,200}?[_d][Cc]onv")

_FORMS = (
    UnreadForm(
        "ckProfiler lines",
        ("ckProfiler", "example_"),
        pattern(r"ckProfiler(?:\.exe)?[\"']?\s+\w+\s+[0-9$-]|example_\w{0,40}conv\w*\s+[0-9-]"),
        _ADVISE_REWRITING,
    ),
    UnreadForm(
        "test-program lines",
        ("test_", "cmode"),
        pattern(
            r"test_\w{0,40}conv[\w.]{0,40}\s+--(?!gtest)\w|--cmode\s|gtest_filter=\S{0,200}Conv"
        ),
        _ADVISE_LOGGING,
    ),
    UnreadForm(
        "API-call logs",
        ("miopen", "convDesc"),
        pattern(r"miopen\w{0,20}Conv\w{0,60}[({]|\bconvDesc = "),
        _ADVISE_LOGGING,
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
        f"they hold no problem's sizes, so {_ADVISE_LOGGING}",
    ),
    UnreadForm(
        "cuDNN, oneDNN or CUTLASS lines",
        ("cudnn", "_verbose,", "cutlass_profiler"),
        pattern(r"cudnnConvolution\w{0,60}\(|_verbose,.{0,80},convolution,|--operation=(?i:conv)"),
        _ADVISE_REWRITING,
    ),
    UnreadForm(
        "commands or invoker keys that are cut short, or from an old MIOpen",
        ("-m ", "LogCmd", "xN"),
        pattern(
            r"-m (?:conv|trans) -g [0-9]+ -F|LogCmd(?:\w*Convolution\])? ?[\w./]{0,24}\s*$"
            r"|(?<!\w)(?:[0-9]+x){9,12}N[CDH]"
        ),
        f"give whole lines, or {_ADVISE_LOGGING}",
    ),
)


def unread_form(line: str) -> UnreadForm | None:
    """Return the form of a line in which no convolution could be read, if it has a known one."""
    # Most lines of a log hold none of these strings, and are dismissed here.
    if not ("onv" in line or "ckP" in line or "xN" in line or "Cmd" in line or " trans " in line):
        return None
    for form in _FORMS:
        for hint in form.hints:
            if hint in line:
                if form.regex.search(line):
                    return form
                break
    return None
