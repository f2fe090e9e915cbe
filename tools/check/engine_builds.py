"""Has vLLM or SGLang build a model on PyTorch's meta device, and reads off its layers.

The engine believes that it is the first of `tp` processes on an H200. A build changes the engine's
global state, so each needs a process of its own.
"""

# ruff: noqa: SLF001

import functools
import importlib
import inspect
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import MagicMock, patch

from tools.check.engine_stubs import stand_in_for_missing_imports

DEVICE = "NVIDIA H200"
_CAPABILITY = (9, 0)
_MEMORY_BYTES = 141 << 30
# Checkpoints leave these parts unquantised.
_NOT_QUANTISED = r"vis|vit|audio|projector|mlp1|image|sam_|resampler|\.gate$|router"
_MIN_QUANTISED_SIZE = 128
_HAS_NO_EXPERTS = "(?:Attention|Attn|MLA|DeltaNet|Mixer2|Indexer)$|Vision(?!.*For)|Projector"


class Layers(NamedTuple):
    """What a built model holds on one GPU."""

    # For each kind of MoE layer: the experts, their width, the block, top-k and the hidden size.
    moe: set[tuple[int, int, tuple[int, ...], int, int]]
    # The N and K of each weight that is quantised in blocks.
    dense: set[tuple[int, ...]]
    # What went wrong in a layer without experts, in which case `dense` is incomplete.
    failure: Exception | None


