"""From a user's description of a model and a GPU to the files that an engine will look for."""

import math
from pathlib import Path
from typing import NamedTuple

from heurcache._runtime.text import brief
from heurcache.devices.gpus import Gpu
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.export import engines
from heurcache.export.dense_shapes import dense_shapes
from heurcache.export.kernel_choice import kernel_notes
from heurcache.export.model_config import ModelConfig, MoeSizes
from heurcache.export.quantisation import FP8, INT4, INT8, Quantisation
from heurcache.export.server_log import MissingFile, missing_files
from heurcache.export.shared_experts import fused_shared_experts
from heurcache.families.serving.layer import HALF, SGLANG, VLLM, dtype_named
from heurcache.formats.serving.files import FileName

_USUAL_DENSE_QUANTISATION = Quantisation(FP8, (128, 128))
# vLLM shrinks a block that does not divide the width, but to no less than this.
_MIN_REFINED_BLOCK = 32
_MIN_KIMI_WIDTH = 256


class LayerOptions(NamedTuple):
    """Layers on a GPU. Each field is the option of `heurcache export vllm` with the same name.

    The sizes come from `log`, from `model`, from `experts` and `width`, or from `gemm`.
    """

    device: str | None = None
    arch: str | None = None
    log: tuple[Path, ...] = ()
    model: Path | None = None
    dense: bool = False
    tp: int | None = None
    ep: bool = False
    experts: int | None = None
    width: int | None = None
    gemm: tuple[tuple[int, int], ...] = ()
    dtype: str | None = None
    block_shape: tuple[int, int] | None = None
    per_channel: bool = False


class Target(NamedTuple):
    """A file to write, the GPU that it is for, and notes on how its name came about."""

    name: FileName
    gpu: Gpu
    notes: list[str]
    # These three are known only from a model's config.
    top_k: int | None = None
    hidden: int | None = None
    total_experts: int | None = None  # Under expert parallelism, those of all GPUs together.
    logged: MissingFile | None = None

    @property
    def triton_version(self) -> str:
        """The version of Triton that the engine is taken to run."""
        return (self.logged and self.logged.triton_version) or engines.local_triton_version()

    def path_in(self, folder: Path) -> Path:
        """Return where in the exported folder the engine looks for this file."""
        spelling = self.logged.spelling if self.logged else str(self.name)
        return engines.path_in(folder, self.name, spelling, self.triton_version)


class Targets(NamedTuple):
    """The files to write. `notes` concern them all, and `failures` are files that cannot be."""

    files: list[Target]
    notes: list[str]
    failures: list[str]


def targets_for(engine: str, options: LayerOptions) -> Targets:
    """Return the files that the engine reads. Raises `InvalidInput` if it reads none."""
    _check_options(options)
    config = None if options.model is None else ModelConfig(options.model)
    if options.log:
        return _logged_targets(engine, options, config)

    device = options.device or ""
    is_moe = not (options.gemm or options.dense)
    gpu = engines.find_gpu(device, options.arch)
    spelt = engines.spell_device(
        engine, device, is_moe=is_moe, allow_unknown=options.arch is not None
    )
    quantisation = _quantisation(options, config, is_moe)
    # Only the names of SGLang's MoE files say that the scales are per channel.
    per_channel = engine == SGLANG and is_moe and quantisation.per_channel
    base = FileName(engine, spelt, 0, None, None, quantisation.dtype, *quantisation.block)
    base = base._replace(per_channel=per_channel)

    notes: list[str] = []
    if config is not None and options.dense:
        files, notes = _dense_targets(base, gpu, config, quantisation, options)
    elif config is not None:
        files = [
            _moe_target(base, gpu, config, sizes, quantisation, options)
            for sizes in config.moe_sizes()
        ]
    elif options.gemm:
        files = [Target(base._replace(n=n, k=k), gpu, []) for n, k in dict.fromkeys(options.gemm)]
    else:
        files = [Target(base._replace(experts=options.experts, n=options.width or 0), gpu, [])]
    for file in files:
        engines.check_engine_reads(file.name, gpu)
    if is_moe and config is None:
        _check_blocks_divide(files[0].name)
    is_expert_parallel = options.ep and (options.tp or 1) > 1
    notes += kernel_notes(
        files[0].name, gpu, quantisation, config, is_expert_parallel=is_expert_parallel
    )
    return Targets(files, notes, [])


