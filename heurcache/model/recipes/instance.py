"""`instance-1` and `instance-2`: the parameters in a MIOpen perf-db configuration.

It reads Composable Kernel (CK) instance strings, the assembly implicit-GEMM solvers' comma lists,
and short lists of numbers. Any other text is only a name, which the model knows or does not.
The two give the same rows; the second reads more of what a configuration demands of a problem.
"""

import math
import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from heurcache._runtime.text import brief, pattern
from heurcache.errors import ModelCorrupt
from heurcache.families.base import Candidate
from heurcache.families.conditions import Conditions, check_conditions
from heurcache.model.metadata import Side
from heurcache.model.recipes.base import ConfigRecipe, Unencodable

MAX_CHARACTERS = 2000
MAX_NUMBERS = 16

# 0 stands for "not stated". Text is coded by its place, from 1, in the tuples further down.
FIELDS = (
    *("block_size", "tile_m", "tile_n", "tile_k", "instruction_m", "repeat_m", "repeat_n"),
    *("vector_a", "vector_b", "vector_c", "shuffle_m", "shuffle_n", "specialization"),
    *("scheduler", "pipeline", "merged_groups", "split_k", "pads_k", "merges_filter", "dtype"),
    *(f"number_{place}" for place in range(MAX_NUMBERS)),
)
# These two are places, from 1, in the options `names` and `families`.
PARAMS = ("name", "family", *FIELDS)

_SPECIALIZATIONS = ("Default", "OddC", "Filter1x1Pad0", "Filter1x1Stride1Pad0", "Filter3x3")
_SCHEDULERS = ("Intrawave", "Interwave")
_DTYPES = ("fp32", "fp16", "bf16", "int8")
_DIRECTIONS = {"fwd": "forward", "bwd": "backward_data", "wrw": "backward_weights"}
_CK_DIRECTIONS = {"Fwd": "fwd", "BwdData": "bwd", "BwdWeight": "wrw"}

_UNIT = "Filter1x1Stride1Pad0"
_UNIT_FILTER = {"filter_1x1": True, "padded": False, "strided": False}
_DEMANDS: dict[str, Conditions] = {
    "Filter1x1Pad0": {"filter_1x1": True, "padded": False},
    _UNIT: _UNIT_FILTER,
    "Filter3x3": {"filter_3x3": True},
}
_MOST_ALIGNMENT = 32  # Where the facts `in_alignment` and `out_alignment` stop.

# What stands between the brackets, by the start of the family's name. `_` is a number to ignore.
_TILE = "block_size tile_m tile_n tile_k"
_XDL = "instruction_m _ repeat_m repeat_n vector_a vector_b"
_CK_LAYOUTS = {
    "DeviceGroupedConvFwd": f"{_TILE} specialization {_XDL} vector_c shuffle_m shuffle_n",
    "DeviceGroupedConvBwdData": f"{_TILE} _ _ specialization {_XDL} shuffle_m shuffle_n",
    "DeviceGroupedConvBwdWeight_Explicit": f"{_TILE} {_XDL}",
    "DeviceGroupedConvBwdWeight": f"{_TILE} specialization _ repeat_m repeat_n vector_a _ vector_b "
    "_ shuffle_m shuffle_n vector_c",
}
_ASSEMBLY_LENGTH = 37

_NUMBER = r"-?[0-9]{1,7}"
_SIZE = r"[1-9][0-9]{0,6}"
_CK = pattern(rf"(Device\w+)<(.*)>(\w*)(?:\+({_NUMBER}))?", re.ASCII)
_ASSEMBLY = pattern(r"(fwd|bwd|wrw),(\w+),(\w+),([0-9,]+)(?:\[[0-9]+\])?", re.ASCII)


class Instance(NamedTuple):
    """What a configuration's text says. `family` is `None` for text that is only a name."""

    family: str | None
    fields: dict[str, int]
    requires: dict[str, Any]


class InstanceConfig(ConfigRecipe):
    def __init__(self, side: Side) -> None:
        super().__init__(side)
        if self.params != PARAMS:
            raise ModelCorrupt(f"the recipe {side.recipe} has the params {', '.join(PARAMS)}")
        self._names = _places(side.options["names"])
        self._families = _places(side.options["families"])
        self._kinds = set(map(_kind, self._families))
        self._requires = check_conditions(side.options["requires"])

    def row(self, candidate: Candidate) -> list[float]:
        if not isinstance(candidate, str):
            raise Unencodable(f"expected a configuration's text, not {brief(candidate)}")
        family, fields, _ = read_instance(candidate)
        name = self._names.get(plain_name(candidate), 0)
        if not name and family is None:
            raise Unencodable("the model does not know it, and cannot read parameters from it")
        if not name and _kind(family or "") not in self._kinds:
            raise Unencodable(f"the model learnt from no configuration like this one ({family})")
        values = (fields.get(field, 0) for field in FIELDS)
        return [name, self._families.get(family or "", 0), *values]

    def requires(self, candidate: Candidate) -> Conditions:
        return {**self._requires, **read_instance(str(candidate)).requires}


