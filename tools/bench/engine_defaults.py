"""The configuration that an engine uses when it has no tuned file, from the code in its wheel."""

import ast
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from heurcache.devices.gpus import Gpu
from heurcache.families.serving.launch import with_defaults
from heurcache.families.serving.layer import HALF, SGLANG, VLLM, Layer, gpu_for
from tools.check.engine_wheels import Wheel

_VLLM_MOE = "model_executor/layers/fused_moe/fused_moe.py"
_SGLANG_MOE = "srt/layers/moe/moe_runner/triton_utils/fused_moe_triton_config.py"
# For each engine, the module and the function that launch its dense GEMM.
_DENSE_LAUNCHERS = {
    VLLM: ("model_executor/layers/quantization/utils/fp8_utils.py", "w8a8_triton_block_scaled_mm"),
    SGLANG: ("kernels/ops/gemm/fp8_kernel.py", "w8a8_block_fp8_matmul_triton"),
}
_USUAL_GROUP = 128  # A file's name does not tell how many int4 or int8 weights share a scale.


class EngineDefaults:
    """The defaults of both engines. A layer of neither engine gets vLLM's."""

    def __init__(self, paths: Iterable[Path], scratch: Path) -> None:
        wheels = [Wheel(path, scratch) for path in paths]
        self._wheels = {wheel.engine: wheel for wheel in wheels}

    def config(self, layer: Layer) -> dict[str, Any]:
        """Return the default for a layer, with the warps and stages that Triton would add."""
        gpu = gpu_for(layer["device"])
        engine = SGLANG if layer["engine"] == SGLANG else VLLM
        wheel = self._wheels[engine]
        block = [layer["block_n"], layer["block_k"]] if layer["block_k"] else None
        if "experts" not in layer:
            return with_defaults(_dense_default(wheel)(block), gpu.is_amd)
        sizes = [layer[key] for key in ("m", "experts", "n", "k", "top_k")]
        dtype = None if layer["dtype"] == HALF else layer["dtype"]
        if engine == SGLANG:
            config = _sglang_moe(wheel, gpu)["get_default_config"](*sizes, dtype, False, block)
        else:
            config = _vllm_moe_default(_vllm_moe(wheel, gpu), sizes, dtype, block)
        return with_defaults(config, gpu.is_amd)


def _vllm_moe_default(
    functions: dict[str, Any], sizes: list[int], dtype: str | None, block: list[int] | None
) -> dict[str, Any]:
    if dtype != "int4_w4a16":
        return dict(functions["get_default_config"](*sizes, dtype, block))
    # For int4 weights, vLLM chooses two of the tile's sizes only when it launches the kernel.
    m, experts, n, k, top_k = sizes
    config = functions["get_default_config"](*sizes, dtype, [0, _USUAL_GROUP])
    uses_cuda = functions["should_moe_wna16_use_cuda"](m * top_k, _USUAL_GROUP, experts, 4)
    rest = functions["get_moe_wna16_block_config"](
        config, uses_cuda, m * top_k, k, 2 * n, experts, _USUAL_GROUP, top_k, config["BLOCK_SIZE_M"]
    )
    return {**config, **rest}


@cache
def _vllm_moe(wheel: Wheel, gpu: Gpu) -> dict[str, Any]:
    return wheel.functions(
        _VLLM_MOE,
        *("get_default_config", "should_moe_wna16_use_cuda", "get_moe_wna16_block_config"),
        "_ensure_block_size_k_divisible",
        envs=SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        current_platform=SimpleNamespace(
            is_rocm=lambda: gpu.is_amd, is_cuda=lambda: not gpu.is_amd
        ),
        next_power_of_2=lambda value: 1 << (value - 1).bit_length(),
    )


@cache
def _sglang_moe(wheel: Wheel, gpu: Gpu) -> dict[str, Any]:
    deterministic = SimpleNamespace(enable_deterministic_inference=False)
    cutoff = wheel.assigned(_SGLANG_MOE, None, "_LOW_SMEM_FP8_DEFAULT_CUTOFF_BYTES")[0]
    return wheel.functions(
        _SGLANG_MOE,
        *("get_default_config", "_use_low_smem_fp8_default"),
        get_exec=lambda: SimpleNamespace(deterministic=deterministic),
        _get_cuda_shared_memory_per_block_optin=lambda: None if gpu.is_amd else gpu.shared_bytes,
        _LOW_SMEM_FP8_DEFAULT_CUTOFF_BYTES=eval(ast.unparse(cutoff), {}),
        _is_hip=gpu.is_amd,
        _is_xpu=False,
    )


@cache
def _dense_default(wheel: Wheel) -> Callable[[list[int] | None], dict[str, Any]]:
    """Return a function of the block's shape. The default is a literal inside the launcher."""
    values = wheel.assigned(*_DENSE_LAUNCHERS[wheel.engine], "config")
    [literal] = [value for value in values if isinstance(value, ast.Dict) and all(value.keys)]
    function: Callable[..., dict[str, Any]] = eval(f"lambda block_size: {ast.unparse(literal)}", {})
    return function