def _check_options(options: LayerOptions) -> None:
    has_sizes = options.experts is not None or options.width is not None
    if options.log:
        states_type = options.dtype or options.block_shape or options.per_channel
        if has_sizes or options.gemm or options.dense or states_type:
            raise InvalidInput("--log states each file's sizes and type: give no others with it")
        return
    if options.dense and options.model is None:
        raise InvalidInput("--dense needs --model config.json")
    ways = [options.model is not None, has_sizes, bool(options.gemm)]
    if sum(ways) != 1 or (options.experts is None) != (options.width is None):
        raise InvalidInput(
            "give --log server.log, or --model config.json, or --experts E --width N, or --gemm N,K"
        )
    if options.device is None:
        raise InvalidInput("give --device with the GPU's name, such as 'NVIDIA H200'")
    if options.model is None and (options.tp or options.ep):
        raise InvalidInput("--tp and --ep split a --model; other sizes are those on one GPU")


def _quantisation(options: LayerOptions, config: ModelConfig | None, is_moe: bool) -> Quantisation:
    """Return the model's quantisation, with whatever the options state in its place."""
    usual = Quantisation() if is_moe else _USUAL_DENSE_QUANTISATION
    if config is None:
        stated = usual
    elif options.dtype is None:
        stated = config.quantisation(of_experts=is_moe)
    else:
        try:
            stated = config.quantisation(of_experts=is_moe)
        except InvalidInput:
            stated = usual
        if dtype_named(options.dtype) != stated.dtype:
            stated = usual
    block = options.block_shape or stated.block
    return stated._replace(
        dtype=stated.dtype if options.dtype is None else dtype_named(options.dtype),
        block=block if all(block) else (0, 0),
        per_channel=options.per_channel or stated.per_channel,
    )


