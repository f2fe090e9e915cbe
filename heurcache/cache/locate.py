"""Finding a model's files in a list of folders."""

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
    rf"({_ARCH})(?:@({_ARCH}))?(?:\.(.+))?\.hcm",
    rf"([a-z0-9]+)()_(.+?)_(?:{'|'.join(_TWO_TOWER_PARTS)})\.tn\.model",
    r"([a-z0-9]+)()(?:_metadata)?()\.tn\.model",
)
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL)


class Key(NamedTuple):
    """One model. The arch has compute units only for a model made for that count."""

    arch: Arch
    solver: str | None

    def __str__(self) -> str:
        return f"the {self.arch} {self.solver or 'solver'} model"


def exists(folders: Sequence[StrPath], key: Key) -> bool:
    """Say whether any file of the model is there, sound or not."""
    return any(_present(path) for paths in _places(folders, key) for path in paths)


def keys_tried(folders: Sequence[StrPath], devices: list[Arch], solver: str | None) -> list[Key]:
    """Return the models that have no file, then the one that answers.

    The narrowest wins: the product's, its compute units', the arch's, and one for any GPU. Before
    the next device's are tried, another product of the same arch stands in.
    """
    keys: list[Key] = []
    for device in devices:
        if device.compute_units and (former := _under_former_name(folders, device, solver)):
            return [*keys, former]
        for key in [Key(arch, solver) for arch in device.widening()]:
            keys += [key] * (key not in keys)
            if exists(folders, key):
                return keys
        if stand_in := _stand_in(folders, device, solver):
            return [*keys, stand_in]
    return keys


def _under_former_name(folders: Sequence[StrPath], device: Arch, solver: str | None) -> Key | None:
    """A name such as rtx4090 was an arch of its own before the product was known."""
    for key in available(folders):
        with contextlib.suppress(ModelNotFound):
            is_alias = key.solver == solver and key.arch.name != device.name
            if is_alias and parse_arch(str(key.arch)) == device:
                stated = unpack(read_file(locate(folders, key)[0])).metadata.arch
                if stated == key.arch.name:  # Else it is a renamed copy, which never answered.
                    return key
    return None


def _stand_in(folders: Sequence[StrPath], device: Arch, solver: str | None) -> Key | None:
    if former := _under_former_name(folders, device, solver):
        return former
    keys = [key for key in available(folders) if key.solver == solver]
    if Key(ANY, solver) in keys and gpu_of(device):
        return Key(ANY, solver)
    siblings = [key for key in keys if key.arch.product and key.arch.name == device.name]
    alike = [key for key in siblings if key.arch.compute_units == device.compute_units] or siblings
    # Among several, a device that does not say which product it is would get one by chance.
    return alike[0] if len(alike) == 1 or (alike and device.product) else None


def locate(folders: Sequence[StrPath], key: Key) -> tuple[Path, ...]:
    """Return the model's file, or MIOpen's set of files, from the first folder that has any."""
    for paths in _places(folders, key):
        missing = [path.name for path in paths if not _present(path)]
        if not missing:
            return paths
        if len(missing) < len(paths):
            raise ModelNotFound(
                f"{paths[0].parent}: MIOpen's set of files for {key} is incomplete; "
                f"missing: {', '.join(missing)}"
            )
    raise _not_found(folders, key)


def available(folders: Sequence[StrPath]) -> list[Key]:
    """Return the models that the folders hold, going by the files' names."""
    keys = set()
    for name in (name for folder in folders for name in _listing(folder)):
        match = next(filter(None, (re.fullmatch(one, name) for one in _NAME_PATTERNS)), None)
        if match:
            with contextlib.suppress(ModelNotFound):  # A stray copy, such as "gfx942.mm (1).hcm".
                check_solver_name(solver := match[3] or None)
                spelt = f"{match[1]}@{match[2]}"
                arch = parse_arch(spelt) if match[2] else Arch(match[1])
                if not match[2] or str(arch) == spelt:
                    keys.add(Key(arch, solver))
    return sorted(keys, key=lambda key: (str(key.arch), key.solver or ""))


def describe_archs(folders: Sequence[StrPath]) -> str:
    """Name the archs that have a model."""
    return ", ".join(dict.fromkeys(str(key.arch) for key in available(folders))) or "none"


def describe_places(folders: Sequence[StrPath], key: Key) -> list[str]:
    """Return an indented line for each file that could hold the model."""
    lines = []
    for folder in folders:
        note = "" if os.path.isdir(folder) else " (not a folder)"
        lines += [f"  {path}{note}" for paths in _places([folder], key) for path in paths]
    return lines


def _places(folders: Sequence[StrPath], key: Key) -> Iterator[tuple[Path, ...]]:
    sets, arch = [[file_name(*key)]], key.arch.name
    if key.arch.compute_units is None:
        parts = (
            [f"_{key.solver}_{p}" for p in _TWO_TOWER_PARTS] if key.solver else ["", "_metadata"]
        )
        sets.append([f"{arch}{part}.tn.model" for part in parts])
    for folder in folders:
        for names in sets:
            yield tuple(Path(folder, name) for name in names)


def _present(path: Path) -> bool:
    # Passing over a folder that cannot be read would let another model answer silently.
    try:
        os.lstat(path)
    except OSError as error:
        if error.errno in _ABSENT:
            return False
        raise ModelCorrupt(f"{path}: it cannot be read: {error.strerror}") from error
    return True


def _listing(folder: StrPath) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _not_found(folders: Sequence[StrPath], key: Key) -> ModelNotFound:
    lines = [f"cannot find {key}. Tried:", *describe_places(folders, key)]
    lines.append(f"Archs with models: {describe_archs(folders)}.")
    others = [one.solver or "(no solver)" for one in available(folders) if one.arch == key.arch]
    if others:
        lines.append(f"Models for {key.arch}: {', '.join(others)}.")
    lenders = [one.arch.name for one in available(folders) if one.solver == key.solver]
    if lender := nearest(key.arch.name, lenders):
        lines.append(
            f"The nearest is {lender}: --borrow {lender} (in Python, borrow={lender!r}) lets its "
            "model answer, out of domain."
        )
    prefix = f"{key.arch.name}_"
    names = [name for folder in folders for name in _listing(folder) if name.startswith(prefix)]
    if key.solver is not None and any(name.endswith(".ktn.model") for name in names):
        lines.append("The .ktn.model files there are KernelTuningNet, which is not supported.")
    return ModelNotFound("\n".join(lines))
