"""What vLLM and SGLang call a GPU, which files they read, and where they look for them."""

import re
import shlex
from importlib import metadata
from pathlib import Path

from heurcache._runtime.text import brief
from heurcache.devices.gpus import Gpu, gpu_named
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.serving import FUSED_MOE
from heurcache.families.serving.layer import SGLANG, VLLM, gpu_for
from heurcache.formats.serving.files import Name

TITLES = {VLLM: "vLLM", SGLANG: "SGLang"}

# On ROCm, vLLM names these by their PCI ids, whatever the driver calls them.
_VLLM_ROCM_NAMES = {
    **{name: f"AMD_Instinct_{name.upper()}" for name in ("mi300a", "mi300x", "mi308x", "mi325x")},
    **{name: f"AMD_Radeon_RX{name.upper()}" for name in ("7900xtx", "9070xt")},
    **{name: f"AMD_Radeon_{name.upper()}" for name in ("8060s", "r9700")},
}
_MAKERS = re.compile(r"(?:NVIDIA|AMD|Tesla|Quadro|Radeon|Intel)(?![A-Za-z])")
_LONGEST_NAME = 100
_DENSE_FOLDERS = {
    VLLM: "vllm/model_executor/layers/quantization/utils/configs",
    SGLANG: "sglang/kernels/ops/gemm/configs",
}
_WITHOUT_FP8 = "sm([5-7].|8[0-7])|gfx(90.|1[01]..)"
_USUAL_TRITON = "3.8.0"


def find_gpu(device: str, arch: str | None) -> Gpu:
    try:
        return gpu_for(arch or device)
    except InvalidProblem as error:
        raise InvalidInput(
            f"{error}. Give --device as the driver reports it, such as 'NVIDIA H200', and if that "
            "is new, --arch with the GPU most like it or its architecture: H100, sm90@114, gfx942."
        ) from None


def device_in_names(engine: str, device: str, is_moe: bool, is_described: bool) -> str:
    """Spell a device as the engine's files do. A short name such as H100 gets the usual full one.

    With `is_described`, the name need not be a known one, and is taken as it is.
    """
    given, gpu = device.strip(), gpu_named(device)
    if not (_MAKERS.match(given) or (is_described and gpu is None)):
        if gpu is None or gpu.reported is None:
            raise InvalidInput(
                f"--device {brief(device)} goes by several names. Give the one that "
                "torch.cuda.get_device_name() or the engine's warning shows."
            )
        given = gpu.reported
    if engine == VLLM and gpu and "_" not in given and "HF" not in given.split():
        given = _VLLM_ROCM_NAMES.get(gpu.name, given)
    name = re.sub(r"[\s/]+", "_", given) if engine == VLLM else given.replace(" ", "_")
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()) or re.search(r"[/\\,]", name):
        raise InvalidInput(f"--device {brief(device)} cannot be part of a file's name")
    return "NVIDIA_H200" if engine == VLLM and is_moe and "H200" in name.split("_") else name


def check_read(name: Name) -> None:
    """Refuse a file that the engine would never look for."""
    title, has_block = TITLES[name.engine], bool(name.block_n and name.block_k)
    if name.solver != FUSED_MOE and not (has_block and name.dtype.endswith("a8")):
        raise InvalidInput(
            f"{title} reads a dense GEMM's file only for fp8_w8a8 or int8_w8a8 blocks"
        )
    if (name.engine, name.dtype) == (SGLANG, "fp8_w8a16"):
        raise InvalidInput(f"{title} looks for no file of the dtype {name.dtype}")
    if has_block and not name.dtype.endswith("a8"):
        raise InvalidInput("--block-shape needs --dtype fp8_w8a8 or int8_w8a8")


def doubts(name: Name, gpu: Gpu) -> list[str]:
    """Say why the engine may never come to use the file."""
    found = []
    if (name.engine, name.dtype) == (VLLM, "int8_w8a8"):
        found.append("vLLM 0.35 ships files of this dtype, but no longer looks for any.")
    if name.dtype == "fp8_w8a8" and re.fullmatch(_WITHOUT_FP8, gpu.arch):
        found.append(f"{gpu.arch} has no FP8 arithmetic, so the engine may use another kernel.")
    if name.experts and name.block_n and name.n % name.block_n:
        found.append(f"Blocks of {name.block_n} do not divide a width of {name.n}: try --ep.")
    return found


def place(name: Name, folder: Path) -> tuple[Path, str]:
    """Return where in `folder` the file goes, and what makes the engine read it."""
    title, spelt = TITLES[name.engine], shlex.quote(str(folder.absolute()))
    if name.solver != FUSED_MOE:
        inside = _DENSE_FOLDERS[name.engine]
        return folder / str(name), (
            f"No variable makes {title} read it: copy it into the installed package's folder\n"
            f"  {inside}/"
        )
    if name.engine == VLLM:
        return folder / str(name), f"To use it:\n  export VLLM_TUNED_CONFIG_FOLDER={spelt}"
    return folder / "configs" / f"triton_{_triton().replace('.', '_')}" / str(name), (
        f"To use it:\n  export SGLANG_MOE_CONFIG_DIR={spelt}\n"
        "That hides SGLang's own files. With another version of Triton it warns, but reads it."
    )


def _triton() -> str:
    try:
        found = re.match(r"[0-9]+\.[0-9]+\.[0-9]+", metadata.version("triton"))
    except metadata.PackageNotFoundError:
        found = None
    return found[0] if found else _USUAL_TRITON