def _moe_target(
    base: FileName,
    gpu: Gpu,
    config: ModelConfig,
    sizes: MoeSizes,
    quantisation: Quantisation,
    options: LayerOptions,
) -> Target:
    tp, experts, width, notes = options.tp or 1, sizes.experts, sizes.width, list(sizes.notes)
    is_expert_parallel = options.ep and tp > 1
    if is_expert_parallel:
        experts = config.share(sizes.experts_key, experts, tp)
    else:
        width = config.share(sizes.width_key, width, tp)
    name = base._replace(experts=experts, n=width)
    fused = 0
    if base.engine == VLLM:
        if tp > 1 and not is_expert_parallel and config.is_of_family("kimik3", "kimilinear"):
            min_width = config.size("min_moe_intermediate_per_partition", default=_MIN_KIMI_WIDTH)
            if width < min_width:
                notes.append(f"vLLM pads this family's width from {width} to {min_width}.")
                name = name._replace(n=min_width)
        name = _as_vllm_loads_it(name, sizes, quantisation, notes)
    else:
        fused = fused_shared_experts(
            config, quantisation, gpu, is_expert_parallel=is_expert_parallel
        )
        if not config.is_of_family("bailingmoev3"):  # Only there may the last block be partial.
            _check_blocks_divide(name)
        if name.dtype == INT4:
            name = name._replace(n=width // 2)  # SGLang counts bytes, which hold two weights each.
    if fused:
        notes.append(
            "SGLang fuses the shared expert in. If you turn that off, give "
            f"--experts {experts} --width {name.n}."
        )
    return Target(
        name._replace(experts=experts + fused),
        gpu,
        notes,
        top_k=sizes.top_k and sizes.top_k + fused,
        hidden=sizes.hidden,
        total_experts=sizes.experts + fused if is_expert_parallel else None,
    )


def _as_vllm_loads_it(
    name: FileName, sizes: MoeSizes, quantisation: Quantisation, notes: list[str]
) -> FileName:
    """Apply what vLLM does to a layer before it looks the file up, and add notes that say so."""
    if name.dtype == INT8 and quantisation.method:
        notes.append("For int8_w8a8, vLLM reads the file that has no dtype in its name.")
        name = name._replace(dtype=HALF, block_n=0, block_k=0)
    if _blocks_divide(name):
        return name
    if quantisation.method in ("", "fp8"):
        cause = f"Blocks of {name.block_n} do not divide a width of {name.n}"
        refined = math.gcd(name.block_n, name.block_k, name.n, sizes.hidden or 0)
        if refined >= _MIN_REFINED_BLOCK:
            notes.append(f"{cause}, so vLLM shrinks them to {refined}.")
            return name._replace(block_n=refined, block_k=refined)
        if name.block_n == name.block_k and sizes.width % name.block_n == 0:
            padded = math.ceil(name.n / name.block_n) * name.block_n
            notes.append(f"{cause}. With --moe-backend triton, vLLM pads the width to {padded}.")
            return name._replace(n=padded)
    raise _undivided(name)


def _blocks_divide(name: FileName) -> bool:
    return not name.has_block or (name.n % name.block_n == 0 and name.n % name.block_k == 0)


def _check_blocks_divide(name: FileName) -> None:
    if _blocks_divide(name):
        return
    refined = math.gcd(name.block_n, name.block_k, name.n)
    if name.engine == VLLM and refined >= _MIN_REFINED_BLOCK:
        raise InvalidInput(
            f"vLLM shrinks blocks that do not divide a width of {name.n}, so it never reads this "
            f"file. Give --block-shape {refined},{refined}."
        )
    raise _undivided(name)


def _undivided(name: FileName) -> InvalidInput:
    return InvalidInput(
        f"blocks of {name.block_n},{name.block_k} do not divide an expert's width of {name.n}, so "
        f"{engines.TITLES[name.engine]} would not load the model. Serve it with --ep or a smaller "
        "--tp. If the server does ask for such a file, give its --log."
    )


def _dense_targets(
    base: FileName, gpu: Gpu, config: ModelConfig, quantisation: Quantisation, options: LayerOptions
) -> tuple[list[Target], list[str]]:
    if not base.has_block:
        raise config.error(
            "its weights are not quantised in blocks, so the engine reads no dense GEMM's file. If "
            "you serve it in block FP8, give --dtype fp8_w8a8."
        )
    tp = options.tp or 1
    is_fused = base.engine == SGLANG and fused_shared_experts(
        config, quantisation, gpu, is_expert_parallel=options.ep and tp > 1
    )
    shapes, notes = dense_shapes(config, base, tp, has_fused_shared_expert=bool(is_fused))
    files = [
        Target(base._replace(n=n, k=k), gpu, [f"It is for {', '.join(layers)}."])
        for (n, k), layers in shapes.items()
    ]
    if config.has_experts:
        notes.append("The same command without --dense writes the file for the experts.")
    return files, notes


def _logged_targets(engine: str, options: LayerOptions, config: ModelConfig | None) -> Targets:
    missing, notes = missing_files(engine, options.log)
    if options.tp or options.ep:
        notes.append("The log states the sizes on one GPU, so --tp and --ep were not used.")
    files, failures = [], []
    for file in missing:
        name = file.name
        try:
            gpu = _logged_gpu(name.device, options.arch or options.device)
            name._replace(device=gpu.arch).layer(1)
        except (InvalidInput, InvalidProblem) as error:
            failures.append(f"{file.spelling}: {error}")
            continue
        target = Target(name, gpu, [], logged=file)
        if config is not None and name.experts is not None:
            target = _with_sizes_of(config, target)
        files.append(target)
    return Targets(files, notes, failures)


def _logged_gpu(device: str, stated: str | None) -> Gpu:
    """Return the GPU that a log names. What the user stated is for a name that tells none."""
    try:
        return engines.find_gpu(device, None)
    except InvalidInput:
        if stated is None:
            raise
    return engines.find_gpu(device, stated)


def _with_sizes_of(config: ModelConfig, target: Target) -> Target:
    """Add top-k and the hidden size to a logged file, if it can be for a layer of the model."""
    name = target.name
    for sizes in config.moe_sizes():
        for fused in (0, 1):
            routed = (name.experts or 0) - fused
            # vLLM may pad the width, so the experts are the surer sign.
            if routed > 0 and sizes.experts % routed == 0 and name.n <= 2 * sizes.width:
                return target._replace(
                    top_k=sizes.top_k and sizes.top_k + fused,
                    hidden=sizes.hidden,
                    total_experts=sizes.experts + fused if routed < sizes.experts else None,
                )
    note = f"--model has no layer of {brief(name.experts)} such experts, so it was not used."
    return target._replace(notes=[note])
