"""Reading the text of a MIOpen configuration: its parameters, and what it requires of a problem.

Stored models depend on the exact results, so a change here needs a new recipe name.
"""

import math
import re
from itertools import zip_longest
from typing import Any, NamedTuple

from heurcache._runtime.text import pattern
from heurcache.families.conditions import Conditions

# Longer text is not parsed, and counts as only a name.
MAX_CHARACTERS = 2000
# At most this many numbers are read from text whose layout is not known.
MAX_NUMBERS = 16

# A parameter that is a word is stored as its place in one of these tuples, counting from 1.
_SPECIALIZATIONS = ("Default", "OddC", "Filter1x1Pad0", "Filter1x1Stride1Pad0", "Filter3x3")
_SCHEDULERS = ("Intrawave", "Interwave")
_DTYPES = ("fp32", "fp16", "bf16", "int8")

_ASSEMBLY_DIRECTIONS = {"fwd": "forward", "bwd": "backward_data", "wrw": "backward_weights"}
_CK_DIRECTIONS = {"Fwd": "forward", "BwdData": "backward_data", "BwdWeight": "backward_weights"}

# The specialization for a convolution that is a plain GEMM.
_POINTWISE = "Filter1x1Stride1Pad0"
_SPECIALIZATION_REQUIRES: dict[str, Conditions] = {
    "Filter1x1Pad0": {"filter_1x1": True, "padded": False},
    _POINTWISE: {"filter_1x1": True, "padded": False, "strided": False},
    "Filter3x3": {"filter_3x3": True},
}
# The facts `in_alignment` and `out_alignment` are never larger than this.
_MAX_ALIGNMENT = 32

# The parameters between the angle brackets of a Composable Kernel (CK) instance, by the start of
# its family's name. The first start that matches counts. `_` stands for a number that is ignored.
_TILE = "block_size tile_m tile_n tile_k"
_XDL = "instruction_m _ repeat_m repeat_n vector_a vector_b"
CK_LAYOUTS = {
    "DeviceGroupedConvFwd": f"{_TILE} specialization {_XDL} vector_c shuffle_m shuffle_n",
    "DeviceGroupedConvBwdData": f"{_TILE} _ _ specialization {_XDL} shuffle_m shuffle_n",
    "DeviceGroupedConvBwdWeight_Explicit": f"{_TILE} {_XDL}",
    "DeviceGroupedConvBwdWeight": f"{_TILE} specialization _ repeat_m repeat_n vector_a _ vector_b "
    "_ shuffle_m shuffle_n vector_c",
}

# An assembly kernel's configuration is its direction, layout and data type, and then these numbers.
# Each operand has the lengths of a thread's part, and of the cluster of threads, along four axes.
_ASSEMBLY_LAYOUT = (
    "_ any_filter tile_m tile_n tile_k instruction_m _ _ step_m step_n repeat_m repeat_n _ "
    "vector_c log2_split_k merges_filter _ "
    "a_thread_0 a_thread_1 a_thread_2 a_thread_3 a_cluster_0 a_cluster_1 a_cluster_2 a_cluster_3 "
    "b_thread_0 b_thread_1 b_thread_2 b_thread_3 _ _ _ _ _"
)
# For each direction, the lengths along which a thread loads a vector of channels from A and from B.
_ASSEMBLY_VECTORS = {
    "fwd": ("a_thread_1", "b_thread_1"),
    "bwd": ("a_thread_1", "b_thread_3"),
    "wrw": ("a_thread_3", "b_thread_3"),
}
# No real kernel comes near these. They keep the parameters that are derived from them small.
_MAX_LOG2_SPLIT_K = 20
_MAX_CLUSTER_LENGTH = 1024
# The length of the vectors in which 16-bit results are stored, if a configuration states none.
_DEFAULT_STORE_VECTOR = 8

_NUMBER = r"-?[0-9]{1,7}"
_SIZE = r"[1-9][0-9]{0,6}"
_CK = pattern(rf"(Device\w+)<(.*)>(\w*)(?:\+({_NUMBER}))?", re.ASCII)
_ASSEMBLY = pattern(r"(fwd|bwd|wrw),(\w+),(\w+),([0-9,]+)(?:\[[0-9]+\])?", re.ASCII)


class Instance(NamedTuple):
    """What a configuration's text says. `family` is `None` for text that is only a name."""

    family: str | None
    fields: dict[str, int]
    # The conditions on a problem that the recipe `instance-1` knows. `demands` gives more.
    requires: dict[str, Any]


def plain_name(text: str) -> str:
    """Return a configuration's text without its spaces, which have no meaning."""
    return "".join(text.split())


