"""The tuned files that a model keeps whole in its provenance.

They let an export give the tuned rows of a known layer, and tell those from predictions. Files that
were read from an engine's wheel are kept apart from a user's own, because only the former say what
the engine has already.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from heurcache.errors import ModelCorrupt
from heurcache.families.serving.layer import SGLANG, VLLM
from heurcache.formats.serving.files import (
    FileName,
    Rows,
    complete_rows,
    read_name,
    rows_in,
    triton_version_of,
)
from heurcache.formats.serving.packages import TUNED_PATH, Release

TUNED_FILES_KEY = "tuned_files"  # The key in a model's provenance under which the files are kept.


class TunedFile(NamedTuple):
    """The complete rows of a file. `release` is the version that ships it, or None for a user's."""

    name: FileName
    rows: Rows
    triton_version: list[int]  # Empty if its folders do not tell.
    release: str | None = None


@dataclass(frozen=True)
class KeptFiles:
    """The tuned files of one kernel: a user's own, and the newest known release of each engine."""

    own: Mapping[FileName, Rows] = field(default_factory=dict)
    releases: Mapping[str, Release] = field(default_factory=dict)

    @cached_property
    def tuned_files(self) -> Sequence[TunedFile]:
        """The user's files, and then those of the engines that have a usual name."""
        files = [TunedFile(name, rows, []) for name, rows in self.own.items()]
        for release in self.releases.values():
            files += _files_of(release)
        return files

    def to_json(self) -> dict[str, Any]:
        """Return what `kept_files` reads: the distinct rows, and each file's indexes into them."""
        index_by_text: dict[str, int] = {}

        def index_of(row: object) -> int:
            return index_by_text.setdefault(json.dumps(row, sort_keys=True), len(index_by_text))

        own = {
            f"{name.engine}/{name}": {str(m): index_of(rows[m]) for m in sorted(rows)}
            for name, rows in sorted(self.own.items(), key=lambda item: str(item[0]))
        }
        # A release's rows are listed in their order, since that decides between two equally near.
        releases = {
            engine: {
                "version": release.version,
                "files": {
                    path: [list(document), [index_of(row) for row in document.values()]]
                    for path, document in sorted(release.files.items())
                },
            }
            for engine, release in sorted(self.releases.items())
        }
        configs = [json.loads(text) for text in index_by_text]
        return {"configs": configs, "files": own, "releases": releases}


def _files_of(release: Release) -> Iterator[TunedFile]:
    """Yield those of a release's files that have a usual name and some complete rows."""
    for path, document in release.files.items():
        name, rows = read_name(f"{release.engine}/{path}"), complete_rows(rows_in(document))
        if name and rows:
            name = name._replace(engine=release.engine)
            yield TunedFile(name, rows, triton_version_of(path), release.version)


def merged(collections: Iterable[KeptFiles]) -> KeptFiles:
    """Join collections of files. Where two have a row for one token count, the first one counts."""
    own: dict[FileName, Rows] = {}
    releases: dict[str, Release] = {}
    for kept in collections:
        for name, rows in kept.own.items():
            own[name] = {**rows, **own.get(name, {})}
        for engine, release in kept.releases.items():
            if engine not in releases or release.version_numbers > releases[engine].version_numbers:
                releases[engine] = release
    return KeptFiles(own, releases)


def kept_files(provenance: Mapping[str, Any], path: str) -> KeptFiles:
    """Return the files that the model at `path` keeps. Raises `ModelCorrupt`."""
    stored = provenance.get(TUNED_FILES_KEY, {"configs": [], "files": {}})
    try:
        configs = stored["configs"]
        own = {}
        for spelling, indexes in stored["files"].items():
            rows = {int(m): configs[index] for m, index in indexes.items()}
            if complete_rows(rows) != rows:
                raise ValueError(f"{spelling} has an incomplete row")
            if name := read_name(spelling):
                own[name] = dict(sorted(rows.items()))
        releases = {
            engine: _read_release(engine, release, configs)
            for engine, release in stored.get("releases", {}).items()
        }
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelCorrupt(f"{path}: its {TUNED_FILES_KEY} are malformed: {error!r}") from error
    return KeptFiles(own, releases)


def _read_release(engine: str, stored: Mapping[str, Any], configs: list[Any]) -> Release:
    if engine not in (VLLM, SGLANG):
        raise ValueError(f"{engine} is no engine")
    files = {}
    for path, (keys, indexes) in stored["files"].items():
        if not TUNED_PATH.fullmatch(path):
            raise ValueError(f"{path} is no path of a tuned file")
        files[path] = {str(key): configs[index] for key, index in zip(keys, indexes, strict=True)}
    return Release(engine, str(stored["version"]), files)
