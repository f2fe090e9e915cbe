"""`Model`: what users see of one loaded model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from heurcache._runtime.arrays import Floats
from heurcache.errors import InvalidProblem, ModelCorrupt
from heurcache.families.base import Candidate
from heurcache.model.network import Network
from heurcache.model.package import Package, digest_of, read_file, unpack
from heurcache.model.recipes.plain import read_numbers


class Model:
    """An input encoder, a config encoder and metadata. Any number of threads may share a model.

    A model is checked in full when it is loaded. It keeps working after a cache has dropped it.
    """

    __slots__ = ("__weakref__", "_network")

    def __init__(self, package: Package, path: str | Path, digest: str) -> None:
        self._network = Network(package, os.fspath(path), digest)

    @property
    def arch(self) -> str:
        """The GPU architecture that the model is for."""
        return self._network.metadata.arch

    @property
    def solver(self) -> str | None:
        """The solver whose configurations it ranks, or `None` if it ranks solvers."""
        return self._network.metadata.solver

    @property
    def path(self) -> Path:
        """The file that the model was loaded from."""
        return Path(self._network.path)

    @property
    def digest(self) -> str:
        """The SHA-256 of the model's file."""
        return self._network.digest

    @property
    def input_params(self) -> tuple[str, ...]:
        """The raw fields that `encode_input` takes."""
        return self._network.input.params

    @property
    def config_width(self) -> int:
        """The width of the rows that `encode_configs` takes."""
        return len(self._network.config.params)

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        """The candidates that the model was trained on."""
        return self._network.catalog.names

    def encode_input(self, values: Mapping[str, float]) -> Floats:
        """Encode a problem, given a number for each of `input_params`, as a float32 vector."""
        numbers = read_numbers(values, self.input_params, InvalidProblem)
        row = np.array([[numbers[name] for name in self.input_params]], np.float32)
        score_encodings = self._network.encode_inputs(self._network.input.features(row))[0]
        encoding: Floats = score_encodings[0]
        return encoding

    def encode_configs(self, rows: ArrayLike) -> Floats:
        """Encode `(n, config_width)` raw rows as a float32 matrix of n rows."""
        expected = f"rows must be finite numbers in the shape (n, {self.config_width})"
        try:
            with np.errstate(over="ignore"):
                matrix = np.array(rows, np.float32, order="C")
        except (ArithmeticError, TypeError, ValueError) as error:
            raise InvalidProblem(f"{expected}: {error}") from error
        if matrix.shape in ((0,), (0, self.config_width)):
            return self._network.known.score[:0]
        if matrix.ndim != 2 or matrix.shape[1] != self.config_width:
            raise InvalidProblem(f"{expected}, not {matrix.shape}")
        if not np.isfinite(matrix).all():
            raise InvalidProblem(f"{expected}, but some are NaN or infinite")
        return self._network.encode_configs(self._network.config.features(matrix)).score

    def __repr__(self) -> str:
        return f"<Model {os.path.basename(self._network.path)} {self._network.digest[:12]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the file's name. The file must be there, unchanged, when this is loaded."""
        return _unpickle_model, (os.path.abspath(self._network.path), self._network.digest)

    def __copy__(self) -> "Model":
        return self

    def __deepcopy__(self, memo: object) -> "Model":
        return self


def network_of(model: Model) -> Network:
    """Unwrap a model. Code that has a `Ranker` reads `ranker.network` instead."""
    return model._network  # noqa: SLF001


def load_model(path: str | Path, data: bytes | None = None) -> Model:
    """Load the `.hcm` file at `path`, or `data` as if it were that file. Raises `ModelCorrupt`."""
    data = read_file(path) if data is None else data
    try:
        package = unpack(data)
    except ModelCorrupt as error:
        raise ModelCorrupt(f"{path}: {error}") from error.__cause__
    return Model(package, path, digest_of(data))


def _unpickle_model(path: str, digest: str) -> Model:
    data = read_file(path)
    if digest_of(data) != digest:
        raise ModelCorrupt(f"{path}: it has changed since its model was pickled")
    return load_model(path, data)