def read_instance(text: str) -> Instance:
    """Read a configuration. Text that cannot be read is not an error, but only a name."""
    plain = plain_name(text) if len(text) <= MAX_CHARACTERS else ""
    return (
        _read_ck(plain) or _read_assembly(plain) or _read_numbers(plain) or Instance(None, {}, {})
    )


def demands(text: str) -> Conditions:
    """Return all that a configuration requires of a problem, as far as its text shows."""
    family, fields, requires = read_instance(text)
    if family is None or "tile_m" not in fields:
        return requires
    if family.startswith("assembly"):
        return requires | _assembly_channels(requires["direction"], requires["dtype"], fields)
    if fields["merged_groups"] > 1:
        return requires | {"depthwise": True, "groups": {"multiple_of": fields["merged_groups"]}}
    if requires["direction"] == "backward_weights":
        input_vector = max(fields["vector_b"], fields.get("vector_c", 1))
        return requires | _aligned(inputs=input_vector, outputs=fields["vector_a"])
    return requires


def _assembly_channels(direction: str, dtype: str, fields: dict[str, int]) -> dict[str, Any]:
    """Return what an assembly kernel requires of the numbers of channels."""
    is_16_bit, split_k = dtype in ("fp16", "bf16"), fields["split_k"]
    if direction == "backward_weights":
        return _aligned(inputs=fields["vector_b"], outputs=fields["vector_a"]) if is_16_bit else {}

    # Where K is split, fp16 results are added in pairs, whatever else the kernel does.
    store_vector = 2 if dtype == "fp16" and split_k > 1 else 1
    if is_16_bit and split_k == 1 and not fields["pads_k"]:
        store_vector = math.gcd(fields["tile_n"], fields["vector_c"] or _DEFAULT_STORE_VECTOR)
    if direction == "forward":
        requires, summed_channels = _aligned(outputs=store_vector), "in_per_group"
    else:
        requires, summed_channels = _aligned(inputs=store_vector), "out_per_group"

    # Unless it pads K, a kernel sums over whole tiles of channels in each part of a split.
    if not fields["pads_k"]:
        requires[summed_channels] = {"multiple_of": fields["tile_k"]}
        if split_k > 1:
            requires[summed_channels] |= {"min": 1, "divided_by": split_k}
    return requires


def _read_ck(text: str) -> Instance | None:
    """Read `Family<parameters>`, which a specialization and `+split_k` may follow."""
    match = _CK.fullmatch(text)
    if match is None:
        return None
    family, inside, trailing, split_k = match.groups()
    words = _ck_words(inside, trailing)
    layouts = (layout for start, layout in CK_LAYOUTS.items() if family.startswith(start))
    layout = next(layouts, "").split()
    if "Wavelet" in family:  # It states its block size as `256l+128m`, which is not a number.
        layout, words = layout[1:], words[1:]
    layout_is_known = bool(layout) and "Xdl" in family
    if layout_is_known:
        fields = _ck_fields(layout, words)
    else:
        fields = _numbered([word for word in words if re.fullmatch(_NUMBER, word)][:MAX_NUMBERS])
    if not fields:
        return None

    fields["split_k"] = int(split_k or 1)
    requires: dict[str, Any] = {}
    for word in words:
        if word in _SPECIALIZATIONS:
            fields["specialization"] = _SPECIALIZATIONS.index(word) + 1
            requires |= _SPECIALIZATION_REQUIRES.get(word, {})
        elif word in _SCHEDULERS:
            fields["scheduler"] = _SCHEDULERS.index(word) + 1
        elif re.fullmatch("v[0-9]", word):
            fields["pipeline"] = int(word.removeprefix("v"))
    if direction := re.search("Fwd|BwdData|BwdWeight", family):
        requires["direction"] = _CK_DIRECTIONS[direction[0]]
    if dimension := re.match("DeviceConv([23])d", family):
        requires["spatial_dim"] = int(dimension[1])
    if layout_is_known:
        requires |= _ck_channels(requires["direction"], fields)
    return Instance(family, fields, requires)


def _ck_words(inside: str, trailing: str) -> list[str]:
    """Split the text inside and after a CK instance's brackets into single values."""
    # An explicit GEMM's own name comes first, and its sizes are labelled, as in `BlkTile:64x64x32`.
    parameters = inside.rpartition("BlkSize:")[2]
    words: list[str] = []
    for token in [*re.split("[,<>]", parameters), trailing]:
        value = token.rpartition(":")[2]
        words += value.split("x") if re.fullmatch("[0-9x]+", value) else [value]
    return words


