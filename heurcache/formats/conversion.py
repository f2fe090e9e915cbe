"""Any measurements as runs, for `heurcache convert` to write as one table."""

import os
from collections.abc import Iterator, Sequence

from heurcache._runtime.files import StrPath, label
from heurcache.errors import InvalidInput
from heurcache.families.serving import SERVING
from heurcache.families.table.values import plain
from heurcache.formats.base import Dataset, ReadOptions
from heurcache.formats.reading import claimant, files_by_format
from heurcache.formats.tuners.base import Run
from heurcache.formats.tuners.converted import CONVERTED
from heurcache.formats.tuners.datasets import TUNERS_FILES, chosen_runs
from heurcache.formats.tuners.gathering import tuner_of


def read_runs(
    paths: Sequence[str], options: ReadOptions, output: StrPath
) -> tuple[list[Run], list[str]]:
    """Return the runs, and what to say of the files. A folder's earlier `output` is left out."""
    for path in paths:
        if os.path.realpath(path) == os.path.realpath(output):
            raise InvalidInput(f"-o would replace {output}, which is an input")
        if not os.path.isdir(path) and claimant(path) is None:
            raise InvalidInput(f"{label(path)}: {_why_unknown(path)}")
    runs, summaries = [], []
    for kind, found in files_by_format(paths, options).items():
        files = [path for path in found if os.path.realpath(path) != os.path.realpath(output)]
        if len(files) < len(found) and tuner_of(os.fspath(output)) is not CONVERTED:
            raise InvalidInput(f"-o would replace {output}, which is an input")
        if files and kind is TUNERS_FILES:
            gathered = chosen_runs(files, options)
            runs += gathered.runs
            summaries.append(gathered.describe())
        elif files:
            for dataset in kind.read(files, options):
                runs += _runs_of(dataset)
                summaries.append(dataset.summary)
    if not runs:
        raise InvalidInput("the files hold no runs")
    return runs, list(dict.fromkeys(filter(None, summaries)))


def _why_unknown(path: str) -> str:
    if os.path.isfile(path):
        return (
            "it is no tuner's file that heurcache knows; `heurcache convert --help` lists them. "
            "A table of your own needs no converting: give `train` its columns."
        )
    if path == "-" or os.path.exists(path):
        return "a pipe cannot be known by its content. Save it to a file first."
    return "no such file"


def _runs_of(dataset: Dataset) -> Iterator[Run]:
    # These problems are their own facts, device included, so the table can give them back.
    family = SERVING.name if dataset.family is SERVING else ""
    device = "" if family else str(dataset.provenance.get("device") or dataset.device or "")
    for problem, candidates, times_ms in dataset.records:
        facts = {name: plain(value) for name, value in dataset.family.facts(problem).items()}
        for one, time in zip(candidates, times_ms or [None] * len(candidates), strict=True):
            config = {"name": one} if isinstance(one, str) else one
            kernel = dataset.solver or ""
            yield Run(kernel, facts, config, time, device, times_ms is None, family=family)
