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

# The amdgpu driver describes each CPU and GPU in a folder below this one.
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
# If the driver hangs, then so do the tools that ask it.
TIMEOUT_S = 10.0

# These variables select GPUs. ROCm's runtime applies its own first. HIP then applies its own if
# that is set, and otherwise CUDA's.
_ROCR_VARIABLE = "ROCR_VISIBLE_DEVICES"
_HIP_VARIABLE = "HIP_VISIBLE_DEVICES"
_CUDA_VARIABLE = "CUDA_VISIBLE_DEVICES"

_DEFAULT_SIMDS_PER_UNIT = 4


class _InstalledGpu(NamedTuple):
    # `None` for a GPU that we cannot name. It is kept because it still has an index.
    arch: Arch | None
    uuid: str = ""


def detect() -> Arch | None:
    """Return the GPU to rank for, among those that `rocminfo`, amdgpu or `nvidia-smi` reports.

    That is the first GPU that `*_VISIBLE_DEVICES` names, or else the first that is not integrated.
    """
    devices = _amd_devices()
    user_chose_amd = bool(devices) and (_ROCR_VARIABLE in os.environ or _HIP_VARIABLE in os.environ)
    has_discrete_amd = not all(map(_is_integrated, devices))
    if not (user_chose_amd or has_discrete_amd):
        devices = _nvidia_devices() + devices
    if len(devices) > 1:
        listed = ", ".join(map(str, devices))
        _log.warning("this machine has several kinds of GPU (%s); took %s", listed, devices[0])
    return devices[0] if devices else None


def _is_integrated(device: Arch) -> bool:
    return INTEGRATED.fullmatch(device.name) is not None


def _distinct_archs(gpus: list[_InstalledGpu]) -> list[Arch]:
    return list(dict.fromkeys(gpu.arch for gpu in gpus if gpu.arch))


def _visible(gpus: list[_InstalledGpu], variable: str) -> list[_InstalledGpu]:
    """Return the GPUs that an environment variable selects, by index or by UUID.

    Like the runtimes, this stops at the first entry that names no GPU.
    """
    selection = os.environ.get(variable)
    # The UUID of a MIG slice does not tell which GPU the slice is on.
    if selection is None or selection.startswith("MIG-"):
        return gpus
    by_index = {str(index): gpu for index, gpu in enumerate(gpus)}
    chosen = []
    for entry in map(str.strip, selection.lower().split(",")):
        by_uuid = [gpu for gpu in gpus if entry.startswith("gpu-") and gpu.uuid.startswith(entry)]
        if entry in by_index:
            chosen.append(by_index[entry])
        elif len(by_uuid) == 1:
            chosen.append(by_uuid[0])
        else:
            break
    if gpus and not chosen:
        hidden = ", ".join(map(str, _distinct_archs(gpus)))
        _log.warning("%s=%s hides %s", variable, brief(selection), hidden)
    return chosen


def _amd_devices() -> list[Arch]:
    """Return the visible kinds of AMD GPU, in the user's order or with integrated ones last."""
    gpus = list(_gpus_from_rocminfo()) or list(_gpus_from_driver())
    hip_variable = _HIP_VARIABLE if _HIP_VARIABLE in os.environ else _CUDA_VARIABLE
    devices = _distinct_archs(_visible(_visible(gpus, _ROCR_VARIABLE), hip_variable))
    if _ROCR_VARIABLE not in os.environ and hip_variable not in os.environ:
        devices.sort(key=_is_integrated)
    return devices


