"""Architecture names, from the spellings that devices, databases and people use."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from heurcache._runtime.text import brief, pattern
from heurcache.devices.gpus import Gpu, gpu_named, usual_gpu
from heurcache.devices.products import PRODUCTS
from heurcache.errors import ModelNotFound


class Arch(NamedTuple):
    """An architecture, and the device's compute units where its name tells them.

    NVIDIA's GPUs have a `product` too, since an H100 and an H200 differ in nothing else here.
    """

    name: str
    compute_units: int | None = None
    product: str | None = None

    def __str__(self) -> str:
        variant = self.product or self.compute_units
        return self.name if variant is None else f"{self.name}@{variant}"

    def widening(self) -> list["Arch"]:
        """Return what a model for this device may be made for, from itself to its whole arch."""
        return list(dict.fromkeys([self, Arch(self.name, self.compute_units), Arch(self.name)]))


# What a model is made for if it reads the device's properties, and so answers for every GPU.
ANY = Arch("any")

# Words around a product's name that do not change the GPU.
_TRIMMING = pattern(
    r"amd|ati|instinct|radeon|pro|rx|ryzen|ai|nvidia|tesla|accelerator|gpu|graphics|series|tm|r"
    r"|oam|vf|hf|mxgpu|apu|pcie|nvl|sxm[0-9]?|hbm[0-9]e?|[0-9]+gb|edition|duo|dual|slot|lp"
)
_MAKER = pattern("amd|radeon|ryzen|tm")
_FUSED_RANGE = pattern(r"\b(amd|instinct|radeon|rx|pro)(?=mi[0-9]|rx|pro|vega|vii|[rvw]?[0-9])")
# Processors, older Radeons and other makers' GPUs whose numbers are those of a newer Radeon.
_NAMESAKE = pattern(
    r"\b(?:ryzen\W*(?:tm\W*)?[3579] (?:pro )?|hd ?|i[3579]-"
    r"|(?:gtx?|geforce|quadro|firepro) \D{0,8})[0-9]{3,4}(?: ?xt|m)?\b"
)
_TARGET = r"gfx[ -]?((?:[6-9]|1[0-9])[0-9a-f]{2})"
# The parts into which each mode splits an MI300 or MI350; CPX gives one for each die.
_PARTITIONS = {"dpx": 2, "tpx": 3, "qpx": 4}
_DIES = {304: 8, 256: 8, 228: 6, 80: 4}
_MOST_DECIMAL_UNITS = 64  # MIOpen spells larger counts in hexadecimal.
_LONGEST_NAME = 200


def parse_arch(text: str) -> Arch:
    """Normalise an arch name. The result's name is safe to use in a file name."""
    arch = _parse(text) if isinstance(text, str) and len(text) <= _LONGEST_NAME else None
    if arch is None:
        is_amd = isinstance(text, str) and re.search("(?i)amd|radeon|instinct", text)
        hint = "; it tells no one GPU that is known, so give the gfx name that rocminfo prints"
        raise ModelNotFound(
            f"arch {brief(text)} is not a name such as gfx942, MI300X or sm90{hint * bool(is_amd)}"
        )
    return arch


