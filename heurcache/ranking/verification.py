"""Storing a model's own answers in its file, checking them again, and saving only what passes."""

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
from heurcache.model.model import Model, load_model, network_of
from heurcache.ranking.ranker import Ranker

# Processors differ in how they round a matrix product; a wrong weight or feature moves far more.
TOLERANCE = 1e-3
_CHECKED_VALUES = 8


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
            fresh = network.encode_configs(candidate_features(network.config, model.candidates))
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
    path = Path(folder, file_name_of(package.metadata))
    data = hcm.pack(package)
    verify(load_model(path, data))
    write_atomically(path, data)
    return path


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
