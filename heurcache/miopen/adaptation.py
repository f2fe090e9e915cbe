"""What `heurcache adapt` has learnt for one build, as it lies in the user folder.

    heurcache-models/<the build's name>/adapted.json
    heurcache-models/<the build's name>/<a generation>/*.hcm

Each run of `adapt` fills a new generation's folder, and then names it in `adapted.json` by one
rename. So a reader, or a run that is killed, never has a mixture of old and new models.
"""

import json
import os
import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from heurcache._runtime.files import make_folders, open_text, write_atomically
from heurcache._runtime.text import brief
from heurcache.cache.model_cache import ModelCache, default_cache
from heurcache.cache.settings import errata_by_default
from heurcache.errors import InvalidInput
from heurcache.miopen.installation import Installation
from heurcache.miopen.solver_traits import SolverTraits, Witness

FOLDER = "heurcache-models"
INDEX = "adapted.json"
FORMAT = 1
MAX_CHARACTERS = 2**26
# A configuration model has this key in its provenance if all its names came from this build.
OWN_NAMES_KEY = "names_are_the_builds_own"

_GENERATION = re.compile("[0-9a-f]{16}")


class DamagedIndex(InvalidInput):
    """`adapted.json` can be read, but makes no sense."""


@dataclass(frozen=True)
class Adaptation:
    """Besides the models, this holds what lets an advisor do without the files that were read.

    `sources` holds a digest of each database that was read. `inputs` holds a digest of the records
    behind each model, by the model's solver; the solver model's is under the empty name.
    `user_records` counts the records that the user find-db had.
    """

    models_folder: Path
    traits: SolverTraits
    witnesses: Sequence[Witness]
    sources: Collection[str]
    inputs: Mapping[str, str]
    user_records: int


def folder_of(installation: Installation) -> Path:
    return installation.user_folder / FOLDER / installation.name


def read_adaptation(installation: Installation) -> Adaptation | None:
    """Return what was learnt for exactly this build, if anything. Raises `InvalidInput`."""
    path = folder_of(installation) / INDEX
    if not os.path.isfile(path):
        return None
    with open_text(path) as stream:
        text = stream.read(MAX_CHARACTERS)
    try:
        document = json.loads(text)
        if document["format"] != FORMAT:
            raise InvalidInput(
                f"{path} is of format {brief(document['format'])}, which needs a newer heurcache"
            )
        if not _GENERATION.fullmatch(document["generation"]):
            raise ValueError("it names no generation")
        if not (path.parent / document["generation"]).is_dir():
            raise ValueError("the folder of its models is missing")
        return Adaptation(
            path.parent / document["generation"],
            SolverTraits.from_json(document["solvers"]),
            [Witness(str(name), int(size), str(key)) for name, size, key in document["witnesses"]],
            set(document["sources"]),
            dict(document["inputs"]),
            int(document["user_records"]),
        )
    except InvalidInput:
        raise
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DamagedIndex(f"{path} is damaged ({error}); `heurcache adapt` replaces it") from error


def adapted_folders(installation: Installation) -> list[Path]:
    """Return the folder of the build's adapted models, if it has one, to put before all others."""
    adaptation = read_adaptation(installation)
    return [adaptation.models_folder] if adaptation else []


def cache_for(adaptation: Adaptation | None) -> ModelCache:
    """Return the process-wide cache, or one that looks at the adapted models before its folders."""
    if adaptation is None:
        return default_cache()
    folders = [adaptation.models_folder, *default_cache().folders]
    return ModelCache(folders, errata=errata_by_default())


def new_generation(installation: Installation) -> Path:
    """Make an empty folder for the next models."""
    folder = folder_of(installation) / os.urandom(8).hex()
    try:
        make_folders(folder)
    except OSError as error:
        raise InvalidInput(f"{folder.parent}: cannot write it: {error.strerror}") from error
    return folder


def publish(adaptation: Adaptation, previous: Adaptation | None) -> None:
    """Make the adaptation the one in use, and delete older ones.

    The `previous` one stays, since a running job may still have to load a model from it.
    """
    build_folder = adaptation.models_folder.parent
    document = {
        "format": FORMAT,
        "generation": adaptation.models_folder.name,
        "inputs": adaptation.inputs,
        "sources": sorted(adaptation.sources),
        "witnesses": adaptation.witnesses,
        "user_records": adaptation.user_records,
        "solvers": adaptation.traits.to_json(),
    }
    text = json.dumps(document, indent=1) + "\n"
    write_atomically(build_folder / INDEX, text, owned_like=build_folder)
    kept = {adaptation.models_folder, previous and previous.models_folder}
    for folder in build_folder.iterdir():
        if _GENERATION.fullmatch(folder.name) and folder not in kept:
            shutil.rmtree(folder, ignore_errors=True)
