"""The manifest of the shipped models.

A manifest is a TOML file that says what each model learns from. This module reads it, builds its
models, and decides whether a rebuilt model may replace the old one.
"""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from heurcache._runtime.files import open_text
from heurcache._runtime.text import brief
from heurcache.devices.names import Arch, arch_of_database, parse_arch
from heurcache.errors import InvalidInput
from heurcache.evaluation.scoring import Figures
from heurcache.families.conv.solvers.versions import version_in
from heurcache.formats.base import Dataset, ReadOptions
from heurcache.formats.reading import read_datasets
from heurcache.model.metadata import Metadata
from heurcache.model.package import Package, file_name, pack
from heurcache.model.versions import parse_version, with_versions
from heurcache.training.extension import extend
from heurcache.training.learners.base import TrainingJob
from heurcache.training.pipeline import train

MAX_BYTES = 1_000_000  # The largest model file that may ship.

# The fields that a [[model]] table may have, with their types.
_FIELDS = {
    "arch": str,
    "solver": str,
    "data": list,
    "related": list,
    "extra_data": list,
    "seed": int,
    "credit": str,
    "settings": dict,
    "system_db_version": str,
    "device": str,
    "time": str,
    "time_unit": str,
    "problem": list,
    "config": list,
    "where": list,
}


class Entry(NamedTuple):
    """One model of a manifest.

    `data`, `related` and `extra_data` are glob patterns under `folder`. The network is not fitted
    to `extra_data`, which only `extend` it. `system_db_version` is the MIOpen that shipped the
    system databases, which their names do not tell. The fields from `device` onwards say how to
    read the files, and mean what they do in `ReadOptions`.
    """

    folder: Path
    arch: Arch
    data: Sequence[str]
    solver: str | None = None
    related: Sequence[str] = ()
    extra_data: Sequence[str] = ()
    seed: int = 0
    credit: str | None = None
    settings: Mapping[str, Any] | None = None
    system_db_version: str | None = None
    device: str | None = None
    problem: Sequence[str] | None = None
    config: Sequence[str] | None = None
    time: str | None = None
    time_unit: str | None = None
    where: Sequence[str] = ()

    @property
    def name(self) -> str:
        """The name of the model's file."""
        return file_name(self.arch, self.solver)

    def paths(self, patterns: Sequence[str]) -> list[Path]:
        """Return the file that each pattern matches. Raises `InvalidInput` unless there is one."""
        paths = []
        for pattern in patterns:
            found = sorted(self.folder.glob(pattern))
            if len(found) != 1:
                raise InvalidInput(
                    f"{self.name} needs one file {self.folder / pattern}; found {len(found)}"
                )
            paths += found
        return paths

    def read(self, patterns: Sequence[str]) -> list[Dataset]:
        """Return the datasets in the files that the patterns match.

        A ".bz2" is dropped from their names, so that a model is the same whether or not its data
        was compressed.
        """
        options = ReadOptions(
            solver=self.solver,
            device=self.device,
            problem=self.problem,
            config=self.config,
            time=self.time,
            time_unit=self.time_unit,
            where=self.where,
        )
        return [
            dataset._replace(sources=tuple(path.removesuffix(".bz2") for path in dataset.sources))
            for dataset in read_datasets(self.paths(patterns), options)
        ]

    @property
    def job(self) -> TrainingJob:
        return TrainingJob(
            self.arch, self.solver, self.seed, credit=self.credit, settings=self.settings or {}
        )


def read_manifest(path: Path, folder: Path) -> list[Entry]:
    """Read the `[[model]]` tables. A field at the top of the file is every table's default."""
    try:
        with open_text(path, errors="strict") as stream:
            defaults = tomllib.loads(stream.read())
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"{path}: not TOML: {error}") from error
    tables = defaults.pop("model", None)
    if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
        raise InvalidInput(f"{path}: it has no [[model]] table")
    entries: dict[str, Entry] = {}
    for number, table in enumerate(tables, 1):
        fields = defaults | table
        _check_fields(fields, f"{path}: model {number}")
        entry = Entry(folder, parse_arch(fields.pop("arch")), **fields)
        if entry.name in entries:
            raise InvalidInput(f"{path}: it lists {entry.name} twice")
        entries[entry.name] = entry
    return list(entries.values())


def build(entry: Entry) -> bytes:
    """Train one model and return its file's bytes. This is the task that a worker runs."""
    datasets = entry.read(entry.data)
    package = train(entry.job, datasets, entry.read(entry.related))
    if entry.extra_data:
        package = extend(package, datasets, entry.read(entry.extra_data))
    return pack(with_system_db_version(package, entry))


def with_system_db_version(package: Package, entry: Entry) -> Package:
    """Add the entry's version of MIOpen to the model's, if it learnt from a system database."""
    version = parse_version(entry.system_db_version)
    file_names = package.metadata.provenance["data"]
    if version and any(arch_of_database(name) and not version_in(name) for name in file_names):
        return package._replace(metadata=with_versions(package.metadata, [version]))
    return package


def objections(new: Metadata, size: int, old: Metadata | None) -> list[str]:
    """Return the reasons why a rebuilt model of `size` bytes must not ship, if there are any.

    The old and the new model are compared by the held-out scores that their files hold.
    """
    reasons = []
    if size > MAX_BYTES:
        reasons.append(f"its {size:,} bytes exceed {MAX_BYTES:,}")
    if not any(score["beats_fixed_order"] for score in new.held_out):
        reasons.append("it is no better than the best fixed order")
    if any(score.get("loses_to_nearest") for score in new.held_out):
        reasons.append("it loses to the nearest measured problem")
    if old is None:
        return reasons
    new_scores = {score["data"]: score for score in new.held_out}
    for before in old.held_out:
        data = before["data"]
        after = new_scores.get(data)
        if after is None:
            reasons.append(f"it has no held-out score on {data}, which the old model has")
        elif _cost(after) > _cost(before):
            reasons.append(
                f"on {data} it scores {after['summary']}; the old model, {before['summary']}"
            )
    return reasons


def _cost(score: Mapping[str, Any]) -> float:
    """Return one number for a held-out score, where lower is better.

    Training can improve the slowdown at the expense of the open picks' speed, or the reverse, so
    both count.
    """
    figures = Figures(**score["model"])
    return figures.loss + (0 if figures.open is None else 1 - figures.open)


def _check_fields(fields: Mapping[str, Any], where: str) -> None:
    """Raise `InvalidInput`, with a message that starts with `where`, if a field is invalid."""
    for name, value in fields.items():
        if name not in _FIELDS:
            raise InvalidInput(f"{where}: {brief(name)} is not one of {', '.join(_FIELDS)}")
        if type(value) is not _FIELDS[name]:
            raise InvalidInput(f"{where}: {name} must be a {_FIELDS[name].__name__}")
        if name == "system_db_version" and parse_version(value) is None:
            raise InvalidInput(f"{where}: {name} must be a version such as 3.3.0")
        if not isinstance(value, list):
            continue
        is_text = all(isinstance(item, str) and item for item in value)
        if name in ("data", "related", "extra_data"):
            if not is_text or any(Path(item).is_absolute() for item in value):
                raise InvalidInput(f"{where}: {name} must list paths under the data folder")
        elif not is_text:
            raise InvalidInput(f"{where}: {name} must list text")
    for name in ("arch", "data"):
        if not fields.get(name):
            raise InvalidInput(f"{where}: it has no {name}")
