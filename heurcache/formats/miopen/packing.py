"""The work of `heurcache pack`: making packages that carry test vectors.

A package is made from a set of MIOpen's model files, or from a user's own ONNX graphs and metadata.
"""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from heurcache._runtime.text import brief
from heurcache.devices.names import Arch, parse_arch
from heurcache.errors import InvalidInput, ModelCorrupt
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.miopen.documents import blame, parse_document
from heurcache.formats.miopen.models import (
    ALL_SUFFIXES,
    SET_FILE,
    SUFFIX,
    FileSet,
    set_of,
    translate_set,
    with_origin,
)
from heurcache.formats.miopen.newer import why_newer
from heurcache.formats.miopen.short_metadata import complete_metadata
from heurcache.formats.miopen.translation import TWO_TOWER_RECIPE, describe_two_tower
from heurcache.model.build import assemble
from heurcache.model.metadata import Metadata
from heurcache.model.package import METADATA, Package, check_solver_name, read_file
from heurcache.model.recipes import input_recipe
from heurcache.model.recipes.plain import ConvRecipe
from heurcache.onnx_graph.reading import stated_widths
from heurcache.ranking.verification import with_checks

_log = logging.getLogger(__name__)

_USAGE_HINT = (
    "Give files of MIOpen's (*.tn.model), or an input encoder, a config encoder, "
    "perhaps a scorer (*.onnx, in that order) and metadata (*.json)."
)
# These recipes give their graph one column for each param, so its width can be checked early.
_PLAIN_RECIPES = ("conv-1", "fields-1", "one-hot-1")

# A package's test vectors are its answers for these problems and for a few candidates.
_MAX_TEST_CANDIDATES = 8
_TEST_PROBLEMS = (
    ConvProblem((32, 64, 56, 56), (128, 64, 3, 3), padding=1, dtype="fp16", layout="NHWC"),
    ConvProblem((8, 256, 28, 20), (512, 256, 1, 1), 2, direction="backward_data"),
    ConvProblem((2, 32, 9, 9), (64, 8, 3, 3), groups=4, dtype="bf16", direction="backward_weights"),
)


def packages_from(paths: Sequence[Path], arch: str | None, solver: str | None) -> list[Package]:
    """Return a package for each model in these files and folders.

    For MIOpen's files, `arch` and `solver` choose among the sets. For a user's own graphs, they
    override what the metadata says.
    """
    check_solver_name(solver)
    files = list(dict.fromkeys(file for path in paths for file in _files_at(path)))
    if all(file.name.endswith(ALL_SUFFIXES) for file in files):
        packages = [translate_set(chosen)[0] for chosen in _chosen_sets(files, arch, solver)]
    else:
        packages = [_package_from_onnx(files, arch, solver)]
    return [_with_test_vectors(_for_device(package, arch)) for package in packages]


def _files_at(path: Path) -> list[Path]:
    """Return a file itself, or the files to pack in a folder. There, ONNX graphs come first."""
    try:
        names = sorted(os.listdir(path))
    except NotADirectoryError:
        return [path]
    except OSError as error:
        raise InvalidInput(f"{path}: cannot read it: {error.strerror}") from error
    names = [name for name in names if not name.startswith(".")]
    wanted = [name for name in names if name.lower().endswith(".onnx")]
    if wanted:
        documents = [
            name for name in names if name.lower().endswith((".json", f"metadata{SUFFIX}"))
        ]
        wanted += [METADATA] if METADATA in documents else documents
    else:
        wanted = _readable_sets(path, [name for name in names if name.endswith(ALL_SUFFIXES)])
    if not wanted:
        raise InvalidInput(f"{path}: nothing to pack in it. {_USAGE_HINT}")
    return [path / name for name in wanted]


def _readable_sets(folder: Path, names: list[str]) -> list[str]:
    """Return the files of the sets that we can read, and warn about MIOpen's other files.

    If none can be read, all are returned, so that `set_of` will say why.
    """
    newer = [name for name in names if why_newer(folder / name)]
    readable = [name for name in names if SET_FILE.fullmatch(name) and name not in newer]
    if not readable:
        return newer or names
    unsupported = [name for name in names if name not in readable and name not in newer]
    for files, what in ((newer, "of a newer kind"), (unsupported, "that are not supported")):
        if files:
            _log.warning("%s: passed over models %s: %s", folder, what, brief(files))
    return readable


