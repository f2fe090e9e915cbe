"""The one way in for measurements and workloads, whatever their format and family."""

import logging
import os
from collections.abc import Sequence

from heurcache._runtime.files import StrPath, open_text
from heurcache._runtime.text import brief, some_of
from heurcache.errors import InvalidInput
from heurcache.families.base import Family, Problem, candidate_key
from heurcache.families.table import TABLE
from heurcache.formats.base import Dataset, Format, Head, ReadOptions
from heurcache.formats.miopen.databases import DATABASES
from heurcache.formats.serving.pipeweave import SWEEPS
from heurcache.formats.serving.tuned import TUNED_FILES
from heurcache.formats.tables.measurements import TABLES, is_sheet
from heurcache.formats.tables.table import read_mappings
from heurcache.formats.timings import TIMINGS
from heurcache.formats.tuners.datasets import TUNERS_FILES
from heurcache.model.model import Model, network_of
from heurcache.model.recipes.base import ConfigRecipe

# Any text may be a table, so a table is what none of these claims.
FORMATS: tuple[Format, ...] = (TIMINGS, DATABASES, TUNED_FILES, SWEEPS, TUNERS_FILES)

MAX_FOLDER_FILES = 1_000_000

_HEAD_CHARACTERS = 4096
_NO_OPTIONS = ReadOptions()

_log = logging.getLogger(__name__)


def claimant(path: StrPath, options: ReadOptions = _NO_OPTIONS) -> Format | None:
    """Return the format that knows a file by its content. A pipe is left unread."""
    if not os.path.isfile(path):
        return None
    with open_text(path) as stream:
        head = Head(stream.read(_HEAD_CHARACTERS))
    head.path, head.options = os.fspath(path), options
    return next((one for one in FORMATS if one.claims(head)), None)


def read_datasets(paths: Sequence[StrPath], options: ReadOptions = _NO_OPTIONS) -> list[Dataset]:
    """Read files of any formats, and folders of them, each file once. Raises `InvalidInput`."""
    by_format = files_by_format(paths, options)
    return [found for one, listed in by_format.items() for found in one.read(listed, options)]


def files_by_format(paths: Sequence[StrPath], options: ReadOptions) -> dict[Format, list[str]]:
    """Sort files, and those in folders, by the format that is to read them."""
    about_tables = options._replace(solver=None, device=None, where=()) != _NO_OPTIONS
    formats: dict[str, tuple[str, Format]] = {}
    for given in (os.fspath(path) for path in paths):
        if given != "-" and os.path.isdir(given):
            found = _in_folder(given, options, about_tables)
        else:
            is_named_table = is_sheet(given, ".json") and os.path.exists(given)
            otherwise = TABLES if about_tables or options.where or is_named_table else DATABASES
            found = {given: claimant(given, options) or otherwise}
        formats |= {os.path.realpath(path): (path, one) for path, one in found.items()}
    by_format: dict[Format, list[str]] = {}
    for path, one in formats.values():
        if options.where and one not in (TABLES, TUNERS_FILES):
            raise InvalidInput(f"--where filters a table's rows, and {path} is not a table")
        by_format.setdefault(one, []).append(path)
    return by_format


def _in_folder(folder: str, options: ReadOptions, about_tables: bool) -> dict[str, Format]:
    """Know the files at any depth. Hidden ones, and links to folders, are not looked at."""

    def refuse(error: OSError) -> None:
        raise InvalidInput(f"{error.filename}: cannot read it: {error.strerror}")

    paths: list[str] = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths += [os.path.join(parent, name) for name in sorted(names) if not name.startswith(".")]
        if len(paths) > MAX_FOLDER_FILES:
            raise InvalidInput(f"{folder}: it holds more than {MAX_FOLDER_FILES} files")
    found, unknown = {}, []
    for path in paths:
        is_table = about_tables and is_sheet(path) and os.path.isfile(path)
        if one := claimant(path, options) or (TABLES if is_table else None):
            found[path] = one
        else:
            unknown.append(os.path.relpath(path, folder))
    if not found:
        held = f"It holds {some_of(unknown)}; a table needs --problem and --config"
        raise InvalidInput(
            f"{folder}: no file of measurements. {held if unknown else 'It is empty'}"
        )
    if unknown:
        _log.warning("%s: passed over what is of no known format: %s", folder, some_of(unknown))
    return found


def read_for(model: Model, paths: Sequence[StrPath], options: ReadOptions) -> list[Dataset]:
    """Read files to judge `model` on: a table by the columns that it learnt from."""
    network, options = network_of(model), options._replace(solver=model.solver)
    if network.family is TABLE:
        time, unit = map(network.metadata.provenance.get, ("time", "time_unit"))
        if not all(isinstance(text, str | None) for text in (time, unit)):
            raise InvalidInput(f"{model.path}: its provenance does not name a column of times")
        options = options._replace(
            problem=network.input.columns,
            config=network.config.columns,
            time=time,
            time_unit=unit,
            learnt=network.metadata.provenance,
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
