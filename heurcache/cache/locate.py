"""Finds a model's files in a list of folders."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from heurcache._runtime.files import StrPath
from heurcache.devices.names import ANY, Arch, gpu_of, nearest, parse_arch
from heurcache.errors import ModelCorrupt, ModelNotFound
from heurcache.model.package import check_solver_name, file_name, read_file, unpack

_TWO_TOWER_PARTS = ("input_encoder", "kernel_config_encoder", "metadata")
_ARCH = r"[a-z0-9][a-z0-9_-]*"
_NAME_PATTERNS = (
    # One of our own files.
    rf"(?P<arch>{_ARCH})(?:@(?P<variant>{_ARCH}))?(?:\.(?P<solver>.+))?\.hcm",
    # One of the three files of MIOpen's model of a solver's configurations.
    rf"(?P<arch>[a-z0-9]+)_(?P<solver>.+?)_(?:{'|'.join(_TWO_TOWER_PARTS)})\.tn\.model",
    # One of the two files of MIOpen's solver model.
    r"(?P<arch>[a-z0-9]+)(?:_metadata)?\.tn\.model",
)
_RDNA3_OR_LATER = "gfx1[1-9].."
_ABSENT_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL)


class Key(NamedTuple):
    """Identifies one model. `solver` is None for the model that ranks solvers.

    The arch includes a number of compute units only if the model was made for that number.
    """

    arch: Arch
    solver: str | None

    def __str__(self) -> str:
        return f"the {self.arch} {self.solver or 'solver'} model"


def exists(folders: Sequence[StrPath], key: Key) -> bool:
    """Return whether any file of the model exists, even a damaged one."""
    return any(_is_present(path) for paths in _file_sets(folders, key) for path in paths)


def keys_tried(folders: Sequence[StrPath], devices: list[Arch], solver: str | None) -> list[Key]:
    """Return the keys in the order in which they are looked for, up to the first that exists.

    The most specific model wins: the product's, then the one for its number of compute units, then
    the arch's, then a model for any GPU. If none exists, the model of another product of the same
    arch is used. Only after that is the next of `devices` tried.
    """
    keys: list[Key] = []
    for device in devices:
        if device.compute_units and (alias := _named_after_product(folders, device, solver)):
            return [*keys, alias]
        for arch in device.widening():
            key = Key(arch, solver)
            if key not in keys:
                keys.append(key)
            if exists(folders, key):
                return keys
        if substitute := _substitute(folders, device, solver):
            return [*keys, substitute]
    return keys


def _named_after_product(
    folders: Sequence[StrPath], device: Arch, solver: str | None
) -> Key | None:
    """Find a model that was stored with the device's product name as its arch.

    A name such as rtx4090 counted as an arch of its own until heurcache came to know the product,
    and users may still have models from that time.
    """
    for key in available(folders):
        with contextlib.suppress(ModelNotFound):
            is_alias = key.solver == solver and key.arch.name != device.name
            if is_alias and parse_arch(str(key.arch)) == device:
                stated = unpack(read_file(locate(folders, key)[0])).metadata.arch
                # A file that states another arch is a renamed copy, which was never accepted.
                if stated == key.arch.name:
                    return key
    return None


def _substitute(folders: Sequence[StrPath], device: Arch, solver: str | None) -> Key | None:
    """Return the model to use for a device that has none under its own name, if there is one."""
    if alias := _named_after_product(folders, device, solver):
        return alias
    keys = [key for key in available(folders) if key.solver == solver]
    if Key(ANY, solver) in keys and gpu_of(device):
        return Key(ANY, solver)
    siblings = [key for key in keys if key.arch.product and key.arch.name == device.name]
    same_size = [key for key in siblings if key.arch.compute_units == device.compute_units]
    closest = same_size or siblings
    # If the device does not say which product it is, a choice among several would be arbitrary.
    if not closest or (len(closest) > 1 and not device.product):
        return None
    return closest[0]


def locate(folders: Sequence[StrPath], key: Key) -> tuple[Path, ...]:
    """Return the model's file, or MIOpen's set of files, from the first folder that has any."""
    for paths in _file_sets(folders, key):
        missing = [path.name for path in paths if not _is_present(path)]
        if len(paths) > 1 and len(missing) < len(paths) and (refusal := _why_newer(paths[0])):
            raise ModelCorrupt(refusal)
        if not missing:
            return paths
        if len(missing) < len(paths):
            raise ModelNotFound(
                f"{paths[0].parent}: MIOpen's set of files for {key} is incomplete; "
                f"missing: {', '.join(missing)}"
            )
    raise _not_found(folders, key)


def available(folders: Sequence[StrPath]) -> list[Key]:
    """Return the models that the folders hold, judging by the files' names alone."""
    keys = set()
    for folder in folders:
        for name in _listing(folder):
            if key := _key_from_file_name(name):
                keys.add(key)
    return sorted(keys, key=lambda key: (str(key.arch), key.solver or ""))


