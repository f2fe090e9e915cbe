"""The tuned files of the vLLM or SGLang that is installed here. Neither engine is imported."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from heurcache.formats.serving.packages import CONFIG_FOLDERS, TUNED_PATH

# `--install` keeps a copy of each file that it puts into an engine's folder, under these names.
COPIES_FOLDER = ".heurcache"
COPY_SUFFIX = ".installed"


def package_folder(engine: str) -> Path | None:
    """Return the folder of the engine's package, or `None` if it is not installed."""
    try:
        spec = find_spec(engine)
    except (ImportError, ValueError):
        return None
    locations = list(spec.submodule_search_locations or ()) if spec else []
    return Path(locations[0]) if locations else None


def config_folder(engine: str, solver: str) -> Path | None:
    """Return the installed engine's folder of tuned files for a kernel, if there is one."""
    package = package_folder(engine)
    if package is None:
        return None
    folders = (package / folder for folder in CONFIG_FOLDERS[engine, solver])
    return next((folder for folder in folders if folder.is_dir()), None)


def tuned_paths(folder: Path) -> list[str]:
    """Return the path of each tuned file under a folder that is laid out as an engine's is."""
    paths = [*folder.glob("*.json"), *folder.glob("triton_*/*.json")]
    relative = (path.relative_to(folder).as_posix() for path in paths if path.is_file())
    return sorted(filter(TUNED_PATH.fullmatch, relative))


def engines_own_paths(folder: Path) -> list[str]:
    """Return `tuned_paths` without the files that heurcache put there, which may be predictions."""
    return [path for path in tuned_paths(folder) if not is_from_heurcache(folder / path)]


def copy_of(path: Path) -> Path:
    """Return where the copy of a file that heurcache puts at `path` is kept."""
    return path.parent / COPIES_FOLDER / f"{path.name}{COPY_SUFFIX}"


def is_from_heurcache(path: Path) -> bool:
    """Say whether heurcache put this file into an engine's folder, and nobody has changed it."""
    with suppress(OSError):
        is_plain = path.is_file() and not path.is_symlink()
        return is_plain and copy_of(path).read_bytes() == path.read_bytes()
    return False
