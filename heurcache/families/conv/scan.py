"""Going through text of any length for its convolutions, in bounded memory."""

import io
import logging
import os
import re
from collections import Counter
from typing import TextIO

from heurcache._runtime.files import StrPath, label, open_text
from heurcache._runtime.text import brief, counted, pattern
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.conv.arguments import LONG_NAMES
from heurcache.families.conv.convolution import Convolution
from heurcache.families.conv.keys import parse_key
from heurcache.families.conv.mentions import (
    Mention,
    cut_short,
    last_command,
    may_mention,
    mentions_in,
    tidy,
)
from heurcache.families.conv.unread import UnreadForm, unread_form

_log = logging.getLogger(__name__)

_BLOCK = 2**17
# A longer line is read in pieces, which never split a command that is shorter than this.
LONGEST_COMMAND = 2**14
# Whether a line goes on shows within this many characters of the next, and a key is shorter too.
_LOOKAHEAD = 512
_MOST_NAMES = 32
# People leave defaults out, so a command with this many flags was written by a program.
_FLAGS_OF_A_PROGRAM = 15

# A shell's, PowerShell's and cmd's mark of a continued line.
_CONTINUED = {
    "\\": pattern(r"\\[ \t]*\n"),
    "`": pattern(r"`(?<=[ \t]`)[ \t]*\n"),
    "^": pattern(r"\^(?<=[ \t]\^)[ \t]*\n"),
}
# Mail and PowerShell wrap long lines without a mark: the next starts with a flag or its value.
_FLAGS = "|".join(map(re.escape, LONG_NAMES))
_WRAPPED = pattern(
    rf"\n(?=[ \t>]{{0,80}}(?:(?:[0-9]{{1,12}}|N[A-Z]{{3,4}}|default|trans) )?"
    rf"[-\u2013\u2014]-?(?:{_FLAGS})\s|(?<= -[A-Za-z]\n)[0-9]+\s|(?:(?<= -m\n)|(?<=-mode\n))conv\s)"
)


class Scan:
    """The distinct problems in some text, in order of first sight, and what else it held.

    `problems` counts calls: commands, and keys that start a line. MIOpen names a key in any number
    of messages about one call, so a problem that is only named there counts once.
    """

    def __init__(self, name: str | None) -> None:
        """`name` is the file's. Pasted text has none, and damage in it is an error."""
        self.problems: Counter[Convolution] = Counter()
        self.operations: Counter[str] = Counter()
        self.lines = 0
        self.first_line = ""
        self._name = name
        self._damaged = 0
        self._first_damage = ""
        self._warned: set[str] = set()
        self._unread: Counter[UnreadForm] = Counter()
        self._guesses: Counter[str] = Counter()
        self._outlines: set[tuple[str, ...]] = set()
        self._previous: tuple[str, ...] = ()  # The flags before the latest -F.
        self._in_database = False
        self._unended: str | None = None  # The last line, if no line break follows it.

    def read(self, stream: TextIO) -> None:
        """Read to the end. `stream` must translate line ends. Raises `InvalidProblem`."""
        text = ""
        while block := stream.read(_BLOCK):
            # NULs are what is left of UTF-16 that has no byte-order mark.
            text = _join_continued(text + block.replace("\0", ""))
            self.first_line = self.first_line or text.lstrip()[:_LOOKAHEAD].partition("\n")[0]
            end = text.rfind("\n", 0, -_LOOKAHEAD)
            if end >= 0:
                self._read_lines(text[:end])
                text = text[end + 1 :]
            elif len(text) > 2 * LONGEST_COMMAND:
                text = self._read_piece(text[:-_LOOKAHEAD]) + text[-_LOOKAHEAD:]
        if text:
            self._read_end(text)
        self.problems.update([problem for problem, calls in self.problems.items() if not calls])
        if self._damaged and not self.problems:
            raise InvalidProblem(self._first_damage)
        if self._damaged:
            _log.warning(
                f"skipped {self._damaged} unusable keys or commands, first at {self._first_damage}"
            )
        source = "" if self._name is None else f"{self._name}: "
        for guess, count in self._guesses.items():
            _log.warning(f"{source}{guess} ({counted(count, 'line')})")
        for remark in self.unread() if self.problems else ():
            _log.warning(source + remark)

    def unread(self) -> list[str]:
        """Name and count each form of convolution that was not read, with what to do instead."""
        return [
            f"did not read {form.name} ({counted(count, 'line')}): {form.instead}"
            for form, count in self._unread.items()
        ]

    def other_operations(self) -> str:
        """List the operations that are no convolution, as in `bnorm (3), pool (1)`."""
        return ", ".join(f"{name} ({count:,})" for name, count in self.operations.most_common())

    def _read_end(self, text: str) -> None:
        self._unended = text.rpartition("\n")[2]
        text = _join_continued(text.removesuffix("\n") + "\n").removesuffix("\n")
        self._read_lines(re.sub(r"\r$", " ...", text))  # The line that was to follow is missing.
        # Too little of a key to be known for one anywhere else.
        is_stub = re.fullmatch("[0-9]+[-x][0-9x-]*", self._unended) and self._name is not None
        if is_stub and self.problems and not mentions_in(self._unended):
            self.lines -= 1
            self._add(cut_short(brief(self._unended)), 1, [""], "")
            self.lines += 1

    def _read_lines(self, text: str) -> None:
        lines = text.split("\n")
        for line, count in Counter(lines).items():
            for found in mentions_in(line):
                self._add(found, count, lines, line)
        self.lines += len(lines) + (text.count("\r") if "\r" in text else 0)

    def _read_piece(self, piece: str) -> str:
        """Read the start of a line that is too long to hold. Return what must be read again."""
        continued = piece.count("\r")
        end = len(piece) - _LOOKAHEAD
        if may_mention(piece):
            piece = tidy(piece)
            end = last_command(piece, len(piece) - LONGEST_COMMAND)
            if end < 0:
                end = max(0, len(piece) - _LOOKAHEAD)
                word = re.search(r"[\w-]{0,400}$", piece[max(0, end - 400) : end])
                end -= len(word[0]) if word else 0
            self._read_lines(piece[:end])
            self.lines -= 1
        elif form := unread_form(piece[:end]):
            self._unread[form] += 1
        self.lines += continued
        return "... " + piece[end:].replace("\r", " ")

    def _add(self, found: Mention, count: int, lines: list[str], line: str) -> None:
        if self._name is not None:
            found = self._in_context(found, line)
        if found.fault and not (found.damaged and self._name is not None):
            raise InvalidProblem(self._place(lines, line) + found.fault)
        if found.fault:
            self._first_damage = self._first_damage or self._place(lines, line) + found.fault
            self._damaged += count
            return
        for problem in found.problems:
            self.problems[problem] += found.calls * count
        if name := found.operation:
            listed = name in self.operations or len(self.operations) < _MOST_NAMES
            self.operations[name if listed else "others"] += count
        if found.unread:
            self._unread[found.unread] += count
        for guess in found.guesses:
            self._guesses[guess] += count
        for flag in found.unknown_flags:
            if flag not in self._warned and len(self._warned) < _MOST_NAMES:
                self._warned.add(flag)
                _log.warning(f"{self._place(lines, line)}ignored the unknown flag {brief(flag)}")

    def _in_context(self, found: Mention, line: str) -> Mention:
        """What is cut short may still be well spelt. The lines before it give it away."""
        if (flags := found.flags) is not None:
            if "forw" in flags:
                if len(flags) >= _FLAGS_OF_A_PROGRAM and len(self._outlines) < _MOST_NAMES:
                    self._outlines.add(flags)
                self._previous = flags[: flags.index("forw")]
            elif any(flags == one[: len(flags)] for one in self._outlines) or (
                # A list that someone typed has less to go by, so only its very end is in doubt.
                line == self._unended and flags == self._previous[:-1][: len(flags)] != ()
            ):
                return cut_short("it stops before -F, unlike those above; if it is whole, add -F 0")
        elif found.key:
            if line == self._unended and line.rstrip("_").endswith(found.key):
                if self._in_database:
                    return cut_short("the last record has no '='")
                if found.fault and re.search("_g[0-9]+$", line):
                    return cut_short(found.fault)
            self._in_database = found.is_record
        return found

    def _place(self, lines: list[str], line: str) -> str:
        before = lines[: lines.index(line)]
        number = self.lines + len(before) + sum(one.count("\r") for one in before) + 1
        if self._name is not None:
            return f"{self._name}, line {number}: "
        return f"line {number}: " if self.lines or len(lines) > 1 else ""


