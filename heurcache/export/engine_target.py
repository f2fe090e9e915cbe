"""From a user's description of a layer and a GPU to the file that an engine will look for."""

from pathlib import Path
from typing import NamedTuple

from heurcache.devices.gpus import Gpu
from heurcache.errors import InvalidInput
from heurcache.export import engines
from heurcache.export.model_config import ModelConfig, Quantisation
from heurcache.families.serving.layer import SGLANG, dtype_named
from heurcache.formats.serving.files import FileName

_USUAL_DENSE_QUANTISATION = Quantisation("fp8_w8a8", (128, 128))


class LayerOptions(NamedTuple):
    """A layer on a GPU. Each field is the option of `heurcache export vllm` with the same name.

    The sizes come from `model`, from `experts` and `width`, or from `gemm`.
    """

    device: str
    arch: str | None = None
    model: Path | None = None
    tp: int | None = None
    ep: bool = False
    experts: int | None = None
    width: int | None = None
    gemm: tuple[int, int] | None = None
    dtype: str | None = None
    block_shape: tuple[int, int] | None = None
    per_channel: bool = False


class Target(NamedTuple):
    """The file to write, the GPU that it is for, and notes on how its name came about."""

    name: FileName
    gpu: Gpu
    notes: list[str]


def target_for(engine: str, options: LayerOptions) -> Target:
    """Return the file that the engine reads for a layer. Raises `InvalidInput` if it reads none."""
    _check_sizes_are_given_once(options)
    gpu = engines.find_gpu(options.device, options.arch)
    experts, n, k = options.experts, options.width or 0, None
    quantisation = Quantisation()
    notes: list[str] = []
    if options.model is not None:
        path = options.model / "config.json" if options.model.is_dir() else options.model
        config = ModelConfig(path)
        experts, n, notes = config.experts(engine, gpu, options.tp or 1, options.ep)
        quantisation = _quantisation_of_model(config, options.dtype)
    elif options.gemm is not None:
        n, k = options.gemm
        quantisation = _USUAL_DENSE_QUANTISATION

    is_moe = options.gemm is None
    device = engines.spell_device(
        engine, options.device, is_moe=is_moe, allow_unknown=options.arch is not None
    )
    dtype = quantisation.dtype if options.dtype is None else dtype_named(options.dtype)
    block_n, block_k = options.block_shape or quantisation.block
    if not (block_n and block_k):
        block_n = block_k = 0
    # Only the names of SGLang's MoE files say that the scales are per channel.
    per_channel = engine == SGLANG and is_moe and (options.per_channel or quantisation.per_channel)
    if options.model is not None and engine == SGLANG and dtype == "int4_w4a16":
        n //= 2  # SGLang counts the width in bytes, which hold two weights each.
    name = FileName(engine, device, n, experts, k, dtype, block_n, block_k, per_channel)
    engines.check_engine_reads(name)
    return Target(name, gpu, notes)


def _check_sizes_are_given_once(options: LayerOptions) -> None:
    ways = [options.model, options.experts or options.width, options.gemm]
    lacks_half = (options.experts is None) != (options.width is None)
    if sum(way is not None for way in ways) != 1 or lacks_half:
        raise InvalidInput("give --model config.json, or --experts E --width N, or --gemm N,K")
    if options.model is None and (options.tp or options.ep):
        raise InvalidInput("--tp and --ep split a --model; other sizes are those on one GPU")


def _quantisation_of_model(config: ModelConfig, dtype: str | None) -> Quantisation:
    """Return the model's quantisation. None of it holds if the user gave another `dtype`."""
    if dtype is None:
        return config.quantisation()
    try:
        stated = config.quantisation()
    except InvalidInput:
        return Quantisation()
    return stated if dtype_named(dtype) == stated.dtype else Quantisation()