class StrictInstanceConfig(InstanceConfig):
    def requires(self, candidate: Candidate) -> Conditions:
        return {**self._requires, **demands(str(candidate))}


def instance_side(candidates: Sequence[str], requires: Conditions) -> Side:
    """Return the recipe of a model that learns from `candidates`, whose solver has `requires`."""
    families = {read_instance(candidate).family for candidate in candidates}
    names = sorted(set(map(plain_name, candidates)))
    options = {"names": names, "families": sorted(filter(None, families)), "requires": requires}
    return Side("instance-2", PARAMS, options)


def plain_name(text: str) -> str:
    return "".join(text.split())


def read_instance(text: str) -> Instance:
    """Read a configuration. Spaces do not count, and text that cannot be read is no error."""
    plain = plain_name(text) if len(text) <= MAX_CHARACTERS else ""
    return (
        _read_ck(plain) or _read_assembly(plain) or _read_numbers(plain) or Instance(None, {}, {})
    )


def demands(text: str) -> Conditions:
    """Return all that a configuration's text demands of a problem."""
    family, fields, requires = read_instance(text)
    if family is None or "tile_m" not in fields:
        return requires
    if family.startswith("assembly"):
        return requires | _channels_of_assembly(requires["direction"], requires["dtype"], fields)
    if fields["merged_groups"] > 1:
        return requires | {"depthwise": True, "groups": {"multiple_of": fields["merged_groups"]}}
    if requires["direction"] == "backward_weights":
        inputs = max(fields["vector_b"], fields.get("vector_c", 1))
        return requires | _aligned(inputs, fields["vector_a"])
    return requires


def _channels_of_assembly(direction: str, dtype: str, fields: dict[str, int]) -> dict[str, Any]:
    is_half, splits, stored = dtype in ("fp16", "bf16"), fields["split_k"], fields["vector_c"]
    if direction == "backward_weights":
        return _aligned(fields["vector_b"], fields["vector_a"]) if is_half else {}
    # Where K is split, fp16 results are added in pairs, whatever else the kernel does.
    written = 2 if dtype == "fp16" and splits > 1 else 1
    if fields["pads_k"]:
        return _aligned(1, written) if direction == "forward" else _aligned(written, 1)
    if is_half and splits == 1:  # Results of 16 bits are stored as vectors.
        written = math.gcd(fields["tile_n"], stored or 8)
    summed = {"multiple_of": fields["tile_k"]}
    if splits > 1:
        summed |= {"min": 1, "divided_by": splits}
    if direction == "forward":
        return _aligned(1, written) | {"in_per_group": summed}
    return _aligned(written, 1) | {"out_per_group": summed}


def _read_ck(text: str) -> Instance | None:
    match = _CK.fullmatch(text)
    if match is None:
        return None
    family, inside, trailing, split_k = match.groups()
    # An explicit GEMM's own name comes first, and its sizes are labelled, as in `BlkTile:64x64x32`.
    tokens = [*re.split("[,<>]", inside.rpartition("BlkSize:")[2]), trailing]
    words = [word for token in tokens for word in _words(token.rpartition(":")[2])]
    layout = next((v for start, v in _CK_LAYOUTS.items() if family.startswith(start)), "").split()
    if "Wavelet" in family:  # It states its threads as `256l+128m`.
        layout, words = layout[1:], words[1:]
    is_known = bool(layout) and "Xdl" in family
    if is_known:
        fields = _laid_out(layout, words)
    else:
        numbers = [word for word in words if re.fullmatch(_NUMBER, word)][:MAX_NUMBERS]
        fields = {f"number_{place}": int(number) for place, number in enumerate(numbers)}
    if not fields:
        return None
    fields["split_k"] = int(split_k or 1)
    requires: dict[str, Any] = {}
    for word in words:
        if word in _SPECIALIZATIONS:
            fields["specialization"] = _SPECIALIZATIONS.index(word) + 1
            requires |= _DEMANDS.get(word, {})
        elif word in _SCHEDULERS:
            fields["scheduler"] = _SCHEDULERS.index(word) + 1
        elif re.fullmatch("v[0-9]", word):
            fields["pipeline"] = int(word[1])
    if direction := re.search("Fwd|BwdData|BwdWeight", family):
        requires["direction"] = _DIRECTIONS[_CK_DIRECTIONS[direction[0]]]
    if dimension := re.match("DeviceConv([23])d", family):
        requires["spatial_dim"] = int(dimension[1])
    if is_known:
        requires |= _ck_demands(requires["direction"], fields)
    return Instance(family, fields, requires)


