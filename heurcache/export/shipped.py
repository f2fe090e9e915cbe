"""The files that an engine has already: the installed engine's, or else its newest release's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from heurcache._runtime.files import open_text
from heurcache.errors import InvalidInput
from heurcache.export.engines import TITLES
from heurcache.export.installed import config_folder, engines_own_paths
from heurcache.formats.serving.files import MAX_CHARS, FileName, Rows, read_document, rows_in
from heurcache.formats.serving.kept import KeptFiles
from heurcache.formats.serving.packages import Release, path_that_is_read


class ShippedFiles(NamedTuple):
    """One engine's files for one kernel. They are in `folder` if it is installed, or in `release`.

    `paths` are relative to the engine's folder for the kernel.
    """

    engine: str
    paths: list[str]
    folder: Path | None
    release: Release | None

    @classmethod
    def of(cls, engine: str, solver: str, kept: KeptFiles) -> "ShippedFiles":
        """Find the installed engine's files, and fall back on those that the models keep."""
        if (folder := config_folder(engine, solver)) and (paths := engines_own_paths(folder)):
            return cls(engine, paths, folder, None)
        release = kept.releases.get(engine)
        return cls(engine, list(release.files) if release else [], None, release)

    @property
    def title(self) -> str:
        """What to call the engine in a message."""
        if self.release:
            return f"{TITLES[self.engine]} {self.release.version}"
        return f"the installed {TITLES[self.engine]}"

    def document(self, path: str) -> Mapping[str, Any]:
        """Return the JSON content of one of `paths`. Raises `InvalidInput`."""
        if self.release:
            return self.release.files[path]
        return read_json(Path(self.folder or "", path))

    def paths_named(self, name: str) -> list[str]:
        """Return the files of this name. SGLang may have one for each version of Triton."""
        return [path for path in self.paths if path.rpartition("/")[2] == name]

    def rows(self, name: FileName, triton_version: str | None = None) -> Rows:
        """Return the rows that the engine would read, if any. Raises `InvalidInput`."""
        path = path_that_is_read(self.paths_named(str(name)), triton_version)
        if path is None:
            return {}
        rows = rows_in(self.document(path))
        for m, row in rows.items():
            if not isinstance(row, dict):
                raise InvalidInput(f"{path} of {self.title}: the row for {m} is not a JSON object")
        return rows


def read_json(path: Path) -> Mapping[str, Any]:
    """Return the JSON content of a tuned file. Raises `InvalidInput`."""
    with open_text(path) as stream:
        return read_document(stream.read(MAX_CHARS + 1), str(path))
