"""Storing the measured winners in a model, so that it never guesses where the answer is known."""

from collections.abc import Iterator, Sequence

from heurcache.evaluation.judging import rank_each
from heurcache.families.base import Record, candidate_key
from heurcache.formats.base import Dataset
from heurcache.formats.records import is_usable, winner_of
from heurcache.model.build import open_package
from heurcache.model.measured import Address, mark_of, on_device, pack_winners
from heurcache.model.network import Network
from heurcache.model.package import MEASURED, Package
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.ranking import Ranking

# A smaller lead in score may be reversed on a processor that rounds differently.
_SAFE_LEAD = 0.01
_RECORDS_PER_BATCH = 4096


def with_winners(package: Package, own: Sequence[Dataset]) -> Package:
    """Return the package with each problem's measured winner stored in it.

    Where datasets disagree, the first one counts, but a device with another number of compute
    units also keeps its own winner. A winner that the model does not offer for its problem is
    left out.
    """
    ranker = Ranker(open_package(package))
    network = ranker.network
    if not network.catalog.names:
        return package
    winners: dict[Address, int] = {}
    first_units: dict[Address, int | None] = {}  # Of the first device that measured the problem.
    marks: list[int] = []
    for dataset in own:
        units = dataset.device.compute_units if dataset.device else None
        for record, ranking in _ranked_records(ranker, dataset):
            winner = network.catalog.index.get(candidate_key(winner_of(record)))
            if winner is None or winner not in ranking.order:
                continue
            problem = network.accept(record.problem)
            address = network.address(problem)
            winners.setdefault(address, winner)
            first_units.setdefault(address, units)
            if winner != winners[address] and units not in (None, first_units[address]):
                stem, variant = address
                winners.setdefault((stem, on_device(variant, units)), winner)
            if _needs_mark(network, ranking, winner):
                marks.append(mark_of(network.marked_row(problem)))
    if not winners:
        return package
    return package._replace(members={**package.members, MEASURED: pack_winners(winners, marks)})


def _ranked_records(ranker: Ranker, dataset: Dataset) -> Iterator[tuple[Record, Ranking]]:
    """Yield each usable record that the model can rank, with its ranking."""
    usable = list(filter(is_usable, [*dataset.records, *dataset.remembered]))
    for start in range(0, len(usable), _RECORDS_PER_BATCH):
        records = usable[start : start + _RECORDS_PER_BATCH]
        rankings = rank_each(ranker, [record.problem for record in records])
        for record, ranking in zip(records, rankings, strict=True):
            if ranking is not None:
                yield record, ranking


def _needs_mark(network: Network, ranking: Ranking, winner: int) -> bool:
    """Return whether to mark the problem. A mark is a hash that tells ranking to look a winner up.

    A family with packed problems is ranked fastest, so only the problems on which the network
    might pick another candidate are marked. Any other family has all its problems marked, unless
    it derives the network's rows from them: a later release might derive other rows.
    """
    input_family = network.input.family
    if not input_family.packing:
        return network.family is input_family
    scores = ranking.scores
    is_close = len(scores) > 1 and scores[0] - scores[1] < _SAFE_LEAD
    return ranking.order[0] != winner or is_close