def _chosen_sets(files: list[Path], arch: str | None, solver: str | None) -> list[FileSet]:
    """Return the sets that these files belong to, narrowed to the arch and the solver if given."""
    arch_name = parse_arch(arch).name if arch else None
    matching = files
    if arch_name:
        prefixes = f"{arch_name}.", f"{arch_name}_"
        matching = [file for file in matching if file.name.startswith(prefixes)]
    if solver:
        matching = [file for file in matching if f"_{solver}_" in file.name]
    if not matching:
        wanted = " ".join(filter(None, (arch_name, solver)))
        raise InvalidInput(f"no set for {wanted} among {brief([file.name for file in files])}")
    sets: dict[tuple[str, str | None], FileSet] = {}
    for file_set in map(set_of, matching):
        first = sets.setdefault((file_set.arch, file_set.solver), file_set)
        if first != file_set:
            raise InvalidInput(f"{first.paths[0]} and {file_set.paths[0]} would make the same file")
    return list(sets.values())


def _package_from_onnx(files: list[Path], arch: str | None, solver: str | None) -> Package:
    graphs = [file for file in files if file.suffix.lower() == ".onnx"]
    documents = [file for file in files if file not in graphs]
    if len(graphs) not in (2, 3) or len(documents) != 1:
        raise InvalidInput(f"cannot pack {brief([file.name for file in files])}. {_USAGE_HINT}")
    graphs.sort(key=_graph_order)
    contents = [read_file(file) for file in graphs]
    widths = [_input_width(file, graph) for file, graph in zip(graphs, contents, strict=True)]
    data = read_file(documents[0])
    with blame(documents[0]):
        document = parse_document(data)
        arch = arch or document.get("arch") or document.get("gpu", {}).get("arch")
        solver = solver or document.get("solver") or document.get("solver_name")
        if not arch:
            raise ModelCorrupt('it names no "arch"; add one, or give --arch')
        name = parse_arch(arch).name
        if "kernel_str_mapping" in document:  # Only MIOpen's two-tower metadata has this key.
            if not solver:
                raise ModelCorrupt("it has no solver_name; give --solver")
            metadata = describe_two_tower(document, (widths[0], widths[1]), name, solver)
            metadata = with_origin(metadata, document, [file.name for file in files])
        else:
            metadata = complete_metadata(document | {"arch": name, "solver": solver})
        sides = metadata.input, metadata.config
        for side, file, width in zip(sides, graphs, widths, strict=False):
            if side.recipe in _PLAIN_RECIPES and width and width != len(side.params):
                raise ModelCorrupt(
                    f"it gives {file.name} a width of {len(side.params)} "
                    f"({brief(list(side.params))}), but that takes {width}"
                )
        return _for_device(assemble(metadata, *contents), arch)


def _graph_order(file: Path) -> tuple[bool, bool]:
    """Put the input encoder first and any scorer last, as far as the files' names tell.

    Names count for more than the order given, since a glob or a folder lists files alphabetically.
    """
    return "score" in file.name, "config" in file.name.lower()


def _input_width(file: Path, graph: bytes) -> int:
    """Return the width that a graph's first input states, or 0."""
    with blame(str(file)):
        return next(iter(stated_widths(graph)), None) or 0


def _for_device(package: Package, arch: str | None) -> Package:
    """Record the compute units that `arch` gives, if it gives any.

    An arch such as `gfx942@80` makes a model that serves only devices with that count. A product's
    name such as `MI308X` only records the count that the model was trained on.
    """
    device = parse_arch(arch) if arch else Arch(package.metadata.arch)
    metadata = package.metadata
    if arch and "@" in arch:
        metadata = metadata._replace(compute_units=device.compute_units)
    elif device.compute_units and not metadata.trained_compute_units:
        metadata = metadata._replace(trained_compute_units=[device.compute_units])
    return package._replace(metadata=metadata)


def _with_test_vectors(package: Package) -> Package:
    """Store the model's own answers to a few problems, unless it already has test vectors."""
    metadata = package.metadata
    if metadata.checks:
        return package
    problems: Sequence[Any] = _TEST_PROBLEMS
    if not isinstance(input_recipe(metadata.input), ConvRecipe):
        problems = [{name: 16 * (i + 2) for i, name in enumerate(metadata.input.params)}]
    package = with_checks(package, problems, _sample_candidates(metadata))
    for check in package.metadata.checks:
        if not all(map(math.isfinite, [*check["encoding"], *check.get("values", ())])):
            raise ModelCorrupt(f"the encoders give NaN or infinity for {brief(check['problem'])}")
    return package


def _sample_candidates(metadata: Metadata) -> list[Any]:
    """Return some of the model's candidates, or made-up ones if it has none of its own."""
    samples: list[Any] = [known.name for known in metadata.candidates]
    if metadata.config.recipe == TWO_TOWER_RECIPE:
        for kernel, positions in metadata.config.options["kernel_str_mapping"].items():
            samples.append(f"{kernel}<{', '.join(['32'] * len(positions))}>+2")
    elif metadata.config.recipe == "fields-1" and not samples:
        samples.append({name: 16 * (i + 1) for i, name in enumerate(metadata.config.params)})
    return samples[:_MAX_TEST_CANDIDATES]
