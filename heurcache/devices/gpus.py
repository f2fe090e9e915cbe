"""Each GPU's limits and peak rates, as its maker states them."""

import re
from functools import lru_cache
from typing import NamedTuple

from heurcache._runtime.text import pattern
from heurcache.devices.products import PRODUCTS

# The most shared memory that one block may ask for, in KiB.
_SHARED_KIB = {
    **dict.fromkeys(("sm50", "sm52", "sm53", "sm60", "sm61", "sm62"), 48),
    **dict.fromkeys(("sm70", "sm72"), 96),
    "sm75": 64,
    **dict.fromkeys(("sm80", "sm87"), 163),
    **dict.fromkeys(("sm86", "sm88", "sm89", "sm120", "sm121"), 99),
    **dict.fromkeys(("sm90", "sm100", "sm101", "sm103", "sm110"), 227),
    **dict.fromkeys((arch for arch, _ in PRODUCTS.values() if arch.startswith("gfx")), 64),
    **dict.fromkeys(("gfx909", "gfx940", "gfx941", "gfx1037"), 64),
    "gfx950": 160,
    # These may have more. They are given the limit of the architecture that they follow.
    "sm107": 227,
    **dict.fromkeys(("gfx1250", "gfx1251"), 160),
}

# The peak rate for each data type, as a multiple of the rate for fp16, where the two differ.
_RELATIVE_RATES = {
    "gfx950": {"fp32": 1 / 16, "int8": 2},
    "gfx942": {"fp32": 1 / 8, "int8": 2},
    "gfx90a": {"fp32": 1 / 4},
    "gfx908": {"fp32": 1 / 4, "bf16": 1 / 2},
    **{arch: {"fp32": 1 / 2, "bf16": 1 / 2, "int8": 2} for arch in ("gfx906", "gfx1030")},
}


class Gpu(NamedTuple):
    """One product."""

    name: str
    arch: str
    # These are counted as MIOpen counts them, which on a Radeon is in pairs.
    compute_units: int
    # The memory's bandwidth.
    gigabytes_a_second: int
    # The rate on dense 16-bit floats, using the matrix cores if there are any.
    tflops: float
    # What the driver calls the product, if there is one usual name.
    reported: str | None = None

    @property
    def shared_bytes(self) -> int:
        return _SHARED_KIB[self.arch] << 10

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")


