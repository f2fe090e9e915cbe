"""Stand-ins for the compiled and GPU-only modules that vLLM and SGLang import.

With them, an engine's Python code imports on a machine with no GPU. No stand-in computes anything.
"""

# ruff: noqa: SLF001

import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Iterator
from typing import Any

# An engine takes the presence of one of these as a sign of other hardware or of an optional kernel.
_MUST_STAY_MISSING = (
    *("aiter", "amdsmi", "habana_frameworks", "helion", "intel_extension_for_pytorch", "libtpu"),
    *("mlx", "ray", "torch_musa", "torch_npu", "torch_xla", "torchada", "tpu_inference"),
    *("opentelemetry", "torchao", "zentorch"),
)
# Transformers imports these for a multimodal model.
_IMAGE_AND_SOUND_LIBRARIES = ("torchvision", "torchaudio")


class _Anything(type):
    """The type of a class that has every attribute, and may be subclassed, called or decorate."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__") or "_is_stand_in" not in vars(cls):
            raise AttributeError(name)
        return _anything(name)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if "_is_stand_in" not in vars(cls):
            return super().__call__(*args, **kwargs)
        is_decorating = len(args) == 1 and isinstance(args[0], (types.FunctionType, type))
        return args[0] if is_decorating else cls

    def __getitem__(cls, key: object) -> Any:
        return cls

    __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __floordiv__ = __getitem__

    def __enter__(cls) -> Any:
        return cls

    def __exit__(cls, *_: object) -> None:
        pass

    def __iter__(cls) -> Iterator[Any]:
        return iter(())


def _anything(name: str) -> Any:
    # SGLang puts some of these classes in the fields of Pydantic models.
    members = {
        "_is_stand_in": True,
        "__init_subclass__": classmethod(lambda *_, **__: None),
        "__get_pydantic_core_schema__": classmethod(lambda *_: {"type": "any"}),
    }
    return _Anything(name, (), members)


class _Module(types.ModuleType):
    __version__ = "99.0.0"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _anything(name))
        return getattr(self, name)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Comes last among the finders, so it is asked only for modules that are not installed."""

    def __init__(self, engine: str) -> None:
        self._engine = engine

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        parent, _, last = name.rpartition(".")
        is_probing, frame = False, sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("importlib"):
            is_probing |= frame.f_code.co_name == "find_spec"
            frame = frame.f_back
        is_asked_by_engine = frame.f_globals.get("__name__", "").split(".")[0] == self._engine
        is_asked_by_engine |= name in _IMAGE_AND_SOUND_LIBRARIES
        is_compiled_part = parent.startswith(self._engine) and last.startswith("_")
        is_wanted = is_asked_by_engine and not is_probing and (not parent or is_compiled_part)
        is_wanted &= name not in _MUST_STAY_MISSING
        if is_wanted or isinstance(sys.modules.get(parent), _Module):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


def stand_in_for_missing_imports(engine: str) -> None:
    """From now on, give the engine a stand-in for each module that it imports in vain."""
    sys.meta_path.append(_Finder(engine))
    if engine == "vllm":  # It refuses to build sparse attention unless it finds DeepGEMM.
        sys.modules["deep_gemm"] = deep_gemm = _Module("deep_gemm")
        deep_gemm.__spec__ = importlib.machinery.ModuleSpec("deep_gemm", None)
