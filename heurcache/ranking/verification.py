"""Test vectors: a model's own answers, stored in its file so that they can be checked later."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from heurcache._runtime.files import StrPath, write_atomically
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput, ModelCorrupt
from heurcache.families.base import Candidate
from heurcache.model import package as hcm
from heurcache.model.build import candidate_features, file_name_of, open_package
from heurcache.model.model import Model, load_model
from heurcache.model.network import Network
from heurcache.ranking.ranker import Ranker

# Processors round a matrix product differently, but a wrong weight or feature changes far more.
TOLERANCE = 1e-3
# A test vector stores this many numbers of the problem's encoding, and this many candidates.
_CHECKED_VALUES = 8


def with_checks(
    package: hcm.Package, problems: Iterable[Any], candidates: Sequence[Candidate] | None = None
) -> hcm.Package:
    """Store the model's present answers for a few problems, for `verify` to compare with."""
    ranker = Ranker(open_package(package))
    checks = []
    for problem in problems:
        names = candidates
        if names is None and ranker.model.candidates:
            names = ranker.rank(problem).names[:_CHECKED_VALUES]
        check: dict[str, Any] = {
            "problem": ranker.network.family.to_json(problem),
            "candidates": list(names or ()),
        }
        for name, values in _answers(ranker, problem, names).items():
            check[name] = [float(f"{value:.6g}") for value in values]
        checks.append(check)
    return package._replace(metadata=package.metadata._replace(checks=checks))


def verify(model: Model) -> int:
    """Check what loading a model does not: its stored encodings and its test vectors.

    Returns the number of test vectors. Raises `ModelCorrupt` at the first difference.
    """
    ranker = Ranker(model)
    network = ranker.network
    _verify_encodings(network)
    for number, check in enumerate(network.metadata.checks, 1):
        try:
            answers = _answers(ranker, check.get("problem"), check.get("candidates"))
        except InvalidInput as error:
            raise ModelCorrupt(f"{model.path}: test vector {number}: {error}") from error
        for name, values in answers.items():
            if not _is_close(check.get(name), values):
                raise ModelCorrupt(
                    f"{model.path}: test vector {number} gives the {name} {brief(values)}, "
                    f"but {brief(check.get(name))} were stored"
                )
    return len(network.metadata.checks)


def save(package: hcm.Package, folder: StrPath) -> Path:
    """Write the model into `folder` under its standard name, but only if it passes `verify`."""
    path = Path(folder, file_name_of(package.metadata))
    data = hcm.pack(package)
    verify(load_model(path, data))
    write_atomically(path, data)
    return path


def _verify_encodings(network: Network) -> None:
    """Check that the config encoder still gives the encodings that the file stores."""
    if not network.catalog.names:
        return
    try:
        fresh = network.encode_configs(candidate_features(network.config, network.catalog.names))
    except ModelCorrupt as error:
        raise ModelCorrupt(f"{network.path}: {error}") from error
    for stored, computed in zip(network.known, fresh, strict=True):
        if stored is not None and not _is_close(stored, computed):
            raise ModelCorrupt(f"{network.path}: its stored encodings are not its encoder's")


def _answers(ranker: Ranker, problem: Any, candidates: Any) -> Mapping[str, list[float]]:
    """Return the numbers of one test vector, under the keys that the file stores them by."""
    network = ranker.network
    features = network.features([network.accept(problem)])
    score_encodings = network.encode_inputs(features)[0]
    answers = {"encoding": score_encodings[0, :_CHECKED_VALUES].tolist()}
    if candidates:
        if not isinstance(candidates, (list, tuple)):
            raise InvalidInput(f"candidates must be a list, not {brief(candidates)}")
        answers["values"] = ranker.raw_values(problem, candidates)
    return answers


def _is_close(stored: Any, computed: Any) -> bool:
    """Compare with numbers from a file, which may not be numbers at all."""
    try:
        expected = np.asarray(stored, np.float64)
    except (ArithmeticError, TypeError, ValueError):
        return False
    return expected.shape == np.shape(computed) and np.allclose(
        computed, expected, rtol=TOLERANCE, atol=TOLERANCE
    )
