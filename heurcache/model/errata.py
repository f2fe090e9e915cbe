"""Errata: a TOML file of kernels that must not be picked for certain problems."""

import math
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from heurcache._runtime.files import StrPath, open_text
from heurcache._runtime.text import brief
from heurcache.devices.names import Arch, parse_arch
from heurcache.errors import HeurcacheError, InvalidInput
from heurcache.families.base import Candidate, Family
from heurcache.families.conditions import Conditions, Facts, all_hold, check_conditions, holds
from heurcache.families.conv.conditions import checked_conditions
from heurcache.families.table.values import folded, plain
from heurcache.model.network import Network

MAX_CHARACTERS = 2**20

_KEYS = ("arch", "kernel", "config", "when", "when_fields", "reason")
# How a problem's facts spell an empty cell of a table.
_EMPTY_CELL = "None"
# How alike two names must be, from 0 to 1, for one to be suggested in place of the other.
_MIN_SIMILARITY = 0.75


class Erratum(NamedTuple):
    """One combination that is known to be bad. docs/reference/errata.md describes the fields."""

    arch: Arch | None  # None stands for every arch.
    kernel: str
    config: Conditions
    when: Conditions
    when_fields: Conditions
    reason: str

    def matches_arch(self, arch: Arch) -> bool:
        """Say whether the erratum is about this device.

        A device that does not state its compute units could be the one meant, so it matches.
        """
        if self.arch is None:
            return True
        if self.arch.name != arch.name:
            return False
        if self.arch.compute_units is None or arch.compute_units is None:
            return True
        return self.arch.compute_units == arch.compute_units

    def matches_name(self, name: str) -> bool:
        """Say whether the pattern `kernel` matches a name. Letter case and spaces do not count."""
        # Only * is a wildcard. The others are escaped, because kernels' names contain brackets.
        pattern = _normalise_name(self.kernel).replace("[", "[[]").replace("?", "[?]")
        return fnmatchcase(_normalise_name(name), pattern)

    def applies(self, family: Family, facts: Facts) -> bool:
        """Say whether the erratum is about this problem.

        Conditions that are meant for another family of problems never hold.
        """
        if self.when:
            return family.errata_key == "when" and all_hold(self.when, facts)
        if self.when_fields:
            return family.errata_key == "when_fields" and _fields_match(self.when_fields, facts)
        return True

    def rules_out(self, solver: str | None, candidates: Sequence[Candidate]) -> dict[int, str]:
        """Return the position of each candidate that the erratum forbids, with the reason.

        `solver` is given if the candidates are the configurations of that solver.
        """
        matches_solver = solver is not None and self.matches_name(solver)
        return {
            position: f"errata: {self.reason}"
            for position, candidate in enumerate(candidates)
            if self._forbids(candidate, matches_solver)
        }

    def likely_mistakes(self, network: Network) -> Iterator[str]:
        """Say why the erratum's conditions may never hold, given a model of its kernel."""
        family, metadata = network.family, network.metadata
        has_wildcard = "*" in self.kernel
        if (self.when or self.when_fields) and not getattr(self, family.errata_key):
            if not has_wildcard:  # A pattern may well be meant for other models.
                yield f"conditions on its problems go under {family.errata_key}"
            return

        columns = {column["name"]: column for column in metadata.input.options.get("columns", ())}
        for name, condition in self.when_fields.items():
            field = _find_key(name, network.input.columns)
            if field is None:
                fields = ", ".join(network.input.columns)
                yield f"its problems have no field {brief(name)}, only {fields}"
            elif not _is_plausible(condition, columns.get(field, {})):
                yield f"no {field} that it learnt from is {brief(condition)}"

        candidates = network.catalog.names
        if not self.config or not candidates:
            return
        # `config` is about mappings, so a pattern was probably not meant for a model of names.
        if has_wildcard and isinstance(candidates[0], str):
            return
        if not self.rules_out(metadata.solver, candidates):
            yield f"config fits none of its candidates, which are like {brief(candidates[0])}"

    def _forbids(self, candidate: Candidate, matches_solver: bool) -> bool:
        # In a table with one configuration column, a candidate may be passed as a plain name or as
        # a mapping of that one column. An erratum in either form matches a candidate in either.
        if not self.config:
            return matches_solver or any(map(self.matches_name, names_of([candidate])))
        if isinstance(candidate, str):
            column, *other_columns = self.config
            if other_columns or isinstance(self.config[column], dict):
                return False
            candidate = {column: candidate}
        return matches_solver and _fields_match(self.config, candidate)


def names_of(candidates: Iterable[Candidate]) -> Iterator[str]:
    """Yield the names by which an erratum's `kernel` can refer to these candidates.

    A mapping has such a name only if it holds a single value, and that value is text.
    """
    for candidate in candidates:
        values = [candidate] if isinstance(candidate, str) else list(candidate.values())
        if len(values) == 1 and isinstance(values[0], str):
            yield values[0]


def spelling_hint(name: str, names: Iterable[str]) -> str:
    """Return " Is it X?" to end a message with, if `name` is close to an X among `names`."""
    spellings = {_normalise_name(known): known for known in names}
    close = get_close_matches(_normalise_name(name), spellings, n=1, cutoff=_MIN_SIMILARITY)
    return f" Is it {spellings[close[0]]}?" if close else ""


