"""Check the adapter of `--measure` against an engine's own wheel. It needs no GPU.

    pip download --no-deps -d wheels vllm sglang
    python tools/check/adapters.py wheels/vllm-*.whl
    python tools/check/adapters.py wheels/sglang-*.whl

Run it in an environment with PyTorch, Triton and the engine's pure Python dependencies, which
docs/guides/serving-measure.md lists. In place of a wheel, you may give a folder into which one was
unpacked, or the word vllm or sglang for the installed package.

The engine's real Python code and Triton kernels run under Triton's interpreter, on small layers of
each quantisation. That shows that the adapter calls the engine correctly. It says nothing about
speed, about CUDA graphs, or about the engine's compiled helpers. Exit status: 0 if all agree.
"""

import argparse
import os
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

os.environ["TRITON_INTERPRET"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # With this, vLLM keeps Triton although it has no driver.
os.environ["HF_HUB_OFFLINE"] = "1"

import torch

from heurcache.cache.model_cache import default_cache
from heurcache.export.measure.bench import Bench
from heurcache.export.measure.layer import INT4, MoeLayer, layer_for
from heurcache.export.measure.run import Request, measure
from heurcache.export.measure.tensors import Batch, Weights
from heurcache.families.serving.launch import KEYS, with_split_k
from heurcache.families.serving.layer import SGLANG, VLLM, gpu_for
from heurcache.formats.serving.files import FileName
from tools.check import cpu_stand_ins

EXPERTS, WIDTH, HIDDEN, TOP_K, TOKENS = 2, 128, 128, 2, 4
BLOCK = 64
OTHER_CONFIG = dict(zip(KEYS, (32, 128, 64, 4, 8, 2), strict=True))
# The reference does not quantise activations, which FP8 rounds by up to 6% each.
MAX_ERROR_OF_8_BIT_ACTIVATIONS = 0.15
MAX_ERROR_OF_FLOAT_ACTIVATIONS = 0.01
INT4_ZERO_POINT = 8

VARIANTS: dict[str, dict[str, Any]] = {
    "16-bit": {},
    "16-bit, expert parallel": {},
    "FP8, one scale": {"dtype": "fp8_w8a8"},
    "FP8, blocks": {"dtype": "fp8_w8a8", "block_n": BLOCK, "block_k": BLOCK},
    "FP8, blocks, expert parallel": {"dtype": "fp8_w8a8", "block_n": BLOCK, "block_k": BLOCK},
    "int8 weights": {"dtype": "int8_w8a16"},
    "int4 weights": {"dtype": INT4},
}
VLLM_VARIANTS: dict[str, dict[str, Any]] = {"float32": {"dtype": "float32"}}
SGLANG_VARIANTS: dict[str, dict[str, Any]] = {
    "FP8, channels": {"dtype": "fp8_w8a8", "per_channel": True},
    "int8, channels": {"dtype": "int8_w8a8", "per_channel": True},
    "int8, blocks": {"dtype": "int8_w8a8", "block_n": BLOCK, "block_k": BLOCK},
}


def small_layer(engine: str, title: str, variant: dict[str, Any]) -> MoeLayer:
    counts_bytes = engine == SGLANG and variant.get("dtype") == INT4
    device = cpu_stand_ins.DEVICE_NAME.replace(" ", "_")
    name = FileName(engine, device, WIDTH // 2 if counts_bytes else WIDTH, EXPERTS, **variant)
    return layer_for(name, HIDDEN, TOP_K, 2 * EXPERTS if "parallel" in title else None)


def dequantised(layer: MoeLayer, stored: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    if layer.name.dtype == INT4:
        halves = torch.stack([stored & 0xF, stored >> 4], dim=-1)
        values = halves.flatten(-2).float() - INT4_ZERO_POINT
    else:
        values = stored.float()
    if scale is None:
        return values
    scale = scale.float().reshape(*scale.shape, *[1] * (3 - scale.dim()))
    for axis in (1, 2):
        scale = scale.repeat_interleave(values.shape[axis] // scale.shape[axis], dim=axis)
    return values * scale


def reference_output(layer: MoeLayer, weights: Weights, batch: Batch) -> torch.Tensor:
    """Compute the layer in plain PyTorch, without the engine."""
    w1 = dequantised(layer, weights.w1, weights.w1_scale)
    w2 = dequantised(layer, weights.w2, weights.w2_scale)
    output = torch.zeros_like(batch.hidden_states, dtype=torch.float32)
    for expert in range(layer.experts):
        gate, up = (batch.hidden_states.float() @ w1[expert].T).chunk(2, dim=-1)
        share = (batch.topk_weights * (batch.topk_ids == expert)).sum(dim=-1, keepdim=True)
        output += share * ((torch.nn.functional.silu(gate) * up) @ w2[expert].T)
    return output


@contextmanager
def watching_launches(kernels: Any, skip_rows: int | None = None) -> Iterator[list[dict[str, Any]]]:
    """Record the options of each launch. One whose BLOCK_SIZE_M is `skip_rows` does nothing."""
    launches = []

    def watched(kernel: Any) -> Any:
        run = kernel.run

        def record(*arguments: Any, **options: Any) -> Any:
            launches.append(options)
            return None if options["BLOCK_SIZE_M"] == skip_rows else run(*arguments, **options)

        return patch.object(kernel, "run", record)

    with watched(kernels.fused_moe_kernel), watched(kernels.fused_moe_kernel_gptq_awq):
        yield launches


def faults_of(layer: MoeLayer, kernels: Any) -> Iterator[str]:
    """Yield whatever is wrong with the adapter on this layer."""
    bench = Bench(layer)  # This also compares the file's name with the engine's.
    adapter: Any = bench._adapter  # noqa: SLF001
    tensors = adapter.load()
    [batch] = tensors.batches(TOKENS, 1)
    expected = reference_output(layer, tensors.weights(), batch)
    output = adapter.run(batch, bench.default_config(TOKENS))
    error = float((output - expected).abs().max() / expected.abs().max())
    is_8_bit = layer.name.dtype.endswith("a8")
    if not error <= (
        MAX_ERROR_OF_8_BIT_ACTIVATIONS if is_8_bit else MAX_ERROR_OF_FLOAT_ACTIVATIONS
    ):
        yield f"the default differs from plain PyTorch by {error:.1%}"

    config = with_split_k(OTHER_CONFIG, is_vllm=layer.name.engine == VLLM, dtype=layer.name.dtype)
    with watching_launches(kernels) as launches:
        timing = bench.time(TOKENS, config)
    if timing.failure is not None:
        yield f"a right configuration fails: {timing.failure}"
    elif not all(config.items() <= options.items() for options in launches[-2:]):
        yield "the configuration does not reach both GEMMs"

    with watching_launches(kernels, skip_rows=config["BLOCK_SIZE_M"]):
        if not bench.time(TOKENS, config).is_wrong:
            yield "a kernel that writes nothing passes"
    # vLLM clamps such a tile to the block, but SGLang runs it with the wrong scales.
    is_too_deep_wrong = layer.name.engine == SGLANG and layer.name.has_block
    if is_too_deep_wrong and not bench.time(TOKENS, config | {"BLOCK_SIZE_K": 2 * BLOCK}).is_wrong:
        yield "a tile that is deeper than the scales' block passes"


def faults_of_whole_run(layer: MoeLayer, folder: Path) -> Iterator[str]:
    """Measure one token count, with the interpreter's own times."""
    request = Request(layer, gpu_for("H100"), {}, 0.25, folder, folder / "rows", False, [TOKENS])
    for trial in measure(request, default_cache(), Bench(layer)).trials:
        if trial.failure is not None:
            yield f"{trial.config}: {trial.failure}"


def make_importable(source: str, scratch: Path) -> str:
    """Put a wheel or a folder on Python's path, and return the name of its engine."""
    if source in (VLLM, SGLANG):
        return source
    folder = Path(source)
    if not folder.is_dir():
        with zipfile.ZipFile(source) as wheel:
            wheel.extractall(scratch, [name for name in wheel.namelist() if name[-3:] != ".so"])
        folder = scratch
    sys.path.insert(0, str(folder))
    return VLLM if (folder / VLLM).is_dir() else SGLANG


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("wheel")
    with tempfile.TemporaryDirectory() as scratch:
        engine = make_importable(parser.parse_args().wheel, Path(scratch, "site"))
        kernels = cpu_stand_ins.prepare_vllm() if engine == VLLM else cpu_stand_ins.prepare_sglang()
        cpu_stand_ins.pretend_to_have_a_gpu()
        variants = VARIANTS | (VLLM_VARIANTS if engine == VLLM else SGLANG_VARIANTS)
        checks = {
            title: faults_of(small_layer(engine, title, variant), kernels)
            for title, variant in variants.items()
        }
        checks["a whole run"] = faults_of_whole_run(small_layer(engine, "", {}), Path(scratch))
        agreeing_count = 0
        for title, check in checks.items():
            faults = list(check)
            print(f"{engine}, {title}: {'; '.join(faults) or 'agrees'}", flush=True)
            agreeing_count += not faults
    print(f"{agreeing_count} of {len(checks)} cases agree")
    return 0 if agreeing_count == len(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
