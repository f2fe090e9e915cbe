"""Choosing the model that `rank`, `explain` and `plan` answer with."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from heurcache.cache.view import CacheView
from heurcache.cli import _options
from heurcache.cli._output import complain
from heurcache.devices import detection
from heurcache.ranking.ranker import Ranker

# `heurcache.miopen` is imported late, so that a ranking without --db does not wait for it.
if TYPE_CHECKING:
    from heurcache.miopen.installation import Installation

DbOption = Annotated[
    Path | None,
    typer.Option(
        "--db", metavar="DIR", help="Answer for the MIOpen of this user folder, as adapted there."
    ),
]


def named_installation(
    db: Path | None, arch: str | None, name: str | None
) -> "Installation | None":
    """Return the MIOpen that --db or --name means, if either was given."""
    if db is None and name is None:
        return None
    from heurcache.miopen import build_ranker

    return build_ranker.named_installation(db, arch, name)


def adapted_installation(arch: str | None) -> "Installation | None":
    """Return the default user folder's MIOpen, if it was adapted to `arch` or to the local GPU."""
    from heurcache.miopen import build_ranker

    if arch is None and (local := detection.detect()):
        arch = str(local)
    return build_ranker.adapted_installation(arch)


def open_ranker(
    installation: "Installation | None",
    arch: str | None,
    solver: str | None,
    borrow: str | None,
    models: list[Path] | None,
    errata: Path | None,
) -> Ranker:
    """Return the ranker of the installation if there is one, or else of `arch` or the local GPU."""
    if installation is None:
        cache = _options.open_cache(models, errata)
        # The name is passed on as it was given, because a product's name also tells its memory.
        return CacheView(cache, _options.choose_arch(arch, cache)).ranker(solver, borrow)

    from heurcache.miopen.adaptation import adapted_folders
    from heurcache.miopen.build_ranker import ranker_for

    adapted = adapted_folders(installation)
    cache = _options.open_cache([*(models or ()), *adapted], errata)
    ranker = ranker_for(installation, cache, solver, borrow)
    is_adapted = any(ranker.model.path.parent.samefile(folder) for folder in adapted)
    which = "that was adapted to it" if is_adapted else "that was not adapted to it"
    complain(f"note: ranking for {installation.name}, with a model {which}")
    return ranker
