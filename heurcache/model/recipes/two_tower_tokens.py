"""Part of `miopen-two-tower-1`: which word of a CK instance string belongs to which param."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from heurcache.errors import ModelCorrupt
from heurcache.model.recipes import Unencodable
from heurcache.text import brief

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
