"""The tuned files of the vLLM or SGLang that is installed here. Neither engine is imported."""

from importlib.util import find_spec
from pathlib import Path

from heurcache.formats.serving.packages import CONFIG_FOLDERS, TUNED_PATH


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
