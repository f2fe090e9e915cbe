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


def install(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def add_node(folder, number, version, simds, per_unit):
    (node := folder / "nodes" / str(number)).mkdir(parents=True)
    (node / "properties").write_text(
        f"simd_count {simds}\nsimd_per_cu {per_unit}\ngfx_target_version {version}\n"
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


def test_a_tool_that_hangs_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "TIMEOUT_S", 0.05)
    install(tmp_path / "rocminfo", "exec /bin/sleep 600")
    add_node(tmp_path, 1, 90402, 1216, 4)
    assert devices.detect() == Arch("gfx942", 304)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo 9.0; echo 9.0", Arch("sm90")),
        ("echo 12.0", Arch("sm120")),
        ('[ "$1" = --query-gpu=name ] && echo NVIDIA A100-SXM4-80GB', Arch("sm80")),
        ("echo '[N/A]'; echo unknown", None),
    ],
)
def test_nvidia_smi(tmp_path, script, expected):
    install(tmp_path / "nvidia-smi", script)
    assert devices.detect() == expected
