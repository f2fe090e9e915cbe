"""Chooses the models to test, and copies them to where the scenarios may swap and damage them.

The scratch folder has a subfolder for each of `VERSIONS`. One holds the models as they are, and the
other holds an altered copy of each, to swap in. The user's own files are only ever read.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from heurcache._runtime.files import write_atomically
from heurcache.cache.locate import Key, available, describe_archs, keys_tried, locate
from heurcache.cache.settings import SHIPPED
from heurcache.devices.names import Arch, parse_arch
from heurcache.errors import ModelCorrupt, ModelNotFound
from heurcache.model import package as hcm

VERSIONS = ("original", "altered")

DEFAULT_SOLVER = "ConvHipImplicitGemmGroupFwdXdlops"
DEFAULT_KEYS = (Key(Arch("gfx942"), DEFAULT_SOLVER), Key(Arch("gfx950"), DEFAULT_SOLVER))

ModelFiles = dict[Key, tuple[Path, ...]]


class Target(NamedTuple):
    """A model under test, with its files' names and the folder that they were copied from."""

    arch: str
    solver: str | None
    files: tuple[str, ...]
    origin: str

    def __str__(self) -> str:
        return f"{self.arch} {self.solver}" if self.solver else self.arch


def choose(
    folders: Sequence[Path], archs: Sequence[str], solver: str | None, own: Sequence[Path] = ()
) -> ModelFiles:
    """Find the models that the command's options select.

    `own` are those of `folders` that the user named.
    """
    hcm.check_solver_name(solver)
    if archs:
        keys = [key for arch in archs for key in _keys_for_arch(folders, parse_arch(arch), solver)]
    elif solver is None and not own:
        keys = list(DEFAULT_KEYS)
    else:
        keys = [key for key in available(own or folders) if solver in (None, key.solver)]
        if not keys:
            raise _no_models_error(f"for {solver}" if solver else "at all", own or folders)
    return {key: locate(folders, key) for key in keys}


def with_second_model(models: ModelFiles) -> ModelFiles:
    """If there is only one model, add a shipped one. Mixing and eviction need two."""
    if len(models) > 1:
        return models
    names = {key.arch.name for key in models}
    others = [key for key in available([SHIPPED]) if key.arch.name not in names]
    others.sort(key=lambda key: key not in DEFAULT_KEYS)
    return models | {key: locate([SHIPPED], key) for key in others[:1]}


def copy_models(scratch: Path, models: ModelFiles) -> tuple[Target, ...]:
    """Copy the models into `scratch`, and make an altered copy of each."""
    targets = []
    for key, paths in models.items():
        for path in paths:
            data = hcm.read_file(path)
            altered = _altered_copy(path, data) if path == paths[-1] else data
            for version, content in zip(VERSIONS, (data, altered), strict=True):
                write_atomically(scratch / version / path.name, content)
        names = tuple(path.name for path in paths)
        targets.append(Target(str(key.arch), key.solver, names, str(paths[0].parent)))
    return tuple(targets)


def _keys_for_arch(folders: Sequence[Path], device: Arch, solver: str | None) -> list[Key]:
    solvers = [solver]
    if solver is None:
        solvers = [key.solver for key in available(folders) if key.arch in device.widening()]
        if not solvers:
            raise _no_models_error(f"for {device}", folders)
    return [keys_tried(folders, [device], name)[-1] for name in solvers]


def _no_models_error(which: str, folders: Sequence[Path]) -> ModelNotFound:
    return ModelNotFound(
        f"no model {which} in {', '.join(map(str, folders))}. "
        f"Archs with models: {describe_archs(folders)}."
    )


def _altered_copy(path: Path, data: bytes) -> bytes:
    """Return a valid file with a different digest. A packed model also gives different scores."""
    if path.suffix != hcm.SUFFIX:
        return data + b"\n"
    try:
        metadata, members = hcm.unpack(data)
    except ModelCorrupt as error:
        raise ModelCorrupt(f"{path}: {error}") from error
    encodings = members[hcm.ENCODINGS]
    row_bytes = len(encodings) // max(1, len(metadata.candidates))
    # We rotate the candidates' encodings by one row, since invented values could be outside the
    # range that the model's scorer accepts.
    rotated = encodings[row_bytes:] + encodings[:row_bytes]
    metadata = metadata._replace(provenance={"twin_of": hcm.digest_of(data)})
    return hcm.pack(hcm.Package(metadata, {**members, hcm.ENCODINGS: rotated}))
