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
_NONE = "None"  # How facts spell an empty cell.


class Erratum(NamedTuple):
    """One known-bad combination. docs/reference/errata.md describes the fields."""

    arch: Arch | None
    kernel: str
    config: Conditions
    when: Conditions
    when_fields: Conditions
    reason: str

    def concerns(self, arch: Arch) -> bool:
        """A device that does not state its compute units may be the one meant, so it counts."""
        if self.arch is None:
            return True
        units = (self.arch.compute_units, arch.compute_units)
        return self.arch.name == arch.name and (None in units or units[0] == units[1])

    def applies(self, family: Family, facts: Facts) -> bool:
        """Say whether it is about this problem. Conditions meant for another family never hold."""
        if self.when:
            return family.errata_key == "when" and all_hold(self.when, facts)
        if self.when_fields:
            return family.errata_key == "when_fields" and _fields_hold(self.when_fields, facts)
        return True

    def rules_out(self, solver: str | None, candidates: Sequence[Candidate]) -> dict[int, str]:
        """Return the positions of the candidates that it forbids, with the reason."""
        whole_solver = solver is not None and self.names(solver)
        return {
            position: f"errata: {self.reason}"
            for position, candidate in enumerate(candidates)
            if self._forbids(candidate, whole_solver)
        }

    def names(self, name: str) -> bool:
        """Letter case and spaces do not count. Only * is special, since names hold brackets."""
        return fnmatchcase(_bare(name), _bare(self.kernel).replace("[", "[[]").replace("?", "[?]"))

    def doubts(self, network: Network) -> Iterator[str]:
        """Say why its conditions may never hold in a model of the kernel that it names."""
        family, metadata = network.family, network.metadata
        if (self.when or self.when_fields) and not getattr(self, family.errata_key):
            if "*" not in self.kernel:  # Otherwise it may well be meant for other models.
                yield f"conditions on its problems go under {family.errata_key}"
            return
        columns = {one["name"]: one for one in metadata.input.options.get("columns", ())}
        for name, condition in self.when_fields.items():
            if (field := _key_of(name, network.input.columns)) is None:
                fields = ", ".join(network.input.columns)
                yield f"its problems have no field {brief(name)}, only {fields}"
            elif not _can_hold(condition, columns.get(field, {})):
                yield f"no {field} that it learnt from is {brief(condition)}"
        own = network.catalog.names
        is_meant = own and not (isinstance(own[0], str) and "*" in self.kernel)
        if self.config and is_meant and not self.rules_out(metadata.solver, own):
            yield f"config fits none of its candidates, which are like {brief(own[0])}"

    def _forbids(self, candidate: Candidate, whole_solver: bool) -> bool:
        # A table with one column of configurations takes a name for the mapping, and the reverse.
        if not self.config:
            return whole_solver or any(map(self.names, names_of([candidate])))
        if isinstance(candidate, str):
            name, *others = self.config
            if others or isinstance(self.config[name], dict):
                return False
            candidate = {name: candidate}
        return whole_solver and _fields_hold(self.config, candidate)


def names_of(candidates: Iterable[Candidate]) -> Iterator[str]:
    """Give each name by which an erratum's `kernel` can mean one of `candidates`."""
    for candidate in candidates:
        values = [candidate] if isinstance(candidate, str) else list(candidate.values())
        if len(values) == 1 and isinstance(values[0], str):
            yield values[0]


def likely_meant(name: str, names: Iterable[str]) -> str:
    """Return a question to end a message with, if `name` is close to one of `names`."""
    spellings = {_bare(one): one for one in names}
    close = get_close_matches(_bare(name), spellings, 1, 0.75)
    return f" Is it {spellings[close[0]]}?" if close else ""


def forbidden(
    errata: Sequence[Erratum], solver: str | None, candidates: Sequence[Candidate]
) -> dict[int, str]:
    """Join what errata that apply rule out. The first gives the reason."""
    found: dict[int, str] = {}
    for erratum in errata:
        found = erratum.rules_out(solver, candidates) | found
    return found


def read_errata(path: StrPath, *, may_be_empty: bool = True) -> tuple[Erratum, ...]:
    """Read an errata file, or raise `InvalidInput` naming the entry and the fault."""
    with open_text(path, errors="strict") as stream:
        text = stream.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InvalidInput(f"{path}: an errata file holds at most {MAX_CHARACTERS} characters")
    if not (may_be_empty or text.strip()):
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
            errata.append(_erratum(entry))
        except HeurcacheError as error:
            raise InvalidInput(f"{path}: erratum {number}: {error}") from error
    return tuple(errata)


def _erratum(entry: object) -> Erratum:
    if not isinstance(entry, dict):
        raise InvalidInput(f"expected a table, not {brief(entry)}")
    fields = _lower_keys(entry)
    for key in fields:
        if key not in _KEYS:
            raise InvalidInput(f"unknown key {brief(key)}; the keys are {', '.join(_KEYS)}")
    for key in ("arch", "kernel", "reason"):
        if not isinstance(fields.get(key), str) or not fields[key].strip():
            raise InvalidInput(f"{key} must be given, as text")
    config, when, when_fields = (check_conditions(fields.get(key, {})) for key in _KEYS[2:5])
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
        config={name: _as_meant(one) for name, one in config.items()},
        when=checked_conditions(_lower_keys(when)),
        when_fields={name: _as_meant(one) for name, one in when_fields.items()},
        reason=fields["reason"].strip(),
    )


def _bare(name: str) -> str:
    return "".join(name.split()).casefold()


def _meant(value: object) -> object:
    """Read a value as a table's model does: "32" is 32, and torch.float16 is FP16."""
    meant = folded(plain(value))
    return _NONE if meant is None else meant


def _as_meant(condition: Any) -> Any:
    if isinstance(condition, list):
        return list(map(_meant, condition))
    if isinstance(condition, dict):
        return condition | {"not": _as_meant(condition["not"])} if "not" in condition else condition
    return _meant(condition)


def _key_of(name: str, keys: Iterable[Any]) -> Any:
    """Letter case counts only where two keys would match."""
    alike = [key for key in keys if str(key).casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else name if name in alike else None


def _fields_hold(conditions: Conditions, fields: Facts) -> bool:
    for name, condition in conditions.items():
        key = name if name in fields else _key_of(name, fields)
        if key is None and isinstance(condition, dict):
            return False
        if not holds(condition, _meant(fields.get(key))):
            return False
    return True


def _can_hold(condition: Any, column: Mapping[str, Any]) -> bool:
    """Any number may come, but of text only what a table's model saw is likely to."""
    if isinstance(condition, list):
        return all(_can_hold(one, column) for one in condition)
    if column.get("parts") is None:
        return not isinstance(condition, str) or condition == _NONE
    return any(holds(condition, _meant(text)) for text in (*column.get("texts", ()), None))


def _lower_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise InvalidInput("two keys differ only in letter case")
    return lowered