# Among the products of one arch, the most common comes first.
GPUS = (
    Gpu("v100", "sm70", 80, 900, 125),
    Gpu("t4", "sm75", 40, 320, 65, "Tesla T4"),
    Gpu("2080-ti", "sm75", 68, 616, 54, "NVIDIA GeForce RTX 2080 Ti"),
    Gpu("a100", "sm80", 108, 2039, 312, "NVIDIA A100-SXM4-80GB"),
    Gpu("a100-40gb", "sm80", 108, 1555, 312, "NVIDIA A100-SXM4-40GB"),
    Gpu("a800", "sm80", 108, 2039, 312, "NVIDIA A800-SXM4-80GB"),
    Gpu("a30", "sm80", 56, 933, 165, "NVIDIA A30"),
    Gpu("a40", "sm86", 84, 696, 150, "NVIDIA A40"),
    Gpu("a10", "sm86", 72, 600, 125, "NVIDIA A10"),
    Gpu("a10g", "sm86", 80, 600, 70, "NVIDIA A10G"),
    Gpu("a4000", "sm86", 48, 448, 77, "NVIDIA RTX A4000"),
    Gpu("a5000", "sm86", 64, 768, 111, "NVIDIA RTX A5000"),
    Gpu("a6000", "sm86", 84, 768, 155, "NVIDIA RTX A6000"),
    Gpu("3090", "sm86", 82, 936, 71, "NVIDIA GeForce RTX 3090"),
    Gpu("3090-ti", "sm86", 84, 1008, 80, "NVIDIA GeForce RTX 3090 Ti"),
    Gpu("3080-ti", "sm86", 80, 912, 68, "NVIDIA GeForce RTX 3080 Ti"),
    Gpu("3080", "sm86", 68, 760, 60, "NVIDIA GeForce RTX 3080"),
    Gpu("3070", "sm86", 46, 448, 41, "NVIDIA GeForce RTX 3070"),
    Gpu("3060", "sm86", 28, 360, 25, "NVIDIA GeForce RTX 3060"),
    Gpu("4090", "sm89", 128, 1008, 165, "NVIDIA GeForce RTX 4090"),
    Gpu("4090-d", "sm89", 114, 1008, 147, "NVIDIA GeForce RTX 4090 D"),
    Gpu("4080", "sm89", 76, 717, 97, "NVIDIA GeForce RTX 4080"),
    Gpu("4080-super", "sm89", 80, 736, 104, "NVIDIA GeForce RTX 4080 SUPER"),
    Gpu("4070", "sm89", 46, 504, 58, "NVIDIA GeForce RTX 4070"),
    Gpu("4060-ti", "sm89", 34, 288, 44, "NVIDIA GeForce RTX 4060 Ti"),
    Gpu("l4", "sm89", 58, 300, 121, "NVIDIA L4"),
    Gpu("l20", "sm89", 92, 864, 120, "NVIDIA L20"),
    Gpu("l40", "sm89", 142, 864, 181, "NVIDIA L40"),
    Gpu("l40s", "sm89", 142, 864, 362, "NVIDIA L40S"),
    Gpu("5880-ada", "sm89", 110, 960, 277, "NVIDIA RTX 5880 Ada Generation"),
    Gpu("6000-ada", "sm89", 142, 960, 364, "NVIDIA RTX 6000 Ada Generation"),
    Gpu("h100", "sm90", 132, 3350, 989, "NVIDIA H100 80GB HBM3"),
    Gpu("h100-pcie", "sm90", 114, 2000, 756, "NVIDIA H100 PCIe"),
    Gpu("h100-nvl", "sm90", 132, 3900, 835, "NVIDIA H100 NVL"),
    Gpu("h800", "sm90", 132, 3350, 989, "NVIDIA H800"),
    Gpu("h800-pcie", "sm90", 114, 2000, 756, "NVIDIA H800 PCIe"),
    Gpu("l20y", "sm90", 132, 3350, 989, "NVIDIA L20Y"),  # No data sheet; we assume an H800's.
    Gpu("h200", "sm90", 132, 4800, 989, "NVIDIA H200"),
    Gpu("h200-nvl", "sm90", 132, 4800, 835, "NVIDIA H200 NVL"),
    Gpu("gh200", "sm90", 132, 4000, 989),
    Gpu("h20", "sm90", 78, 4000, 148, "NVIDIA H20"),
    Gpu("h20-3e", "sm90", 78, 4800, 148, "NVIDIA H20-3e"),
    Gpu("b200", "sm100", 148, 8000, 2250, "NVIDIA B200"),
    Gpu("gb200", "sm100", 152, 8000, 2500, "NVIDIA GB200"),
    Gpu("b300", "sm103", 148, 8000, 2250, "NVIDIA B300 SXM6 AC"),
    Gpu("gb300", "sm103", 152, 8000, 2500, "NVIDIA GB300"),
    Gpu("6000-blackwell", "sm120", 188, 1792, 500),
    Gpu("5000-blackwell", "sm120", 110, 1344, 260),
    Gpu("5090", "sm120", 170, 1792, 210, "NVIDIA GeForce RTX 5090"),
    Gpu("5080", "sm120", 84, 960, 113, "NVIDIA GeForce RTX 5080"),
    Gpu("5070-ti", "sm120", 70, 896, 88, "NVIDIA GeForce RTX 5070 Ti"),
    Gpu("5070", "sm120", 48, 672, 62, "NVIDIA GeForce RTX 5070"),
    Gpu("5060-ti", "sm120", 36, 448, 47, "NVIDIA GeForce RTX 5060 Ti"),
    Gpu("gb10", "sm121", 48, 273, 125, "NVIDIA GB10"),
    Gpu("mi50", "gfx906", 60, 1024, 26.5),
    Gpu("mi60", "gfx906", 64, 1024, 29.5),
    Gpu("mi100", "gfx908", 120, 1229, 184.6, "AMD Instinct MI100"),
    Gpu("mi210", "gfx90a", 104, 1638, 181, "AMD Instinct MI210"),
    Gpu("mi250", "gfx90a", 104, 1638, 181),  # Each of a board's two dies is a GPU.
    Gpu("mi250x", "gfx90a", 110, 1638, 191.5),
    Gpu("mi300x", "gfx942", 304, 5300, 1307.4, "AMD Instinct MI300X"),
    Gpu("mi300a", "gfx942", 228, 5300, 981, "AMD Instinct MI300A"),
    Gpu("mi308x", "gfx942", 80, 5300, 232, "AMD Instinct MI308X"),
    Gpu("mi325x", "gfx942", 304, 6000, 1307, "AMD Instinct MI325X"),
    Gpu("mi355x", "gfx950", 256, 8000, 2516.6, "AMD Instinct MI355X"),
    Gpu("mi350x", "gfx950", 256, 8000, 2307, "AMD Instinct MI350X"),
    Gpu("6800xt", "gfx1030", 36, 512, 41.5),
    Gpu("v620", "gfx1030", 36, 512, 40.6),
    Gpu("7900xtx", "gfx1100", 48, 960, 123),
    Gpu("8060s", "gfx1151", 20, 256, 59),
    Gpu("r9700", "gfx1201", 32, 640, 191),
    Gpu("9070xt", "gfx1201", 32, 640, 195),
)

