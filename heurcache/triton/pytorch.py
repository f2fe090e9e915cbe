"""What the autotuner needs to know about PyTorch. Nothing here imports it."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from heurcache.triton.launch import Arguments


def outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, wrapped if need be so that torch.compile traces nothing that it calls.

    Dynamo skips this package's files, but would still compile Triton, the hooks and the timer.
    """
    return _with_dynamo_disabled(function) if "torch._dynamo" in sys.modules else function


@cache
def _with_dynamo_disabled(function: Callable[..., Any]) -> Any:
    return sys.modules["torch"].compiler.disable(function)


def is_tracing() -> bool:
    """Say whether torch.compile or torch.export is capturing a graph."""
    guards = sys.modules.get("torch._guards")
    if guards is None:
        return False
    return guards.TracingContext.try_get() is not None or guards.active_fake_mode() is not None


def has_several_ranks() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return False
    return bool(distributed.get_world_size() > 1)


def is_symbolic(value: object) -> bool:
    return type(value).__name__ in ("SymInt", "SymFloat", "SymBool")


def with_example_sizes(arguments: Arguments) -> Arguments:
    """Replace each symbolic size by its value in this call, without fixing it in the graph."""
    return {
        name: value.node.hint if is_symbolic(value) else value for name, value in arguments.items()
    }
