"""One way in to both kinds of model that databases give: of solvers, and of configurations."""

from collections.abc import Mapping, Sequence
from typing import Any

from heurcache.devices.names import Arch
from heurcache.families.base import Record
from heurcache.model.package import Package


def train_from_records(
    sources: Mapping[str, Sequence[Record]],
    *,
    arch: Arch,
    solver: str | None,
    credit: str | None = None,
    **options: Any,
) -> Package:
    """Train the model of `solver`'s configurations, or with `None` the solver model.

    Each trainer picks the records that it can learn from.
    """
    if solver is None:
        from heurcache.training.learners.solver import train_solver_model

        package = train_solver_model(sources, arch=arch, **options)
    else:
        from heurcache.training.learners.config import train_config_model

        package = train_config_model(sources, arch=arch, solver=solver, **options)
    if credit is None:
        return package
    # A model that started from another still owes that one's data its credit.
    credits = dict.fromkeys(filter(None, [credit, package.metadata.provenance.get("credit")]))
    provenance = {**package.metadata.provenance, "credit": "; ".join(credits)}
    return package._replace(metadata=package.metadata._replace(provenance=provenance))
