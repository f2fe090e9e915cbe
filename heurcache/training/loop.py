"""The training loop that all learners share.

PyTorch is an optional dependency, so each function here imports it only when it is called.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from heurcache.errors import InvalidInput

_BETA1 = 0.9


def require_torch() -> None:
    """Raise `InvalidInput` unless PyTorch imports. Call it before importing what uses torch."""
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise InvalidInput(
            f"training needs PyTorch, which cannot be imported ({error}). "
            "Install the train extra, in heurcache's checkout: pip install '.[train]'"
        ) from error


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make torch repeatable inside the block, and restore the caller's settings after it.

    The block runs on one thread. A floating-point sum depends on how it is divided among threads,
    so with more of them the model would depend on the machine.
    """
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed % 2**63)
            yield
    finally:
        torch.set_num_threads(threads)


def train_adamw(
    parameters: Iterable[Any],
    next_loss: Callable[[], Any],
    on_step: Callable[[], object],
    *,
    steps: int,
    lr: float,
    weight_decay: float,
    warm_up: float = 0.1,
    beta2: float = 0.99,
) -> None:
    """Take `steps` steps of AdamW, each on the loss that `next_loss` returns for a new batch.

    The learning rate rises linearly to `lr` during the fraction `warm_up` of the steps, and then
    falls linearly to zero. `on_step` is called after every step.
    """
    import torch

    optimiser = torch.optim.AdamW(
        parameters, lr, betas=(_BETA1, beta2), weight_decay=weight_decay, fused=True
    )
    # The gradients of hopeless candidates are subnormal numbers, which some processors multiply
    # very slowly.
    torch.set_flush_denormal(True)
    try:
        for step in range(steps):
            rising = (step + 1) / warm_up
            falling = (steps - step) / (1 - warm_up)
            for group in optimiser.param_groups:
                group["lr"] = lr * min(rising, falling) / steps
            optimiser.zero_grad()
            torch.autograd.backward(next_loss())
            optimiser.step()
            on_step()
    finally:
        torch.set_flush_denormal(False)
