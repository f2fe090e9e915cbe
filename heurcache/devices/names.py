"""`Arch`: a device's architecture, read from the names that drivers, databases and people use."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from heurcache._runtime.text import brief, pattern
from heurcache.devices.gpus import GPUS, Gpu, gpu_named, stand_in_gpu, usual_gpu
from heurcache.devices.products import PRODUCTS, product_key, product_words, without_namesakes
from heurcache.errors import ModelNotFound


class Arch(NamedTuple):
    """An architecture, with the device's number of compute units if that is known.

    NVIDIA's GPUs also have a `product`, because an H100 and an H200 agree in both other fields.
    """

    name: str
    compute_units: int | None = None
    product: str | None = None

    def __str__(self) -> str:
        variant = self.product or self.compute_units
        return self.name if variant is None else f"{self.name}@{variant}"

    def widening(self) -> list["Arch"]:
        """List the devices whose models serve this one, from itself to its whole architecture."""
        return list(dict.fromkeys([self, Arch(self.name, self.compute_units), Arch(self.name)]))


# The arch of a model that reads the device's properties as features, and so serves every GPU.
ANY = Arch("any")

_ARCHS_WITH_RATES = frozenset(gpu.arch for gpu in GPUS)
_MAX_NAME_LENGTH = 200
_GFX_NAME = r"gfx[ -]?((?:[6-9]|1[0-9])[0-9a-f]{2})"
# The architectures whose compute units MIOpen counts in pairs, as work-group processors.
_COUNTED_IN_PAIRS = pattern("gfx1[01]..|gfx120.")
# A database's name has its compute units in decimal up to this count, and in hexadecimal above it.
_MAX_DECIMAL_UNITS = 64

# The number of partitions into which each mode splits an MI300 or MI350.
_PARTITIONS_BY_MODE = {"dpx": 2, "tpx": 3, "qpx": 4}
# The mode CPX gives one partition for each die. These are the dies, by the GPU's compute units.
_DIES_BY_UNITS = {304: 8, 256: 8, 228: 6, 80: 4}


def parse_arch(text: str) -> Arch:
    """Read the name of an architecture or a product. Raises `ModelNotFound` for other text.

    The result's name is safe to use in a file name.
    """
    arch = _parse(text) if isinstance(text, str) and len(text) <= _MAX_NAME_LENGTH else None
    if arch is None:
        message = f"arch {brief(text)} is not a name such as gfx942, MI300X or sm90"
        if isinstance(text, str) and re.search("(?i)amd|radeon|instinct", text):
            message += (
                "; it tells no one GPU that is known, so give the gfx name that rocminfo prints"
            )
        raise ModelNotFound(message)
    return arch


def device_of(name: str, units: int) -> Arch:
    """Return the device with so many compute units as AMD counts them, or 0 if that is unknown.

    The result counts them as MIOpen does, which on a Radeon is in pairs.
    """
    if _COUNTED_IN_PAIRS.fullmatch(name):
        units //= 2
    return Arch(name, units or None)


def products_in(text: str) -> list[str]:
    """Return the products that a device's name mentions, as `PRODUCTS` spells them."""
    words = product_words(without_namesakes(text.lower()))
    return [name for name, _ in _products_among(words)]


def arch_of(gpu: Gpu) -> Arch:
    """Return the device that a product is."""
    is_named_product = not gpu.is_amd and gpu.name != gpu.arch
    return Arch(gpu.arch, gpu.compute_units, gpu.name if is_named_product else None)


def gpu_of(device: Arch) -> Gpu | None:
    """Return the device's limits and rates, or else those of its arch's likeliest product.

    A real arch that has no known product takes the rates of the nearest arch that has one.
    """
    gpu = gpu_named(device.product or "") or usual_gpu(device.name, device.compute_units)
    if gpu is None and (like := usual_gpu(nearest(device.name, _ARCHS_WITH_RATES) or "")):
        gpu = stand_in_gpu(device.name, like)
    return gpu and gpu._replace(compute_units=device.compute_units or gpu.compute_units)


def is_known(name: str) -> bool:
    """Say whether we know of a product that has this architecture."""
    return usual_gpu(name) is not None or any(arch == name for arch, _ in PRODUCTS.values())


