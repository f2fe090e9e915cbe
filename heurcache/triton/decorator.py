"""`autotune`, the decorator that stands in for `triton.autotune`."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from heurcache.cache.model_cache import ModelCache
from heurcache.triton.guidance import Guidance, check_names
from heurcache.triton.launch import Describe, check_count


def autotune(
    configs: Sequence[Any],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    budget: int = 30,
    solver: str | None = None,
    arch: str | None = None,
    problem: Describe | None = None,
    cache: ModelCache | None = None,
    folder: str | os.PathLike[str] | None = None,
    collective: bool | None = None,
) -> Callable[[Any], Any]:
    """Return a decorator like `triton.autotune`'s, which times `budget` configurations for a key.

    The positional arguments are Triton's. They are spelt out because libraries inspect the
    signature of `triton.autotune`, and this function may be assigned to that name. The timings are
    kept in `folder` whatever `cache_results` says.

    The search starts from the keys that are already tuned, and from the model of `solver`, which by
    default is the kernel's name. `arch`, `problem` and `cache` are the same as for `prune`.

    With `collective=True`, every rank times every configuration in the listed order, as a kernel
    that all ranks run together requires. By default this is done for a kernel that has a `do_bench`
    of its own while `torch.distributed` has several ranks.

    Threads may share the kernel. Its first launch with a new key blocks until the key is tuned.
    """
    from heurcache.triton.kernel import GuidedKernel, Settings  # This imports Triton.

    check_count("budget", budget)
    check_names(solver, arch)
    triton_arguments = {
        "configs": configs,
        "key": key,
        "prune_configs_by": prune_configs_by,
        "reset_to_zero": reset_to_zero,
        "restore_value": restore_value,
        "pre_hook": pre_hook,
        "post_hook": post_hook,
        "warmup": warmup,
        "rep": rep,
        "use_cuda_graph": use_cuda_graph,
        "do_bench": do_bench,
    }

    def decorate(fn: Any) -> GuidedKernel:
        settings = Settings(
            budget=budget,
            folder=None if folder is None else Path(folder).expanduser().absolute(),
            collective=collective,
            has_own_bench=do_bench is not None,
        )
        return GuidedKernel(
            fn,
            triton_arguments,
            settings,
            make_guidance=lambda name: Guidance(solver or name, arch, problem, cache),
        )

    return decorate
