import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from heurcache import ModelNotFound, get_model
from heurcache.devices.gpus import GPUS
from heurcache.devices.names import arch_of_database, nearest, parse_arch

SPELLINGS = {
    "gfx942": [" GFX942\n", "gfx942:sramecc+:xnack-", "amdgcn-amd-amdhsa--gfx942:xnack-", "MI300"],
    "gfx942@304": ["MI300X", "mi-325x", "AMD Instinct MI300X VF", "gfx942130", "gfx942:xnack-@304"],
    "gfx942@228": ["AMD Instinct\N{TRADE MARK SIGN} MI300A Accelerator", "gfx942e4"],
    "gfx942@80": ["MI308X", "gfx94250", "gfx942_xnack50"],
    "gfx942@38": ["gfx942_38", "MI300X@38", "AMD Instinct MI300X (CPX)"],
    "gfx950@256": ["AMD Instinct MI355X", "AMD_Instinct_MI350X", "gfx950100"],
    "gfx90a": ["AMD Instinct MI250X/MI250", "AMD Radeon Graphics gfx90a:sramecc+:xnack-", "9.0.10"],
    "gfx90a@110": ["MI250X", "gfx90a6e"],
    "gfx90a@104": ["MI250", "MI210", "Aldebaran/MI200 [Instinct MI210]", "gfx90a68"],
    "gfx908@120": ["MI100", "gfx90878"],
    "gfx906@64": ["Radeon Instinct MI60", "gfx906_64"],
    "gfx906@60": [
        "MI50",
        "Radeon VII",
        "RadeonVII",
        "AMD Radeon (TM) Pro VII",
        "MI50 32GB",
        "gfx906_60",
        "gfx906_xnack_60",
    ],
    "gfx1030": ["RX 6700 XT (gfx1030)", "hipv4-amdgcn-amd-amdhsa--gfx1030"],
    "gfx1030@36": ["Radeon PRO V620", "AMD Radeon RX 6800 XT", "gfx1030_36"],
    "gfx1030@40": ["RX 6900 XT", "RX 6950 XT"],
    "gfx1030@30": ["RX 6800", "PRO W6800"],
    "gfx1201@32": ["AMD Radeon RX 9070 XT (gfx1201)", "rx9070xt", "AMD Radeon AI PRO R9700"],
    "gfx1100@48": [
        "AMD_Radeon_RX_7900_XTX",
        "Device: cuda:0 AMD Radeon RX 7900 XTX : native",
        "Sapphire Nitro+ RX7900XTX 24GB",
        "AMD Radeon PRO W7900 Dual Slot",
        "Ryzen 5 7600 and a 7900 XTX",
        "gfx1100 (96 CUs)",
    ],
    "gfx1100": [
        "[AMD/ATI] Navi 31 [Radeon RX 7900 XT/7900 XTX/7900 GRE/7900M] (rev c8)",
        "  Name:   gfx1100",
        "navi31",
        "11.0.0",
        "GFX 1100",
    ],
    "gfx1151@20": ["Radeon 8060S Graphics", "AMD RYZEN AI MAX+ 395 w/ Radeon 8060S"],
    "gfx1150@8": ["AMD Ryzen AI 9 HX PRO 370", "AMD Radeon(TM) 890M Graphics"],
    "gfx1103@6": ["AMD Ryzen 7 7840U w/ Radeon 780M Graphics"],
    "gfx1031@20": ["RX 6800M", "Radeon RX 6800 M", "AMD Radeon RX 6700 XT (RADV NAVI22)"],
    "gfx1010@18": ["AMD Radeon RX 5600M"],
    "gfx1011@20": ["AMD Radeon Pro 5600M"],
    "gfx906": ["Vega 20", "gfx906+sram-ecc", "AMD Instinct MI60 / MI50"],
    "gfx904@20": ["Radeon Pro Vega 20"],
    "gfx902": ["AMD Radeon Vega 10 Graphics", "Radeon RX Vega 11"],
    "gfx900": ["AMD Radeon RX Vega", "Vega 10 XL/XT [Radeon RX Vega]"],
    "gfx900@64": ["Radeon RX Vega 64", "AMD Radeon Instinct MI25 MxGPU", "Radeon Pro WX 9100"],
    "mi300x-tuned": ["MI300X-tuned"],
    "sm90": ["sm_90", "SM90a", "sm_90a", "compute_90"],
    "sm90@h100": ["H100", "NVIDIA H100 80GB HBM3"],
    "sm90@h20-3e": ["NVIDIA_H20-3e"],
    "sm89@4090": ["NVIDIA GeForce RTX 4090"],
    "sm90@132": ["H200@132"],
    "sm100": ["sm_100f", "B100"],
    "cpu": ["CPU"],
    "my-npu_2": ["My-NPU_2"],
}


