"""Errata: a TOML file of kernels that must not be picked for certain problems."""

import tomllib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from heurcache._runtime.files import StrPath, open_text
from heurcache._runtime.text import brief
from heurcache.devices.names import Arch, parse_arch
from heurcache.errors import HeurcacheError, InvalidInput
from heurcache.families.base import Candidate, Family
from heurcache.families.conditions import Conditions, Facts, all_hold, check_conditions
from heurcache.families.conv import checked_condition

MAX_CHARACTERS = 2**20

_KEYS = ("arch", "kernel", "config", "when", "when_fields", "reason")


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
        return all(
            not stated or (key == family.errata_key and all_hold(stated, facts))
            for key, stated in (("when", self.when), ("when_fields", self.when_fields))
        )

    def rules_out(self, solver: str | None, candidates: Sequence[Candidate]) -> dict[int, str]:
        """Return the positions of the candidates that it forbids, with the reason."""
        whole_solver = solver is not None and self._names(solver)
        return {
            position: f"errata: {self.reason}"
            for position, candidate in enumerate(candidates)
            if (
                not self.config and (whole_solver or self._names(candidate))
                if isinstance(candidate, str)
                else whole_solver and all_hold(self.config, candidate)
            )
        }

    def _names(self, name: str) -> bool:
        # Only * is special: brackets occur in kernels' own names.
        return fnmatchcase(name, self.kernel.replace("[", "[[]").replace("?", "[?]"))


def forbidden(
    errata: Sequence[Erratum], solver: str | None, candidates: Sequence[Candidate]
) -> dict[int, str]:
    """Join what errata that apply rule out. The first gives the reason."""
    found: dict[int, str] = {}
    for erratum in errata:
        found = erratum.rules_out(solver, candidates) | found
    return found


def read_errata(path: StrPath) -> tuple[Erratum, ...]:
    """Read an errata file, or raise `InvalidInput` naming the entry and the fault."""
    with open_text(path, errors="strict") as stream:
        text = stream.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InvalidInput(f"{path}: an errata file holds at most {MAX_CHARACTERS} characters")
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
    return Erratum(
        arch=None if fields["arch"].strip() == "*" else parse_arch(fields["arch"]),
        kernel=fields["kernel"].strip(),
        config=config,
        when={fact: checked_condition(fact, one) for fact, one in _lower_keys(when).items()},
        when_fields=when_fields,
        reason=fields["reason"].strip(),
    )


def _lower_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise InvalidInput("two keys differ only in letter case")
    return lowered
