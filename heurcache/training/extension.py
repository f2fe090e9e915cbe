"""Teaching a solver model further databases without changing its network.

A network often picks well on kinds of problem that it was never fitted to, such as a known layer in
another data type. Records of those problems then prove that it does, and fitting it again would
only move its other figures by chance.
"""

from collections.abc import Sequence

from heurcache.errors import InvalidInput
from heurcache.evaluation.contest import without_stored_winners
from heurcache.evaluation.scoring import held_out_entry, judge_held_out
from heurcache.families.conv import CONV
from heurcache.families.conv.domain import close_domain
from heurcache.families.conv.solvers.versions import version_in
from heurcache.formats.base import Dataset
from heurcache.model.metadata import Metadata
from heurcache.model.package import MEASURED, Package
from heurcache.model.versions import with_versions
from heurcache.training.measured_winners import with_winners
from heurcache.training.planning import miopen_version_of

_METHOD = "the network was not fitted to these problems, but may have seen their layers"


def extend(package: Package, fitted: Sequence[Dataset], extra: Sequence[Dataset]) -> Package:
    """Add the domain, the winners and the versions of MIOpen of the `extra` datasets to a model.

    `fitted` are the datasets that its network learnt from. The network is scored on each extra
    dataset, and `InvalidInput` is raised unless it beats the best fixed order there.
    """
    metadata = package.metadata
    ranker = without_stored_winners(package)
    seen = {record.problem for dataset in fitted for record in dataset.records}
    scores = []
    for dataset in extra:
        if dataset.family is not CONV or dataset.solver is not None or metadata.solver is not None:
            raise InvalidInput(f"{dataset.name}: only a find-db can extend a model of solvers")
        unseen = [record for record in dataset.records if record.problem not in seen]
        score = held_out_entry(dataset.name, *judge_held_out(ranker, unseen, unseen), _METHOD)
        if not score["beats_fixed_order"]:
            raise InvalidInput(
                f"{dataset.name}: the network must be fitted to it, since it has {score['summary']}"
            )
        scores.append(score)

    file_names = [name for dataset in extra for name in dataset.file_names]
    provenance = {
        **metadata.provenance,
        "data": [*metadata.provenance["data"], *file_names],
        "records": sum(len(dataset.records) for dataset in (*fitted, *extra)),
    }
    metadata = _with_domain_of(extra, metadata)
    metadata = metadata._replace(provenance=provenance, held_out=[*metadata.held_out, *scores])
    metadata = with_versions(metadata, filter(None, map(version_in, file_names)))
    members = {name: data for name, data in package.members.items() if name != MEASURED}
    newest_first = sorted([*fitted, *extra], key=miopen_version_of, reverse=True)
    return with_winners(Package(metadata, members), newest_first)


def _with_domain_of(datasets: Sequence[Dataset], metadata: Metadata) -> Metadata:
    """Add the datasets' regions ahead of those that are borrowed from another device."""
    borrowed_count = metadata.doubt.lent_regions if metadata.doubt else 0
    own_count = len(metadata.domain) - borrowed_count
    domain = list(metadata.domain[:own_count])
    for dataset in datasets:
        regions = close_domain([record.problem for record in dataset.records])
        domain += [region for region in regions if region not in domain]
    return metadata._replace(domain=[*domain, *metadata.domain[own_count:]])
