"""Assembling a model's package from its graphs and its metadata."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache._runtime.text import brief
from heurcache.devices.names import parse_arch
from heurcache.errors import InvalidInput, ModelCorrupt
from heurcache.families.base import Candidate
from heurcache.model import package as hcm
from heurcache.model.members import open_graph
from heurcache.model.metadata import Metadata
from heurcache.model.model import Model, load_model
from heurcache.model.recipes import config_recipe
from heurcache.model.recipes.base import ConfigRecipe, Unencodable


def assemble(
    metadata: Metadata, input_encoder: bytes, config_encoder: bytes, scorer: bytes | None = None
) -> hcm.Package:
    """Join graphs and metadata into a package, and precompute the known candidates' encodings."""
    members = {hcm.INPUT_ENCODER: input_encoder, hcm.CONFIG_ENCODER: config_encoder}
    if scorer is not None:
        members[hcm.SCORER] = scorer
    members[hcm.ENCODINGS] = b""
    if metadata.candidates:
        candidates = [known.name for known in metadata.candidates]
        features = candidate_features(config_recipe(metadata.config), candidates)
        session = open_graph(members, hcm.CONFIG_ENCODER, file_name_of(metadata), features)
        # The encoder has a second output only if the model predicts times.
        outputs = session.run(features)
        for name, encodings in zip((hcm.ENCODINGS, hcm.TIME_ENCODINGS), outputs, strict=False):
            members[name] = np.asarray(encodings, "<f4").tobytes()
    return hcm.Package(metadata, members)


def open_package(package: hcm.Package) -> Model:
    """Load a package just as if it had been saved, without touching the disk."""
    return load_model(Path(file_name_of(package.metadata)), hcm.pack(package))


def file_name_of(metadata: Metadata) -> str:
    """Return the name of the model's file. The metadata must use its arch's standard spelling."""
    arch = metadata.device
    standard = parse_arch(str(arch))
    if standard != arch:
        raise InvalidInput(
            f"a model's arch must be spelt {standard.name}, not {brief(metadata.arch)}"
        )
    return hcm.file_name(arch, metadata.solver)


def candidate_features(recipe: ConfigRecipe, candidates: Sequence[Candidate]) -> Floats:
    """Return the config encoder's input for a model's own candidates, or raise `ModelCorrupt`."""
    rows = []
    for candidate in candidates:
        try:
            rows.append(recipe.row(candidate))
        except Unencodable as error:
            raise ModelCorrupt(f"its candidate {brief(candidate)}: {error}") from error
    return recipe.features(np.array(rows, np.float32))
