"""What vLLM and SGLang call a GPU, which files they read, and where they look for them."""

import re
import shlex
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from heurcache._runtime.text import brief
from heurcache.devices.gpus import Gpu, gpu_named
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.serving import FUSED_MOE
from heurcache.families.serving.layer import SGLANG, VLLM, gpu_for
from heurcache.formats.serving.files import FileName

TITLES = {VLLM: "vLLM", SGLANG: "SGLang"}

# On ROCm, vLLM names these GPUs by their PCI ids, whatever the driver calls them.
_VLLM_ROCM_NAMES = {
    **{name: f"AMD_Instinct_{name.upper()}" for name in ("mi300a", "mi300x", "mi308x", "mi325x")},
    **{name: f"AMD_Radeon_RX{name.upper()}" for name in ("7900xtx", "9070xt")},
    **{name: f"AMD_Radeon_{name.upper()}" for name in ("8060s", "r9700")},
}
# A name that starts with one of these is taken to be the full name that a driver reports.
_BRANDS = re.compile(r"(?:NVIDIA|AMD|Tesla|Quadro|Radeon|Intel)(?![A-Za-z])")
_MAX_DEVICE_CHARS = 100
# Where each engine's package keeps the files for dense GEMMs.
_DENSE_FOLDERS = {
    VLLM: "vllm/model_executor/layers/quantization/utils/configs",
    SGLANG: "sglang/kernels/ops/gemm/configs",
}
_ARCHS_WITHOUT_FP8 = "sm([5-7].|8[0-7])|gfx(90.|1[01]..)"
_DEFAULT_TRITON_VERSION = "3.8.0"


class Destination(NamedTuple):
    """Where a file goes, and the instructions that make the engine read it from there."""

    path: Path
    instructions: str


def find_gpu(device: str, arch: str | None) -> Gpu:
    """Return the GPU that `--arch` names, or else the one that `--device` names."""
    try:
        return gpu_for(arch or device)
    except InvalidProblem as error:
        raise InvalidInput(
            f"{error}. Give --device as the driver reports it, such as 'NVIDIA H200', and if that "
            "is new, --arch with the GPU most like it or its architecture: H100, sm90@114, gfx942."
        ) from None


def spell_device(engine: str, device: str, *, is_moe: bool, allow_unknown: bool) -> str:
    """Spell a device as the engine does in a file's name.

    A short name such as H100 becomes the usual full name. With `allow_unknown`, the name of a GPU
    that heurcache does not know is taken as it is.
    """
    reported, gpu = device.strip(), gpu_named(device)
    is_full_name = _BRANDS.match(reported) or (allow_unknown and gpu is None)
    if not is_full_name:
        if gpu is None or gpu.reported is None:
            raise InvalidInput(
                f"--device {brief(device)} goes by several names. Give the one that "
                "torch.cuda.get_device_name() or the engine's warning shows."
            )
        reported = gpu.reported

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


def check_engine_reads(name: FileName) -> None:
    """Raise `InvalidInput` for a file that the engine would never look for."""
    title, has_8_bit_activations = TITLES[name.engine], name.dtype.endswith("a8")
    if name.solver != FUSED_MOE and not (name.has_block and has_8_bit_activations):
        raise InvalidInput(
            f"{title} reads a dense GEMM's file only for fp8_w8a8 or int8_w8a8 blocks"
        )
    if name.engine == SGLANG and name.dtype == "fp8_w8a16":
        raise InvalidInput(f"{title} looks for no file of the dtype {name.dtype}")
    if name.has_block and not has_8_bit_activations:
        raise InvalidInput("--block-shape needs --dtype fp8_w8a8 or int8_w8a8")


def warnings_for(name: FileName, gpu: Gpu) -> list[str]:
    """Return the reasons why the engine may never come to use the file."""
    warnings = []
    if name.engine == VLLM and name.dtype == "int8_w8a8":
        warnings.append("vLLM 0.35 ships files of this dtype, but no longer looks for any.")
    if name.dtype == "fp8_w8a8" and re.fullmatch(_ARCHS_WITHOUT_FP8, gpu.arch):
        warnings.append(f"{gpu.arch} has no FP8 arithmetic, so the engine may use another kernel.")
    if name.experts and name.block_n and name.n % name.block_n:
        warnings.append(f"Blocks of {name.block_n} do not divide a width of {name.n}: try --ep.")
    return warnings


def destination(name: FileName, folder: Path) -> Destination:
    """Return where in `folder` the file goes."""
    quoted_folder = shlex.quote(str(folder.absolute()))
    if name.solver != FUSED_MOE:
        return Destination(
            folder / str(name),
            f"No variable makes {TITLES[name.engine]} read it: copy it into the installed "
            f"package's folder\n  {_DENSE_FOLDERS[name.engine]}/",
        )
    if name.engine == VLLM:
        return Destination(
            folder / str(name), f"To use it:\n  export VLLM_TUNED_CONFIG_FOLDER={quoted_folder}"
        )
    return Destination(
        folder / "configs" / f"triton_{_triton_version().replace('.', '_')}" / str(name),
        f"To use it:\n  export SGLANG_MOE_CONFIG_DIR={quoted_folder}\n"
        "That hides SGLang's own files. With another version of Triton it warns, but reads it.",
    )


def _triton_version() -> str:
    """Return the installed Triton's version, or a recent version if none is installed."""
    try:
        match = re.match(r"[0-9]+\.[0-9]+\.[0-9]+", metadata.version("triton"))
    except metadata.PackageNotFoundError:
        match = None
    return match[0] if match else _DEFAULT_TRITON_VERSION
