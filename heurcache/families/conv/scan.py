"""Scanning text of any length for the convolutions that it mentions, in bounded memory."""

import io
import logging
import os
import re
from collections import Counter
from typing import TextIO

from heurcache._runtime.files import StrPath, is_pipe, label, open_text
from heurcache._runtime.pipes import endless
from heurcache._runtime.text import brief, counted, pattern
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.conv.commands import last_command_start
from heurcache.families.conv.convolution import Convolution
from heurcache.families.conv.keys import parse_key
from heurcache.families.conv.lines import MAX_KEY_LENGTH, may_mention, mentions_in
from heurcache.families.conv.mentions import Mention, cut_short
from heurcache.families.conv.tidying import join_continued_lines, tidy
from heurcache.families.conv.truncation import TruncationDetector
from heurcache.families.conv.unread import UnreadForm, unread_form

_log = logging.getLogger(__name__)

_BLOCK_LENGTH = 2**17
# A very long line is read in pieces, which never split a command that is shorter than this.
MAX_COMMAND_LENGTH = 2**14
# This many characters at the end of a block are held back until the next block has been read. They
# are enough to show whether the line above them goes on, and to hold any key.
_LOOKAHEAD = 512
# The most operations, and the most unknown flags, that are reported by name.
_MAX_NAMES = 32
# A pipe is taken to be endless if it gets past one of these limits before its first convolution.
MAX_PIPED_LINES = 2_000_000
MAX_PIPED_CHARACTERS = 2**28
MAX_PIPED_UNDECODABLE = 2**20

# A `#` starts no comment if it numbers the line, as in a list or in the log of a Docker build.
_TAGGED_LINE = pattern(r"\s*#[0-9]+[\s:.)]")

_HASH_IS_PROMPT = "every convolution follows a #, so that was taken for root's prompt"

_EXPECTED = "Expected a find-db key, a perf-db key or a MIOpenDriver conv command."
# Files that people may mistake for a log, by how they start.
_BINARY_FORMATS = {"SQLite format 3": "a SQLite database", "PK\3\4": "a zip file", "%PDF": "a PDF"}