def _gpus_from_rocminfo() -> Iterator[_InstalledGpu]:
    installed = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "bin", "rocminfo")
    report = _output_of(shutil.which("rocminfo") or shutil.which(installed))
    # An agent's own name comes before its other fields. The names of its instruction sets start
    # with `amdgcn`, so they do not match. The parts alternate between a name and the text after it.
    _, *parts = re.split(r"(?m)^[ \t]*Name:[ \t]*(gfx[0-9a-f]{3,4})\b", report)
    for name, following_text in zip(parts[::2], parts[1::2], strict=True):
        fields = re.split(r"Agent [0-9]", following_text)[0]
        units = re.search(r"Compute Unit:\s*([0-9]{1,5})", fields)
        uuid = re.search(r"Uuid:\s*(\S+)", fields)
        device = device_of(name, int(units[1]) if units else 0)
        yield _InstalledGpu(device, uuid[1].lower() if uuid else "")


def _gpus_from_driver() -> Iterator[_InstalledGpu]:
    # Sorting by length first puts node 10 after node 9.
    nodes = sorted(KFD_NODES.glob("*/properties"), key=lambda path: (len(str(path)), path))
    for path in nodes:
        try:
            text = path.read_text(errors="replace")
        except OSError:  # A container may not read the nodes of GPUs that it was not given.
            continue
        fields = {name: int(value) for name, value in re.findall(r"(\w+) ([0-9]{1,20})", text)}
        # The version has two decimal digits each for the minor number and the stepping, so 90010
        # is gfx90a. A CPU's version is 0.
        major, rest = divmod(fields.get("gfx_target_version", 0), 10000)
        minor, stepping = divmod(rest, 100)
        if major:
            simds_per_unit = fields.get("simd_per_cu") or _DEFAULT_SIMDS_PER_UNIT
            units = fields.get("simd_count", 0) // simds_per_unit
            device = device_of(f"gfx{major}{minor:x}{stepping:x}", units)
            yield _InstalledGpu(device, f"gpu-{fields.get('unique_id', 0):016x}")


def _nvidia_devices() -> list[Arch]:
    """Return the visible kinds of NVIDIA GPU."""
    program = shutil.which("nvidia-smi")

    def query(field: str) -> list[str]:
        lines = _output_of(program, f"--query-gpu={field}", "--format=csv,noheader").splitlines()
        return [line.strip() for line in lines]

    # The name tells the product, if we know that product. Otherwise the compute capability tells
    # the architecture, but old drivers do not report it.
    by_name = map(_nvidia_device, query("name"))
    by_capability = map(_nvidia_device, query("compute_cap"))
    archs = [product or arch for product, arch in zip_longest(by_name, by_capability)]

    selection = os.environ.get(_CUDA_VARIABLE, "")
    uuids = dict(enumerate(query("uuid"))) if any(archs) and "GPU-" in selection else {}
    gpus = [_InstalledGpu(arch, uuids.get(index, "").lower()) for index, arch in enumerate(archs)]
    is_in_bus_order = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if selection[:1].isdigit() and len(_distinct_archs(gpus)) > 1 and not is_in_bus_order:
        _log.warning(
            "%s is read in nvidia-smi's order, which CUDA follows only with "
            "CUDA_DEVICE_ORDER=PCI_BUS_ID",
            _CUDA_VARIABLE,
        )
    return _distinct_archs(_visible(gpus, _CUDA_VARIABLE))


def _nvidia_device(text: str) -> Arch | None:
    """Read a product's name, or a compute capability such as `9.0`."""
    try:
        device = parse_arch(f"sm{text}" if re.fullmatch(r"[0-9]+\.[0-9]", text) else text)
    except ModelNotFound:
        return None
    return device if re.fullmatch("sm[0-9]+", device.name) else None


def _output_of(program: str | None, *arguments: str) -> str:
    """Return what a tool prints, or the empty string if it is absent, fails or hangs."""
    if program is None:
        return ""
    # rocminfo obeys ROCm's variable, which `_visible` would then apply a second time.
    environment = {name: value for name, value in os.environ.items() if name != _ROCR_VARIABLE}
    try:
        return subprocess.run(
            [program, *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=TIMEOUT_S,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        _log.info("%s told nothing: %s", program, error)
        return ""