def _words(token: str) -> list[str]:
    return token.split("x") if re.fullmatch("[0-9x]+", token) else [token]


def _laid_out(layout: list[str], words: list[str]) -> dict[str, int]:
    """Return the numbers by name, or none if any word is not what its place calls for."""
    fields = {}
    for name, word in zip_longest(layout, words[: len(layout)], fillvalue=""):
        if name != "specialization" and re.fullmatch(_SIZE, word):
            fields[name] = int(word)
        elif name != "specialization" or word not in _SPECIALIZATIONS:
            return {}
    del fields["_"]
    last = [word for word in words[len(layout) :] if re.fullmatch(_SIZE, word)]
    merges = last and "vector_c" in layout  # Only these families end with groups to merge.
    return fields | {"merged_groups": int(last[0]) if merges else 1}


def _ck_demands(direction: str, fields: dict[str, int]) -> Conditions:
    # Merged groups lie side by side in memory, so their vectors may span several.
    if fields["merged_groups"] > 1:
        return {"grouped": True}
    if direction == "forward":
        return _aligned(max(fields["vector_a"], fields["vector_b"]), fields["vector_c"])
    return _aligned(fields["vector_b"], fields["vector_a"]) if direction == "backward_data" else {}


def _read_assembly(text: str) -> Instance | None:
    match = _ASSEMBLY.fullmatch(text)
    parts = text.partition("[")[0].split(",")
    if match is None or len(parts) != _ASSEMBLY_LENGTH or match[3] not in _DTYPES:
        return None
    if not all(re.fullmatch(_NUMBER, part) for part in parts[3:]):
        return None
    direction, layout, dtype = parts[:3]
    _, any_filter, tile_m, tile_n, tile_k, instruction_m = map(int, parts[3:9])
    step_m, step_n, repeat_m, repeat_n, _, vector_c, splits, merges, _ = map(int, parts[11:20])
    a_thread, a_cluster, b_thread = (list(map(int, parts[i : i + 4])) for i in (20, 24, 28))
    if not min(tile_m, tile_n, tile_k) or splits > 20 or max(a_cluster) > 1024:
        return None
    # The axis of channels, along which a thread loads a vector.
    a_axis, b_axis = {"fwd": (1, 1), "bwd": (1, 3), "wrw": (3, 3)}[direction]
    pads_k = direction != "wrw" and a_thread[1] == b_thread[1] == 1
    fields = {
        "block_size": a_cluster[1] * a_cluster[3],
        "tile_m": tile_m,
        "tile_n": tile_n,
        "tile_k": tile_k,
        "instruction_m": instruction_m,
        "repeat_m": step_m * repeat_m,
        "repeat_n": step_n * repeat_n,
        "vector_a": a_thread[a_axis],
        "vector_b": b_thread[b_axis],
        "vector_c": vector_c,
        "specialization": 1 + _SPECIALIZATIONS.index("Default" if any_filter else _UNIT),
        "split_k": 1 << splits,
        "pads_k": int(pads_k),
        "merges_filter": merges,
        "dtype": _DTYPES.index(dtype) + 1,
    }
    requires: dict[str, Any] = {
        "direction": _DIRECTIONS[direction],
        "spatial_dim": 2,
        "dtype": dtype,
    }
    if not any_filter:
        requires |= _UNIT_FILTER
    # It sums over whole tiles of channels. With split-K, MIOpen tests a rounded share of them.
    if direction != "wrw" and not pads_k and not splits:
        requires |= _aligned(tile_k, 1) if direction == "fwd" else _aligned(1, tile_k)
    return Instance(f"assembly {direction} {layout}", fields, requires)


def _read_numbers(text: str) -> Instance | None:
    if not re.fullmatch(rf"{_NUMBER}(,{_NUMBER}){{0,{MAX_NUMBERS - 1}}}", text):
        return None
    fields = {f"number_{place}": int(part) for place, part in enumerate(text.split(","))}
    return Instance(f"a list of {len(fields)}", fields, {})


def _aligned(inputs: int, outputs: int) -> dict[str, Any]:
    """Demand that a group's input and output channels hold whole vectors of these lengths."""
    lengths = {"in_alignment": inputs, "out_alignment": outputs}
    powers = {fact: min(length & -length, _MOST_ALIGNMENT) for fact, length in lengths.items()}
    return {fact: {"min": power} for fact, power in powers.items() if power > 1}


def _kind(family: str) -> str:
    """Name the families whose parameters mean the same, so that a new one can be scored."""
    return next((start for start in _CK_LAYOUTS if family.startswith(start)), family)


def _places(names: Sequence[str]) -> dict[str, int]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise TypeError("names and families must be lists of text")
    return {name: place for place, name in enumerate(names, 1)}
