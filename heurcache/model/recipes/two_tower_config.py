"""`miopen-two-tower-1`, for candidates: what MIOpen feeds the config encoder of a two-tower set.

The params are the set's `output_params` that are not constant. Options: `engineered`; `split_k`,
whether a closing `+N` counts; and from the set's metadata `encodings` (of outputs),
`kernel_str_mapping`, `conditional_layouts` and `missing_value_token`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heurcache.errors import InvalidProblem, ModelCorrupt
from heurcache.model.graph import Floats
from heurcache.model.metadata import Candidate, Side
from heurcache.model.recipes import ConfigRecipe, Unencodable
from heurcache.model.recipes.two_tower_tokens import KernelLayout, tokenize
from heurcache.text import brief

_LEADING_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_DERIVED_WIDTH = 10
_TINY = np.float32(1e-8)


def engineered_config_width(params: Sequence[str], encodings: Mapping[str, Any]) -> int:
    """Return the width of an engineered set's config encoder, given its `encodings.outputs`."""
    return sum(len(encodings[name]) if name in encodings else 1 for name in params) + _DERIVED_WIDTH


class TwoTowerConfig(ConfigRecipe):
    def __init__(self, side: Side) -> None:
        super().__init__(side)
        options = side.options
        self._engineered, self._split_k = bool(options["engineered"]), bool(options["split_k"])
        self._missing = float(options["missing_value_token"])
        if not abs(self._missing) <= _FLOAT32_MAX:
            raise ModelCorrupt(f"missing_value_token cannot be {self._missing}")
        self._kernels = {
            name: KernelLayout(positions, options["conditional_layouts"].get(name, {}), self.params)
            for name, positions in options["kernel_str_mapping"].items()
        }
        self._classes: dict[str, dict[str, int]] = {}
        self._counts: dict[str, int] = {}
        for param in self.params:
            if (classes := options["encodings"].get(param)) is None:
                continue
            if not classes or (self._engineered and set(classes.values()) - {*range(len(classes))}):
                raise ModelCorrupt(f"the classes of {brief(param)} are not numbered from 0")
            # Tokens have no whitespace. An exact match wins over one that ignores the class's.
            spaceless = {"".join(text.split()): index for text, index in classes.items()}
            self._classes[param] = {text: int(i) for text, i in (spaceless | classes).items()}
            self._counts[param] = len(classes)

    def row(self, candidate: Candidate) -> list[float]:
        if not isinstance(candidate, str):
            raise Unencodable("it is not a CK instance string")
        tokens, split_k = tokenize(candidate)
        if tokens[0] not in self._kernels:
            raise Unencodable(f"the model does not know the kernel {brief(tokens[0])}")
        suffix = [split_k] if self._split_k and split_k is not None else []
        assigned = self._kernels[tokens[0]].assign(tokens + suffix, bool(suffix))
        return [self._number(param, assigned.get(param, "nan")) for param in self.params]

    def features(self, rows: Floats) -> Floats:
        if not self._engineered:
            return rows
        columns = dict(zip(self.params, rows.T, strict=True))
        hot = [self._one_hot(param, columns[param]) for param in self._classes]
        numeric = [column for param, column in columns.items() if param not in self._classes]
        with np.errstate(all="ignore"):
            numbers = np.stack(numeric + self._derive(columns, len(rows)), axis=1)
        return np.concatenate([*hot, numbers], axis=1, dtype=np.float32)

    def _number(self, param: str, token: str) -> float:
        if token == "nan":
            return self._missing
        if param in self._classes:
            return self._classes[param].get(token, self._missing)
        match = _LEADING_NUMBER.match(token)
        if match is None or abs(float(match[0])) > _FLOAT32_MAX:
            raise Unencodable(f"its {param} is {brief(token)}, which is not a number")
        return float(match[0])

    def _one_hot(self, param: str, column: Floats) -> Any:
        missing = column == self._missing
        hot = (np.trunc(column)[:, None] == np.arange(self._counts[param])) & ~missing[:, None]
        if (wrong := ~(hot.any(axis=1) | missing)).any():
            raise InvalidProblem(
                f"{param} must be a class from 0 to {self._counts[param] - 1}, or "
                f"{self._missing:g} where it is missing, not {column[wrong][0]:g}"
            )
        return hot

    def _derive(self, columns: Mapping[str, Floats], count: int) -> list[Any]:
        def raw(suffix: str) -> Any:
            found = (column for param, column in columns.items() if param.endswith(suffix))
            return next(found, np.full(count, self._missing, np.float32))

        def safe(suffix: str) -> Any:
            return np.where(raw(suffix) == self._missing, np.float32(1), raw(suffix))

        threads, m, n = safe("BlockSize"), safe("MPerBlock"), safe("NPerBlock")
        m_per_wave, n_per_wave = raw("MXdlPerWave"), raw("NXdlPerWave")
        a, b = (safe(f"{operand}BlockTransferSrcScalarPerVector") for operand in "AB")
        return [
            m * n / (threads + _TINY),
            m / (n + _TINY),
            np.log1p(threads),
            m_per_wave * n_per_wave,
            safe("MPerXDL") * m_per_wave / (m + _TINY),
            safe("NPerXDL") * n_per_wave / (n + _TINY),
            threads / 64,
            a / (b + _TINY),
            a + b,
            np.log1p(safe("KPerBlock")),
        ]
