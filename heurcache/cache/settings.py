"""Where a cache looks for models and errata.

This is the only module that reads the cache's environment variables.
"""

import os
from collections.abc import Iterable

from heurcache._runtime.files import StrPath
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# In a wheel, the shipped models are inside the package. In a checkout, they are beside it.
SHIPPED = os.path.join(_PACKAGE, "models")
if not os.path.isdir(SHIPPED):
    SHIPPED = os.path.join(os.path.dirname(_PACKAGE), "models")


class Settings:
    """A fixed list of model folders and a fixed errata file."""

    def __init__(self, folders: StrPath | Iterable[StrPath], errata: StrPath | None) -> None:
        try:
            listed = [folders] if isinstance(folders, (str, os.PathLike)) else list(folders)
            self._folders = tuple(map(_absolute, listed))
            self._errata = None if errata is None else _absolute(errata)
        except TypeError as error:
            raise InvalidInput(f"expected paths, not {brief((folders, errata))}") from error

    def folders(self) -> tuple[str, ...]:
        return self._folders

    def errata(self) -> str | None:
        return self._errata


class EnvironmentSettings(Settings):
    """Settings that come from environment variables, ahead of the fixed folders.

    The variables are read again at each load, so a program may set them after importing heurcache.
    """

    def folders(self) -> tuple[str, ...]:
        listed = os.environ.get("HEURCACHE_MODEL_PATH", "").split(os.pathsep)
        return (*(_absolute(folder) for folder in listed if folder), *self._folders)

    def errata(self) -> str | None:
        return errata_by_default()


def errata_by_default() -> str | None:
    """Return the errata file that `HEURCACHE_ERRATA` names, if it names one."""
    path = os.environ.get("HEURCACHE_ERRATA")
    return _absolute(path) if path else None


def _absolute(path: StrPath) -> str:
    if "\0" in os.fspath(path):
        raise InvalidInput(f"{brief(path)} is not a path: it holds a NUL character")
    expanded = os.path.expanduser(path)
    # We avoid `abspath`, which would resolve `link/..` as if the link were a plain folder.
    return expanded if os.path.isabs(expanded) else os.path.join(os.getcwd(), expanded)
