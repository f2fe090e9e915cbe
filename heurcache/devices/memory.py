"""How much memory AMD's GPUs have, which bounds the workspace that a solver may take."""

import re
from functools import lru_cache

from heurcache.devices.names import Arch, device_of, products_in
from heurcache.devices.products import PRODUCTS

# The keys of `PRODUCTS`, by the GiB of memory in each GPU that the driver shows. A product that is
# sold with different amounts is listed under each of them. Integrated GPUs share the host's memory,
# so they are not listed.
_PRODUCTS_BY_GIB = {
    288: "mi355x mi355 mi350x mi350",
    256: "mi325x mi325",
    192: "mi300x mi308x mi308",
    128: "mi300a mi300",
    64: "mi250x mi250 mi210 mi200",
    48: "w7900 w7900d w7900ds w7800",
    32: "mi100 mi60 mi50 vegaii w6900x w6800 w6800x v620 w7800 r9700 r9700s r9600d",
    28: "v710",
    24: "7900xtx",
    20: "7900xt",
    16: "mi50 vii mi25 6950xt 6900xt 6800xt 6800 7900gre 7900m 7800xt 7700 w7700 7600xt 9060xt"
    " 9070xt 9070 6900 6950 7800 7900 w5700x mi25x2 mi6 vega64x vegafrontier vegafe wx9100 ssg"
    " v340 v320",
    12: "6750xt 6700xt 6850mxt 6800m 7800m 7700xt 9070gre 6750gre 6750",
    10: "6700 6700m 6750gre",
    8: "vega64 vega56 5700xt 5700 w5700 6650xt 6600xt 6600 6600le 6800s 6700s 6650mxt 6650m 6600m"
    " w6600 w6600m w6600x 7600 7650gre 7700s 7600mxt 7600m 7600s 7400 w7600 w7500 w7400"
    " 9060xt 9060 6650 5700xtb 5700b 5700m v520 pro5600m w5500 w5500x 5500xt vega48 wx8200",
    6: "5600xt 5600m 5600",
    4: "6600s 6500xt 6500 6500m 6550m 6550s 6450m 6400 w6400 w6500m 5500xt 5500xtb 5500 5500m"
    " w5500m w5300m 5300xt mi8 provega16 provega20",
    3: "5300 5300m",
    2: "6300 6300m w6300 w6300m",
}


@lru_cache(maxsize=256)
def named_memory_bytes(text: str, device: Arch) -> int | None:
    """Return the memory of the product that `text` names, or `None` if it names no known one.

    `device` is what `parse_arch` made of the text. If the product is sold with several amounts, the
    smallest is assumed, unless the text states another, as in `MI50 32GB`.
    """
    products = {
        name for name in products_in(text) if name in PRODUCTS and PRODUCTS[name][0] == device.name
    }
    amounts = _amounts_gib(products)
    if not amounts:
        return None
    stated = {int(gib) for gib in re.findall("([0-9]{1,3}) ?gi?b", text.lower())}
    memory_bytes = min(amounts & stated or amounts) << 30
    # A partition of a GPU gets its share of the memory.
    whole_units = min(device_of(*PRODUCTS[name]).compute_units or 0 for name in products)
    if device.compute_units and device.compute_units < whole_units:
        return memory_bytes * device.compute_units // whole_units
    return memory_bytes


def possible_memory_bytes(device: Arch) -> list[int]:
    """Return the amounts of memory of the products that this device may be, smallest first."""
    products = {name for name, product in PRODUCTS.items() if device_of(*product) == device}
    return sorted(gib << 30 for gib in _amounts_gib(products))


def _amounts_gib(products: set[str]) -> set[int]:
    return {gib for gib, names in _PRODUCTS_BY_GIB.items() if products.intersection(names.split())}
