"""Noticing that a command or key in a file was cut short, although what is left of it is valid."""

import re

from heurcache.families.conv.mentions import Mention, cut_short

# People leave defaults out, so a command with this many flags was written by a program.
_MIN_GENERATED_FLAGS = 15
_MAX_TEMPLATES = 32


class TruncationDetector:
    """Compares each mention in a file with those above it."""

    def __init__(self) -> None:
        # The sequences of flags of whole commands that a program wrote.
        self._templates: set[tuple[str, ...]] = set()
        # The flags that came before -F in the latest command that had it.
        self._flags_before_direction: tuple[str, ...] = ()
        # Whether the latest key was that of a database's record.
        self._is_in_database = False

    def check(self, mention: Mention, line: str, *, ends_abruptly: bool) -> Mention:
        """Return the mention, or in its place one that says that it was cut short.

        `ends_abruptly` says that `line` is the file's last, and that no line break follows it.
        """
        if mention.flags is not None:
            why = self._check_command(mention.flags, ends_abruptly)
        elif mention.key:
            ends_in_key = ends_abruptly and line.rstrip("_").endswith(mention.key)
            why = self._check_last_key(mention, line) if ends_in_key else None
            if why is None:
                self._is_in_database = mention.is_record
        else:
            why = None
        return mention if why is None else cut_short(why)

    def _check_command(self, flags: tuple[str, ...], ends_abruptly: bool) -> str | None:
        if "forw" in flags:
            if len(flags) >= _MIN_GENERATED_FLAGS and len(self._templates) < _MAX_TEMPLATES:
                self._templates.add(flags)
            self._flags_before_direction = flags[: flags.index("forw")]
            return None
        begins_a_template = any(flags == template[: len(flags)] for template in self._templates)
        # A list that someone typed is less regular, so we suspect only its very end, and only if
        # that lacks more than the -F of the command above it.
        begins_previous = bool(flags) and flags == self._flags_before_direction[:-1][: len(flags)]
        if begins_a_template or (ends_abruptly and begins_previous):
            return "it stops before -F, unlike those above; if it is whole, add -F 0"
        return None

    def _check_last_key(self, mention: Mention, line: str) -> str | None:
        if self._is_in_database:
            return "the last record has no '='"
        # A count of groups that has lost its last digits may no longer divide the channels.
        if mention.fault and re.search("_g[0-9]+$", line):
            return mention.fault
        return None
