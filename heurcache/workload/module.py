"""Finds the convolutions of a torch module, without changing the program that owns it.

The module runs on fake tensors in another process, from which only the counts come back. That
process is a forked child where possible, because a fork is quick and sees the program exactly as it
is. Otherwise it is a new interpreter, which gets a copy of the module.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

# Fake tensors import this on their first use. Each child would spend seconds on that again.
import torch._dynamo

from heurcache._runtime.forked_call import call_in_fork
from heurcache._runtime.process import TaskFailed
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.workload.fake_run import (
    RUN_IT_INSTEAD,
    ModuleCall,
    Traced,
    Untraceable,
    run_on_fakes,
)

# On a machine with a GPU, autograd starts threads at its first backward pass. From then on, it
# refuses to run in a forked child, with an error that links to this page of PyTorch's wiki.
_AUTOGRAD_REFUSES_FORK = "Autograd-and-Fork"


def trace_module(
    module: Callable[..., Any], inputs: Sequence[Any], keywords: Mapping[str, Any], training: bool
) -> Traced:
    """Return the convolutions of `module(*inputs, **keywords)`. Raises `InvalidInput`."""
    if not callable(module):
        raise InvalidInput(f"expected a torch module and then its inputs, not {brief(module)}")
    name = getattr(module, "__name__", type(module).__name__)
    call = ModuleCall(name, module, inputs, keywords, training)
    outcome = _trace_in_fork(call)
    if isinstance(outcome, Untraceable) and _fork_may_be_the_cause(outcome):
        outcome = _trace_in_new_interpreter(call, outcome)
    if isinstance(outcome, Untraceable):
        error = InvalidInput(outcome.message)
        if outcome.traceback:
            error.__cause__ = TaskFailed(f"in the process that traced it:\n{outcome.traceback}")
        raise error
    return Traced(outcome.counts, _autocast_notes() + outcome.notes)


def _trace_in_fork(call: ModuleCall) -> Traced | Untraceable:
    if not hasattr(os, "fork"):
        return _untraceable(call, "this system cannot fork")
    try:
        return call_in_fork(partial(run_on_fakes, call))
    except TaskFailed as error:
        return _untraceable(call, str(error))


def _fork_may_be_the_cause(failure: Untraceable) -> bool:
    """Say whether a new interpreter might succeed. A forked child cannot use its parent's GPU."""
    return (
        not hasattr(os, "fork")
        or _AUTOGRAD_REFUSES_FORK in failure.traceback
        or torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    )


def _trace_in_new_interpreter(call: ModuleCall, in_fork: Untraceable) -> Traced | Untraceable:
    try:
        from heurcache.workload.module_copy import trace_copy

        outcome = trace_copy(call)
    except (ImportError, TaskFailed) as error:
        if _AUTOGRAD_REFUSES_FORK in in_fork.traceback:
            in_fork = _untraceable(call, "after a backward pass, autograd refuses to run in a fork")
        message = f"{in_fork.message} Tracing a copy in a new interpreter failed too: {error}."
        return in_fork._replace(message=message)
    if isinstance(outcome, Traced):
        outcome.notes.append(
            f"{call.name} could not be traced in a fork, so a copy was traced in a new "
            "interpreter. There, the globals of imported modules have their initial values."
        )
    return outcome


def _untraceable(call: ModuleCall, cause: str) -> Untraceable:
    return Untraceable(f"{call.name} cannot be traced: {cause}. Instead, {RUN_IT_INSTEAD}.")


def _autocast_notes() -> list[str]:
    """Return a note if the caller is inside an `autocast` block that torch has turned off."""
    # Torch tells the depth of `autocast` blocks only when that depth is changed.
    torch.autocast_increment_nesting()
    depth = torch.autocast_decrement_nesting()
    if depth == 0 or torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return []
    return [
        'autocast is off, as it always is for "cuda" without a GPU. To record FP16 or BF16 '
        'convolutions, trace under torch.autocast("cpu", dtype).'
    ]
