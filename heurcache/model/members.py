"""Opening the graphs and the stored encodings of a model's file, with checks on each.

Every function raises `ModelCorrupt`, with a message that starts with the model's `path`.
"""

from collections.abc import Mapping

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.errors import ModelCorrupt
from heurcache.model.package import CONFIG_ENCODER
from heurcache.onnx_graph.reading import vet
from heurcache.onnx_graph.session import Session


def open_graph(members: Mapping[str, bytes], member: str, path: str, *samples: Floats) -> Session:
    """Check that a graph is safe to run on matrices as wide as `samples`, and open it."""
    check_member(members, member, path, *samples)
    # The config encoder runs once for each list of candidates, too seldom to repay optimising it.
    return Session(members[member], f"{path}: {member}", optimise=member != CONFIG_ENCODER)


def check_member(
    members: Mapping[str, bytes], member: str, path: str, *samples: Floats
) -> list[str]:
    """Check that a graph is safe to run on matrices as wide as `samples`, and name its outputs."""
    try:
        return vet(members[member], [sample.shape[1] for sample in samples])
    except ModelCorrupt as error:
        raise ModelCorrupt(f"{path}: {member}: {error}") from None


def trial_run(
    session: Session, member: str, path: str, *samples: Floats, outputs: list[str] | None = None
) -> list[Floats]:
    """Run a graph on `samples`, and return its results if they have the form of encodings."""
    results = session.run(*samples, outputs=outputs)
    if len(results) > 2 or not all(_is_matrix(result, len(samples[0])) for result in results):
        raise ModelCorrupt(f"{path}: {member} must give one or two float32 matrices, a row an item")
    if any(result.shape[1] == 0 for result in results):
        raise ModelCorrupt(f"{path}: {member} gives an empty encoding")
    return results


def stored_encodings(
    members: Mapping[str, bytes], member: str, path: str, count: int, width: int
) -> Floats:
    """Return a member as a read-only matrix, with a row of `width` for each of `count` names."""
    data = members.get(member, b"")
    stored_type = np.dtype("<f4")
    if len(data) != stored_type.itemsize * count * width:
        raise ModelCorrupt(
            f"{path}: widths disagree: {member} holds {len(data) // stored_type.itemsize} values, "
            f"not {width} for each of {count} candidates"
        )
    matrix = np.frombuffer(data, stored_type).reshape(count, width)
    if not np.isfinite(matrix).all():
        raise ModelCorrupt(f"{path}: {member} holds values that are NaN or infinite")
    return matrix


def _is_matrix(result: Floats, row_count: int) -> bool:
    # A graph can also return a list or a dict, which has no `dtype`.
    is_float32 = getattr(result, "dtype", None) == np.float32
    return is_float32 and result.ndim == 2 and len(result) == row_count
