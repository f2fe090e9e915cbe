"""Writing the folder that an engine is pointed at, so that it hides none of the engine's files.

vLLM looks in its own package for what the folder lacks. SGLang looks nowhere else, so its folder
gets a copy of every file that SGLang ships. A list of checksums tells those copies from the files
that a user has put there or changed, which are never touched.
"""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from heurcache._runtime.files import open_text, write_atomically
from heurcache._runtime.text import some_of
from heurcache.cache.model_cache import ModelCache
from heurcache.cache.tuned_files import tuned_files_in
from heurcache.cache.view import CacheView
from heurcache.devices.names import arch_of
from heurcache.errors import InvalidInput
from heurcache.export.installed import tuned_paths
from heurcache.export.serving import rows_without_errata
from heurcache.export.shipped import ShippedFiles, read_json
from heurcache.export.similar import known_gpu
from heurcache.families.serving import FUSED_MOE
from heurcache.families.serving.layer import BITS, SGLANG
from heurcache.formats.serving.files import Rows, read_name, rows_in, rows_text
from heurcache.formats.serving.packages import TUNED_PATH, document_text

# It lists the copies in the format of `sha256sum`, with paths from the exported folder.
COPIES_FILE = ".heurcache-copies"

_SGLANG_SUBFOLDER = "configs"
_MAX_LISTED_FILES = 3


def may_replace(path: Path, folder: Path) -> bool:
    """Say whether nothing is at `path`, or only an untouched copy of one of the engine's files."""
    if not os.path.lexists(path):
        return True
    root = folder / _SGLANG_SUBFOLDER
    if not path.is_relative_to(root):
        return False
    checksum = _read_checksums(folder).get(path.relative_to(root).as_posix())
    return checksum is not None and checksum == _checksum_of(path)


def write_rows(path: Path, rows: Rows, folder: Path, *, force: bool = False) -> None:
    """Write a file of the exported `folder`. Raises `InvalidInput` if other rows would be lost."""
    if not (force or may_replace(path, folder)):
        if _rows_at(path) == rows:
            return
        raise InvalidInput(f"{path} exists, and may hold tuned rows. --force replaces it.")
    write_atomically(path, rows_text(rows), replace=force or os.path.lexists(path))


def complete_folder(engine: str, folder: Path, cache: ModelCache) -> list[str]:
    """Copy in the MoE files that the folder would hide, and return notes for the user."""
    shipped = ShippedFiles.of(engine, FUSED_MOE, tuned_files_in(cache.folders, FUSED_MOE))
    if engine != SGLANG:
        return _describe_overrides(shipped, folder, copies={})
    copies, notes = _copy_shipped_files(shipped, folder, cache)
    return [*notes, *_describe_overrides(shipped, folder / _SGLANG_SUBFOLDER, copies)]


def _copy_shipped_files(
    shipped: ShippedFiles, folder: Path, cache: ModelCache
) -> tuple[dict[str, str], list[str]]:
    """Bring the copies up to date. Return their checksums by path, and notes."""
    root = folder / _SGLANG_SUBFOLDER
    recorded = _read_checksums(folder)
    copies = {path: value for path, value in recorded.items() if value == _checksum_of(root / path)}
    is_installed = shipped.folder is not None
    corrected, notes = [], []
    try:
        for path in shipped.paths:
            try:
                document = shipped.document(path)
            except InvalidInput as error:
                notes.append(f"A file of {shipped.title} was not copied: {error}")
                continue
            allowed = _without_errata(path, document, cache)
            content = document_text(allowed).encode()
            checksum = hashlib.sha256(content).hexdigest()
            if path in copies:
                # Only an installed engine is known to be the one that will read the folder.
                is_stale = copies[path] != checksum and (is_installed or allowed != document)
                if is_stale:
                    write_atomically(root / path, content)
                    copies[path] = checksum
            elif not os.path.lexists(root / path):
                write_atomically(root / path, content, replace=False)
                copies[path] = checksum
            elif _checksum_of(root / path) == checksum:
                copies[path] = checksum
            if allowed != document and path in copies:
                corrected.append(path)
        if is_installed:
            for path in copies.keys() - set(shipped.paths):
                with suppress(OSError):  # It stays listed, and a later export tries again.
                    (root / path).unlink()
                    del copies[path]
    finally:
        if copies != recorded:
            lines = (f"{copies[path]}  {_SGLANG_SUBFOLDER}/{path}\n" for path in sorted(copies))
            write_atomically(folder / COPIES_FILE, "".join(lines))

    if copies:
        advice = "after you upgrade SGLang" if is_installed else "where your SGLang is installed"
        notes.append(
            f"The folder also holds copies of {len(copies)} MoE files of {shipped.title}, which "
            f"SGLANG_MOE_CONFIG_DIR would hide. Export again {advice}, to bring them up to date."
        )
    if corrected:
        notes.append(f"In {len(corrected)} of them, predictions replace rows that errata forbid.")
    return copies, notes


def _without_errata(path: str, document: Mapping[str, Any], cache: ModelCache) -> Mapping[str, Any]:
    """Return the content of one of SGLang's files, with any forbidden rows replaced."""
    name = read_name(f"{SGLANG}/{path}")
    gpu = known_gpu(name.device) if name else None
    if name is None or gpu is None or name.dtype not in BITS:
        return document
    if not CacheView(cache, str(arch_of(gpu))).errata():
        return document
    rows = {m: row for m, row in rows_in(document).items() if isinstance(row, dict)}
    allowed = rows_without_errata(name._replace(engine=SGLANG), gpu, cache, rows)
    return {**document, **{str(m): row for m, row in allowed.items()}}


def _describe_overrides(shipped: ShippedFiles, root: Path, copies: Mapping[str, str]) -> list[str]:
    """Name the files that have other rows than the engine's own file of the same name."""
    overrides = []
    for path in tuned_paths(root):
        same_name = [] if path in copies else shipped.paths_named(path.rpartition("/")[2])
        with suppress(InvalidInput):  # The engine's own file is damaged, so nothing is lost.
            versions = [rows_in(shipped.document(other)) for other in same_name]
            if versions and _rows_at(root / path) not in versions:
                overrides.append(path)
    if not overrides:
        return []
    return [
        f"These files in the folder take the place of tuned ones that {shipped.title} has: "
        f"{some_of(overrides, _MAX_LISTED_FILES)}. Delete any that an earlier export predicted."
    ]


def _read_checksums(folder: Path) -> dict[str, str]:
    """Return the checksum that each copy had when it was written, by its path under configs/."""
    if not os.path.isfile(folder / COPIES_FILE):
        return {}
    checksums = {}
    with open_text(folder / COPIES_FILE) as stream:
        for line in stream:
            checksum, _, path = line.strip().partition(f"  {_SGLANG_SUBFOLDER}/")
            if TUNED_PATH.fullmatch(path):
                checksums[path] = checksum
    return checksums


def _checksum_of(path: Path) -> str | None:
    """Return the checksum of a plain file. A link is the user's, so it has none."""
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()
    return None


def _rows_at(path: Path) -> Rows | None:
    with suppress(InvalidInput):
        if os.path.isfile(path):
            return rows_in(read_json(path))
    return None
