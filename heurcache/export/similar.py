"""Which tuned files are for the same layer as a wanted file, and which are nearest to it."""

import math
from collections.abc import Iterable
from contextlib import suppress

from heurcache.devices.gpus import Gpu
from heurcache.errors import InvalidProblem
from heurcache.export.engines import TITLES
from heurcache.families.serving.layer import SGLANG, gpu_for
from heurcache.formats.serving.files import FileName
from heurcache.formats.serving.kept import TunedFile


def known_gpu(device: str) -> Gpu | None:
    """Return the GPU that a file's name means, or `None` if heurcache does not know it."""
    with suppress(InvalidProblem):
        return gpu_for(device)
    return None


def is_same_device(first: FileName, second: FileName) -> bool:
    """Say whether two files are for one model of GPU, however their names spell it."""
    gpu = known_gpu(first.device)
    return first.device == second.device or (gpu is not None and gpu == known_gpu(second.device))


def files_of_layer(files: Iterable[TunedFile], name: FileName, gpu: Gpu) -> list[TunedFile]:
    """Return the files of either engine that are for this layer on this GPU, the best first."""
    matches = [
        file
        for file in files
        if _sizes(file.name) == _sizes(name)
        and _variant(file.name) == _variant(name)
        and (file.name.device == name.device or known_gpu(file.name.device) == gpu)
    ]

    def preference(file: TunedFile) -> tuple[object, ...]:
        return (
            is_same_device(file.name, name),
            file.release is None,
            file.name.engine == name.engine,
            file.name.device == name.device,
            file.triton_version,
        )

    return sorted(matches, key=preference, reverse=True)


def nearest_file(files: Iterable[TunedFile], name: FileName, gpu: Gpu) -> TunedFile | None:
    """Return the file that is most like this layer on this GPU. Of equals, the first counts."""
    of_known_gpus = [file for file in files if known_gpu(file.name.device)]
    return min(of_known_gpus, key=lambda file: _distance(file.name, name, gpu), default=None)


def describe_nearest(nearest: FileName, name: FileName, gpu: Gpu) -> list[str]:
    """Return notes that name the nearest tuned file, and say how the layer differs from it."""
    nearest_sizes = _sizes(nearest)
    differences = [
        f"{axis} {size} instead of {nearest_sizes.get(axis)}"
        for axis, size in _sizes(name).items()
        if size != nearest_sizes.get(axis)
    ]
    if _variant(nearest) != _variant(name):
        differences.append("another type or quantisation")
    if gpu_for(nearest.device) != gpu:
        differences.append("another GPU: no tuned file is of this one")
    return [
        f"The nearest in the training data is {TITLES[nearest.engine]}'s {nearest}.",
        f"Yours has {', '.join(differences)}.",
    ]


def _sizes(name: FileName) -> dict[str, int]:
    if name.experts is None:
        return {"N": name.n, "K": name.k or 1}
    # SGLang counts the width of int4 weights in bytes, which hold two weights each.
    is_in_bytes = name.engine == SGLANG and name.dtype == "int4_w4a16"
    return {"experts": name.experts, "width": 2 * name.n if is_in_bytes else name.n}


def _variant(name: FileName) -> tuple[object, ...]:
    """Return all that a name says of its layer, apart from the sizes."""
    return name.dtype, name.block_n, name.block_k, name.per_channel, name.down


def _distance(other: FileName, name: FileName, gpu: Gpu) -> tuple[float, ...]:
    """Return a key that sorts files by how unlike `name` they are. The GPU matters most."""
    other_gpu = gpu_for(other.device)
    sizes = zip(_sizes(other).values(), _sizes(name).values(), strict=True)
    return (
        other_gpu.is_amd != gpu.is_amd,
        other_gpu.arch != gpu.arch,
        other_gpu != gpu,
        abs(math.log(other_gpu.tflops / gpu.tflops)),
        _variant(other) != _variant(name),
        sum(abs(math.log(max(other_size, 1) / size)) for other_size, size in sizes),
        other.device != name.device,
        other.engine != name.engine,
    )