class Scan:
    """The distinct problems in some text, in order of first appearance, and what else it held.

    `problems` counts calls, which are commands and keys that start a line. MIOpen names a key in
    any number of messages about one call, so a problem that only appears in messages counts once.
    """

    def __init__(self, file_name: str | None) -> None:
        """Damaged commands and keys are skipped in a file, but are an error in pasted text."""
        self.problems: Counter[Convolution] = Counter()
        self.operations: Counter[str] = Counter()
        self.line_count = 0
        self.first_line = ""
        self._file_name = file_name
        self._damaged_count = 0
        self._first_damage = ""
        self._unknown_flags: set[str] = set()
        self._unread: Counter[UnreadForm] = Counter()
        self._assumptions: Counter[str] = Counter()
        self._truncation = TruncationDetector()
        # The problems in a file's comments, which count only if the file has no others.
        self._commented_out: Counter[Convolution] = Counter()
        self._commented_line_count = 0
        self._unterminated_line: str | None = None  # The text after the last line break.

    def read(self, stream: TextIO, *, may_be_endless: bool = False) -> None:
        """Read to the end of a stream that translates line ends. Raises `InvalidProblem`.

        A stream that may be endless must come to its first convolution within the limits for a
        pipe, or `OSError` is raised.
        """
        text = ""
        characters = undecodable = 0
        while block := stream.read(_BLOCK_LENGTH):
            if may_be_endless and not self.problems:
                _check_pipe_limits(self.line_count, characters, undecodable)
                characters += len(block)
                undecodable += block.count("\N{REPLACEMENT CHARACTER}")
            # UTF-16 that has no byte-order mark is decoded with a NUL beside each character.
            text = join_continued_lines(text + block.replace("\0", ""))
            self.first_line = self.first_line or text.lstrip()[:_LOOKAHEAD].partition("\n")[0]
            last_break = text.rfind("\n", 0, -_LOOKAHEAD)
            if last_break >= 0:
                self._read_lines(text[:last_break])
                text = text[last_break + 1 :]
            elif len(text) > 2 * MAX_COMMAND_LENGTH:
                text = self._read_start_of_long_line(text[:-_LOOKAHEAD]) + text[-_LOOKAHEAD:]
        if text:
            self._read_last_lines(text)
        if self._commented_out and not self.problems:
            self._assumptions[_HASH_IS_PROMPT] = self._commented_line_count
            self.problems, self._commented_line_count = self._commented_out, 0
        for problem, calls in self.problems.items():
            if calls == 0:
                self.problems[problem] = 1
        if self._damaged_count and not self.problems:
            raise InvalidProblem(self._first_damage)
        self._log_warnings()

    def unread(self) -> list[str]:
        """Name and count each form of convolution that was not read, with what to do instead."""
        return [
            f"did not read {form.name} ({counted(count, 'line')}): {form.advice}"
            for form, count in self._unread.items()
        ]

    def other_operations(self) -> str:
        """List the operations that are not convolutions, as in `bnorm (3), pool (1)`."""
        return ", ".join(f"{name} ({count:,})" for name, count in self.operations.most_common())

    def _log_warnings(self) -> None:
        if self._damaged_count:
            _log.warning(
                f"skipped {self._damaged_count} unusable keys or commands, "
                f"first at {self._first_damage}"
            )
        source = "" if self._file_name is None else f"{self._file_name}: "
        if self._commented_line_count:
            skipped = counted(self._commented_line_count, "line")
            _log.warning(f"{source}skipped the convolutions in {skipped} commented out with #")
        for assumption, count in self._assumptions.items():
            _log.warning(f"{source}{assumption} ({counted(count, 'line')})")
        # If no problem was found, the caller puts these remarks in its error instead.
        if self.problems:
            for remark in self.unread():
                _log.warning(source + remark)

    def _read_last_lines(self, text: str) -> None:
        last_line = self._unterminated_line = text.rpartition("\n")[2]
        text = join_continued_lines(text.removesuffix("\n") + "\n").removesuffix("\n")
        # If the last line is marked as continued, then the rest of its command is missing.
        self._read_lines(re.sub(r"\r$", " ...", text))
        # At the end of a file of problems, these few characters must be the start of a key. They
        # would be too little to go by anywhere else.
        is_stub_of_key = re.fullmatch("[0-9]+[-x][0-9x-]*", last_line) and self.problems
        if is_stub_of_key and self._file_name is not None and not mentions_in(last_line):
            self.line_count -= 1  # The line was counted already.
            self._add(cut_short(brief(last_line)), 1, [""], "")
            self.line_count += 1

    def _read_lines(self, text: str) -> None:
        lines = text.split("\n")
        # A log repeats its lines, so each distinct line is read once.
        for line, repeats in Counter(lines).items():
            for mention in mentions_in(line):
                self._add(mention, repeats, lines, line)
        self.line_count += len(lines)
        if "\r" in text:  # Searching is faster than counting.
            self.line_count += text.count("\r")

    def _read_start_of_long_line(self, piece: str) -> str:
        """Read a piece of a line that is too long to hold. Return the part that is left unread."""
        continued_lines = piece.count("\r")
        end = len(piece) - _LOOKAHEAD
        if may_mention(piece):
            piece = tidy(piece)
            end = _safe_cut(piece)
            self._read_lines(piece[:end])
            self.line_count -= 1  # The line has not ended yet.
        elif form := unread_form(piece[:end]):
            self._unread[form] += 1
        self.line_count += continued_lines
        # The dots keep what follows from being taken for the start of a line.
        return "... " + piece[end:].replace("\r", " ")

    def _add(self, mention: Mention, repeats: int, lines: list[str], line: str) -> None:
        """Record a mention in `line`, which occurs `repeats` times among `lines`."""
        is_file = self._file_name is not None
        if is_file:
            ends_abruptly = line == self._unterminated_line
            mention = self._truncation.check(mention, line, ends_abruptly=ends_abruptly)
        is_comment = is_file and line.lstrip().startswith("#") and not _TAGGED_LINE.match(line)
        if mention.fault:
            if not (is_file and (mention.is_damaged or is_comment)):
                raise InvalidProblem(self._location(lines, line) + mention.fault)
            self._first_damage = self._first_damage or self._location(lines, line) + mention.fault
            self._damaged_count += repeats
            return
        counts = self._commented_out if is_comment else self.problems
        for problem in mention.problems:
            counts[problem] += mention.calls * repeats
        if is_comment and mention.problems:
            self._commented_line_count += repeats
        if name := mention.operation:
            is_listed = name in self.operations or len(self.operations) < _MAX_NAMES
            self.operations[name if is_listed else "others"] += repeats
        if mention.unread:
            self._unread[mention.unread] += repeats
        for assumption in mention.assumptions:
            self._assumptions[assumption] += repeats
        for flag in mention.unknown_flags:
            if flag not in self._unknown_flags and len(self._unknown_flags) < _MAX_NAMES:
                self._unknown_flags.add(flag)
                _log.warning(f"{self._location(lines, line)}ignored the unknown flag {brief(flag)}")

    def _location(self, lines: list[str], line: str) -> str:
        """Return the start of a message about `line`, which is among the `lines` being read."""
        above = lines[: lines.index(line)]
        number = self.line_count + len(above) + sum(text.count("\r") for text in above) + 1
        if self._file_name is not None:
            return f"{self._file_name}, line {number}: "
        return f"line {number}: " if self.line_count or len(lines) > 1 else ""


