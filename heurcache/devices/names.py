"""Architecture names, from the spellings that devices, databases and people use."""

import os
import re
from functools import lru_cache
from typing import NamedTuple

from heurcache._runtime.text import brief
from heurcache.errors import ModelNotFound


class Arch(NamedTuple):
    """An architecture, and the device's compute units where its name tells them."""

    name: str
    compute_units: int | None = None

    def __str__(self) -> str:
        return self.name if self.compute_units is None else f"{self.name}@{self.compute_units}"


# Compute units are counted as MIOpen counts them, which on a Radeon is in pairs. NVIDIA products
# come in several sizes under one name, so they have no count.
_PRODUCTS = {
    "mi355x": Arch("gfx950", 256),
    "mi355": Arch("gfx950", 256),
    "mi350x": Arch("gfx950", 256),
    "mi350": Arch("gfx950"),
    "mi325x": Arch("gfx942", 304),
    "mi325": Arch("gfx942", 304),
    "mi300x": Arch("gfx942", 304),
    "mi300a": Arch("gfx942", 228),
    "mi300": Arch("gfx942"),
    "mi308x": Arch("gfx942", 80),
    "mi308": Arch("gfx942", 80),
    "mi250x": Arch("gfx90a", 110),
    "mi250": Arch("gfx90a", 104),
    "mi210": Arch("gfx90a", 104),
    "mi200": Arch("gfx90a"),
    "mi100": Arch("gfx908", 120),
    "mi60": Arch("gfx906", 64),
    "mi50": Arch("gfx906", 60),
    "v620": Arch("gfx1030", 36),
    "6800xt": Arch("gfx1030", 36),
    "6900xt": Arch("gfx1030", 40),
    "6950xt": Arch("gfx1030", 40),
    "6800": Arch("gfx1030", 30),
    "w6800": Arch("gfx1030", 30),
    "v100": Arch("sm70"),
    "t4": Arch("sm75"),
    **dict.fromkeys(("a100", "a800", "a30"), Arch("sm80")),
    **dict.fromkeys(("a10", "a10g", "a40"), Arch("sm86")),
    **dict.fromkeys(("l4", "l40", "l40s"), Arch("sm89")),
    **dict.fromkeys(("h100", "h200", "h800", "h20", "gh200"), Arch("sm90")),
    **dict.fromkeys(("b100", "b200", "gb200"), Arch("sm100")),
}
# Words around a product's name that do not change the GPU.
_TRIMMING = (
    r"amd|instinct|radeon|pro|rx|nvidia|tesla|accelerator|gpu|graphics|series|tm|r"
    r"|oam|vf|hf|apu|pcie|nvl|sxm[0-9]?|hbm[0-9]e?|[0-9]+gb"
)
_MOST_DECIMAL_UNITS = 64  # MIOpen spells larger counts in hexadecimal.
_LONGEST_NAME = 200


def parse_arch(text: str) -> Arch:
    """Normalise an arch name. The result's name is safe to use in a file name."""
    arch = _parse(text) if isinstance(text, str) and len(text) <= _LONGEST_NAME else None
    if arch is None:
        raise ModelNotFound(f"arch {brief(text)} is not a name such as gfx942, MI300X or sm90")
    return arch


def arch_of_database(path: str | os.PathLike[str]) -> Arch | None:
    """Return the device that the name of one of MIOpen's databases starts with, if any."""
    stem = os.path.basename(path).lower().partition(".")[0]
    if ".udb" in os.fspath(path).lower():
        # A SQLite user database is `<stem>_<schema version>.udb`, as in `gfx90a68_1.1.0.udb`.
        stem = re.sub(r"_[0-9]$", "", stem)
    return _amd_target(stem)


@lru_cache(maxsize=256)
def _parse(text: str) -> Arch | None:
    spelt = text.strip().lower().removeprefix("amdgcn-amd-amdhsa--")
    match = re.fullmatch(r"([^:@]+)(?::[^@]*)?(?:@([1-9][0-9]{0,4})(?::.*)?)?", spelt)
    if match is None:
        return None
    name = match[1]
    arch = _amd_target(name) or _nvidia_target(name) or _product(name)
    if arch is None and re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name):
        arch = Arch(name)
    return Arch(arch.name, int(match[2])) if arch and match[2] else arch


def _amd_target(name: str) -> Arch | None:
    """Read `gfx942`, or a database stem such as `gfx942130` or `gfx906_xnack_60`."""
    match = re.fullmatch(
        r"(gfx(?:[6-9]|1[0-9])[0-9a-f]{2})(?:_xnack)?(?:_([1-9][0-9]{0,2})|([0-9a-f]{2,3}))?", name
    )
    if match is None:
        return None
    if match[3]:
        units = int(match[3], 16)
        return Arch(match[1], units) if units > _MOST_DECIMAL_UNITS else None
    return Arch(match[1], int(match[2]) if match[2] else None)


def _nvidia_target(name: str) -> Arch | None:
    match = re.fullmatch(r"(?:sm|compute)[_ -]?([1-9][0-9]?)\.?([0-9])[af]?", name)
    return Arch(f"sm{match[1]}{match[2]}") if match else None


def _product(name: str) -> Arch | None:
    if not re.fullmatch(r"[a-z0-9 _()/\N{TRADE MARK SIGN}\N{REGISTERED SIGN}-]+", name):
        return None
    # The driver calls both MI250 boards "MI250X/MI250", which settles only the architecture.
    found = {_PRODUCTS.get(_bare(one)) for one in name.split("/")}
    names = {one and one.name for one in found}
    if len(found) == 1:
        return found.pop()
    return Arch(shared) if len(names) == 1 and (shared := names.pop()) else None


def _bare(product: str) -> str:
    words = re.findall("[a-z0-9]+", product)
    return "".join(word for word in words if not re.fullmatch(_TRIMMING, word))