def nearest(name: str, others: Iterable[str]) -> str | None:
    """Return the architecture among `others` that is most like this one.

    It must have the same maker. One of the same product line is preferred, and then the one
    closest in version.
    """
    own = _lineage(name)
    if own is None:
        return None
    distances = {}
    for other in others:
        theirs = _lineage(other)
        if other != name and theirs is not None and theirs.maker == own.maker:
            distances[other] = (theirs.line != own.line, abs(theirs.version - own.version), other)
    return min(distances, key=distances.__getitem__, default=None)


def arch_of_database(path: str | os.PathLike[str]) -> Arch | None:
    """Return the device that the name of one of MIOpen's databases starts with, if any."""
    stem = os.path.basename(path).lower().partition(".")[0]
    if ".udb" in os.fspath(path).lower():
        # A SQLite user database is `<stem>_<schema version>.udb`, as in `gfx90a68_1.1.0.udb`.
        stem = re.sub(r"_[0-9]$", "", stem)
    return _parse_amd_target(stem)


class _Lineage(NamedTuple):
    maker: str
    line: str
    version: int


def _lineage(name: str) -> _Lineage | None:
    if match := re.fullmatch("sm([0-9]+)", name):
        return _Lineage("nvidia", "", int(match[1]))
    match = re.match("gfx([6-9]|1[0-9])([0-9a-f][0-9a-fx])?", name)
    if match is None:
        return None
    major, minor_and_stepping = int(match[1]), (match[2] or "0").replace("x", "0")
    if re.match("gfx(?:90[8a]|9[45]|125)", name):
        line = "cdna"
    elif major >= 10:
        line = "rdna"
    else:
        line = "gcn"
    return _Lineage("amd", line, major * 0x100 + int(minor_and_stepping, 16))


@lru_cache(maxsize=256)
def _parse(text: str) -> Arch | None:
    # Drop quotes, and the start of an LLVM target triple.
    text = re.sub(r"(?:\w+-)?amdgcn-amd-amdhsa--?", "", text.strip().strip("\"'").lower())

    # An NVIDIA product, alone or as in `sm90@h100`.
    target, _, product = text.rpartition("@")
    if (gpu := gpu_named(product)) and not gpu.is_amd and target in ("", gpu.arch):
        return arch_of(gpu)

    # A name, then perhaps features after a colon, then perhaps compute units after an `@`.
    match = re.fullmatch(r"(([^:@]+)(?::[^@]*)?)(?:@([1-9][0-9]{0,4})(?::.*)?)?", text)
    if match is None:
        return None
    name_with_features, name, units = match[1], match[2].strip(), match[3]
    has_several_words = re.search(r"[\s(\[,=]", name_with_features)
    arch = (
        (_parse_description(name_with_features) if has_several_words else None)
        or _parse_amd_target(name)
        or _parse_amd_version(name)
        or _parse_nvidia_target(name)
        or _parse_product(name)
    )
    # Any other plain name, such as `cpu`, stands for itself.
    if arch is None and re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name):
        arch = Arch(name)
    return Arch(arch.name, int(units)) if arch and units else arch


def _parse_amd_target(text: str) -> Arch | None:
    """Read `gfx942`, or a database stem such as `gfx942130`, `gfx906_xnack_60` or `gfx120140`."""
    match = re.fullmatch(
        r"(gfx(?:[6-9]|1[0-9])[0-9a-f]{2})(?:_(?:no)?sramecc)?(?:_xnack)?"
        r"(?:_([1-9][0-9]{0,2})|([1-9a-f][0-9a-f]{0,2}))?",
        text,
    )
    if match is None:
        return None
    name, decimal_units, hexadecimal_units = match.groups()
    if not hexadecimal_units:
        return Arch(name, int(decimal_units) if decimal_units else None)
    units = int(hexadecimal_units, 16)
    if name.startswith("gfx1"):  # In this spelling, MIOpen counts single units and not pairs.
        return device_of(name, units) if units % 2 == 0 else None
    return Arch(name, units) if units > _MAX_DECIMAL_UNITS else None


