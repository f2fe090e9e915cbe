"""The one way in for measurements and workloads, whatever their format and family."""

import os
from collections.abc import Sequence
from pathlib import Path

from heurcache._runtime.files import StrPath, open_text
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.base import Family, Problem, candidate_key
from heurcache.families.table import TABLE
from heurcache.formats.base import Dataset, Format, ReadOptions
from heurcache.formats.miopen.databases import DATABASES
from heurcache.formats.tables.measurements import TABLES
from heurcache.formats.tables.table import read_mappings
from heurcache.formats.timings import TIMINGS
from heurcache.model.model import Model, network_of
from heurcache.model.recipes.base import ConfigRecipe

FORMATS: tuple[Format, ...] = (TIMINGS, DATABASES, TABLES)

_HEAD_CHARACTERS = 4096
_TABLE_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl"}
_NO_OPTIONS = ReadOptions()


def claimant(path: StrPath) -> Format | None:
    """Return the format that knows a file by its content. A pipe is left unread."""
    if not os.path.isfile(path):
        return None
    with open_text(path) as stream:
        head = stream.read(_HEAD_CHARACTERS)
    return next((one for one in FORMATS if one.claims(head)), None)


def read_datasets(paths: Sequence[StrPath], options: ReadOptions = _NO_OPTIONS) -> list[Dataset]:
    """Read files of any formats, each file once. Raises `InvalidInput`."""
    about_tables = options._replace(solver=None, device=None) != _NO_OPTIONS
    by_format: dict[Format, list[str]] = {}
    for path in {os.path.realpath(path): os.fspath(path) for path in paths}.values():
        # Any text may be a table, so a table is what nothing else claims.
        is_named_table = _TABLE_SUFFIXES.intersection(Path(path.lower()).suffixes)
        is_table = about_tables or (is_named_table and os.path.exists(path))
        by_format.setdefault(claimant(path) or (TABLES if is_table else DATABASES), []).append(path)
    if options.where and (others := [one for one in by_format if one is not TABLES]):
        other = by_format[others[0]][0]
        raise InvalidInput(f"--where filters a table's rows, and {other} is not a table")
    return [found for one, listed in by_format.items() for found in one.read(listed, options)]


def read_for(model: Model, paths: Sequence[StrPath], options: ReadOptions) -> list[Dataset]:
    """Read files to judge `model` on: a table by the columns that it learnt from."""
    network = network_of(model)
    if network.input.family is TABLE:
        time, unit = map(network.metadata.provenance.get, ("time", "time_unit"))
        if not all(isinstance(text, str | None) for text in (time, unit)):
            raise InvalidInput(f"{model.path}: its provenance does not name a column of times")
        options = options._replace(
            solver=model.solver,
            problem=network.input.columns,
            config=network.config.columns,
            time=time,
            time_unit=unit,
        )
    return fitted_to(model, read_datasets(paths, options))


def fitted_to(model: Model, datasets: Sequence[Dataset]) -> list[Dataset]:
    """Return the datasets spelt as `model` spells, or raise if they are of another family."""
    network = network_of(model)
    for dataset in datasets:
        if dataset.family is not network.family:
            raise InvalidInput(
                f"{dataset.name} holds problems of the family {brief(dataset.family.name)}, and "
                f"{model.path.name} ranks those of {brief(network.family.name)}"
            )
    return [_respelt(dataset, network.config) for dataset in datasets]


def read_workload(path: StrPath, family: Family) -> tuple[Sequence[Problem], Sequence[str]]:
    """Return the problems in a file, and notes on what was passed over."""
    return family.scan(path) or ([family.accept(row) for row in read_mappings(path)], ())


def _respelt(dataset: Dataset, recipe: ConfigRecipe) -> Dataset:
    """A winner is looked for among the model's own candidates, so it must be spelt as they are."""
    distinct = {id(one): one for record in dataset.records for one in record.candidates}
    new = {number: recipe.respelt(one) for number, one in distinct.items()}
    before, after = (set(map(candidate_key, found.values())) for found in (distinct, new))
    if after == before or len(after) < len(before):
        return dataset
    records = [
        record._replace(candidates=tuple(new[id(one)] for one in record.candidates))
        for record in dataset.records
    ]
    return dataset._replace(records=records)