def _join_continued(text: str) -> str:
    """Put `\\r`, which the text cannot otherwise hold, for each line break within a command."""
    for mark, regex in _CONTINUED.items():
        if mark in text:
            text = regex.sub("\r", text)
    return _WRAPPED.sub(" \r", text)


EXPECTED = "Expected a find-db key, a perf-db key or a MIOpenDriver conv command."


def scan_pasted(text: str) -> list[Convolution]:
    """Read every distinct problem that `text` means, in order. It must mean at least one."""
    if not isinstance(text, str):
        raise InvalidProblem(f"a problem to parse must be text, not {brief(text)}")
    if re.fullmatch(r"[0-9]+[-x][\w-]*[0-9FBW]", text, re.ASCII) and "_s" not in text.lower():
        return [parse_key(text)]
    scan = Scan(None)
    scan.read(io.StringIO(text, newline=None))
    if scan.problems:
        return list(scan.problems)
    if unread := scan.unread():
        raise InvalidProblem("; ".join(unread))
    if scan.operations:
        raise InvalidProblem(f"no convolution, only other operations: {scan.other_operations()}")
    raise InvalidProblem(f"no convolution in {brief(text)}. {EXPECTED}")


_CONTAINERS = {"SQLite format 3": "a SQLite database", "PK\3\4": "a zip file", "%PDF": "a PDF"}


def scan_file(path: StrPath) -> Scan:
    """Read a file of any size (`-` is standard input). Raises only `InvalidProblem`."""
    if not isinstance(path, (str, os.PathLike)) or "\0" in str(path):
        raise InvalidProblem(f"{brief(path)} is not a file's path")
    scan = Scan(label(path))
    try:
        with open_text(path) as stream:
            scan.read(stream)
    except InvalidProblem:
        raise
    except (InvalidInput, UnicodeError) as error:
        raise InvalidProblem(str(error)) from error
    if not scan.problems:
        raise InvalidProblem(f"{label(path)}: no convolution in it; {_instead(scan)}")
    return scan


def _instead(scan: Scan) -> str:
    if unread := scan.unread():
        return "; ".join(unread)
    if scan.operations:
        return f"it has only other operations: {scan.other_operations()}"
    if not scan.first_line:
        return "it is empty"
    for magic, kind in _CONTAINERS.items():
        if scan.first_line.startswith(magic):
            return f"it is {kind}, not text"
    return (
        f"it has {counted(scan.lines, 'unrelated line')}, from "
        f"{brief(scan.first_line)}. {EXPECTED} MIOPEN_ENABLE_LOGGING_CMD=1 makes MIOpen log those."
    )
