"""What all trainers share: PyTorch is optional, and training with it must be repeatable."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from heurcache.errors import InvalidInput

Progress = Callable[[int, int], None]  # Called with the steps done and the steps in all.


class TooFewRecords(InvalidInput):
    """There is not enough to learn one model from, though there may be for others."""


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
