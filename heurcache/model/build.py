"""Making a model file from its graphs, checking one, and saving it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache._runtime.text import brief
from heurcache.devices.names import parse_arch
from heurcache.errors import InvalidInput, ModelCorrupt
from heurcache.families.base import Candidate
from heurcache.model import package as hcm
from heurcache.model.metadata import Metadata
from heurcache.model.model import Model, load_model
from heurcache.model.network import open_graph
from heurcache.model.recipes import config_recipe
from heurcache.model.recipes.base import ConfigRecipe, Unencodable

# Processors differ in how they round a matrix product; a wrong weight or feature moves far more.
TOLERANCE = 1e-3


def assemble(
    metadata: Metadata, input_encoder: bytes, config_encoder: bytes, scorer: bytes | None = None
) -> hcm.Package:
    """Join graphs and metadata, and precompute the known candidates' encodings."""
    members = {hcm.INPUT_ENCODER: input_encoder, hcm.CONFIG_ENCODER: config_encoder}
    if scorer is not None:
        members[hcm.SCORER] = scorer
    members[hcm.ENCODINGS] = b""
    if metadata.candidates:
        features = candidate_features(
            config_recipe(metadata.config), [k.name for k in metadata.candidates]
        )
        session = open_graph(members, hcm.CONFIG_ENCODER, file_name_of(metadata), features)
        outputs = session.run(features)
        for name, encodings in zip((hcm.ENCODINGS, hcm.TIME_ENCODINGS), outputs, strict=False):
            members[name] = np.asarray(encodings, "<f4").tobytes()
    return hcm.Package(metadata, members)


def open_package(package: hcm.Package) -> Model:
    """Load a package just as if it had been saved, without touching the disk."""
    return load_model(Path(file_name_of(package.metadata)), hcm.pack(package))


def file_name_of(metadata: Metadata) -> str:
    arch = metadata.device
    if parse_arch(str(arch)) != arch:
        proper = parse_arch(str(arch)).name
        raise InvalidInput(f"a model's arch must be spelt {proper}, not {brief(metadata.arch)}")
    return hcm.file_name(arch, metadata.solver)


def candidate_features(recipe: ConfigRecipe, candidates: Sequence[Candidate]) -> Floats:
    rows = []
    for candidate in candidates:
        try:
            rows.append(recipe.row(candidate))
        except Unencodable as error:
            raise ModelCorrupt(f"its candidate {brief(candidate)}: {error}") from error
    return recipe.features(np.array(rows, np.float32))
