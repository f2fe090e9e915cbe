"""The entry point for reading measurements: it detects each file's format and calls its reader."""

import logging
import os
from collections.abc import Sequence

from heurcache._runtime.files import StrPath, label, open_text
from heurcache._runtime.text import brief, some_of
from heurcache.errors import InvalidInput
from heurcache.families.base import candidate_key
from heurcache.families.table import TABLE
from heurcache.formats.base import Dataset, Format, ReadOptions
from heurcache.formats.miopen.databases import DATABASES, is_database
from heurcache.formats.serving.pipeweave import SWEEPS
from heurcache.formats.serving.tuned import TUNED_FILES
from heurcache.formats.tables.measurements import TABLES, has_named_columns, has_table_suffix
from heurcache.formats.timings import TIMINGS
from heurcache.formats.tuners.datasets import TUNERS_FILES
from heurcache.formats.tuners.detection import detect_tuner
from heurcache.model.network import Network
from heurcache.model.recipes.base import ConfigRecipe

# The formats that a file's first characters identify, in the order in which they are tried. Two
# are not listed: a tuner's lines can lie anywhere in a log, and any text at all may be a table.
FORMATS: tuple[Format, ...] = (TIMINGS, DATABASES, TUNED_FILES, SWEEPS)

MAX_FOLDER_FILES = 1_000_000

_PREFIX_CHARS = 4096
_MAX_SEARCHED_TABLE_BYTES = 2**20
_NO_OPTIONS = ReadOptions()

_log = logging.getLogger(__name__)


def read_datasets(paths: Sequence[StrPath], options: ReadOptions = _NO_OPTIONS) -> list[Dataset]:
    """Read files of any formats, and folders of them. Raises `InvalidInput`.

    A file that is given several times, under whatever names, is read once.
    """
    datasets = []
    for file_format, files in files_by_format(paths, options).items():
        datasets += file_format.read(files, options)
    return datasets


def files_by_format(paths: Sequence[StrPath], options: ReadOptions) -> dict[Format, list[str]]:
    """Group files, including those in folders, by the format that is to read them."""
    by_real_path: dict[str, tuple[str, Format]] = {}
    for given in (os.fspath(path) for path in paths):
        if given != "-" and os.path.isdir(given):
            formats = _formats_in_folder(given, options)
        else:
            formats = {given: _format_of_argument(given, options)}
        for path, file_format in formats.items():
            by_real_path[os.path.realpath(path)] = path, file_format

    by_format: dict[Format, list[str]] = {}
    for path, file_format in by_real_path.values():
        if options.where and file_format not in (TABLES, TUNERS_FILES):
            raise InvalidInput(f"--where filters a table's rows, and {path} is not a table")
        by_format.setdefault(file_format, []).append(path)
    return by_format


def detect_format(path: StrPath, options: ReadOptions = _NO_OPTIONS) -> Format | None:
    """Return the format that a file's content shows, or `None` if it shows none.

    A plain table gives `None`. So does a pipe, since looking at it would consume it.
    """
    if not os.path.isfile(path):
        return None
    path = os.fspath(path)
    with open_text(path) as stream:
        prefix = stream.read(_PREFIX_CHARS)

    # Sweeps and some tuners' files are tables too. A user who names their columns gets them read
    # as plain tables, but a model that was trained on tuners' files gets those as it did then.
    for file_format in FORMATS:
        if file_format.accepts(prefix):
            is_plain_table = file_format is SWEEPS and has_named_columns(path, options)
            return None if is_plain_table else file_format
    if _holds_tuner_output(path, prefix):
        is_plain_table = options.model_kernels is None and has_named_columns(path, options)
        return None if is_plain_table else TUNERS_FILES
    return None


def unknown_format_error(path: StrPath) -> InvalidInput:
    """Return the error for a file that is of no known format."""
    return InvalidInput(
        f"{label(path)}: it is no tuner's file, MIOpen database or file of timings that heurcache "
        "knows. `heurcache convert --help` lists the formats. If it is a table of your own, give "
        "it straight to `train`, and name its columns with --problem and --config."
    )


def _holds_tuner_output(path: str, prefix: str) -> bool:
    """Search a file for a tuner's lines, which can come late in a long log.

    A table may have millions of rows, so a large one is judged by its prefix alone.
    """
    if has_table_suffix(path) and os.path.getsize(path) > _MAX_SEARCHED_TABLE_BYTES:
        return TUNERS_FILES.accepts(prefix)
    return detect_tuner(path) is not None


def _format_of_argument(path: str, options: ReadOptions) -> Format:
    """Return the format of a file that the user named, or raise `InvalidInput`.

    Such a file is meant to be read. If its first characters show no format, then the options and
    its name decide, so that a damaged file gets the error of the reader that it was meant for.
    """
    if detected := detect_format(path, options):
        return detected
    is_named_as_table = has_table_suffix(path, ".json") and os.path.exists(path)
    if options.names_columns or options.where or is_named_as_table:
        return TABLES
    # A pipe can be read only once, so it cannot be inspected. Without options that name columns,
    # the only thing that can be piped in is a MIOpen database.
    if _is_read_once(path) or is_database(path):
        return DATABASES
    if os.path.getsize(path) == 0:
        raise InvalidInput(f"{label(path)}: it is empty")
    raise unknown_format_error(path)


