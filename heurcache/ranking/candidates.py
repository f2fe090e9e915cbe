"""The candidates of a ranking, which are either the model's own or a list that a caller passed.

Nothing here depends on the problem, so the work is done once for each list.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from heurcache.devices.names import Arch
from heurcache.families.base import Candidate, Family, Rules, candidate_key
from heurcache.model.catalog import Catalog
from heurcache.model.metadata import KnownCandidate
from heurcache.model.network import Encodings, Network
from heurcache.model.recipes.base import Unencodable
from heurcache.ranking.scoring import Scorer, Selection


class Device(NamedTuple):
    """The device that a ranking is for."""

    arch: Arch
    # How the device differs from those that the model was trained on.
    caveats: tuple[str, ...] = ()
    # A family whose rules know more than the model's own, such as the size of the device's memory.
    family: Family | None = None


class PassedCandidates(NamedTuple):
    """What the model makes of each candidate in a caller's list, by its position in that list."""

    # For each candidate that the model holds, its index in the model.
    model_indexes: dict[int, int]
    # The reverse: for an index in the model, the first position at which it was passed.
    positions: dict[int, int]
    # For each candidate that is new to the model, its row of parameters.
    novel_rows: dict[int, Sequence[float]]
    # For each new candidate that lies outside the measured ranges, how it does.
    outside: dict[int, str]
    # For each candidate that cannot be encoded, why not.
    unencodable: dict[int, str]


@dataclass(frozen=True, slots=True, eq=False)
class CandidateList:
    """A list of candidates, encoded for one model and one device. Threads may share it."""

    network: Network
    device: Device
    # The candidates' names, and the conditions that each one places on a problem.
    catalog: Catalog
    scorer: Scorer
    # `None` if these are the model's own candidates.
    passed: PassedCandidates | None

    @property
    def rules(self) -> Rules:
        """The rules that say what can run on this device."""
        return (self.device.family or self.network.input.family).rules


def own_candidates(network: Network, device: Device) -> CandidateList:
    """Return the list of the candidates that the model holds."""
    return CandidateList(network, device, network.catalog, Scorer(network, network.offered), None)


def encode_candidates(
    network: Network, device: Device, candidates: Sequence[Candidate]
) -> CandidateList:
    """Encode a caller's candidates. One that cannot be encoded stays in the list, and is noted."""
    passed, catalog = _read_candidates(network, candidates)
    count = len(candidates)
    if network.has_head and network.offered is network.known and not passed.novel_rows:
        # One run of the graph gives the values of all the model's candidates. Picking these out
        # of them gives the same bits as a ranking of the model's own candidates has.
        columns = [passed.model_indexes.get(position, 0) for position in range(count)]
        selection = _selection(network, columns, len(network.catalog.names), passed.unencodable)
        scorer = Scorer(network, network.offered, selection)
    else:
        encodings, overflowed = _encodings_of(network, passed, count)
        for position in overflowed:
            passed.unencodable[position] = "cannot be encoded: its values overflow the encoder"
        if passed.unencodable:
            selection = _selection(network, range(count), count, passed.unencodable)
            scorer = Scorer(network, encodings, selection)
        else:
            scorer = Scorer(network, encodings)
    return CandidateList(network, device, catalog, scorer, passed)


def _read_candidates(
    network: Network, candidates: Sequence[Candidate]
) -> tuple[PassedCandidates, Catalog]:
    """Find each candidate in the model, or else read its parameters and its requirements."""
    passed = PassedCandidates({}, {}, {}, {}, {})
    entries = []
    for position, candidate in enumerate(candidates):
        # A mapping is copied, because the caller may change it later.
        entry = KnownCandidate(candidate if isinstance(candidate, str) else dict(candidate))
        index = network.catalog.index.get(candidate_key(candidate))
        if index is not None:
            passed.model_indexes[position] = index
            passed.positions.setdefault(index, position)
            entry = entry._replace(requires=network.catalog.known[index].requires)
        else:
            try:
                row = passed.novel_rows[position] = network.config.row(candidate)
                entry = entry._replace(requires=network.config.requires(candidate))
                if network.measured_range and (how := network.measured_range.outside(row)):
                    passed.outside[position] = how
            except Unencodable as error:
                passed.unencodable[position] = f"cannot be encoded: {error}"
        entries.append(entry)
    return passed, Catalog(entries)


def _encodings_of(
    network: Network, passed: PassedCandidates, count: int
) -> tuple[Encodings, list[int]]:
    """Return an encoding for each position, and the positions whose encoding was not finite.

    A candidate that has no usable encoding gets a row of zeros.
    """
    stored = network.known.take(list(passed.model_indexes.values()))
    sources = [(list(passed.model_indexes), stored)]
    if passed.novel_rows:
        with np.errstate(all="ignore"):
            rows = np.array(list(passed.novel_rows.values()), np.float32)
            features = network.config.features(rows)
        sources.append((list(passed.novel_rows), network.encode_configs(features)))

    # There is one matrix for the scores, and a second if the model has encodings for time.
    widths = [matrix.shape[1] for matrix in network.known if matrix is not None]
    matrices = [np.zeros((count, width), np.float32) for width in widths]
    for positions, encodings in sources:
        for matrix, encoded_rows in zip(matrices, encodings, strict=False):
            matrix[positions] = encoded_rows

    overflowed: list[int] = []
    for matrix in matrices:
        positions = np.flatnonzero(~np.isfinite(matrix).all(axis=1)).tolist()
        matrix[positions] = 0
        overflowed += positions
    return Encodings(*matrices), overflowed


def _selection(
    network: Network, columns: Sequence[int], score_count: int, unencodable: Mapping[int, str]
) -> Selection:
    """Select `columns` out of `score_count` scores, and out of the times that follow them."""
    selected = list(columns)
    blank = list(unencodable)
    if network.has_times:
        selected += [score_count + column for column in columns]
        blank += [len(columns) + position for position in unencodable]
    return Selection(selected, blank)