def _parse_amd_version(text: str) -> Arch | None:
    """Read `11.0.0`, as in HSA_OVERRIDE_GFX_VERSION, or an old spelling such as `gfx906+xnack`."""
    if match := re.fullmatch(r"([6-9]|1[0-9])\.([0-9])\.([0-9]|1[0-5])", text):
        major, minor, stepping = match.groups()
        return Arch(f"gfx{major}{minor}{int(stepping):x}")
    match = re.fullmatch(rf"{_GFX_NAME}(?:[+_-]+(?:xnack|sram-?ecc))*[+-]?", text)
    return Arch(f"gfx{match[1]}") if match else None


def _parse_nvidia_target(text: str) -> Arch | None:
    """Read a name such as `sm90`, `sm_90a` or `compute_9.0`."""
    match = re.fullmatch(r"(?:sm|compute)[_ -]?([1-9][0-9]?)\.?([0-9])[af]?", text)
    return Arch(f"sm{match[1]}{match[2]}") if match else None


def _parse_product(text: str) -> Arch | None:
    """Read text that is a product's name and nothing else, or several with `/` between them."""
    if not re.fullmatch(r"[a-z0-9 _()/+\N{TRADE MARK SIGN}\N{REGISTERED SIGN}-]+", text):
        return None
    devices = []
    for name in text.split("/"):
        device = _product_named(product_words(name))
        if device is None:
            return None
        devices.append(device)
    return _common_device(devices)


def _parse_description(text: str) -> Arch | None:
    """Find an AMD GPU's name among other words, as in what lspci, rocm-smi or PyTorch prints."""
    words = product_words(without_namesakes(text))
    devices = [device for _, device in _products_among(words)]
    if any(device.name.startswith("sm") for device in devices):
        return None
    # A gfx name wins over a product's name. It is what the runtime uses, even if the user has
    # overridden it to be another product's.
    numbers = re.findall(rf"(?<![a-z]){_GFX_NAME}(?![0-9a-z])", text)
    if targets := {f"gfx{number}" for number in numbers}:
        devices = [device for device in devices if device.name in targets]
        devices += map(Arch, targets)
    if _common_device(devices) is None:
        return None
    # A board's name says more than its chip's name, which gives no number of compute units.
    boards = [device for device in devices if device.compute_units]
    arch = _common_device(boards or devices)
    return arch and _with_stated_units(arch, text, words)


def _with_stated_units(arch: Arch, text: str, words: list[str]) -> Arch:
    """Apply a number of compute units, or a partition mode, if the description states one."""
    if stated := re.search(r"\b([1-9][0-9]{0,3}) ?(?:cus?|compute units)\b", text):
        return device_of(arch.name, int(stated[1]))
    units = arch.compute_units or 0
    if units in _DIES_BY_UNITS:
        partitions_by_mode = _PARTITIONS_BY_MODE | {"cpx": _DIES_BY_UNITS[units]}
        for word in words:
            if word in partitions_by_mode:
                return Arch(arch.name, units // partitions_by_mode[word])
    return arch


def _products_among(words: list[str]) -> Iterator[tuple[str, Arch]]:
    """Yield the key and the device of each product that consecutive words name.

    The longest name is taken each time, because a 6800 XT is not a 6800.
    """
    while words:
        # If no name starts with the first word, the loop leaves `length` at 1, which skips it.
        for length in range(len(words), 0, -1):
            if device := _product_named(words[:length]):
                yield product_key(words[:length]), device
                break
        words = words[length:]


def _product_named(words: list[str]) -> Arch | None:
    key = product_key(words)
    if key in PRODUCTS:
        return device_of(*PRODUCTS[key])
    if not key.isdigit() and (gpu := gpu_named(key)) and not gpu.is_amd:
        return Arch(gpu.arch)
    return None


def _common_device(devices: Sequence[Arch]) -> Arch | None:
    """Return the device that all of these are, or else their architecture if they share one.

    For example, the driver calls both MI250 boards "MI250X/MI250", which tells only their arch.
    """
    if len(set(devices)) == 1:
        return devices[0]
    names = {device.name for device in devices}
    return Arch(names.pop()) if len(names) == 1 else None
