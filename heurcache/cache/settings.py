"""Where a cache looks. This is the one place that reads heurcache's environment variables."""

import os
from collections.abc import Iterable
from pathlib import Path

from heurcache.errors import InvalidInput
from heurcache.text import brief

_PACKAGE = Path(__file__).parent.parent
# A wheel has the models inside the package, and a checkout beside it.
SHIPPED = _PACKAGE / "models" if (_PACKAGE / "models").is_dir() else _PACKAGE.parent / "models"

StrPath = str | os.PathLike[str]


class Settings:
    """Fixed folders and a fixed errata file."""

    def __init__(self, folders: StrPath | Iterable[StrPath], errata: StrPath | None) -> None:
        try:
            listed = [folders] if isinstance(folders, (str, os.PathLike)) else list(folders)
            self._folders = tuple(map(_absolute, listed))
            self._errata = None if errata is None else _absolute(errata)
        except TypeError as error:
            raise InvalidInput(f"expected paths, not {brief((folders, errata))}") from error

    def folders(self) -> tuple[Path, ...]:
        return self._folders

    def errata(self) -> Path | None:
        return self._errata


class EnvironmentSettings(Settings):
    """Read anew at each load, so a program may set the variables after importing heurcache."""

    def folders(self) -> tuple[Path, ...]:
        listed = os.environ.get("HEURCACHE_MODEL_PATH", "").split(os.pathsep)
        return (*(_absolute(one) for one in listed if one), *self._folders)

    def errata(self) -> Path | None:
        path = os.environ.get("HEURCACHE_ERRATA")
        return _absolute(path) if path else None


def _absolute(path: StrPath) -> Path:
    if "\0" in os.fspath(path):
        raise InvalidInput(f"{brief(path)} is not a path: it holds a NUL character")
    return Path(os.path.expanduser(path)).absolute()