def _check_pipe_limits(lines: int, characters: int, undecodable: int) -> None:
    if undecodable > MAX_PIPED_UNDECODABLE:
        raise OSError("it holds binary data, not text. Only a log can be read from a pipe.")
    if lines > MAX_PIPED_LINES or characters > MAX_PIPED_CHARACTERS:
        raise endless(f"there is no convolution in its first {counted(lines, 'line')}")


def _safe_cut(piece: str) -> int:
    """Return a position near the end of a tidy piece of text that splits no command or key."""
    command_start = last_command_start(piece, len(piece) - MAX_COMMAND_LENGTH)
    if command_start >= 0:
        return command_start
    end = max(0, len(piece) - _LOOKAHEAD)
    tail = piece[max(0, end - MAX_KEY_LENGTH) : end]
    split_word = re.search(rf"[\w-]{{0,{MAX_KEY_LENGTH}}}$", tail)
    return end - len(split_word[0]) if split_word else end


def scan_pasted(text: str) -> list[Convolution]:
    """Read every distinct problem in `text`, in order. Raises `InvalidProblem` if there is none."""
    if not isinstance(text, str):
        raise InvalidProblem(f"a problem to parse must be text, not {brief(text)}")
    # Most often the text is just one key without tensor strides, which needs no scan.
    if re.fullmatch(r"[0-9]+[-x][\w-]*[0-9FBW]", text, re.ASCII) and "_s" not in text.lower():
        return [parse_key(text)]
    scan = Scan(file_name=None)
    scan.read(io.StringIO(text, newline=None))
    if scan.problems:
        return list(scan.problems)
    if unread := scan.unread():
        raise InvalidProblem("; ".join(unread))
    if scan.operations:
        raise InvalidProblem(f"no convolution, only other operations: {scan.other_operations()}")
    raise InvalidProblem(f"no convolution in {brief(text)}. {_EXPECTED}")


def scan_file(path: StrPath) -> Scan:
    """Read a file of any size (`-` is standard input). Raises only `InvalidProblem`."""
    if not isinstance(path, (str, os.PathLike)) or "\0" in str(path):
        raise InvalidProblem(f"{brief(path)} is not a file's path")
    scan = Scan(label(path))
    try:
        with open_text(path) as stream:
            scan.read(stream, may_be_endless=is_pipe(path))
    except InvalidProblem:
        raise
    except (InvalidInput, UnicodeError) as error:
        raise InvalidProblem(str(error)) from error
    if not scan.problems:
        raise InvalidProblem(f"{label(path)}: no convolution in it; {_describe_contents(scan)}")
    return scan


def _describe_contents(scan: Scan) -> str:
    """Say what a file holds instead of convolutions."""
    if unread := scan.unread():
        return "; ".join(unread)
    if scan.operations:
        return f"it has only other operations: {scan.other_operations()}"
    if not scan.first_line:
        return "it is empty"
    for magic, format_name in _BINARY_FORMATS.items():
        if scan.first_line.startswith(magic):
            return f"it is {format_name}, not text"
    return (
        f"it has {counted(scan.line_count, 'unrelated line')}, from {brief(scan.first_line)}. "
        f"{_EXPECTED} MIOPEN_ENABLE_LOGGING_CMD=1 makes MIOpen log those."
    )
