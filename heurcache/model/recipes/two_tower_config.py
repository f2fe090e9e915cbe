"""`miopen-two-tower-1`, for candidates: what MIOpen feeds the config encoder of a two-tower set.

The params are the set's `output_params` that are not constant. Options: `engineered`; `split_k`,
whether a closing `+N` counts; and from the set's metadata `encodings` (of outputs),
`kernel_str_mapping`, `conditional_layouts` and `missing_value_token`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache._runtime.text import brief, pattern
from heurcache.errors import InvalidProblem, ModelCorrupt
from heurcache.families.base import Candidate
from heurcache.model.metadata import Side
from heurcache.model.recipes.base import ConfigRecipe, Unencodable

_LEADING_NUMBER = pattern(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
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


_LABELLED_KERNEL = "DeviceGroupedConvBwdWeight_Explicit_Xdl"
_KEPT_WHOLE = ("BlkGemmPipelineScheduler:", "BlkGemmPipelineVersion:")
_OPTIONAL, _INLINE, _SUFFIX = "present_if_gt_one", "inline_after_optionals", "appended_suffix"
_CODEC = "tile_load_math_lm"


def tokenize(instance: str) -> tuple[list[str], str | None]:
    """Return the kernel's name followed by its arguments, and the N of a closing `+N`."""
    name, opened, rest = "".join(instance.split()).partition("<")
    arguments, depth, start, end = [], 1, 0, 0
    for mark in re.finditer("[<>,]", rest):
        depth += {"<": 1, ">": -1, ",": 0}[mark[0]]
        if depth == 0 or (depth == 1 and mark[0] != "<"):
            closes_nested = depth == 1 and mark[0] == ">"
            arguments.append(rest[start : mark.start() + closes_nested])
            start = end = mark.end()
        if depth == 0:
            break
    if opened and depth:
        raise Unencodable("its < is never closed")
    if _LABELLED_KERNEL in name:
        arguments = [part for argument in arguments for part in _unlabelled(argument)]
    split_k = re.fullmatch(r"\+(-?[0-9]+)", rest[end:])
    return [name, *filter(None, arguments)], split_k[1] if split_k else None


def _unlabelled(argument: str) -> list[str]:
    if any(label in argument for label in _KEPT_WHOLE):
        return [argument]
    return argument.split(":", 1)[-1].split("x")


class KernelLayout:
    """One kernel's entries in `kernel_str_mapping` and `conditional_layouts`."""

    def __init__(
        self, positions: Mapping[str, str], layout: Mapping[str, Any], params: Sequence[str]
    ) -> None:
        def ending_in(suffix: str) -> list[str]:
            return [param for param in params if param.endswith(suffix)]

        conditional = layout.get("conditional_params", {})
        self._fixed = {
            param: _position(int(position))
            for position, param in positions.items()
            if not param.endswith(tuple(conditional))
        }
        self._base = _position(layout.get("base_param_count", 0)) + 1
        self._conditional = [
            (spec["kind"], _position(spec.get("base_index", 0)) + 1, ending_in(name))
            for name, spec in conditional.items()
        ]
        self._kinds = [kind for kind, _, _ in self._conditional]
        for kind in self._kinds:
            if kind not in (_OPTIONAL, _INLINE, _SUFFIX):
                raise ModelCorrupt(f"conditional_layouts has the unknown kind {brief(kind)}")
        if self._kinds.count(_OPTIONAL) > 1:
            raise ModelCorrupt(f"a kernel may have only one {_OPTIONAL} param")
        self._packed = []
        for spec in layout.get("packed_params", {}).values():
            if spec["codec"] != _CODEC:
                raise ModelCorrupt(f"packed_params has the unknown codec {brief(spec['codec'])}")
            outputs = [ending_in(name) for name in spec.get("outputs", ())]
            self._packed.append((_position(spec.get("index", 0)) + 1, outputs))

    def assign(self, tokens: Sequence[str], has_split_k: bool) -> dict[str, str]:
        """Return the token of each param that has one. With split_k, that is the last token."""
        count, needed = len(tokens), max(self._fixed.values(), default=0) + 1
        if count < needed:
            lacks_split_k = any(param.endswith("SplitK") for param in self._fixed) > has_split_k
            raise Unencodable(
                f"it has {count - 1} values, and the model reads {needed - 1}"
                + ("; end it with its split_k, as in +1" if lacks_split_k else "")
            )
        assigned = {param: tokens[position] for param, position in self._fixed.items()}
        for position, outputs in self._packed:
            if position < count and (match := re.fullmatch(r"(\d+)l\+(\d+)m", tokens[position])):
                for params, value in zip(outputs, match.groups(), strict=False):
                    assigned.update(dict.fromkeys(params, value))
        extra = max(0, count - self._base - self._kinds.count(_INLINE) - has_split_k)
        for kind, position, params in self._conditional:
            at = {
                _OPTIONAL: position if extra else count,
                _INLINE: position + extra,
                _SUFFIX: count - 1 if has_split_k and count > self._base else count,
            }[kind]
            if at < count:
                assigned.update(dict.fromkeys(params, tokens[at]))
        return assigned


def _position(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ModelCorrupt(f"{brief(value)} is not a token's position")
    return value
