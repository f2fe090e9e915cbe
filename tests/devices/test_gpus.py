import pytest

from heurcache.devices.gpus import GPUS, gpu_named, usual_gpu
from heurcache.devices.names import Arch, gpu_of
from heurcache.devices.variants import variants_of

SPELLINGS = {
    "h100": ["H100", "NVIDIA_H100_80GB_HBM3", "NVIDIA H100 SXM5"],
    "h100-pcie": ["NVIDIA H100 PCIe"],
    "h20-3e": ["NVIDIA_H20-3e"],
    "a100": ["NVIDIA A100 80GB PCIe"],
    "a100-40gb": ["NVIDIA A100-PCIE-40GB"],
    "gh200": ["NVIDIA GH200 480GB", "NVIDIA GH200 144G HBM3e"],
    "4090": ["RTX4090"],
    "6000-blackwell": ["NVIDIA_RTX_PRO_6000_Blackwell_Max-Q_Workstation_Edition"],
    "mi325x": ["AMD_Instinct_MI325_OAM", "mi-325x"],
    "7900xtx": ["AMD_Radeon_RX7900XTX", "Radeon RX 7900 XTX"],
    None: ["", "AMD_Radeon_Graphics", "RTX 4090 Laptop GPU", "H2000", "Quadro RTX 6000"],
}


@pytest.mark.parametrize("expected", SPELLINGS)
def test_each_spelling_finds_the_product(expected):
    assert {getattr(gpu_named(text), "name", None) for text in SPELLINGS[expected]} == {expected}


def test_every_gpu_is_found_by_its_own_names():
    for gpu in GPUS:
        assert gpu_named(gpu.name) is gpu_named(gpu.reported or gpu.name) is gpu
        assert gpu.shared_bytes >= 64 << 10


def test_the_usual_gpu_of_an_arch_goes_by_its_compute_units():
    found = usual_gpu("sm90"), usual_gpu("sm90", 78), usual_gpu("gfx942", 38)
    assert [gpu.name for gpu in found] == ["h100", "h20", "mi300x"]
    assert usual_gpu("cpu") is None


@pytest.mark.parametrize(
    ("arch", "kib"), [("sm61", 48), ("sm87", 163), ("sm110", 227), ("gfx1101", 64), ("gfx90c", 64)]
)
def test_a_real_arch_with_no_known_product_has_its_own_limit(arch, kib):
    gpu = gpu_of(Arch(arch, 16))
    assert (gpu.arch, gpu.compute_units, gpu.shared_bytes) == (arch, 16, kib << 10)


@pytest.mark.parametrize("arch", ["sm99", "gfx999", "cpu"])
def test_an_arch_that_does_not_exist_has_no_limits(arch):
    assert gpu_of(Arch(arch)) is None


@pytest.mark.parametrize(
    ("text", "count"),
    [("RTX PRO 6000", 3), ("rtxpro6000", 3), ("RTX PRO 6000 Server", 1), ("H200", 1), ("RTX", 0)],
)
def test_the_variants_of_a_name_are_those_with_all_its_words(text, count):
    assert len(variants_of(text)) == count