_BY_NAME = {gpu.name.replace("-", ""): gpu for gpu in GPUS}
# These four are often named without their final X.
_BY_NAME |= {name: _BY_NAME[f"{name}x"] for name in ("mi308", "mi325", "mi350", "mi355")}
# For each arch, the fastest of the cards whose timings the shipped models may have learnt from.
_FASTEST = {
    _BY_NAME[name].arch: _BY_NAME[name]
    for name in ("mi355x", "mi300x", "mi250x", "mi100", "mi50", "6800xt")
}
# The words around a product's name that never change which GPU it is.
_FILLER_WORD = pattern(
    "amd|instinct|radeon|pro|rx|nvidia|tesla|geforce|rtx|accelerator|gpu|graphics|series|tm|r|oam"
    "|vf|hf|apu|ac|sxm[0-9]?|hbm[0-9]?e?|generation|server|workstation|max|q|edition"
)
# The words that change it only for some products, as in "H100 PCIe".
_VARIANT_WORD = pattern("pcie|nvl|[0-9]+gb?")


def gpu_named(text: str) -> Gpu | None:
    """Find a product by its name as a driver, a file name or a person spells it."""
    # These two brands are often written with no space before the number.
    text = re.sub(r"(?<![a-z])(?:rtx|rx)", " ", text.lower())
    words = re.findall("[a-z0-9]+", text)
    words = [word for word in words if not _FILLER_WORD.fullmatch(word)]
    base_name = "".join(word for word in words if not _VARIANT_WORD.fullmatch(word))
    for word in words:
        if _VARIANT_WORD.fullmatch(word) and base_name + word in _BY_NAME:
            return _BY_NAME[base_name + word]
    return _BY_NAME.get(base_name)


@lru_cache(maxsize=256)
def min_costs_ms(arch: str, dtype: str) -> tuple[float, float]:
    """Return the milliseconds that one FLOP and one byte of traffic take at the arch's peak rates.

    Both are 0 if the rates are not known. A data type that is not listed gets the highest rate.
    """
    if arch not in _RELATIVE_RATES:
        return 0.0, 0.0
    gpu = _FASTEST[arch]
    multiples = {"fp16": 1, "bf16": 1, **_RELATIVE_RATES[arch]}
    peak_tflops = gpu.tflops * multiples.get(dtype, max(multiples.values()))
    return 1e-9 / peak_tflops, 1e-6 / gpu.gigabytes_a_second


def usual_gpu(arch: str, compute_units: int | None = None) -> Gpu | None:
    """Return the arch's most common product, preferring those with this many compute units."""
    gpus = [gpu for gpu in GPUS if gpu.arch == arch]
    return min(gpus, key=lambda gpu: gpu.compute_units != compute_units, default=None)


def stand_in_gpu(arch: str, like: Gpu) -> Gpu | None:
    """Describe a real architecture that has no product in `GPUS`, with the rates of another GPU.

    The limit on shared memory is the architecture's own. The result is named after it.
    """
    return like._replace(name=arch, arch=arch, reported=None) if arch in _SHARED_KIB else None