@pytest.mark.parametrize("expected", SPELLINGS)
def test_each_spelling_parses_to_the_device(expected):
    assert {str(parse_arch(text)) for text in (expected, *SPELLINGS[expected])} == {expected}


@pytest.mark.parametrize(
    "text", ["", "../gfx942", "gfx942/", "gfx942@0", "gfx942@x", "MI300X/H100", "my gpu", 942, []]
)
def test_text_that_is_not_a_name_is_refused(text):
    with pytest.raises(ModelNotFound, match="is not a name"):
        parse_arch(text)


@pytest.mark.parametrize(
    "text",
    [
        *("AMD Radeon Graphics", "AMD Ryzen 5 7600", "AMD Radeon HD 7700", "GeForce GTX 780M"),
        *("gfx90a or gfx942", "RX 6800 XT, RX 7600", "MI300X vs H100", "AMD Radeon RX 9999"),
    ],
)
def test_an_ambiguous_name_is_not_guessed_at(text):
    with pytest.raises(ModelNotFound, match="is not a name"):
        parse_arch(text)


def test_the_two_tables_of_gpus_agree():
    for gpu in GPUS:
        if gpu.is_amd:
            assert parse_arch(gpu.name) == (gpu.arch, gpu.compute_units, None)


@pytest.mark.parametrize(
    ("arch", "lender"),
    [
        *(("gfx1031", "gfx1030"), ("gfx1010", "gfx1030"), ("gfx110x-all", "gfx1030")),
        *(("Vega 64", "gfx906"), ("gfx90c", "gfx906"), ("gfx941", "gfx942")),
    ],
)
def test_an_arch_without_a_model_is_told_what_to_borrow(arch, lender):
    with pytest.raises(ModelNotFound, match=f"--borrow {lender} "):
        get_model(arch)


def test_another_makers_arch_is_never_the_nearest():
    assert nearest("sm120", ["gfx942", "cpu"]) is None
    assert nearest("sm120", ["gfx942", "sm80", "sm90"]) == "sm90"


@given(
    st.lists(
        st.sampled_from(["gfx", "942", "90a", "6e", "sm", "mi300x", "amd", *"10_@:/.-a"]),
        max_size=5,
    )
)
def test_a_result_is_safe_in_a_file_name_and_parses_to_itself(parts):
    try:
        arch = parse_arch("".join(parts))
    except ModelNotFound:
        return
    assert re.fullmatch("[a-z0-9][a-z0-9_-]*", arch.name)
    assert parse_arch(str(arch)) == arch
    assert parse_arch(arch.name).name == arch.name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("db/gfx1030_36.HIP.fdb.txt.bz2", "gfx1030@36"),
        ("gfx942130.db", "gfx942@304"),
        ("gfx950100.HIP.3_5_2_9d056e8e328-dirty.udb.txt", "gfx950@256"),
        ("gfx906_60_1.1.0.udb", "gfx906@60"),
        ("gfx942.fdb.txt", "gfx942"),
        ("gfx942/timings.txt", "None"),
    ],
)
def test_the_device_of_a_database(name, expected):
    assert str(arch_of_database(name)) == expected
