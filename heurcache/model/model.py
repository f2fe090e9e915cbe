"""`Model`: one loaded model, whole and unchanging."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from heurcache._runtime.text import brief
from heurcache.errors import InvalidProblem, ModelCorrupt
from heurcache.families.conditions import Facts, violations
from heurcache.model.catalog import Catalog, candidate_key, remember
from heurcache.model.graph import Floats
from heurcache.model.metadata import Candidate, Metadata
from heurcache.model.network import Network
from heurcache.model.package import Package, digest_of, read_file, unpack
from heurcache.model.pool import Pool
from heurcache.model.recipes import config_recipe, input_recipe

if TYPE_CHECKING:
    from pathlib import Path

    from numpy.typing import ArrayLike

# Callers mostly pass the same few lists again and again. Bounded in lists and in candidates.
_MOST_POOLS = 64
_POOL_BUDGET = 2**15


class Model:
    """An input encoder, a config encoder and metadata. Any number of threads may share it.

    It is checked in full before it exists, and keeps working after a cache has dropped it.
    """

    __slots__ = (
        *("__weakref__", "_catalog", "_config", "_digest", "_input", "_metadata", "_network"),
        *("_path", "_pools", "_size_bytes"),
    )

    def __init__(self, package: Package, path: str | Path, digest: str) -> None:
        self._metadata = metadata = package.metadata
        self._path, self._digest = os.fspath(path), digest
        self._size_bytes = sum(map(len, package.members.values()))
        try:
            self._input = input_recipe(metadata.input)
            self._config = config_recipe(metadata.config)
        except ModelCorrupt as error:
            raise ModelCorrupt(f"{path}: {error}") from error
        self._catalog = Catalog(metadata.candidates)
        if len(self._catalog.index) < len(metadata.candidates):
            raise ModelCorrupt(f"{path}: it lists a candidate twice")
        probes = (
            self._input.features(np.ones((2, len(self._input.params)), np.float32)),
            self._config.features(np.zeros((2, len(self._config.params)), np.float32)),
        )
        self._network = Network(package.members, len(metadata.candidates), probes, str(path))
        self._pools: dict[tuple[Hashable, ...], Pool] = {}

    @property
    def arch(self) -> str:
        return self._metadata.arch

    @property
    def solver(self) -> str | None:
        """The solver whose configurations it ranks, or `None` if it ranks solvers."""
        return self._metadata.solver

    @property
    def path(self) -> Path:
        from pathlib import Path  # Slow to import, and a pick does not need it.

        return Path(self._path)

    @property
    def digest(self) -> str:
        """The SHA-256 of its file."""
        return self._digest

    @property
    def input_params(self) -> tuple[str, ...]:
        """The raw fields that `encode_input` takes."""
        return self._input.params

    @property
    def config_width(self) -> int:
        """The width of the rows that `encode_configs` takes."""
        return len(self._config.params)

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        """The candidates that it was trained on."""
        return self._catalog.names

    def encode_input(self, values: Mapping[str, float]) -> Floats:
        """Encode a problem, given a number for each of `input_params`, as a float32 vector."""
        from heurcache.model.recipes.fields import read_numbers

        numbers = read_numbers(values, self.input_params, InvalidProblem)
        row = np.array([[numbers[name] for name in self.input_params]], np.float32)
        encoding: Floats = self._network.encode_inputs(self._input.features(row))[0][0]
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
        return self._network.encode_configs(self._config.features(matrix)).score

    def _features(self, problems: Sequence[Any]) -> Floats:
        return self._input.features(self._input.rows(problems))

    def _caveats(self, facts: Facts) -> list[str]:
        """Say how a problem differs from the nearest region of the domain."""
        misses = []
        for region in self._metadata.domain:
            broken = violations(region, facts)
            if not broken:
                return []
            misses.append(broken)
        nearest = min(misses, key=len, default=["the model states no domain"])
        return [f"unlike the training data: {one}" for one in nearest]

    def _pool(self, candidates: Sequence[Candidate]) -> Pool:
        keys = tuple(map(_key_of_passed, candidates))
        pool = self._pools.get(keys)
        if pool is None:
            pool = Pool(candidates, keys, self._catalog, self._config, self._network)
            remember(self._pools, keys, pool, min(_MOST_POOLS, _POOL_BUDGET // len(keys)))
        return pool

    def __repr__(self) -> str:
        return f"<Model {os.path.basename(self._path)} {self._digest[:12]}>"


def metadata_of(model: Model) -> Metadata:
    """Return all that a model's file says about it, for the package's own tools to read."""
    return model._metadata


def load_model(path: str | Path, data: bytes | None = None) -> Model:
    """Load the `.hcm` at `path`, or `data` as if it were there. Raises `ModelCorrupt`."""
    data = read_file(path) if data is None else data
    try:
        package = unpack(data)
    except ModelCorrupt as error:
        raise ModelCorrupt(f"{path}: {error}") from error.__cause__
    return Model(package, path, digest_of(data))


def _key_of_passed(candidate: object) -> Hashable:
    try:
        return candidate_key(candidate)
    except TypeError:
        raise InvalidProblem(
            f"a candidate must be a string or a mapping of plain values, not {brief(candidate)}"
        ) from None
