"""The nodes of a graph, and the shapes of its values when the number of rows is not yet known.

The length of an axis is a polynomial in the number of rows, such as `3 * rows + 2`. Each polynomial
is held as a plain integer, by putting the huge number `ROWS` in the place of `rows`. Ordinary
integer arithmetic then adds and multiplies polynomials, and the digits of a length in base `ROWS`
are its coefficients. In particular, a length depends on the rows exactly if it is at least `ROWS`.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

# Stands for the number of rows. It is far above any real length.
ROWS = 2**256
# `Session` gives a graph at most this many rows in one run, and costs are counted for such a run.
ROWS_AT_ONCE = 256
# The most dimensions that a value may have.
MAX_RANK = 8
# The contents of a list of integers are tracked up to this length, since they may be sizes or axes.
MAX_TRACKED_INTEGERS = 4096

Shape = tuple[int, ...]


class Value(NamedTuple):
    """What is known of a tensor before the graph runs."""

    shape: Shape
    integers: Sequence[int] | None = None  # Its contents, if it is a short, known list of integers.


class Node(NamedTuple):
    """One node of a graph. Its names stay as bytes, since a file need not hold valid UTF-8."""

    operator: bytes
    inputs: list[bytes]  # An optional input that is left out has an empty name.
    outputs: list[bytes]
    attributes: dict[bytes, Any]


def element_count(shape: Iterable[int]) -> int:
    """Return how many elements a value has in a run of `ROWS_AT_ONCE` rows.

    An empty axis counts as 1, so that it cannot hide the size of the other axes.
    """
    count = 1
    for length in shape:
        if length == ROWS:
            length = ROWS_AT_ONCE
        elif length > ROWS:
            length = evaluate_length(length, ROWS_AT_ONCE)
        count *= length or 1
    return count


def evaluate_length(length: int, rows: int) -> int:
    """Return the real length of an axis in a run of `rows` rows."""
    if length == 0:
        return 0
    higher_powers, constant = divmod(length, ROWS)
    return constant + rows * evaluate_length(higher_powers, rows)
