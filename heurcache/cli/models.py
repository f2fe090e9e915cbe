"""`heurcache models`."""

from typing import Annotated, Any

import typer

from heurcache.cache.locate import Key, available, describe_archs, locate
from heurcache.cache.model_cache import ModelCache
from heurcache.cache.view import CacheView
from heurcache.cli import _options
from heurcache.cli._output import CHECK_FAILED, complain, say_json, say_table
from heurcache.devices.names import parse_arch
from heurcache.errors import HeurcacheError, ModelNotFound
from heurcache.formats.serving.kept import TUNED_FILES_KEY


def command(
    arch: Annotated[str | None, typer.Option(metavar="A", help="Only this arch's.")] = None,
    as_json: _options.JsonOption = False,
    models: _options.ModelsOption = None,
) -> None:
    """List the models that would answer, with their data and held-out scores.

    \b
    Example:
      heurcache models --arch gfx942
    """
    cache = _options.open_cache(models)
    wanted = None if arch is None else parse_arch(arch).name
    keys = [key for key in available(cache.folders) if wanted in (None, key.arch.name)]
    if not keys:
        archs = describe_archs(cache.folders)
        raise ModelNotFound(f"no model for {wanted or 'any arch'}. Archs with models: {archs}.")
    documents = []
    for key in keys:
        try:
            documents.append(_describe(cache, key))
        except HeurcacheError as error:
            complain(f"error: {error}")
    if as_json:
        for document in documents:
            say_json(document)
    else:
        header = ("arch", "solver", "size", "source data", "held-out score")
        say_table(
            header, [row for document in documents for row in _rows(document)], right=("size",)
        )
    if len(documents) < len(keys):
        raise typer.Exit(CHECK_FAILED)


def _describe(cache: ModelCache, key: Key) -> dict[str, Any]:
    network = CacheView(cache, str(key.arch)).ranker(key.solver).network
    metadata = network.metadata
    return {
        "arch": str(key.arch),
        "solver": key.solver,
        "path": network.path,
        "bytes": sum(path.stat().st_size for path in locate(cache.folders, key)),
        "digest": network.digest,
        "candidates": len(network.catalog.names),
        # The tuned files that a serving model keeps are too long to list.
        "provenance": {
            name: value for name, value in metadata.provenance.items() if name != TUNED_FILES_KEY
        },
        "held_out": metadata.held_out,
    }


def _rows(model: dict[str, Any]) -> list[tuple[object, ...]]:
    """Return one row for each source of the model's data. Only the first row names the model."""
    scores = [(str(score.get("data", "")), score.get("summary", "")) for score in model["held_out"]]
    sources = model["provenance"].get("data")
    if isinstance(sources, list):
        for source in map(str, sources):
            if not any(source in label for label, _ in scores):
                scores.append((source, ""))
    first, *others = scores or [("-", "-")]
    rows: list[tuple[object, ...]] = [
        (model["arch"], model["solver"] or "-", f"{model['bytes'] / 1000:.0f} kB", *first)
    ]
    return rows + [("", "", "", *score) for score in others]