def forbidden(
    errata: Sequence[Erratum], solver: str | None, candidates: Sequence[Candidate]
) -> dict[int, str]:
    """Return the position of each candidate that any of the errata forbids, with the reason.

    The errata must all apply to the problem. If several forbid a candidate, the first one gives
    the reason.
    """
    reasons: dict[int, str] = {}
    for erratum in errata:
        reasons = erratum.rules_out(solver, candidates) | reasons
    return reasons


def read_errata(path: StrPath, *, may_be_empty: bool = True) -> tuple[Erratum, ...]:
    """Read an errata file, or raise `InvalidInput` naming the entry and the fault."""
    with open_text(path, errors="strict") as stream:
        text = stream.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InvalidInput(f"{path}: an errata file holds at most {MAX_CHARACTERS} characters")
    if not may_be_empty and not text.strip():
        raise InvalidInput(
            f"{path}: it is empty, as a file is while it is rewritten, so the old errata stay in "
            "force. To lift them all, leave a comment in it, or `erratum = []`."
        )
    try:
        document = _lower_keys(tomllib.loads(text))
    except ValueError as error:
        raise InvalidInput(f"{path}: not valid TOML: {error}") from error
    except RecursionError:
        raise InvalidInput(f"{path}: it is nested too deeply") from None
    entries = document.pop("erratum", [])
    if document or not isinstance(entries, list):
        found = brief(next(iter(document), "[erratum]"))
        raise InvalidInput(f"{path}: each entry must start with [[erratum]]; found {found}")
    errata = []
    for number, entry in enumerate(entries, 1):
        try:
            errata.append(_parse_erratum(entry))
        except HeurcacheError as error:
            raise InvalidInput(f"{path}: erratum {number}: {error}") from error
    return tuple(errata)


def _parse_erratum(entry: object) -> Erratum:
    if not isinstance(entry, dict):
        raise InvalidInput(f"expected a table, not {brief(entry)}")
    fields = _lower_keys(entry)
    for key in fields:
        if key not in _KEYS:
            raise InvalidInput(f"unknown key {brief(key)}; the keys are {', '.join(_KEYS)}")
    for key in ("arch", "kernel", "reason"):
        if not isinstance(fields.get(key), str) or not fields[key].strip():
            raise InvalidInput(f"{key} must be given, as text")
    config = check_conditions(fields.get("config", {}))
    when = check_conditions(fields.get("when", {}))
    when_fields = check_conditions(fields.get("when_fields", {}))
    if when and when_fields:
        raise InvalidInput("use when for convolutions or when_fields for other problems, not both")
    for name, condition in (*config.items(), *when.items(), *when_fields.items()):
        bounds = condition if isinstance(condition, dict) else {}
        if bounds.get("min", -math.inf) > bounds.get("max", math.inf):
            raise InvalidInput(f"{name} has a min above its max")
        if condition == []:
            raise InvalidInput(f"{name} is an empty list, which nothing matches")
    return Erratum(
        arch=None if fields["arch"].strip() == "*" else parse_arch(fields["arch"]),
        kernel=fields["kernel"].strip(),
        config={name: _normalise_condition(value) for name, value in config.items()},
        when=checked_conditions(_lower_keys(when)),
        when_fields={name: _normalise_condition(value) for name, value in when_fields.items()},
        reason=fields["reason"].strip(),
    )


def _normalise_name(name: str) -> str:
    return "".join(name.split()).casefold()


def _normalise_value(value: object) -> object:
    """Read a value as a table's model does: "32" is 32, and torch.float16 is FP16."""
    normalised = folded(plain(value))
    return _EMPTY_CELL if normalised is None else normalised


def _normalise_condition(condition: Any) -> Any:
    """Apply `_normalise_value` to each value that a condition compares with."""
    if isinstance(condition, list):
        return [_normalise_value(value) for value in condition]
    if not isinstance(condition, dict):
        return _normalise_value(condition)
    if "not" in condition:
        return condition | {"not": _normalise_condition(condition["not"])}
    return condition


def _find_key(name: str, keys: Iterable[Any]) -> Any:
    """Return the key that `name` means, or None. Letter case counts only if two keys match."""
    matches = [key for key in keys if str(key).casefold() == name.casefold()]
    if len(matches) == 1:
        return matches[0]
    return name if name in matches else None


def _fields_match(conditions: Conditions, fields: Facts) -> bool:
    """Say whether the fields of a table's problem, or of a configuration, meet the conditions."""
    for name, condition in conditions.items():
        key = name if name in fields else _find_key(name, fields)
        # A missing field counts as an empty cell, but it fails any range and any "not".
        if key is None and isinstance(condition, dict):
            return False
        if not holds(condition, _normalise_value(fields.get(key))):
            return False
    return True


def _is_plausible(condition: Any, column: Mapping[str, Any]) -> bool:
    """Say whether a problem is likely ever to meet a condition on this column of a table's model.

    A column of numbers may hold any number. A column of text is likely to hold only the texts that
    the model was trained on.
    """
    if isinstance(condition, list):
        return all(_is_plausible(value, column) for value in condition)
    holds_numbers = column.get("parts") is None
    if holds_numbers:
        return not isinstance(condition, str) or condition == _EMPTY_CELL
    seen = (*column.get("texts", ()), None)
    return any(holds(condition, _normalise_value(text)) for text in seen)


def _lower_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise InvalidInput("two keys differ only in letter case")
    return lowered
