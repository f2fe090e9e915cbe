"""`heurcache verify`."""

import os
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from heurcache.cache.locate import available
from heurcache.cache.model_cache import ModelCache
from heurcache.cli import _options
from heurcache.cli._output import CHECK_FAILED, complain, say
from heurcache.errors import ModelCorrupt, ModelNotFound
from heurcache.ranking.verification import verify


class _Request(NamedTuple):
    """A model to verify: its file or arch, its solver, and the cache that finds it."""

    name: str
    solver: str | None
    cache: ModelCache


def command(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help="Model files, folders or archs. Default: every model that would answer.",
            show_default=False,
        ),
    ] = None,
    solver: _options.SolverOption = None,
    models: _options.ModelsOption = None,
) -> None:
    """Check models' checksums, widths, stored encodings and test vectors.

    \b
    Example:
      heurcache verify my-models/gfx942.hcm
    """
    cache = _options.open_cache(models)
    requests = [] if names else _all_models(cache)
    for name in names or ():
        if os.path.isdir(name) and not _options.is_model_file(name):
            requests += _all_models(ModelCache([Path(name)]))
        else:
            requests.append(_Request(name, solver, cache))
    failed = False
    for request in requests:
        try:
            model = _options.open_model(request.name, request.solver, request.cache)
            say(f"{model.path}: ok, {verify(model)} test vectors, {model.digest[:12]}")
        except ModelCorrupt as error:
            complain(f"failed: {error}")
            failed = True
    if failed:
        raise typer.Exit(CHECK_FAILED)


def _all_models(cache: ModelCache) -> list[_Request]:
    keys = available(cache.folders)
    if not keys:
        raise ModelNotFound(f"no model in {', '.join(map(str, cache.folders))}")
    return [_Request(str(key.arch), key.solver, cache) for key in keys]
