"""The training loop that all learners share. PyTorch is optional, and training is repeatable."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from heurcache.errors import InvalidInput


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

    It runs on one thread: sums depend on how they are divided, and so would the model.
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


def descend(
    parameters: Iterable[Any],
    next_loss: Callable[[], Any],
    on_step: Callable[[], object],
    *,
    steps: int,
    rate: float,
    decay: float,
    warm_up: float = 0.1,
    memory: float = 0.99,
) -> None:
    """Lower each batch's loss with AdamW, whose second moment has this `memory`.

    The rate rises for the share `warm_up` of the steps, and then falls to zero.
    """
    import torch

    optimiser = torch.optim.AdamW(parameters, rate, (0.9, memory), weight_decay=decay, fused=True)
    # Hopeless candidates' gradients are subnormal, which some processors multiply very slowly.
    torch.set_flush_denormal(True)
    try:
        for step in range(steps):
            for group in optimiser.param_groups:
                group["lr"] = (
                    rate * min((step + 1) / warm_up, (steps - step) / (1 - warm_up)) / steps
                )
            optimiser.zero_grad()
            torch.autograd.backward(next_loss())
            optimiser.step()
            on_step()
    finally:
        torch.set_flush_denormal(False)
