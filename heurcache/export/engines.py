"""What vLLM and SGLang call a GPU, which files they read, and where they look for them."""

import re
from importlib import metadata
from pathlib import Path

from heurcache._runtime.text import brief
from heurcache.devices.gpus import Gpu, gpu_named
from heurcache.devices.variants import variants_of
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.serving import FUSED_MOE
from heurcache.families.serving.layer import HALF, SGLANG, VLLM, gpu_for
from heurcache.formats.serving.files import FileName

TITLES = {VLLM: "vLLM", SGLANG: "SGLang"}

# On ROCm, vLLM names these GPUs by their PCI ids, whatever the driver calls them.
_VLLM_ROCM_NAMES = {
    **{name: f"AMD_Instinct_{name.upper()}" for name in ("mi300a", "mi300x", "mi308x", "mi325x")},
    **{name: f"AMD_Radeon_RX{name.upper()}" for name in ("7900xtx", "9070xt")},
    **{name: f"AMD_Radeon_{name.upper()}" for name in ("8060s", "r9700")},
}
# A name that starts with one of these is taken to be the full name that a driver reports.
_BRANDS = re.compile(r"(?:NVIDIA|AMD|Tesla|Quadro|Radeon|Intel|Orin)(?![A-Za-z])")
_MAX_DEVICE_CHARS = 100
VARIABLES = {VLLM: "VLLM_TUNED_CONFIG_FOLDER", SGLANG: "SGLANG_MOE_CONFIG_DIR"}
_ARCHS_WITHOUT_FP8 = "sm([5-7].|8[0-7])|gfx(90.|1[01]..)"
_DEFAULT_TRITON_VERSION = "3.8.0"


def find_gpu(device: str, arch: str | None) -> Gpu:
    """Return the GPU that `--arch` names, or else the one that `--device` names."""
    given = arch or device
    try:
        return gpu_for(given)
    except InvalidProblem:
        pass
    variants = variants_of(given)
    if len(gpus := {gpu_for(variant) for variant in variants}) == 1:
        return gpus.pop()
    if variants:
        raise _ambiguous("--arch" if arch else "--device", given, variants)
    examples = "the GPU most like it or its architecture: H100, sm87, sm90@114, gfx942"
    if arch:
        raise InvalidInput(
            f"--arch {brief(arch)} is no known GPU or architecture. Give {examples}."
        )
    raise InvalidInput(
        f"the device {brief(device)} is no GPU whose limits heurcache knows. If the driver does "
        f"report that name, give --arch with {examples}."
    )


def has_fp8(gpu: Gpu) -> bool:
    """Say whether the GPU has FP8 arithmetic."""
    return not re.fullmatch(_ARCHS_WITHOUT_FP8, gpu.arch)


def spell_device(engine: str, device: str, *, is_moe: bool, allow_unknown: bool) -> str:
    """Spell a device as the engine does in a file's name.

    A short name such as H100 becomes the usual full name. With `allow_unknown`, the name of a GPU
    that heurcache does not know is taken as it is.
    """
    reported = _reported_name(device, allow_unknown)
    gpu = gpu_named(reported)
    if engine == VLLM:
        # A name with underscores was copied from a file's name. An "HF" variant keeps its own.
        if gpu and "_" not in reported and "HF" not in reported.split():
            reported = _VLLM_ROCM_NAMES.get(gpu.name, reported)
        name = re.sub(r"[\s/]+", "_", reported)
    else:
        name = reported.replace(" ", "_")
    if (
        not 0 < len(name) <= _MAX_DEVICE_CHARS
        or not name.isprintable()
        or re.search(r"[/\\,]", name)
    ):
        raise InvalidInput(f"--device {brief(device)} cannot be part of a file's name")
    if engine == VLLM and is_moe and "H200" in name.split("_"):
        return "NVIDIA_H200"  # vLLM reads the same MoE files for every variant of the H200.
    return name


def check_engine_reads(name: FileName, gpu: Gpu) -> None:
    """Raise `InvalidInput` for a file that the engine would never look for."""
    title, has_8_bit_activations = TITLES[name.engine], name.dtype.endswith("a8")
    dense_dtypes = ("fp8_w8a8",) if name.engine == VLLM else ("fp8_w8a8", "int8_w8a8")
    if name.solver != FUSED_MOE and not (name.has_block and name.dtype in dense_dtypes):
        raise InvalidInput(
            f"{title} reads a dense GEMM's file only for {' or '.join(dense_dtypes)} blocks"
        )
    if name.dtype == "fp8_w8a16":
        raise InvalidInput(f"{title} has no Triton kernel for {name.dtype}, so it reads no file")
    if name.engine == VLLM and name.dtype == "int8_w8a8":
        raise InvalidInput(
            "vLLM looks for no file with dtype=int8_w8a8 in its name. For such a model it reads "
            "the file that has no dtype: leave out --dtype and --block-shape."
        )
    if name.has_block and not has_8_bit_activations:
        raise InvalidInput("--block-shape needs --dtype fp8_w8a8 or int8_w8a8")
    if name.per_channel and (name.has_block or name.dtype in (HALF, "float32", "int4_w4a16")):
        raise InvalidInput("--per-channel needs an 8-bit --dtype, and no --block-shape")
    if name.engine == VLLM and name.dtype == "fp8_w8a8" and not (gpu.is_amd or has_fp8(gpu)):
        raise InvalidInput(
            f"{gpu.arch} has no FP8 arithmetic, so vLLM runs FP8 weights with Marlin, which reads "
            "no tuned file"
        )


def path_in(folder: Path, name: FileName, spelling: str, triton_version: str) -> Path:
    """Return where in the exported folder the engine looks for a file."""
    if name.engine == SGLANG and name.solver == FUSED_MOE:
        return folder / "configs" / f"triton_{triton_version.replace('.', '_')}" / spelling
    return folder / spelling


def local_triton_version() -> str:
    """Return the installed Triton's version, or a recent version if none is installed."""
    try:
        match = re.match(r"[0-9]+\.[0-9]+\.[0-9]+", metadata.version("triton"))
    except metadata.PackageNotFoundError:
        match = None
    return match[0] if match else _DEFAULT_TRITON_VERSION


def _reported_name(device: str, allow_unknown: bool) -> str:
    """Return the name that the driver reports for a device that may be named in short."""
    gpu, variants = gpu_named(device), variants_of(device)
    has_usual_name = gpu is not None and gpu.reported is not None
    if len(variants) > 1 and not has_usual_name:
        raise _ambiguous("--device", device, variants)
    if _BRANDS.match(device.strip()) or (allow_unknown and gpu is None):
        return device.strip()
    if len(variants) == 1:
        return variants[0]
    if gpu is None or gpu.reported is None:
        raise InvalidInput(
            f"--device {brief(device)} goes by several names. Give the one that "
            "torch.cuda.get_device_name() or the engine's warning shows."
        )
    return gpu.reported


def _ambiguous(flag: str, given: str, variants: list[str]) -> InvalidInput:
    listed = "".join(f"\n  {variant}" for variant in variants)
    return InvalidInput(
        f"{flag} {brief(given)} goes by several names. Give the one that "
        f"torch.cuda.get_device_name() shows, such as:{listed}"
    )