def _key_from_file_name(name: str) -> Key | None:
    """Return the model that a file belongs to, or None if that is not a model file's name."""
    for name_pattern in _NAME_PATTERNS:
        if match := re.fullmatch(name_pattern, name):
            break
    else:
        return None
    parts = match.groupdict()
    solver, variant = parts.get("solver"), parts.get("variant")
    try:
        check_solver_name(solver)
        if variant is None:
            return Key(Arch(parts["arch"]), solver)
        spelling = f"{parts['arch']}@{variant}"
        arch = parse_arch(spelling)
    except ModelNotFound:  # The file is a stray copy, such as "gfx942.mm (1).hcm".
        return None
    return Key(arch, solver) if str(arch) == spelling else None


def describe_archs(folders: Sequence[StrPath]) -> str:
    """Return a comma-separated list of the archs that have a model."""
    return ", ".join(dict.fromkeys(str(key.arch) for key in available(folders))) or "none"


def describe_places(folders: Sequence[StrPath], key: Key) -> list[str]:
    """Return an indented line for each file that could hold the model."""
    lines = []
    for folder in folders:
        note = "" if os.path.isdir(folder) else " (not a folder)"
        lines += [f"  {path}{note}" for paths in _file_sets([folder], key) for path in paths]
    return lines


def _file_sets(folders: Sequence[StrPath], key: Key) -> Iterator[tuple[Path, ...]]:
    """Yield each set of paths that could hold the model. In a folder, our own file comes first."""
    name_sets = [[file_name(*key)]]
    if key.arch.compute_units is None:  # MIOpen has no models for a number of compute units.
        if key.solver:
            suffixes = [f"_{key.solver}_{part}" for part in _TWO_TOWER_PARTS]
        else:
            suffixes = ["", "_metadata"]
        name_sets.append([f"{key.arch.name}{suffix}.tn.model" for suffix in suffixes])
    for folder in folders:
        for names in name_sets:
            yield tuple(Path(folder, name) for name in names)


def _is_present(path: Path) -> bool:
    # An unreadable folder is an error. If we skipped it, another model would answer silently.
    try:
        os.lstat(path)
    except OSError as error:
        if error.errno in _ABSENT_ERRNOS:
            return False
        raise ModelCorrupt(f"{path}: it cannot be read: {error.strerror}") from error
    return True


def _why_newer(path: Path) -> str | None:
    # This is imported late, since only a folder with MIOpen's own files needs it.
    from heurcache.formats.miopen.newer import why_newer

    return why_newer(path)


def _listing(folder: StrPath) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _not_found(folders: Sequence[StrPath], key: Key) -> ModelNotFound:
    """Build an error that lists where we looked, which models exist, and what the user can try."""
    lines = [f"cannot find {key}. Tried:", *describe_places(folders, key)]
    lines.append(f"Archs with models: {describe_archs(folders)}.")
    solvers = [
        other.solver or "(no solver)" for other in available(folders) if other.arch == key.arch
    ]
    if solvers:
        lines.append(f"Models for {key.arch}: {', '.join(solvers)}.")
    borrowable = [other.arch.name for other in available(folders) if other.solver == key.solver]
    lender = nearest(key.arch.name, borrowable)
    is_miopens = key.arch.name.startswith("gfx") and (key.solver or "Conv").startswith("Conv")
    if is_miopens:
        lines.append(
            "Run `heurcache adapt` where MIOpen is installed. It learns models from that MIOpen's "
            "own databases, and --db then uses them."
        )
    if lender and not (is_miopens and _is_later_radeon(key.arch.name, lender)):
        lines.append(
            f"The nearest is {lender}: --borrow {lender} (in Python, borrow={lender!r}) lets its "
            "model answer, out of domain."
        )
    prefix = f"{key.arch.name}_"
    names = [name for folder in folders for name in _listing(folder) if name.startswith(prefix)]
    if key.solver is not None and any(name.endswith(".ktn.model") for name in names):
        lines.append("The .ktn.model files there are KernelTuningNet, which is not supported.")
    return ModelNotFound("\n".join(lines))


def _is_later_radeon(arch: str, lender: str) -> bool:
    """From RDNA 3 on, other solvers win, and an earlier GPU's model loses to a fixed order."""
    return re.fullmatch(_RDNA3_OR_LATER, arch) is not None and not re.match(_RDNA3_OR_LATER, lender)
