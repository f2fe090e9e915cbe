"""When an engine prefers another kernel to Triton's, and so reads no tuned file unless told to.

The rules are those of vLLM 0.36 and SGLang 1.0.1 as their wheels install them, with FlashInfer and
DeepGEMM present.
"""

from heurcache.devices.gpus import Gpu
from heurcache.export.engines import TITLES, has_fp8
from heurcache.export.model_config import ModelConfig
from heurcache.export.quantisation import COMPRESSED_TENSORS, FP8, Quantisation
from heurcache.families.serving import BLOCK_GEMM, FUSED_MOE
from heurcache.families.serving.layer import HALF, SGLANG, VLLM
from heurcache.formats.serving.files import FileName

_FLAGS = {
    (VLLM, FUSED_MOE): "--moe-backend triton",
    (VLLM, BLOCK_GEMM): "--linear-backend triton",
    (SGLANG, FUSED_MOE): "--moe-runner-backend triton",
    (SGLANG, BLOCK_GEMM): "--fp8-gemm-backend triton",
}
_AITER_VARIABLES = {VLLM: "VLLM_ROCM_USE_AITER", SGLANG: "SGLANG_USE_AITER"}
_HOPPER = "sm90"
_BLACKWELL_DATACENTRE = ("sm100", "sm103", "sm107")
_BLACKWELL_DESKTOP = ("sm120", "sm121")
_USUAL_BLOCK = 128
# On datacentre Blackwells, SGLang gives these families FlashInfer's kernel, in 16 bits or FP8.
_SGLANG_FLASHINFER_FAMILIES = (
    *("deepseekv3", "kimik25", "kimik31", "mistrallarge", "pixtral", "glmmoedsa", "glm5next"),
    *("hyv4", "dots3", "gigachat4", "xing4", "qwen3moe", "qwen3next", "qwen3vlmoe", "qwen35"),
    *("qwen4", "interns2preview", "nemotronh", "step5", "flint"),
)
_SGLANG_FLASHINFER_FAMILIES_BY_DTYPE = {HALF: ("glm4moe", "cohere2"), FP8: ("llama4", "mimov2")}


def kernel_notes(
    name: FileName,
    gpu: Gpu,
    quantisation: Quantisation,
    config: ModelConfig | None,
    *,
    is_expert_parallel: bool,
) -> list[str]:
    """Return the reasons why the engine may not use the file, each with its remedy."""
    title, flag = TITLES[name.engine], _FLAGS[name.engine, name.solver]
    if quantisation.dtype == FP8 and not has_fp8(gpu):
        return [f"{gpu.arch} has no FP8 arithmetic, so the engine may use another kernel."]
    if gpu.is_amd:
        if quantisation.dtype not in (HALF, FP8):
            return []
        return [
            f"Where {_AITER_VARIABLES[name.engine]}=1 is set, {title} prefers AITER's kernel and "
            f"does not read this file. Then start it with {flag}."
        ]

    if name.solver == BLOCK_GEMM:
        rival = _dense_rival(name, gpu.arch)
    elif name.engine == VLLM:
        rival = _vllm_moe_rival(name, gpu.arch, quantisation, is_expert_parallel)
    else:
        rival = _sglang_moe_rival(gpu.arch, quantisation, config)
        if quantisation.dtype.endswith("a16") and quantisation.method != COMPRESSED_TENSORS:
            flag = f"--quantization moe_wna16 for an AWQ or GPTQ checkpoint, or else {flag}"
    if rival is None:
        return []
    return [
        f"On {gpu.arch}, {title} prefers {rival} to Triton's kernel, and then does not read this "
        f"file. To select Triton's, start it with {flag}. The other kernel may be the faster."
    ]


def _dense_rival(name: FileName, arch: str) -> str | None:
    if name.dtype != FP8:
        return None
    has_deep_gemm = arch == _HOPPER or arch in _BLACKWELL_DATACENTRE
    if name.engine == SGLANG and name.block_k != _USUAL_BLOCK:
        return "DeepGEMM" if arch == _HOPPER and (name.block_n, name.block_k) == (32, 32) else None
    if has_deep_gemm or arch in _BLACKWELL_DESKTOP:
        return "DeepGEMM, FlashInfer or CUTLASS"
    return "Marlin or Humming" if name.engine == VLLM else None


def _vllm_moe_rival(
    name: FileName, arch: str, quantisation: Quantisation, is_expert_parallel: bool
) -> str | None:
    if quantisation.dtype.endswith("a16"):
        return "Marlin or Humming"
    if arch not in (_HOPPER, *_BLACKWELL_DATACENTRE, *_BLACKWELL_DESKTOP):
        return None
    if quantisation.dtype == HALF:
        return "FlashInfer"
    if quantisation.dtype != FP8:
        return None
    if name.has_block:
        is_tritons = arch == _HOPPER and not is_expert_parallel
        if is_tritons or (name.block_n, name.block_k) != (_USUAL_BLOCK, _USUAL_BLOCK):
            return None
        return "FlashInfer or DeepGEMM"
    if quantisation.per_channel:
        has_cutlass = quantisation.method in ("", COMPRESSED_TENSORS)
        return "CUTLASS" if has_cutlass and arch not in _BLACKWELL_DESKTOP else None
    return "FlashInfer or CUTLASS, for most checkpoints,"


def _sglang_moe_rival(
    arch: str, quantisation: Quantisation, config: ModelConfig | None
) -> str | None:
    if quantisation.dtype.endswith("a16"):
        is_tritons = arch in _BLACKWELL_DATACENTRE and quantisation.method == COMPRESSED_TENSORS
        return None if is_tritons or quantisation.method == "moe_wna16" else "Marlin"
    if quantisation.dtype not in (HALF, FP8):
        return None
    if config is None:
        return "FlashInfer, for most models," if arch in _BLACKWELL_DATACENTRE else None
    if config.is_of_family("ergo"):
        return "DeepGEMM"
    if config.is_of_family("nemotronh") and arch in ("sm89", _HOPPER, *_BLACKWELL_DESKTOP):
        return "FlashInfer"
    families = (
        *_SGLANG_FLASHINFER_FAMILIES,
        *_SGLANG_FLASHINFER_FAMILIES_BY_DTYPE[quantisation.dtype],
    )
    is_flashinfers = arch in _BLACKWELL_DATACENTRE and config.is_of_family(*families)
    return "FlashInfer" if is_flashinfers else None