def device_of(name: str, units: int) -> Arch:
    """Take a count of compute units as AMD states it, or 0. MIOpen counts a Radeon's in pairs."""
    in_pairs = re.fullmatch("gfx1[01]..|gfx120.", name)
    return Arch(name, (units // 2 if in_pairs else units) or None)


def products_in(text: str) -> list[str]:
    """Return the products that a name for `parse_arch` mentions, as `PRODUCTS` spells them."""
    return [name for name, _ in _products_among(_words(_NAMESAKE.sub(" ", text.lower())))]


def arch_of(gpu: Gpu) -> Arch:
    return Arch(gpu.arch, gpu.compute_units, None if gpu.is_amd else gpu.name)


def gpu_of(device: Arch) -> Gpu | None:
    """Return the device's limits and rates, or else those of its arch's likeliest product."""
    gpu = gpu_named(device.product or "") or usual_gpu(device.name, device.compute_units)
    return gpu and gpu._replace(compute_units=device.compute_units or gpu.compute_units)


def is_known(name: str) -> bool:
    """Say whether some product is of this arch."""
    return usual_gpu(name) is not None or any(arch == name for arch, _ in PRODUCTS.values())


def nearest(name: str, others: Iterable[str]) -> str | None:
    """Return the arch most like this one: of its maker, then of its line, then of its age."""
    if (own := _lineage(name)) is None:
        return None
    maker, line, age = own
    ranked = [
        (theirs[1] != line, abs(theirs[2] - age), other)
        for other in others
        if other != name and (theirs := _lineage(other)) and theirs[0] == maker
    ]
    return min(ranked)[2] if ranked else None


def arch_of_database(path: str | os.PathLike[str]) -> Arch | None:
    """Return the device that the name of one of MIOpen's databases starts with, if any."""
    stem = os.path.basename(path).lower().partition(".")[0]
    if ".udb" in os.fspath(path).lower():
        # A SQLite user database is `<stem>_<schema version>.udb`, as in `gfx90a68_1.1.0.udb`.
        stem = re.sub(r"_[0-9]$", "", stem)
    return _amd_target(stem)


def _lineage(name: str) -> tuple[str, str, int] | None:
    if match := re.fullmatch("sm([0-9]+)", name):
        return "nvidia", "", int(match[1])
    if match := re.match("gfx([6-9]|1[0-9])([0-9a-f][0-9a-fx])?", name):
        is_instinct = re.match("gfx(?:90[8a]|9[45]|125)", name)
        line = "cdna" if is_instinct else "rdna" if len(match[1]) == 2 else "gcn"
        return "amd", line, int(match[1]) * 256 + int((match[2] or "0").replace("x", "0"), 16)
    return None


@lru_cache(maxsize=256)
def _parse(text: str) -> Arch | None:
    spelt = re.sub(r"(?:\w+-)?amdgcn-amd-amdhsa--?", "", text.strip().strip("\"'").lower())
    target, _, product = spelt.rpartition("@")
    if (gpu := gpu_named(product)) and not gpu.is_amd and target in ("", gpu.arch):
        return arch_of(gpu)
    match = re.fullmatch(r"(([^:@]+)(?::[^@]*)?)(?:@([1-9][0-9]{0,4})(?::.*)?)?", spelt)
    if match is None:
        return None
    name = match[2].strip()
    arch = _described(match[1]) if re.search(r"[\s(\[,=]", match[1]) else None
    arch = arch or _amd_target(name) or _amd_version(name) or _nvidia_target(name) or _product(name)
    if arch is None and re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name):
        arch = Arch(name)
    return Arch(arch.name, int(match[3])) if arch and match[3] else arch


def _amd_target(name: str) -> Arch | None:
    """Read `gfx942`, or a database stem such as `gfx942130`, `gfx906_xnack_60` or `gfx120140`."""
    match = re.fullmatch(
        r"(gfx(?:[6-9]|1[0-9])[0-9a-f]{2})(?:_(?:no)?sramecc)?(?:_xnack)?"
        r"(?:_([1-9][0-9]{0,2})|([1-9a-f][0-9a-f]{0,2}))?",
        name,
    )
    if match is None:
        return None
    if match[3]:
        units = int(match[3], 16)
        if match[1].startswith("gfx1"):  # Here MIOpen counts single compute units, and not pairs.
            return device_of(match[1], units) if units % 2 == 0 else None
        return Arch(match[1], units) if units > _MOST_DECIMAL_UNITS else None
    return Arch(match[1], int(match[2]) if match[2] else None)


def _amd_version(name: str) -> Arch | None:
    """Read `11.0.0`, as HSA_OVERRIDE_GFX_VERSION has it, and older ways to state features."""
    if match := re.fullmatch(r"([6-9]|1[0-9])\.([0-9])\.([0-9]|1[0-5])", name):
        return Arch(f"gfx{match[1]}{match[2]}{int(match[3]):x}")
    match = re.fullmatch(rf"{_TARGET}(?:[+_-]+(?:xnack|sram-?ecc))*[+-]?", name)
    return Arch(f"gfx{match[1]}") if match else None


def _nvidia_target(name: str) -> Arch | None:
    match = re.fullmatch(r"(?:sm|compute)[_ -]?([1-9][0-9]?)\.?([0-9])[af]?", name)
    return Arch(f"sm{match[1]}{match[2]}") if match else None


def _product(name: str) -> Arch | None:
    """Read text that is a product's name and nothing else, or several with `/` between them."""
    if not re.fullmatch(r"[a-z0-9 _()/+\N{TRADE MARK SIGN}\N{REGISTERED SIGN}-]+", name):
        return None
    found = [_named(_words(one)) for one in name.split("/")]
    return _shared(found) if None not in found else None


def _described(text: str) -> Arch | None:
    """Find AMD's names among other words, as in what lspci, rocm-smi or PyTorch prints."""
    words = _words(_NAMESAKE.sub(" ", text))
    found = [arch for _, arch in _products_among(words)]
    if any(one.name.startswith("sm") for one in found):
        return None
    # A gfx name is what the runtime uses, even where it is overridden to be another product's.
    targets = {f"gfx{one}" for one in re.findall(rf"(?<![a-z]){_TARGET}(?![0-9a-z])", text)}
    if targets:
        found = [*(one for one in found if one.name in targets), *map(Arch, targets)]
    # A board's name says more than its chip's, which has no count.
    counted = [one for one in found if one.compute_units]
    arch = _shared(found) and _shared(counted or found)
    if arch is None:
        return None
    if stated := re.search(r"\b([1-9][0-9]{0,3}) ?(?:cus?|compute units)\b", text):
        return device_of(arch.name, int(stated[1]))
    units = arch.compute_units or 0
    modes = _PARTITIONS | {"cpx": _DIES[units]} if units in _DIES else {}
    return next((Arch(arch.name, units // modes[word]) for word in words if word in modes), arch)


def _products_among(words: list[str]) -> Iterator[tuple[str, Arch]]:
    """Take the longest name each time, since a 6800 is no 6800 XT."""
    while words:
        for end in range(len(words), 0, -1):
            if arch := _named(words[:end]):
                yield _product_name(words[:end]), arch
                break
        words = words[end:]


def _words(text: str) -> list[str]:
    return re.findall("[a-z0-9]+", _FUSED_RANGE.sub(r"\1 ", text.replace("_", " ")))


def _product_name(words: list[str]) -> str:
    """The range tells a few products from their namesakes, as in Radeon Pro Vega 20."""
    with_range, without_range = (
        "".join(word for word in words if not trimming.fullmatch(word))
        for trimming in (_MAKER, _TRIMMING)
    )
    return with_range if with_range in PRODUCTS else without_range


def _named(words: list[str]) -> Arch | None:
    name = _product_name(words)
    if name in PRODUCTS:
        return device_of(*PRODUCTS[name])
    if not name.isdigit() and (gpu := gpu_named(name)) and not gpu.is_amd:
        return Arch(gpu.arch)
    return None


def _shared(found: Sequence[Arch | None]) -> Arch | None:
    """The driver calls both MI250 boards "MI250X/MI250", which settles only the architecture."""
    if len(set(found)) == 1:
        return found[0]
    names = {one and one.name for one in found}
    return Arch(name) if len(names) == 1 and (name := names.pop()) else None
