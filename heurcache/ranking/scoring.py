"""Running a model for one list of candidates.

The result for one problem is a row of *values*, as `Network` defines them: a score for each
candidate and then, if the model predicts times, the log of each candidate's time.
"""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

from heurcache._runtime.arrays import Floats
from heurcache.model.network import Encodings, Network
from heurcache.model.pair_scorer import Indexes


class Selection(NamedTuple):
    """How to pick the values of a caller's candidates out of the values that the network gives."""

    # The network's column for each column of the result.
    columns: list[int]
    # The result's columns for candidates that could not be encoded. They are set to zero.
    blank_columns: list[int]

    def of_row(self, values: bytes) -> bytes:
        """Select from one float32 row. For a usual list, an array is quicker than numpy."""
        row = array("f", values)
        selected = array("f", [row[column] for column in self.columns])
        for column in self.blank_columns:
            selected[column] = 0
        return selected.tobytes()

    def of_matrix(self, values: Floats) -> Floats:
        """Select from each row of a matrix."""
        selected = values.take(self.columns, axis=1)
        selected[:, self.blank_columns] = 0
        return selected


class Scorer:
    """Computes the values of one list of candidates. Threads may share it.

    Both methods are told which candidates are `needed`. A model that pays for each candidate
    separately scores only those, and gives zeros for the rest.
    """

    def __init__(
        self, network: Network, encodings: Encodings, selection: Selection | None = None
    ) -> None:
        self._network = network
        self._encodings = encodings
        self._selection = selection
        self._score_row = network.row_scorer(encodings)

    def score_one(self, features: bytes, needed: Indexes) -> bytes:
        """Return one problem's values. Its features and its values are both float32."""
        values = self._score_row(features, needed)
        return values if self._selection is None else self._selection.of_row(values)

    def score_batch(self, features: Floats, needed: Iterable[Indexes] | None = None) -> Floats:
        """Return a row of values for each row of features. By default all candidates are needed."""
        values = self._network.values(features, self._encodings, needed)
        return values if self._selection is None else self._selection.of_matrix(values)