def _ck_fields(layout: list[str], words: list[str]) -> dict[str, int]:
    """Return the numbers by name, or nothing if any word is not what its place calls for."""
    fields = {}
    for name, word in zip_longest(layout, words[: len(layout)], fillvalue=""):
        if name == "specialization":
            if word not in _SPECIALIZATIONS:
                return {}
        elif re.fullmatch(_SIZE, word):
            fields[name] = int(word)
        else:
            return {}
    del fields["_"]
    # The families that have `vector_c` are also those that may end with a count of merged groups.
    further_sizes = [word for word in words[len(layout) :] if re.fullmatch(_SIZE, word)]
    merges_groups = further_sizes and "vector_c" in layout
    fields["merged_groups"] = int(further_sizes[0]) if merges_groups else 1
    return fields


def _ck_channels(direction: str, fields: dict[str, int]) -> Conditions:
    """Return what a CK instance's vector lengths require of the numbers of channels."""
    # Merged groups lie side by side in memory, so a vector may span several of them.
    if fields["merged_groups"] > 1:
        return {"grouped": True}
    if direction == "forward":
        input_vector = max(fields["vector_a"], fields["vector_b"])
        return _aligned(inputs=input_vector, outputs=fields["vector_c"])
    if direction == "backward_data":
        return _aligned(inputs=fields["vector_b"], outputs=fields["vector_a"])
    return {}


def _read_assembly(text: str) -> Instance | None:
    """Read the comma list of an assembly implicit-GEMM kernel."""
    match = _ASSEMBLY.fullmatch(text)
    if match is None:
        return None
    direction, layout, dtype, numbers = match.groups()
    names, words = _ASSEMBLY_LAYOUT.split(), numbers.split(",")
    if dtype not in _DTYPES or len(words) != len(names):
        return None
    if not all(re.fullmatch(_NUMBER, word) for word in words):
        return None
    stated = dict(zip(names, map(int, words), strict=True))
    if (
        0 in (stated["tile_m"], stated["tile_n"], stated["tile_k"])
        or stated["log2_split_k"] > _MAX_LOG2_SPLIT_K
        or any(stated[f"a_cluster_{axis}"] > _MAX_CLUSTER_LENGTH for axis in range(4))
    ):
        return None

    a_vector, b_vector = _ASSEMBLY_VECTORS[direction]
    pads_k = direction != "wrw" and stated["a_thread_1"] == stated["b_thread_1"] == 1
    specialization = "Default" if stated["any_filter"] else _POINTWISE
    fields = {
        "block_size": stated["a_cluster_1"] * stated["a_cluster_3"],
        "tile_m": stated["tile_m"],
        "tile_n": stated["tile_n"],
        "tile_k": stated["tile_k"],
        "instruction_m": stated["instruction_m"],
        "repeat_m": stated["step_m"] * stated["repeat_m"],
        "repeat_n": stated["step_n"] * stated["repeat_n"],
        "vector_a": stated[a_vector],
        "vector_b": stated[b_vector],
        "vector_c": stated["vector_c"],
        "specialization": _SPECIALIZATIONS.index(specialization) + 1,
        "split_k": 2 ** stated["log2_split_k"],
        "pads_k": int(pads_k),
        "merges_filter": stated["merges_filter"],
        "dtype": _DTYPES.index(dtype) + 1,
    }
    requires: dict[str, Any] = {
        "direction": _ASSEMBLY_DIRECTIONS[direction],
        "spatial_dim": 2,
        "dtype": dtype,
        **_SPECIALIZATION_REQUIRES.get(specialization, {}),
    }
    # The kernel sums over whole tiles of channels. With split-K, MIOpen tests a rounded share of
    # the channels instead, which an alignment cannot express.
    if not pads_k and fields["split_k"] == 1:
        if direction == "fwd":
            requires |= _aligned(inputs=stated["tile_k"])
        elif direction == "bwd":
            requires |= _aligned(outputs=stated["tile_k"])
    return Instance(f"assembly {direction} {layout}", fields, requires)


def _read_numbers(text: str) -> Instance | None:
    """Read a short list of numbers, such as the Winograd solvers' configurations."""
    words = text.split(",")
    if len(words) > MAX_NUMBERS or not all(re.fullmatch(_NUMBER, word) for word in words):
        return None
    return Instance(f"a list of {len(words)}", _numbered(words), {})


def _numbered(words: list[str]) -> dict[str, int]:
    """Name numbers whose meaning is unknown by their places."""
    return {f"number_{place}": int(word) for place, word in enumerate(words)}


def _aligned(*, inputs: int = 1, outputs: int = 1) -> dict[str, Any]:
    """Require that a group's input and output channels hold whole vectors of these lengths."""
    requires = {}
    for fact, length in (("in_alignment", inputs), ("out_alignment", outputs)):
        largest_power_of_two_factor = length & -length
        alignment = min(largest_power_of_two_factor, _MAX_ALIGNMENT)
        if alignment > 1:
            requires[fact] = {"min": alignment}
    return requires
