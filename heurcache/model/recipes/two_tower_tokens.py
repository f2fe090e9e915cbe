"""Cutting a CK instance's name into tokens, and assigning them to a two-tower set's params.

A name looks like `Kernel<256, 128, Default>+2`, where the closing `+2` is its split_k. Token 0 is
the kernel's name, and the template arguments follow. Both steps do what MIOpen does.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from heurcache._runtime.text import brief
from heurcache.errors import ModelCorrupt
from heurcache.model.recipes.base import Unencodable

# This kernel writes its arguments with labels, as in `BlkTile: 128x128x64`.
_LABELLED_KERNEL = "DeviceGroupedConvBwdWeight_Explicit_Xdl"
_LABELS_THAT_STAY = ("BlkGemmPipelineScheduler:", "BlkGemmPipelineVersion:")

# The kinds of param in `conditional_layouts`, whose tokens have no fixed position.
_OPTIONAL = "present_if_gt_one"  # The name has this token only if its value is above 1.
_AFTER_OPTIONAL = "inline_after_optionals"  # This token moves along if the optional one is there.
_SUFFIX = "appended_suffix"  # This is the split_k.

# The only codec of `packed_params`. It reads two params from a token such as `256l+256m`.
_LOAD_AND_MATH_CODEC = "tile_load_math_lm"


def tokenize(instance: str) -> tuple[list[str], str | None]:
    """Return the kernel's name followed by its arguments, and the N of a closing `+N`."""
    name, bracket, rest = "".join(instance.split()).partition("<")
    arguments = []
    depth = 1
    start = 0  # Where the next argument starts in `rest`.
    for delimiter in re.finditer("[<>,]", rest):
        if delimiter[0] == "<":
            depth += 1
            continue
        if delimiter[0] == ">":
            depth -= 1
        if depth > 1:
            continue
        # A nested list such as `Seq<1,2>` is one argument, which includes its closing bracket.
        closes_nested_list = depth == 1 and delimiter[0] == ">"
        stop = delimiter.end() if closes_nested_list else delimiter.start()
        arguments.append(rest[start:stop])
        start = delimiter.end()
        if depth == 0:
            break
    if bracket and depth > 0:
        raise Unencodable("its < is never closed")
    if _LABELLED_KERNEL in name:
        arguments = [value for argument in arguments for value in _labelled_values(argument)]
    split_k = re.fullmatch(r"\+(-?[0-9]+)", rest[start:])
    tokens = [name, *(argument for argument in arguments if argument)]
    return tokens, split_k[1] if split_k else None


def _labelled_values(argument: str) -> list[str]:
    """Turn `BlkTile:128x128x64` into its three values."""
    if any(label in argument for label in _LABELS_THAT_STAY):
        return [argument]
    return argument.split(":", 1)[-1].split("x")


class _ConditionalToken(NamedTuple):
    kind: str
    position: int  # Its position if the optional token is absent.
    params: list[str]


class _PackedToken(NamedTuple):
    position: int
    params_by_part: list[list[str]]


class KernelLayout:
    """Which token of one kernel's name belongs to which param.

    `positions` and `layout` are the kernel's entries in `kernel_str_mapping` and in
    `conditional_layouts`. The first counts the kernel's name as token 0. The second counts only
    the arguments, so 1 is added to its numbers, and it names params by how their names end.
    """

    def __init__(
        self, positions: Mapping[str, str], layout: Mapping[str, Any], params: Sequence[str]
    ) -> None:
        def params_ending_in(suffix: str) -> list[str]:
            return [param for param in params if param.endswith(suffix)]

        conditional_params = layout.get("conditional_params", {})
        self._fixed_positions = {
            param: _checked_position(int(position))
            for position, param in positions.items()
            if not param.endswith(tuple(conditional_params))
        }
        # The number of tokens in a name that has no conditional ones.
        self._base_count = _checked_position(layout.get("base_param_count", 0)) + 1

        self._conditional: list[_ConditionalToken] = []
        for name, spec in conditional_params.items():
            position = _checked_position(spec.get("base_index", 0)) + 1
            token = _ConditionalToken(spec["kind"], position, params_ending_in(name))
            self._conditional.append(token)
        kinds = [token.kind for token in self._conditional]
        for kind in kinds:
            if kind not in (_OPTIONAL, _AFTER_OPTIONAL, _SUFFIX):
                raise ModelCorrupt(f"conditional_layouts has the unknown kind {brief(kind)}")
        if kinds.count(_OPTIONAL) > 1:
            raise ModelCorrupt(f"a kernel may have only one {_OPTIONAL} param")
        self._after_optional_count = kinds.count(_AFTER_OPTIONAL)

        self._packed: list[_PackedToken] = []
        for spec in layout.get("packed_params", {}).values():
            if spec["codec"] != _LOAD_AND_MATH_CODEC:
                raise ModelCorrupt(f"packed_params has the unknown codec {brief(spec['codec'])}")
            params_by_part = [params_ending_in(name) for name in spec.get("outputs", ())]
            position = _checked_position(spec.get("index", 0)) + 1
            self._packed.append(_PackedToken(position, params_by_part))

    def assign(self, tokens: Sequence[str], *, has_split_k: bool) -> dict[str, str]:
        """Return the token of each param that has one. A split_k must be the last of `tokens`."""
        count = len(tokens)
        last_fixed_position = max(self._fixed_positions.values(), default=0)
        if count <= last_fixed_position:
            reason = f"it has {count - 1} values, and the model reads {last_fixed_position}"
            if not has_split_k and any(param.endswith("SplitK") for param in self._fixed_positions):
                reason += "; end it with its split_k, as in +1"
            raise Unencodable(reason)
        token_of = {param: tokens[position] for param, position in self._fixed_positions.items()}

        for position, params_by_part in self._packed:
            if position < count and (match := re.fullmatch(r"(\d+)l\+(\d+)m", tokens[position])):
                for params, value in zip(params_by_part, match.groups(), strict=False):
                    token_of.update(dict.fromkeys(params, value))

        # Any tokens beyond those that are accounted for are optional ones.
        expected_count = self._base_count + self._after_optional_count + int(has_split_k)
        optional_count = max(0, count - expected_count)
        for kind, position, params in self._conditional:
            if kind == _OPTIONAL:
                is_present = optional_count > 0
            elif kind == _AFTER_OPTIONAL:
                is_present = True
                position += optional_count
            else:
                is_present = has_split_k and count > self._base_count
                position = count - 1
            if is_present and position < count:
                token_of.update(dict.fromkeys(params, tokens[position]))
        return token_of


def _checked_position(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ModelCorrupt(f"{brief(value)} is not a token's position")
    return value
