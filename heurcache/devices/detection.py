"""Finding out which GPU this machine has."""

import logging
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from heurcache.devices.names import Arch, parse_arch
from heurcache.errors import ModelNotFound

_log = logging.getLogger(__name__)

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
# A tool hangs where the driver does.
TIMEOUT_S = 10.0


def detect() -> Arch | None:
    """Return the first GPU that `rocminfo`, the amdgpu driver or `nvidia-smi` tells of."""
    for source in (_from_rocminfo, _from_driver, _from_nvidia_smi):
        if devices := list(dict.fromkeys(source())):
            if len(devices) > 1:
                listed = ", ".join(map(str, devices))
                _log.warning("this machine has several kinds of GPU (%s); took the first", listed)
            return devices[0]
    return None


def _from_rocminfo() -> Iterator[Arch]:
    installed = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "bin", "rocminfo")
    report = _output_of(shutil.which("rocminfo") or shutil.which(installed))
    # An agent's own name comes before its other fields; its ISAs' names start with `amdgcn`.
    _, *parts = re.split(r"(?m)^[ \t]*Name:[ \t]*(gfx[0-9a-f]{3,4})\b", report)
    for name, fields in zip(parts[::2], parts[1::2], strict=True):
        units = re.search(r"Compute Unit:\s*([0-9]{1,5})", re.split(r"Agent [0-9]", fields)[0])
        yield _amd_device(name, int(units[1]) if units else 0)


def _from_driver() -> Iterator[Arch]:
    nodes = sorted(KFD_NODES.glob("*/properties"), key=lambda path: (len(str(path)), path))
    for path in nodes:
        try:
            text = path.read_text(errors="replace")
        except OSError:  # A container may not read the nodes of GPUs that it was not given.
            continue
        fields = {name: int(value) for name, value in re.findall(r"(\w+) ([0-9]{1,20})", text)}
        # 90010 is gfx90a: major, minor and stepping, two decimal digits each. A CPU has 0.
        major, rest = divmod(fields.get("gfx_target_version", 0), 10000)
        if major:
            units = fields.get("simd_count", 0) // (fields.get("simd_per_cu") or 4)
            yield _amd_device(f"gfx{major}{rest // 100:x}{rest % 100:x}", units)


def _from_nvidia_smi() -> Iterator[Arch]:
    program = shutil.which("nvidia-smi")
    for field in ("compute_cap", "name"):  # Old drivers know only the name.
        lines = _output_of(program, f"--query-gpu={field}", "--format=csv,noheader").splitlines()
        devices = [device for line in lines if (device := _nvidia_device(line.strip()))]
        if devices:
            yield from devices
            return


def _nvidia_device(text: str) -> Arch | None:
    try:
        device = parse_arch(f"sm{text}" if re.fullmatch(r"[0-9]+\.[0-9]", text) else text)
    except ModelNotFound:
        return None
    return device if re.fullmatch("sm[0-9]+", device.name) else None


def _amd_device(name: str, units: int) -> Arch:
    # MIOpen counts a Radeon's compute units in pairs, and so do its databases' names.
    in_pairs = re.fullmatch("gfx1[01]..|gfx120.", name)
    return Arch(name, (units // 2 if in_pairs else units) or None)


def _output_of(program: str | None, *arguments: str) -> str:
    """Return what a tool prints, or nothing if it is absent, fails or hangs."""
    if program is None:
        return ""
    try:
        return subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=TIMEOUT_S,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        _log.info("%s told nothing: %s", program, error)
        return ""
