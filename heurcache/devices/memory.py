"""How much memory AMD's GPUs have, which bounds the workspace that a solver may take."""

import re
from functools import lru_cache

from heurcache.devices.names import Arch, device_of, products_in
from heurcache.devices.products import PRODUCTS

# GiB in each GPU that the driver shows, by the names of `PRODUCTS`. A product that is sold with
# different amounts is listed under each. Integrated GPUs share the host's memory and are absent.
_PRODUCTS_BY_GIB = {
    288: "mi355x mi355 mi350x mi350",
    256: "mi325x mi325",
    192: "mi300x mi308x mi308",
    128: "mi300a",
    64: "mi250x mi250 mi210",
    48: "w7900 w7900d w7900ds w7800",
    32: "mi100 mi60 mi50 vegaii w6900x w6800 w6800x v620 w7800 r9700 r9700s r9600d",
    28: "v710",
    24: "7900xtx",
    20: "7900xt",
    16: "mi50 vii mi25 6950xt 6900xt 6800xt 6800 7900gre 7900m 7800xt 7700 w7700 7600xt 9060xt"
    " 9070xt 9070",
    12: "6750xt 6700xt 6850mxt 6800m 7800m 7700xt 9070gre",
    10: "6700 6700m",
    8: "vega64 vega56 5700xt 5700 w5700 6650xt 6600xt 6600 6600le 6800s 6700s 6650mxt 6650m 6600m"
    " w6600 w6600m w6600x 7600 7650gre 7700s 7600mxt 7600m 7600s 7400 w7600 w7500 w7400"
    " 9060xt 9060",
    4: "6600s 6500xt 6500m 6550m 6400 w6400",
}


@lru_cache(maxsize=256)
def named_memory_bytes(text: str, device: Arch) -> int | None:
    """Return the memory of the product that `text` names, or `None` if it names no known one.

    `device` is what `parse_arch` made of the text. Of a product that is sold with several amounts,
    the least counts, unless the text states another, as in `MI50 32GB`.
    """
    amounts = _amounts_gib({name for name in products_in(text) if _is_device(name, device)})
    stated = {int(gib) for gib in re.findall("([0-9]{1,3}) ?gi?b", text.lower())}
    return min(amounts & stated or amounts) << 30 if amounts else None


def possible_memory_bytes(device: Arch) -> list[int]:
    """Return the amounts of memory that products with these compute units have, the least first."""
    products = {name for name in PRODUCTS if _is_device(name, device)}
    return sorted(gib << 30 for gib in _amounts_gib(products))


def _is_device(product: str, device: Arch) -> bool:
    return product in PRODUCTS and device_of(*PRODUCTS[product]) == device


def _amounts_gib(products: set[str]) -> set[int]:
    return {gib for gib, names in _PRODUCTS_BY_GIB.items() if products.intersection(names.split())}
