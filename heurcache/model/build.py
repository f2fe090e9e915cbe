"""Making a model file from its graphs, checking one, and saving it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from heurcache._runtime.files import StrPath, write_atomically
from heurcache._runtime.text import brief
from heurcache.devices.names import parse_arch
from heurcache.errors import InvalidInput, ModelCorrupt
from heurcache.families.base import Candidate
from heurcache.model import package as hcm
from heurcache.model.graph import Floats
from heurcache.model.metadata import Metadata
from heurcache.model.model import Model, load_model, network_of
from heurcache.model.network import open_graph
from heurcache.model.ranker import Ranker
from heurcache.model.recipes import config_recipe
from heurcache.model.recipes.base import ConfigRecipe, Unencodable

# Processors differ in how they round a matrix product; a wrong weight or feature moves far more.
TOLERANCE = 1e-3
_CHECKED_VALUES = 8


def assemble(
    metadata: Metadata, input_encoder: bytes, config_encoder: bytes, scorer: bytes | None = None
) -> hcm.Package:
    """Join graphs and metadata, and precompute the known candidates' encodings."""
    members = {hcm.INPUT_ENCODER: input_encoder, hcm.CONFIG_ENCODER: config_encoder}
    if scorer is not None:
        members[hcm.SCORER] = scorer
    members[hcm.ENCODINGS] = b""
    if metadata.candidates:
        features = _features(config_recipe(metadata.config), [k.name for k in metadata.candidates])
        session = open_graph(members, hcm.CONFIG_ENCODER, _file_name(metadata), features)
        outputs = session.run(features)
        for name, encodings in zip((hcm.ENCODINGS, hcm.TIME_ENCODINGS), outputs, strict=False):
            members[name] = np.asarray(encodings, "<f4").tobytes()
    return hcm.Package(metadata, members)


def open_package(package: hcm.Package) -> Model:
    """Load a package just as if it had been saved, without touching the disk."""
    return load_model(Path(_file_name(package.metadata)), hcm.pack(package))


def with_checks(
    package: hcm.Package, problems: Iterable[Any], candidates: Sequence[Candidate] | None = None
) -> hcm.Package:
    """Store the model's present answers for a few problems, for `verify` to compare with."""
    model = open_package(package)
    checks = []
    for problem in problems:
        names = candidates
        if names is None and model.candidates:
            names = Ranker(model).rank(problem).names[:_CHECKED_VALUES]
        stored = network_of(model).family.to_json(problem)
        answers = {
            name: [float(f"{value:.6g}") for value in values]
            for name, values in _answers(model, problem, names).items()
        }
        checks.append({"problem": stored, "candidates": list(names or ()), **answers})
    return package._replace(metadata=package.metadata._replace(checks=checks))


def verify(model: Model) -> int:
    """Check what a load does not: the stored encodings and answers. Return how many answers."""
    network = network_of(model)
    if model.candidates:
        try:
            fresh = network.encode_configs(_features(network.config, model.candidates))
        except ModelCorrupt as error:
            raise ModelCorrupt(f"{model.path}: {error}") from error
        for stored, computed in zip(network.known, fresh, strict=True):
            if stored is not None and not _close(stored, computed):
                raise ModelCorrupt(f"{model.path}: its stored encodings are not its encoder's")
    for number, check in enumerate(network.metadata.checks, 1):
        try:
            answers = _answers(model, check.get("problem"), check.get("candidates"))
        except InvalidInput as error:
            raise ModelCorrupt(f"{model.path}: test vector {number}: {error}") from error
        for name, values in answers.items():
            if not _close(check.get(name), values):
                raise ModelCorrupt(
                    f"{model.path}: test vector {number} gives the {name} {brief(values)}, "
                    f"but {brief(check.get(name))} were stored"
                )
    return len(network.metadata.checks)


def save(package: hcm.Package, folder: StrPath) -> Path:
    """Write the model into `folder` under its proper name. Nothing is replaced unless it passes."""
    path = Path(folder, _file_name(package.metadata))
    data = hcm.pack(package)
    verify(load_model(path, data))
    write_atomically(path, data)
    return path


def _file_name(metadata: Metadata) -> str:
    arch = metadata.device
    if parse_arch(str(arch)) != arch:
        proper = parse_arch(str(arch)).name
        raise InvalidInput(f"a model's arch must be spelt {proper}, not {brief(metadata.arch)}")
    return hcm.file_name(arch, metadata.solver)


def _features(recipe: ConfigRecipe, candidates: Sequence[Candidate]) -> Floats:
    rows = []
    for candidate in candidates:
        try:
            rows.append(recipe.row(candidate))
        except Unencodable as error:
            raise ModelCorrupt(f"its candidate {brief(candidate)}: {error}") from error
    return recipe.features(np.array(rows, np.float32))


def _answers(model: Model, problem: Any, candidates: Any) -> Mapping[str, list[float]]:
    network = network_of(model)
    features = network.features([network.accept(problem)])
    answers = {"encoding": network.encode_inputs(features)[0][0, :_CHECKED_VALUES].tolist()}
    if candidates:
        if not isinstance(candidates, (list, tuple)):
            raise InvalidInput(f"candidates must be a list, not {brief(candidates)}")
        answers["values"] = Ranker(model).encoded(candidates).values(features)[0].tolist()
    return answers


def _close(stored: Any, computed: Any) -> bool:
    try:
        expected = np.asarray(stored, np.float64)
    except (ArithmeticError, TypeError, ValueError):
        return False
    return expected.shape == np.shape(computed) and np.allclose(
        computed, expected, rtol=TOLERANCE, atol=TOLERANCE
    )
