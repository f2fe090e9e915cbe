import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from heurcache import ModelNotFound
from heurcache.devices.names import arch_of_database, parse_arch

SPELLINGS = {
    "gfx942": [" GFX942\n", "gfx942:sramecc+:xnack-", "amdgcn-amd-amdhsa--gfx942:xnack-", "MI300"],
    "gfx942@304": ["MI300X", "mi-325x", "AMD Instinct MI300X VF", "gfx942130", "gfx942:xnack-@304"],
    "gfx942@228": ["AMD Instinct\N{TRADE MARK SIGN} MI300A Accelerator", "gfx942e4"],
    "gfx942@80": ["MI308X", "gfx94250", "gfx942_xnack50"],
    "gfx942@38": ["gfx942_38", "MI300X@38"],
    "gfx950@256": ["AMD Instinct MI355X", "AMD_Instinct_MI350X", "gfx950100"],
    "gfx90a": ["AMD Instinct MI250X/MI250"],
    "gfx90a@110": ["MI250X", "gfx90a6e"],
    "gfx90a@104": ["MI250", "MI210", "gfx90a68"],
    "gfx908@120": ["MI100", "gfx90878"],
    "gfx906@64": ["Radeon Instinct MI60", "gfx906_64"],
    "gfx906@60": ["MI50", "gfx906_60", "gfx906_xnack_60"],
    "gfx1030": ["gfx1030"],
    "gfx1030@36": ["Radeon PRO V620", "AMD Radeon RX 6800 XT", "gfx1030_36"],
    "gfx1030@40": ["RX 6900 XT", "RX 6950 XT"],
    "gfx1030@30": ["RX 6800", "PRO W6800"],
    "sm90": ["sm_90", "SM90a", "sm_90a", "compute_90", "H100", "NVIDIA H100 80GB HBM3"],
    "sm90@132": ["H200@132"],
    "sm100": ["sm_100f", "B200"],
    "cpu": ["CPU"],
    "my-npu_2": ["My-NPU_2"],
}


@pytest.mark.parametrize("expected", SPELLINGS)
def test_spellings(expected):
    assert {str(parse_arch(one)) for one in (expected, *SPELLINGS[expected])} == {expected}


@pytest.mark.parametrize(
    "text", ["", "../gfx942", "gfx942/", "gfx942@0", "gfx942@x", "MI300X/H100", "my gpu", 942, []]
)
def test_what_is_no_name(text):
    with pytest.raises(ModelNotFound, match="is not a name"):
        parse_arch(text)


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
