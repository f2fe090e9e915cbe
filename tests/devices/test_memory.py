import pytest

from heurcache.devices.memory import _PRODUCTS_BY_GIB, named_memory_bytes, possible_memory_bytes
from heurcache.devices.names import parse_arch
from heurcache.devices.products import PRODUCTS


@pytest.mark.parametrize(
    ("name", "gib"),
    [
        ("MI300X", 192),
        ("AMD Instinct MI325X", 256),
        ("AMD Radeon RX 9070 XT (gfx1201)", 16),
        ("Radeon AI PRO R9700", 32),
        ("MI50", 16),
        ("MI50 32GB", 32),
        ("MI300X CPX", 24),
        ("AMD Instinct MI250X/MI250", 64),
        ("RX 6750 GRE 12GB", 12),
        ("gfx942@304", None),
        ("Radeon 8060S", None),
        ("H100", None),
    ],
)
def test_a_products_name_tells_its_memory(name, gib):
    assert named_memory_bytes(name, parse_arch(name)) == (gib and gib << 30)


def test_a_databases_name_may_fit_products_of_several_sizes():
    assert possible_memory_bytes(parse_arch("gfx120140")) == [16 << 30, 32 << 30]


def test_every_listed_product_exists():
    assert set(" ".join(_PRODUCTS_BY_GIB.values()).split()) <= PRODUCTS.keys()
