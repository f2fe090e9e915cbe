"""Putting dense GEMMs' files into an engine's own package, the only place where it reads them.

Beside each file that is put there goes a copy, in a hidden folder. A file is replaced or removed
only while it equals its copy, so the engine's own files and a user's edits are never touched.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from heurcache._runtime.files import open_text, write_atomically
from heurcache.errors import InvalidInput
from heurcache.export.engines import TITLES
from heurcache.export.installed import (
    COPIES_FOLDER,
    COPY_SUFFIX,
    copy_of,
    is_from_heurcache,
    package_folder,
)
from heurcache.families.serving import BLOCK_GEMM
from heurcache.formats.serving.files import MAX_CHARS, read_name, read_rows
from heurcache.formats.serving.packages import CONFIG_FOLDERS


def dense_folder(engine: str, package: Path | None = None) -> Path:
    """Return where the engine reads dense files. `package` defaults to the installed engine."""
    root = package or package_folder(engine)
    if root is None:
        raise InvalidInput(
            f"{TITLES[engine]} is not installed beside heurcache. Give --package with the folder "
            f"of its package, such as .venv/lib/python3.12/site-packages/{engine}."
        )
    for folder in CONFIG_FOLDERS[engine, BLOCK_GEMM]:
        if (root / folder).is_dir():
            return root / folder
    expected = CONFIG_FOLDERS[engine, BLOCK_GEMM][0]
    raise InvalidInput(f"{root} is not {TITLES[engine]}'s package: it has no folder {expected}")


def dense_files_in(engine: str, folder: Path) -> list[Path]:
    """Return the engine's dense files in an exported folder. Raises `InvalidInput` for none."""
    names = {path: read_name(path.name) for path in sorted(folder.glob("N=*.json"))}
    paths = [path for path, name in names.items() if name and name.engine == engine]
    if not paths:
        raise InvalidInput(f"{folder} holds no file of a dense GEMM for {TITLES[engine]}")
    return paths


def install(paths: Iterable[Path], folder: Path) -> list[str]:
    """Copy files into the engine's folder, and return a line about each."""
    texts = {path.name: _checked_text(path) for path in paths}
    lines = []
    for name, text in texts.items():
        target, copy = folder / name, copy_of(folder / name)
        if os.path.lexists(target) and not is_from_heurcache(target):
            lines.append(f"kept {target}, which heurcache did not put there as it is")
            continue
        # In this order, a file of ours always equals its copy, wherever the process is killed.
        _remove(target)
        write_atomically(copy, text)
        write_atomically(target, text, replace=False)
        lines.append(f"installed {target}")
    return lines


def uninstall(folder: Path) -> list[str]:
    """Remove what `install` put into the engine's folder, and return a line about each file."""
    lines = []
    for copy in sorted((folder / COPIES_FOLDER).glob(f"*{COPY_SUFFIX}")):
        target = folder / copy.name.removesuffix(COPY_SUFFIX)
        if is_from_heurcache(target):
            _remove(target)
            lines.append(f"removed {target}")
        elif os.path.lexists(target):
            lines.append(f"kept {target}, which has changed since heurcache put it there")
        _remove(copy)
    with suppress(OSError):
        (folder / COPIES_FOLDER).rmdir()
    return lines or [f"heurcache has no file in {folder}"]


def _checked_text(path: Path) -> str:
    """Read a file, and refuse one that would stop the engine from starting."""
    with open_text(path) as stream:
        text = stream.read(MAX_CHARS + 1)
    if not read_rows(text, str(path)):
        raise InvalidInput(f"{path}: it has no rows")
    return text


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidInput(f"{path}: cannot remove it: {error.strerror}") from error
