"""Finding out which GPU this machine has."""

import logging
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from heurcache._runtime.text import brief
from heurcache.devices.names import Arch, device_of, parse_arch
from heurcache.devices.products import INTEGRATED
from heurcache.errors import ModelNotFound

_log = logging.getLogger(__name__)

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
# A tool hangs where the driver does.
TIMEOUT_S = 10.0
# ROCm applies its own variable first. HIP then applies the first of the others that is set.
_ROCR, _HIP, _CUDA = (f"{layer}_VISIBLE_DEVICES" for layer in ("ROCR", "HIP", "CUDA"))


class _Gpu(NamedTuple):
    arch: Arch | None  # One that cannot be named still has its place in the order.
    uuid: str = ""


def detect() -> Arch | None:
    """Return the GPU to rank for, of those that `rocminfo`, amdgpu or `nvidia-smi` tells of.

    That is the first that `*_VISIBLE_DEVICES` names, or else the first that is not integrated.
    """
    gpus = list(_from_rocminfo()) or list(_from_driver())
    last = _HIP if _HIP in os.environ else _CUDA
    devices = _kinds(_visible(_visible(gpus, _ROCR), last))
    if not {_ROCR, last} & os.environ.keys():
        devices.sort(key=_is_integrated)
    if not (devices and {_ROCR, _HIP} & os.environ.keys()) and all(map(_is_integrated, devices)):
        devices = _nvidia_devices() + devices
    if len(devices) > 1:
        listed = ", ".join(map(str, devices))
        _log.warning("this machine has several kinds of GPU (%s); took %s", listed, devices[0])
    return devices[0] if devices else None


def _is_integrated(device: Arch) -> bool:
    return INTEGRATED.fullmatch(device.name) is not None


def _kinds(gpus: list[_Gpu]) -> list[Arch]:
    return list(dict.fromkeys(gpu.arch for gpu in gpus if gpu.arch))


def _visible(gpus: list[_Gpu], variable: str) -> list[_Gpu]:
    """Select by index or UUID as the runtimes do, which stop at an entry that names no GPU."""
    listed = os.environ.get(variable)
    if listed is None or listed.startswith("MIG-"):  # A slice's UUID does not tell its GPU.
        return gpus
    by_index = {str(index): gpu for index, gpu in enumerate(gpus)}
    chosen = []
    for entry in map(str.strip, listed.lower().split(",")):
        by_uuid = [gpu for gpu in gpus if entry[:4] == "gpu-" and gpu.uuid.startswith(entry)]
        if entry not in by_index and len(by_uuid) != 1:
            break
        chosen.append(by_index[entry] if entry in by_index else by_uuid[0])
    if gpus and not chosen:
        hidden = ", ".join(map(str, _kinds(gpus)))
        _log.warning("%s=%s hides %s", variable, brief(listed), hidden)
    return chosen


def _from_rocminfo() -> Iterator[_Gpu]:
    installed = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "bin", "rocminfo")
    report = _output_of(shutil.which("rocminfo") or shutil.which(installed))
    # An agent's own name comes before its other fields; its ISAs' names start with `amdgcn`.
    _, *parts = re.split(r"(?m)^[ \t]*Name:[ \t]*(gfx[0-9a-f]{3,4})\b", report)
    for name, rest in zip(parts[::2], parts[1::2], strict=True):
        fields = re.split(r"Agent [0-9]", rest)[0]
        units = re.search(r"Compute Unit:\s*([0-9]{1,5})", fields)
        uuid = re.search(r"Uuid:\s*(\S+)", fields)
        yield _Gpu(device_of(name, int(units[1]) if units else 0), uuid[1].lower() if uuid else "")


def _from_driver() -> Iterator[_Gpu]:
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
            device = device_of(f"gfx{major}{rest // 100:x}{rest % 100:x}", units)
            yield _Gpu(device, f"gpu-{fields.get('unique_id', 0):016x}")


def _nvidia_devices() -> list[Arch]:
    program = shutil.which("nvidia-smi")

    def column(field: str) -> list[str]:
        lines = _output_of(program, f"--query-gpu={field}", "--format=csv,noheader").splitlines()
        return [line.strip() for line in lines]

    # The name tells the product, if it is a known one. Old drivers tell nothing else.
    told = zip_longest(*(map(_nvidia_device, column(one)) for one in ("name", "compute_cap")))
    archs = [product or arch for product, arch in told]
    listed = os.environ.get(_CUDA, "")
    uuids = dict(enumerate(column("uuid") if any(archs) and "GPU-" in listed else ()))
    gpus = [_Gpu(arch, uuids.get(index, "").lower()) for index, arch in enumerate(archs)]
    is_by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if listed[:1].isdigit() and len(_kinds(gpus)) > 1 and not is_by_bus:
        _log.warning(
            "%s is read in nvidia-smi's order, which CUDA follows only with "
            "CUDA_DEVICE_ORDER=PCI_BUS_ID",
            _CUDA,
        )
    return _kinds(_visible(gpus, _CUDA))


def _nvidia_device(text: str) -> Arch | None:
    try:
        device = parse_arch(f"sm{text}" if re.fullmatch(r"[0-9]+\.[0-9]", text) else text)
    except ModelNotFound:
        return None
    return device if re.fullmatch("sm[0-9]+", device.name) else None


def _output_of(program: str | None, *arguments: str) -> str:
    """Return what a tool prints, or nothing if it is absent, fails or hangs."""
    if program is None:
        return ""
    try:
        return subprocess.run(
            [program, *arguments],
            # rocminfo would obey this, and then it would be applied twice.
            env={name: value for name, value in os.environ.items() if name != _ROCR},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=TIMEOUT_S,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        _log.info("%s told nothing: %s", program, error)
        return ""