def _is_read_once(path: StrPath) -> bool:
    """Say whether `path` is standard input, a pipe or a device."""
    if os.fspath(path) == "-":
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _formats_in_folder(folder: str, options: ReadOptions) -> dict[str, Format]:
    """Return the format of each known file under a folder, and warn about the other files."""
    formats: dict[str, Format] = {}
    unknown = []
    for path in _files_under(folder):
        if detected := detect_format(path, options):
            formats[path] = detected
        elif options.names_columns and has_table_suffix(path) and os.path.isfile(path):
            formats[path] = TABLES
        else:
            unknown.append(os.path.relpath(path, folder))
    if not formats:
        content = "It is empty"
        if unknown:
            content = f"It holds {some_of(unknown)}; a table needs --problem and --config"
        raise InvalidInput(f"{folder}: no file of measurements. {content}")
    if unknown:
        _log.warning("%s: passed over what is of no known format: %s", folder, some_of(unknown))
    return formats


def _files_under(folder: str) -> list[str]:
    """List a folder's files at any depth, except hidden ones and those behind links to folders."""

    def refuse(error: OSError) -> None:
        raise InvalidInput(f"{error.filename}: cannot read it: {error.strerror}")

    paths: list[str] = []
    for parent, subfolders, names in os.walk(folder, onerror=refuse):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        paths += [os.path.join(parent, name) for name in sorted(names) if not name.startswith(".")]
        if len(paths) > MAX_FOLDER_FILES:
            raise InvalidInput(f"{folder}: it holds more than {MAX_FOLDER_FILES} files")
    return paths


def read_for(network: Network, paths: Sequence[StrPath], options: ReadOptions) -> list[Dataset]:
    """Read files to evaluate a model on.

    A table is read by the columns that the model knows. Unless `options` has filters of its own,
    the rows are also filtered as those of the training data were.
    """
    options = options._replace(solver=network.metadata.solver)
    if network.family is TABLE:
        options = _with_columns_of(network, options)
        datasets = _read_with_filters_of(network, paths, options)
    else:
        datasets = read_datasets(paths, options)
    return fitted_to(network, datasets)


def fitted_to(network: Network, datasets: Sequence[Dataset]) -> list[Dataset]:
    """Return the datasets with their candidates spelt as the model spells them.

    Raises `InvalidInput` if a dataset's problems are of another family than the model's.
    """
    for dataset in datasets:
        if dataset.family is not network.family:
            raise InvalidInput(
                f"{dataset.name} holds problems of the family {brief(dataset.family.name)}, and "
                f"{network.file_name} ranks those of {brief(network.family.name)}"
            )
    return [_respell_candidates(dataset, network.config) for dataset in datasets]


def _with_columns_of(network: Network, options: ReadOptions) -> ReadOptions:
    """Return options that read a table as the table model's training data was read."""
    provenance = network.metadata.provenance
    time, time_unit = provenance.get("time"), provenance.get("time_unit")
    if not (isinstance(time, str | None) and isinstance(time_unit, str | None)):
        raise InvalidInput(f"{network.path}: its provenance does not name a column of times")
    kernels = None
    if "kernels" in provenance:
        kernels = provenance["kernels"] if isinstance(provenance["kernels"], list) else []
    return options._replace(
        problem=network.input.columns,
        config=network.config.columns,
        time=time,
        time_unit=time_unit,
        for_model=True,
        model_kernels=kernels,
    )


def _read_with_filters_of(
    network: Network, paths: Sequence[StrPath], options: ReadOptions
) -> list[Dataset]:
    """Read files with the model's `--where`, or without it if it does not fit these files."""
    stored = network.metadata.provenance.get("where")
    if options.where or not stored or not isinstance(stored, list):
        return read_datasets(paths, options)
    tests = [str(test) for test in stored]
    trained_with = f"{network.file_name} was trained with --where {' and '.join(tests)}"
    try:
        datasets = read_datasets(paths, options._replace(where=tests))
    except InvalidInput as error:
        if any(map(_is_read_once, paths)):
            raise InvalidInput(f"{error} ({trained_with}; your own --where replaces it)") from error
        datasets = read_datasets(paths, options)
        _log.warning("%s, but all rows are used here, since that fails: %s", trained_with, error)
    else:
        _log.warning("%s, which is applied here too. Your own --where replaces it.", trained_with)
    return datasets


def _respell_candidates(dataset: Dataset, recipe: ConfigRecipe) -> Dataset:
    """Spell the candidates as the model does, since a winner is looked up among the model's own.

    The dataset is left as it is if the new spelling would merge two of its candidates.
    """
    # Records share their candidate objects, so going by identity respells each of them once.
    original = {
        id(candidate): candidate for record in dataset.records for candidate in record.candidates
    }
    respelt = {identity: recipe.respelt(candidate) for identity, candidate in original.items()}
    keys_before = set(map(candidate_key, original.values()))
    keys_after = set(map(candidate_key, respelt.values()))
    if keys_after == keys_before or len(keys_after) < len(keys_before):
        return dataset
    records = []
    for record in dataset.records:
        candidates = tuple(respelt[id(candidate)] for candidate in record.candidates)
        records.append(record._replace(candidates=candidates))
    return dataset._replace(records=records)
