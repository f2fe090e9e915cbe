"""A manifest of models: what each learns from, and whether a rebuilt one may replace the old."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from heurcache._runtime.files import open_text
from heurcache._runtime.text import brief
from heurcache.devices.names import Arch, parse_arch
from heurcache.errors import InvalidInput
from heurcache.evaluation.scoring import Figures
from heurcache.formats.base import Dataset, ReadOptions
from heurcache.formats.reading import read_datasets
from heurcache.model.metadata import Metadata
from heurcache.model.package import file_name, pack
from heurcache.training.learners.base import Job
from heurcache.training.pipeline import train

MAX_BYTES = 1_000_000

_FIELDS = {
    "arch": str,
    "solver": str,
    "data": list,
    "related": list,
    "seed": int,
    "credit": str,
    "settings": dict,
    **dict.fromkeys(("device", "time", "time_unit"), str),
    **dict.fromkeys(("problem", "config", "where"), list),
}


class Entry(NamedTuple):
    """One model. `data` and `related` are patterns under `folder`. See also `ReadOptions`."""

    folder: Path
    arch: Arch
    data: Sequence[str]
    solver: str | None = None
    related: Sequence[str] = ()
    seed: int = 0
    credit: str | None = None
    settings: Mapping[str, Any] | None = None
    device: str | None = None
    problem: Sequence[str] | None = None
    config: Sequence[str] | None = None
    time: str | None = None
    time_unit: str | None = None
    where: Sequence[str] = ()

    @property
    def name(self) -> str:
        return file_name(self.arch, self.solver)

    def paths(self, patterns: Sequence[str]) -> list[Path]:
        """Return the one file that each pattern matches."""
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
        """Return the files' datasets, named alike whether or not the files are compressed."""
        options = ReadOptions(
            self.solver,
            self.device,
            self.problem,
            self.config,
            self.time,
            self.time_unit,
            self.where,
        )
        return [
            one._replace(sources=tuple(source.removesuffix(".bz2") for source in one.sources))
            for one in read_datasets(self.paths(patterns), options)
        ]

    @property
    def job(self) -> Job:
        return Job(self.arch, self.solver, self.seed, None, self.credit, self.settings or {})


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
        fields = _checked(defaults | table, f"{path}: model {number}")
        entry = Entry(folder, parse_arch(fields.pop("arch")), **fields)
        if entries.setdefault(entry.name, entry) is not entry:
            raise InvalidInput(f"{path}: it lists {entry.name} twice")
    return list(entries.values())


def build(entry: Entry) -> bytes:
    """Train one model and return its file. This is what runs on a worker."""
    return pack(train(entry.job, entry.read(entry.data), entry.read(entry.related)))


def objections(new: Metadata, size: int, old: Metadata | None) -> list[str]:
    """Say why a model must not ship, going by the held-out scores that each file holds."""
    found = [f"its {size:,} bytes exceed {MAX_BYTES:,}"] if size > MAX_BYTES else []
    if not any(entry["beats_fixed_order"] for entry in new.held_out):
        found.append("it is no better than the best fixed order")
    if any(entry.get("loses_to_nearest") for entry in new.held_out):
        found.append("it loses to the nearest measured problem")
    scores = {entry["data"]: Figures(**entry["model"]) for entry in new.held_out}
    for entry in old.held_out if old else ():
        data, before = entry["data"], Figures(**entry["model"])
        now = scores.get(data)
        if now is None:
            found.append(f"it has no held-out score on {data}, which the old model has")
        elif _cost(now) > _cost(before):
            summary = next(one["summary"] for one in new.held_out if one["data"] == data)
            found.append(f"on {data} it scores {summary}; the old model, {entry['summary']}")
    return found


def _cost(figures: Figures) -> float:
    """Slowdown and the open figure can be traded for each other, so both count."""
    return figures.loss + (0 if figures.open is None else 1 - figures.open)


def _checked(fields: dict[str, Any], where: str) -> dict[str, Any]:
    for name, value in fields.items():
        if name not in _FIELDS:
            raise InvalidInput(f"{where}: {brief(name)} is not one of {', '.join(_FIELDS)}")
        if type(value) is not _FIELDS[name]:
            raise InvalidInput(f"{where}: {name} must be a {_FIELDS[name].__name__}")
        are_paths = name in ("data", "related")
        for item in value if isinstance(value, list) else ():
            if not (isinstance(item, str) and item) or (are_paths and Path(item).is_absolute()):
                wanted = "paths under the data folder" if are_paths else "text"
                raise InvalidInput(f"{where}: {name} must list {wanted}")
    for name in ("arch", "data"):
        if not fields.get(name):
            raise InvalidInput(f"{where}: it has no {name}")
    return fields
