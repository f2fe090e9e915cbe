"""Record what `triton.autotune` measures, and let a model prune what it tries.

@record("matmul.csv")
@triton.autotune(configs, key=["M", "N", "K"], prune_configs_by=prune("matmul", top_k=3))
@triton.jit
def matmul(a, b, c, M, N, K, ...): ...
"""

import contextlib
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Number
from typing import Any, TypeVar

from heurcache._runtime.text import brief
from heurcache.cache.model_cache import ModelCache, default_cache
from heurcache.devices.gpus import gpu_named
from heurcache.devices.names import parse_arch
from heurcache.errors import HeurcacheError, InvalidInput, ModelNotFound
from heurcache.families.table.values import Value, plain
from heurcache.formats.tables.append import Appender
from heurcache.formats.tables.measurements import DEVICE_COLUMN
from heurcache.model.package import check_solver_name
from heurcache.model.ranking import Ranking

__all__ = ["prune", "record"]

_Kernel = TypeVar("_Kernel")
_Describe = Callable[[Mapping[str, Any]], Mapping[str, Any]]

_TIME_COLUMN = "time_ms"
_FAILED = -1

_log = logging.getLogger(__name__)


def prune(
    solver: str,
    top_k: int = 3,
    *,
    arch: str | None = None,
    problem: _Describe | None = None,
    cache: ModelCache | None = None,
) -> dict[str, Any]:
    """Return a `prune_configs_by` that keeps the first `top_k` by the model of `solver`.

    It keeps every configuration where there is no usable model or the problem is not `in_domain`,
    and any that the model cannot encode. `arch` defaults to the current device's. The problem is
    the kernel's arguments by name, `dtype`, and whatever `problem(arguments)` adds.
    """
    check_solver_name(solver)
    if arch is not None:
        parse_arch(arch)
    if isinstance(top_k, bool) or not isinstance(top_k, Integral) or top_k < 1:
        raise InvalidInput(f"top_k must be a whole number, at least 1, not {brief(top_k)}")
    warned: set[type] = set()  # Racing threads at worst warn twice.

    def keep(configs: Sequence[Any], named: Mapping[str, Any], /, **keywords: Any) -> list[Any]:
        arguments = {**named, **keywords}
        values = _problem(arguments, list(arguments), problem)
        candidates = [_values(config.all_kwargs()) for config in configs]
        try:
            ranking = (cache or default_cache()).rank(arch or _arch(), values, solver, candidates)
        except HeurcacheError as error:
            if type(error) not in warned:
                warned.add(type(error))
                _log.warning("%s: keeping every configuration: %s", solver, error)
            return list(configs)
        if not ranking.in_domain:
            _log.info("%s: keeping every configuration: %s", solver, "; ".join(ranking.caveats))
            return list(configs)
        return [configs[index] for index in _kept(ranking, top_k)] or list(configs)

    return {"early_config_prune": keep}


def record(
    path: str | os.PathLike[str], *, problem: _Describe | None = None
) -> Callable[[_Kernel], _Kernel]:
    """Return a decorator, to go above `triton.autotune`, that appends each timing to a table.

    `path` ends in .csv, .tsv or .jsonl. A row holds the autotuner's `key` arguments, `dtype`,
    whatever `problem(arguments)` adds, the configuration, and `time_ms`, which is -1 for a failure.
    The kernel's launch raises `InvalidInput` if the row cannot be written.
    """
    table = Appender(path)

    def decorate(kernel: _Kernel) -> _Kernel:
        tuner = _autotuner(kernel)
        bench = tuner._bench  # noqa: SLF001

        # Triton's listener hears of timings only once all are in, and older releases have none.
        def recording(*positional: Any, config: Any, **keywords: Any) -> Any:
            timing = bench(*positional, config=config, **keywords)
            arguments = {**dict(zip(tuner.arg_names, positional, strict=False)), **keywords}
            names = dict.fromkeys(name for one in tuner.configs for name in one.all_kwargs())
            median = float(timing[0] if isinstance(timing, Sequence) else timing)
            table.append(
                {
                    DEVICE_COLUMN: _device(),
                    **_problem(arguments, tuner.keys, problem),
                    **names,
                    **_values(config.all_kwargs()),
                    _TIME_COLUMN: median if math.isfinite(median) else _FAILED,
                }
            )
            return timing

        tuner._bench = recording  # noqa: SLF001
        return kernel

    return decorate


def _kept(ranking: Ranking, top_k: int) -> list[int]:
    rows = list(zip(ranking.order, ranking.scores, ranking.reasons, strict=True))
    first = [index for index, score, _ in rows[:top_k] if score > -math.inf]
    return first + [index for index, _, why in rows if why and why.startswith("cannot be encoded")]


def _autotuner(kernel: object) -> Any:
    found: Any = kernel
    while found is not None and not hasattr(found, "_bench"):
        found = getattr(found, "fn", None)
    if found is None:
        raise InvalidInput(f"record must go above @triton.autotune, not on {brief(kernel)}")
    return found


def _problem(
    arguments: Mapping[str, Any], names: Sequence[str], describe: _Describe | None
) -> dict[str, Value]:
    """Return the named arguments that are not tensors, and the first tensor's type as `dtype`."""
    types = {name: _element_type(value) for name, value in arguments.items()}
    found = {name: arguments.get(name) for name in names if types.get(name) is None}
    first = next((one for one in types.values() if one is not None), None)
    if first is not None:
        found.setdefault("dtype", first)
    return _values({**found, **(describe(arguments) if describe else {})})


def _element_type(value: Any) -> Any:
    if isinstance(value, Number):  # numpy's numbers have a dtype too.
        return None
    # A tensor descriptor keeps its tensor as `base`.
    return getattr(value, "dtype", None) or getattr(getattr(value, "base", None), "dtype", None)


def _values(given: Mapping[str, Any]) -> dict[str, Value]:
    """A `tl.constexpr` keeps what it stands for as `value`."""
    return {
        name: plain(value.value if type(value).__name__ == "constexpr" else value)
        for name, value in given.items()
    }


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _arch() -> str:
    if _is_interpreted():
        return "cpu"
    try:
        from triton.runtime import driver

        target = driver.active.get_current_target()
    except (ImportError, RuntimeError) as error:
        raise ModelNotFound(f"Triton names no device ({error}); pass arch=") from error
    if target.backend != "cuda":
        return str(target.arch)
    with contextlib.suppress(AttributeError):  # A back end that is not built on torch.
        if gpu := gpu_named(driver.active.get_device_interface().get_device_name()):
            return f"{gpu.arch}@{gpu.name}"
    return f"sm{target.arch}"


def _device() -> str:
    if _is_interpreted():
        return "interpreter"
    from triton.runtime import driver

    try:
        return str(driver.active.get_device_interface().get_device_name())
    except AttributeError:  # A back end that is not built on torch.
        return _arch()