def import_engine(engine: str) -> None:
    """Import the engine, which must be on `sys.path`, and make it see the GPU."""
    import torch
    import torch._dynamo  # It must be imported while PyTorch still knows that there is no GPU.
    import transformers.modeling_utils  # noqa: F401
    import triton

    stand_in_for_missing_imports(engine)
    properties = MagicMock(major=_CAPABILITY[0], minor=_CAPABILITY[1], multi_processor_count=132)
    properties.configure_mock(name=DEVICE, total_memory=_MEMORY_BYTES)
    properties.shared_memory_per_block_optin = 227 << 10
    answers = {
        "get_device_capability": _CAPABILITY,
        "get_device_name": DEVICE,
        "get_device_properties": properties,
        "current_device": "meta",
        "device_count": 8,
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        "current_stream": MagicMock(),
        "is_current_stream_capturing": False,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    patch("torch.accelerator.current_device_index", lambda: 0).start()
    for name in ("Stream", "Event"):
        setattr(torch.cuda, name, type(name, (MagicMock,), {"__init__": _ignore_arguments}))
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(MagicMock(**{"get_current_target.return_value": target}))
    triton.backends.backends["nvidia"].driver.is_active = staticmethod(lambda: True)
    # The compiled operators are missing, so there is nothing to register a fake kernel for.
    patch("torch.library.register_fake", lambda *_, **__: lambda function: function).start()
    patch.object(type(torch.ops._C), "__getattr__", _operator_or_mock()).start()
    patch("torch.version.cuda", "13.0").start()
    (_import_vllm if engine == "vllm" else _import_sglang)()


def model_class(engine: str, architecture: str) -> Any:
    """Import the engine's class for an architecture."""
    module, name = architectures(engine)[architecture]
    return getattr(importlib.import_module(module), name)


def architectures(engine: str) -> dict[str, tuple[str, str]]:
    """Return the module and the class of each architecture that the engine serves."""
    if engine == "vllm":
        models = importlib.import_module("vllm.model_executor.models.registry").ModelRegistry.models
        return {name: (model.module_name, model.class_name) for name, model in models.items()}
    found = {}
    folder = Path(inspect.getfile(importlib.import_module("sglang"))).parent / "srt/models"
    for path in folder.glob("*.py"):
        for entry in re.findall(r"^EntryClass = (\[[^\]]*\]|\w+)", path.read_text(), re.M):
            for name in re.findall(r"\w+", re.sub("#.*", "", entry)):
                found[name] = (f"sglang.srt.models.{path.stem}", name)
    return found


def build(engine: str, architecture: str, folder: Path, tp: int, ep: bool) -> Layers:
    """Build the model whose `config.json` is in `folder`. Raises if no MoE layer is reached."""
    import torch

    torch.set_default_dtype(torch.bfloat16)
    cls = model_class(engine, architecture)
    modules: list[Any] = []
    failures: list[tuple[str, Exception]] = []
    torch.nn.modules.module.register_module_module_registration_hook(
        lambda parent, name, module: modules.append(module)
    )
    _tolerate_failures(torch.nn.Module, failures)
    for module in list(sys.modules.values()):
        # Checkpoints leave unquantised the small layers that blocks do not divide.
        for name in ("validate_fp8_block_shape", "allocate_shardq_buffers"):
            if name in getattr(module, "__dict__", {}):
                setattr(module, name, lambda *_, **__: None)
    try:
        model = (_build_vllm if engine == "vllm" else _build_sglang)(cls, str(folder), tp, ep)
    except Exception as error:
        moe = _moe_layers(modules)
        if not moe:
            raise
        return Layers(moe, set(), error)
    dense = {
        tuple(module.weight.shape[-2:])
        for name, module in model.named_modules()
        if _block_of(getattr(module, "quant_method", None))
        and hasattr(module, "weight")
        and not re.search(_NOT_QUANTISED, name)
        and min(module.weight.shape[-2:]) >= _MIN_QUANTISED_SIZE
    }
    of_text = [error for name, error in failures if not re.search(_NOT_QUANTISED, name, re.I)]
    return Layers(_moe_layers(model.modules()), dense, of_text[0] if of_text else None)


def _moe_layers(modules: Iterable[Any]) -> set[Any]:
    layers = set()
    for module in modules:
        if module is not None and "w2_weight" in dict(module.named_parameters(recurse=False)):
            experts, hidden, width = module.w2_weight.shape
            method = module.quant_method
            block = getattr(method, "moe_block_shape", None) or _block_of(method)
            layers.add((experts, width, tuple(block or ()), module.top_k, hidden))
    return layers


def _tolerate_failures(cls: Any, failures: list[tuple[str, Exception]]) -> None:
    """Let a build go on when a part that has no experts needs a real GPU or a real checkpoint."""
    import torch

    for subclass in cls.__subclasses__():
        _tolerate_failures(subclass, failures)
    initialise = vars(cls).get("__init__")
    if not inspect.isfunction(initialise) or not re.search(_HAS_NO_EXPERTS, cls.__name__):
        return

    @functools.wraps(initialise)
    def tolerantly(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            initialise(self, *args, **kwargs)
        except Exception as error:
            failures.append((type(self).__name__, error))
            if "_modules" not in vars(self):
                torch.nn.Module.__init__(self)

    cls.__init__ = tolerantly


def _block_of(method: Any) -> Any:
    config = getattr(method, "quant_config", None)
    return getattr(config, "weight_block_size", None)


def _ignore_arguments(self: Any, *_: Any, **__: Any) -> None:
    MagicMock.__init__(self)


def _operator_or_mock() -> Any:
    import torch

    find = type(torch.ops._C).__getattr__

    def find_or_mock(namespace: Any, name: str) -> Any:
        try:
            return find(namespace, name)
        except AttributeError:
            if name.startswith("__") or not namespace.name.startswith(("_C", "_moe", "sgl_kernel")):
                raise
            return MagicMock()

    return find_or_mock


def _group(size: int) -> Any:
    """Return a stand-in for the first process's view of a group of processes."""
    group = MagicMock(world_size=size, rank=0, rank_in_group=0, local_rank=0, device="meta")
    group.configure_mock(is_first_rank=True, is_last_rank=True, ranks=list(range(size)))
    group.device_group.configure_mock(**{"size.return_value": size, "rank.return_value": 0})
    return group


def _import_vllm() -> None:
    platforms = importlib.import_module("vllm.platforms")
    cuda = importlib.import_module("vllm.platforms.cuda")
    platform = cuda.NonNvmlCudaPlatform
    platform.device_type = "meta"
    platform.current_device = classmethod(lambda _: "meta")
    platform.device_count = classmethod(lambda _: 8)
    platforms.current_platform = platforms._current_platform = platform()  # type: ignore[attr-defined]
    importlib.import_module("vllm.model_executor.model_loader.utils")
    importlib.import_module("vllm.model_executor.models.deepseek_v2")


def _build_vllm(cls: Any, folder: str, tp: int, ep: bool) -> Any:
    import torch

    configs = importlib.import_module("vllm.config")
    registry = importlib.import_module("vllm.model_executor.models.registry")
    state = importlib.import_module("vllm.distributed.parallel_state")
    loading = importlib.import_module("vllm.model_executor.model_loader.utils")
    # vLLM would otherwise inspect the class in a new process, which has no stand-ins.
    registry._LazyRegisteredModel.inspect_model_cls = lambda model: (
        registry._ModelInfo.from_model_cls(model.load_model_cls())
    )
    for name in ("_WORLD", "_TP", "_ETP", "_EP"):
        setattr(state, name, _group(tp))
    for name in ("_PP", "_DP", "_DCP", "_PCP", "_ENGRAM_DP"):
        setattr(state, name, _group(1))
    model = configs.ModelConfig(
        folder,
        skip_tokenizer_init=True,
        language_model_only=True,
        enforce_eager=True,
        dtype="bfloat16",
        max_model_len=512,
    )
    parallel = configs.ParallelConfig(
        tensor_parallel_size=tp, enable_expert_parallel=ep, distributed_executor_backend="mp"
    )
    config = configs.VllmConfig(
        model_config=model, parallel_config=parallel, device_config=configs.DeviceConfig("cpu")
    )
    config.device_config.device = torch.device("meta")
    with torch.device("meta"):
        return loading.initialize_model(config, model_class=cls)


def _import_sglang() -> None:
    patch("torch.cuda.is_available", lambda: True).start()
    importlib.import_module("sglang.srt.model_loader.loader")
    importlib.import_module("sglang.srt.models.deepseek_v2")


def _build_sglang(cls: Any, folder: str, tp: int, ep: bool) -> Any:
    import torch

    context = importlib.import_module("sglang.srt.runtime_context")
    loader = importlib.import_module("sglang.srt.model_loader.loader")
    configs = importlib.import_module("sglang.srt.configs.model_config")
    # SGLang's registry would import every model that it has.
    loader.get_model_architecture = lambda _: (cls, cls.__name__)  # type: ignore[attr-defined]
    ep_size = tp if ep else 1
    context.get_context().override_server_args(
        model_path=folder, tp_size=tp, ep_size=ep_size, device="cuda", attention_backend="triton"
    ).install()
    parallel = context.get_parallel()
    sizes = {"world": tp, "tp": tp, "attn_tp": tp, "moe_tp": tp // ep_size, "moe_ep": ep_size}
    sizes |= {"shared_experts_tp": tp, "pp": 1, "moe_dp": 1, "attn_cp": 1, "dcp": 1}
    fields = context._parallel_fields()
    values = {name: 0 for name in fields if name.endswith("_rank") and name != "node_rank"}
    parallel.override_permanently(**values, **{f"{n}_group": _group(s) for n, s in sizes.items()})
    fp8 = importlib.import_module("sglang.srt.layers.quantization.fp8")
    fp8.Fp8LinearMethod.validate_block_quant_shapes = staticmethod(lambda *_, **__: None)
    model = configs.ModelConfig(folder, dtype="bfloat16", trust_remote_code=False)
    context.get_server_args().__class__.get_model_config = lambda _: model
    load = loader.LoadConfig()
    quantisation = loader._get_quantization_config(model, load)
    shared = loader.resolve_shared_experts_config(cls, model.hf_config, quantisation)
    with context.get_model().override(shared_experts=shared), torch.device("meta"):
        return loader._initialize_model(model, load, quantisation)
