"""`miopen-two-tower-1`, for candidates: what MIOpen feeds the config encoder of a two-tower set.

The params are those of the set's `output_params` that are not constant. The recipe has these
options:

- `engineered` says whether the set takes one-hot categories and derived features, or raw values.
- `split_k` says whether the `+N` that may end a candidate's name is one of its values.
- `encodings` (those of the outputs), `kernel_str_mapping`, `conditional_layouts` and
  `missing_value_token` are copied from the set's metadata.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache._runtime.text import brief, pattern
from heurcache.errors import InvalidProblem, ModelCorrupt
from heurcache.families.base import Candidate
from heurcache.model.metadata import RecipeSpec
from heurcache.model.recipes.base import ConfigRecipe, Unencodable
from heurcache.model.recipes.two_tower_tokens import KernelLayout, tokenize

_LEADING_NUMBER = pattern(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MISSING_TOKEN = "nan"
# The number of columns that `_derived_columns` returns.
_DERIVED_WIDTH = 10
# MIOpen adds this to each divisor.
_EPSILON = np.float32(1e-8)
_THREADS_PER_WAVE = 64


def engineered_config_width(params: Sequence[str], encodings: Mapping[str, Any]) -> int:
    """Return the width of an engineered set's config encoder, given its `encodings.outputs`."""
    widths = [len(encodings[param]) if param in encodings else 1 for param in params]
    return sum(widths) + _DERIVED_WIDTH


class TwoTowerConfig(ConfigRecipe):
    """Reads the name of a Composable Kernel (CK) instance as MIOpen reads it."""

    def __init__(self, side: RecipeSpec) -> None:
        super().__init__(side)
        options = side.options
        self._engineered = bool(options["engineered"])
        self._reads_split_k = bool(options["split_k"])
        self._missing_value = float(options["missing_value_token"])
        if not abs(self._missing_value) <= _FLOAT32_MAX:
            raise ModelCorrupt(f"missing_value_token cannot be {self._missing_value}")
        self._layouts = {
            name: KernelLayout(positions, options["conditional_layouts"].get(name, {}), self.params)
            for name, positions in options["kernel_str_mapping"].items()
        }
        # For each categorical param, the number of the class that each token stands for.
        self._classes: dict[str, dict[str, int]] = {}
        self._class_counts: dict[str, int] = {}
        for param in self.params:
            classes = options["encodings"].get(param)
            if classes is None:
                continue
            numbers = set(range(len(classes)))
            if not classes or (self._engineered and not numbers.issuperset(classes.values())):
                raise ModelCorrupt(f"the classes of {brief(param)} are not numbered from 0")
            # Tokens have no whitespace, so a class is also listed without its own. A class that
            # matches a token exactly comes first.
            spaceless = {"".join(text.split()): number for text, number in classes.items()}
            spellings = spaceless | classes
            self._classes[param] = {text: int(number) for text, number in spellings.items()}
            self._class_counts[param] = len(classes)

    def row(self, candidate: Candidate) -> list[float]:
        if not isinstance(candidate, str):
            raise Unencodable("it is not a CK instance string")
        tokens, split_k = tokenize(candidate)
        kernel = tokens[0]
        if kernel not in self._layouts:
            raise Unencodable(f"the model does not know the kernel {brief(kernel)}")
        if self._reads_split_k and split_k is not None:
            token_of = self._layouts[kernel].assign([*tokens, split_k], has_split_k=True)
        else:
            token_of = self._layouts[kernel].assign(tokens, has_split_k=False)
        return [self._value(param, token_of.get(param, _MISSING_TOKEN)) for param in self.params]

    def features(self, rows: Floats) -> Floats:
        if not self._engineered:
            return rows
        columns = dict(zip(self.params, rows.T, strict=True))
        one_hots = [self._one_hot(param, columns[param]) for param in self._classes]
        numeric = [column for param, column in columns.items() if param not in self._classes]
        with np.errstate(all="ignore"):
            numbers = np.stack(numeric + self._derived_columns(columns, len(rows)), axis=1)
        return np.concatenate([*one_hots, numbers], axis=1, dtype=np.float32)

    def _value(self, param: str, token: str) -> float:
        if token == _MISSING_TOKEN:
            return self._missing_value
        if param in self._classes:
            return self._classes[param].get(token, self._missing_value)
        match = _LEADING_NUMBER.match(token)
        if match is None or abs(float(match[0])) > _FLOAT32_MAX:
            raise Unencodable(f"its {param} is {brief(token)}, which is not a number")
        return float(match[0])

    def _one_hot(self, param: str, column: Floats) -> Any:
        """Return a column for each class. A missing value sets none of them."""
        count = self._class_counts[param]
        is_missing = column == self._missing_value
        one_hot = (np.trunc(column)[:, None] == np.arange(count)) & ~is_missing[:, None]
        is_invalid = ~(one_hot.any(axis=1) | is_missing)
        if is_invalid.any():
            raise InvalidProblem(
                f"{param} must be a class from 0 to {count - 1}, or "
                f"{self._missing_value:g} where it is missing, not {column[is_invalid][0]:g}"
            )
        return one_hot

    def _derived_columns(self, columns: Mapping[str, Floats], row_count: int) -> list[Any]:
        def column_of(suffix: str) -> Any:
            """Return the first param whose name ends so, or else a column of missing values."""
            for param, column in columns.items():
                if param.endswith(suffix):
                    return column
            return np.full(row_count, self._missing_value, np.float32)

        def column_or_1(suffix: str) -> Any:
            column = column_of(suffix)
            return np.where(column == self._missing_value, np.float32(1), column)

        threads = column_or_1("BlockSize")
        tile_m, tile_n = column_or_1("MPerBlock"), column_or_1("NPerBlock")
        # MIOpen does not replace a missing value in these two.
        m_per_wave, n_per_wave = column_of("MXdlPerWave"), column_of("NXdlPerWave")
        vector_a = column_or_1("ABlockTransferSrcScalarPerVector")
        vector_b = column_or_1("BBlockTransferSrcScalarPerVector")
        return [
            tile_m * tile_n / (threads + _EPSILON),
            tile_m / (tile_n + _EPSILON),
            np.log1p(threads),
            m_per_wave * n_per_wave,
            column_or_1("MPerXDL") * m_per_wave / (tile_m + _EPSILON),
            column_or_1("NPerXDL") * n_per_wave / (tile_n + _EPSILON),
            threads / _THREADS_PER_WAVE,
            vector_a / (vector_b + _EPSILON),
            vector_a + vector_b,
            np.log1p(column_or_1("KPerBlock")),
        ]
