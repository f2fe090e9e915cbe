import shlex

import pytest

from heurcache.devices import detection as devices
from heurcache.devices.names import Arch

ROCMINFO = """ROCk module is loaded
*******
Agent 1
*******
  Name:                    AMD EPYC 9654 96-Core Processor
  Compute Unit:            96
*******
Agent 2
*******
  Name:                    {name}
  Marketing Name:          AMD Instinct
  Compute Unit:            {units}
  ISA Info:
    ISA 1
      Name:                    amdgcn-amd-amdhsa--{name}:sramecc+:xnack-
"""


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """A machine with no GPU and no programs."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.setattr(devices, "KFD_NODES", tmp_path / "nodes")
    for layer in ("ROCR", "HIP", "CUDA"):
        monkeypatch.delenv(f"{layer}_VISIBLE_DEVICES", raising=False)


def install(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def add_node(folder, number, version, simds, per_unit):
    (node := folder / "nodes" / str(number)).mkdir(parents=True)
    (node / "properties").write_text(
        f"simd_count {simds}\nsimd_per_cu {per_unit}\ngfx_target_version {version}\n"
        f"unique_id {0xABC0 + number}\n"
    )


def test_no_gpu():
    assert devices.detect() is None


@pytest.mark.parametrize(
    ("place", "name", "units", "expected"),
    [("rocminfo", "gfx942", 80, 80), ("rocm/bin/rocminfo", "gfx1030", 72, 36)],
)
def test_rocminfo(tmp_path, place, name, units, expected):
    install(tmp_path / place, f"echo {shlex.quote(ROCMINFO.format(name=name, units=units))}")
    assert devices.detect() == Arch(name, expected)


def test_the_driver_answers_when_rocminfo_fails(tmp_path, caplog):
    install(tmp_path / "rocminfo", "echo '  Name: gfx900'; exit 1")
    add_node(tmp_path, 0, 0, 0, 0)
    add_node(tmp_path, 2, 90010, 440, 4)
    add_node(tmp_path, 10, 110000, 192, 2)
    assert devices.detect() == Arch("gfx90a", 110)
    assert "gfx90a@110, gfx1100@48" in caplog.text


@pytest.mark.parametrize("source", ["rocminfo", "driver"])
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "gfx1100"),
        ({"HIP": "0"}, "gfx1036"),
        ({"HIP": "2, 1"}, "gfx906"),
        ({"CUDA": "2"}, "gfx906"),
        ({"HIP": "1", "CUDA": "2"}, "gfx1100"),
        ({"ROCR": "2"}, "gfx906"),
        ({"ROCR": "1,2", "HIP": "1"}, "gfx906"),
        ({"ROCR": "GPU-000000000000ABC2"}, "gfx906"),
        ({"HIP": ""}, None),
        ({"CUDA": "-1,1"}, None),
        ({"ROCR": "1", "HIP": "1"}, None),
    ],
)
def test_integrated_and_discrete_gpus(tmp_path, monkeypatch, caplog, source, variables, expected):
    report = ""
    for number, (name, version) in enumerate((("1036", 100306), ("1100", 110000), ("906", 90006))):
        report += f"Agent {number}\n Name: gfx{name}\n Uuid: GPU-000000000000abc{number}\n"
        if source == "driver":
            add_node(tmp_path, number, version, 8, 2)
    if source == "rocminfo":  # The real one would list only what the variable leaves.
        install(tmp_path / "rocminfo", f'[ -z "$ROCR_VISIBLE_DEVICES" ] && echo "{report}"')
    for layer, listed in variables.items():
        monkeypatch.setenv(f"{layer}_VISIBLE_DEVICES", listed)
    found = devices.detect()
    assert (found and found.name) == expected
    assert ("_VISIBLE_DEVICES" in caplog.text) == (expected is None)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "sm86"),
        ({"CUDA": "0"}, "sm86"),
        ({"CUDA": "1"}, "sm90"),
        ({"CUDA": "GPU-b"}, "sm90"),
        ({"HIP": "0"}, "gfx1036"),
    ],
)
def test_nvidia_cards_beside_an_integrated_radeon(tmp_path, monkeypatch, variables, expected):
    add_node(tmp_path, 1, 100306, 4, 2)
    script = "case $1 in *uuid) echo GPU-a1; echo GPU-b2;; *) echo 8.6; echo 9.0;; esac"
    install(tmp_path / "nvidia-smi", script)
    for layer, listed in variables.items():
        monkeypatch.setenv(f"{layer}_VISIBLE_DEVICES", listed)
    assert devices.detect().name == expected


def test_a_tool_that_hangs_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "TIMEOUT_S", 0.05)
    install(tmp_path / "rocminfo", "exec /bin/sleep 600")
    add_node(tmp_path, 1, 90402, 1216, 4)
    assert devices.detect() == Arch("gfx942", 304)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo 9.0; echo 9.0", Arch("sm90")),
        ("echo 12.0", Arch("sm120")),
        ('[ "$1" = --query-gpu=name ] && echo NVIDIA A100-SXM4-80GB', Arch("sm80", 108, "a100")),
        ("echo '[N/A]'; echo unknown", None),
    ],
)
def test_nvidia_smi(tmp_path, script, expected):
    install(tmp_path / "nvidia-smi", script)
    assert devices.detect() == expected
