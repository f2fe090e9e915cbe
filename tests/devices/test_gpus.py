import pytest

from heurcache.devices.gpus import GPUS, gpu_named, usual_gpu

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
