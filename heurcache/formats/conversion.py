"""Reading measurements of any format as runs, which `heurcache convert` writes as one table."""

import os
from collections.abc import Iterator, Sequence

from heurcache._runtime.files import StrPath, label
from heurcache.errors import InvalidInput
from heurcache.families.serving import SERVING
from heurcache.families.table.values import plain
from heurcache.formats.base import Dataset, ReadOptions
from heurcache.formats.reading import detect_format, files_by_format, unknown_format_error
from heurcache.formats.tuners.base import Run
from heurcache.formats.tuners.converted import is_converted_table
from heurcache.formats.tuners.datasets import TUNERS_FILES
from heurcache.formats.tuners.selection import read_selected_runs


def read_runs(
    paths: Sequence[str], options: ReadOptions, output: StrPath
) -> tuple[list[Run], list[str]]:
    """Return the runs in these files and folders, and summaries of the files for the user.

    `output` is the table that the caller is about to write. If an earlier conversion left it in
    one of the folders, it is not read. If it is any other input, `InvalidInput` is raised.
    """
    real_output = os.path.realpath(output)
    replaces_input = InvalidInput(f"-o would replace {output}, which is an input")
    for path in paths:
        if os.path.realpath(path) == real_output:
            raise replaces_input
        _check_convertible(path)

    runs: list[Run] = []
    summaries = []
    for file_format, files in files_by_format(paths, options).items():
        inputs = [path for path in files if os.path.realpath(path) != real_output]
        if len(inputs) < len(files) and not is_converted_table(output):
            raise replaces_input
        if not inputs:
            continue
        if file_format is TUNERS_FILES:
            selected = read_selected_runs(inputs, options)
            runs += selected.runs
            summaries.append(selected.describe())
        else:
            for dataset in file_format.read(inputs, options):
                runs += _runs_of(dataset)
                summaries.append(dataset.summary)
    if not runs:
        raise InvalidInput("the files hold no runs")
    return runs, list(dict.fromkeys(summary for summary in summaries if summary))


def _check_convertible(path: str) -> None:
    """Raise `InvalidInput` unless `path` is a folder, or a file whose content shows its format."""
    if os.path.isdir(path) or detect_format(path) is not None:
        return
    if os.path.isfile(path):
        raise unknown_format_error(path)
    if path == "-" or os.path.exists(path):
        raise InvalidInput(
            f"{label(path)}: convert cannot read a pipe or a device. Save it to a file first."
        )
    raise InvalidInput(f"{label(path)}: no such file")


def _runs_of(dataset: Dataset) -> Iterator[Run]:
    """Yield a run for each candidate of each record."""
    if dataset.family is SERVING:
        # The facts of a serving problem are the whole problem, device included. So the table names
        # the family, and reading it gives the same problems back.
        family, device = SERVING.name, ""
    else:
        family, device = "", str(dataset.device_name or dataset.device or "")
    kernel = dataset.solver or ""
    for problem, candidates, times_ms in dataset.records:
        facts = {name: plain(value) for name, value in dataset.family.facts(problem).items()}
        is_winner = times_ms is None
        for candidate, time_ms in zip(
            candidates, times_ms or [None] * len(candidates), strict=True
        ):
            config = {"name": candidate} if isinstance(candidate, str) else candidate
            yield Run(kernel, facts, config, time_ms, device, is_winner, family=family)
