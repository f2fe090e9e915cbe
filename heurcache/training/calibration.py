"""What any model keeps beside its network: the winners that it saw, and how much it loses."""

import math
from collections.abc import Sequence

import numpy as np

from heurcache.evaluation.judging import Outcome, is_usable, rank_each, winner_of
from heurcache.families.base import candidate_key
from heurcache.formats.base import Dataset
from heurcache.model.build import open_package
from heurcache.model.measured import Address, mark_of, on_device, pack_winners
from heurcache.model.metadata import Doubt
from heurcache.model.model import network_of
from heurcache.model.package import MEASURED, Package
from heurcache.ranking.ranker import Ranker

# A lead this slight may go the other way on a processor that rounds differently.
_SAFE_LEAD = 0.01
_RECORDS_AT_ONCE = 4096
_LEAST_IN_BAND, _MOST_BANDS = 40, 20
_MOST_LOSS = 10.0


def with_winners(package: Package, own: Sequence[Dataset]) -> Package:
    """Store each problem's measured winner. Where datasets disagree, the first one counts.

    A device with other compute units keeps its own winner too. A winner that the model does not
    offer for its problem is left out. A family that derives its rows leaves no marks, since a later
    release may derive them otherwise.
    """
    model = open_package(package)
    network, ranker = network_of(model), Ranker(model)
    family = network.input.family
    winners: dict[Address, int] = {}
    first_units: dict[Address, int | None] = {}
    marks: list[int] = []
    for dataset in own if model.candidates else ():
        units = dataset.device and dataset.device.compute_units
        usable = list(filter(is_usable, dataset.records))
        for start in range(0, len(usable), _RECORDS_AT_ONCE):
            records = usable[start : start + _RECORDS_AT_ONCE]
            rankings = rank_each(ranker, [record.problem for record in records])
            for record, ranking in zip(records, rankings, strict=True):
                winner = network.catalog.index.get(candidate_key(winner_of(record)))
                if ranking is None or winner is None or winner not in (order := ranking.order):
                    continue
                problem = network.accept(record.problem)
                stem, variant = address = network.address(problem)
                first = first_units.setdefault(address, units)
                if winners.setdefault(address, winner) != winner and units not in (first, None):
                    winners.setdefault((stem, on_device(variant, units)), winner)
                scores = [*ranking.scores[:2], -math.inf]
                is_unsure = order[0] != winner or scores[0] - scores[1] < _SAFE_LEAD
                if is_unsure if family.packing else network.family is family:
                    marks.append(mark_of(network.marked_row(problem)))
    if not winners:
        return package
    return package._replace(members={**package.members, MEASURED: pack_winners(winners, marks)})


def doubt_of(outcomes: Sequence[Outcome]) -> Doubt | None:
    """Average what held-out picks lost, in bands by their margin. A wider one never loses more."""
    pairs = sorted(
        (one.margin, min(_MOST_LOSS, math.log1p(one.slowdown)))
        for one in outcomes
        if one.slowdown is not None and math.isfinite(one.margin)
    )
    if len(pairs) < _LEAST_IN_BAND:
        return None
    bands: list[np.ndarray] = []
    for band in np.array_split(pairs, min(_MOST_BANDS, len(pairs) // _LEAST_IN_BAND)):
        bands.append(band)
        while len(bands) > 1 and bands[-1][:, 1].mean() >= bands[-2][:, 1].mean():
            bands[-2:] = [np.concatenate(bands[-2:])]
    return Doubt(
        [round(float(np.median(band[:, 0])), 3) for band in bands],
        [round(float(band[:, 1].mean()), 5) for band in bands],
    )
