"""Options that several commands share, and the caches and models that they name."""

import os
import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.files import check_replaceable
from heurcache._runtime.text import brief
from heurcache.cache.locate import describe_archs
from heurcache.cache.model_cache import ModelCache, default_cache
from heurcache.cache.settings import errata_by_default
from heurcache.cli._output import complain
from heurcache.devices import detection
from heurcache.devices.names import parse_arch
from heurcache.errors import InvalidInput, ModelNotFound
from heurcache.model.model import Model

ArchOption = Annotated[
    str | None,
    typer.Option("--arch", metavar="A", help="Such as gfx942 or MI300X. Default: the local GPU."),
]
SolverOption = Annotated[
    str | None,
    typer.Option("--solver", metavar="S", help="Use the model of this solver's configurations."),
]
BorrowOption = Annotated[
    str | None,
    typer.Option("--borrow", metavar="A", help="The arch that answers if --arch has no model."),
]
ModelsOption = Annotated[
    list[Path] | None,
    typer.Option("--models", metavar="DIR", help="Look in this folder first. May be repeated."),
]
ErrataOption = Annotated[
    Path | None,
    typer.Option("--errata", metavar="FILE", help="Known-bad picks. Default: $HEURCACHE_ERRATA."),
]
WhereOption = Annotated[
    list[str] | None,
    typer.Option("--where", metavar="TEST", help="Keep a table's rows that pass, as in 'err<5'."),
]
DeviceOption = Annotated[
    str | None,
    typer.Option("--device", metavar="TEXT", help="Of several devices' results, take this one's."),
]
MaxWorkspaceOption = Annotated[
    str | None,
    typer.Option(
        "--max-workspace", metavar="SIZE", help="Pick only what fits, as in 0, 512MiB or 2GB."
    ),
]
HoldOutOption = Annotated[
    str | None,
    typer.Option(
        "--hold-out-by",
        metavar="COLS",
        help="Hold out together the problems that agree in these columns, such as n,k.",
    ),
]
ForceOption = Annotated[
    bool, typer.Option("--force", help="Replace an output file that heurcache did not write.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]

_SIZE = re.compile(
    r"(?P<number>[0-9]{1,20}(?:\.[0-9]{1,20})?) ?(?:(?P<prefix>[kmgt])(?P<suffix>i?b|i)?|b)?"
)
_PREFIX_EXPONENTS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


def size_in_bytes(text: str | None) -> int | None:
    """Read `--max-workspace`. K, M, G and T count in 1024s, as KiB does; KB counts in 1000s."""
    if text is None:
        return None
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        raise InvalidInput(f"--max-workspace must be a size such as 0 or 512MiB, not {brief(text)}")
    base = 1000 if match["suffix"] == "b" else 1024
    return int(Fraction(match["number"]) * base ** _PREFIX_EXPONENTS[match["prefix"]])


def open_cache(folders: list[Path] | None, errata: Path | None = None) -> ModelCache:
    """Return a new cache that looks in `folders` first, and then where the default cache does."""
    for folder in folders or ():
        if not os.path.isdir(folder):
            raise InvalidInput(f"--models: {folder} is not a folder")
    return ModelCache(
        [*(folders or ()), *default_cache().folders], errata=errata or errata_by_default()
    )


def column_names(text: str | None) -> list[str] | None:
    """Split an option such as `--problem m,n,k` into its names."""
    return None if text is None else [name.strip() for name in text.split(",")]


def check_report_path(report: Path, inputs: Sequence[str], *, force: bool) -> None:
    """Raise `InvalidInput` if the report would replace a file that is not an earlier report.

    `force` allows that, unless the file is one of the command's inputs.
    """
    from heurcache.evaluation.page import is_report

    if any(report.resolve() == Path(name).resolve() for name in inputs):
        raise InvalidInput(f"--report would replace {report}, which is an input")
    if not force:
        check_replaceable(report, "a report", is_report)


def choose_arch(arch: str | None, cache: ModelCache) -> str:
    """Return `arch` if it is given, and otherwise the arch of the local GPU."""
    if arch is not None:
        return arch
    device = detection.detect()
    if device is None:
        archs = describe_archs(cache.folders)
        raise InvalidInput(f"no GPU was detected, so give --arch. Archs with models: {archs}.")
    complain(f"note: ranking for the local GPU, {device}")
    return str(device)


def is_model_file(name: str) -> bool:
    """Return whether the name is that of one of our model files, or of one of MIOpen's."""
    return name.lower().endswith((".hcm", ".tn.model", ".ktn.model", "_embeddings.bin"))


def open_model(
    name: str, solver: str | None, cache: ModelCache, borrow: str | None = None
) -> Model:
    """Return the model that `name` means: a file, or an arch whose model the cache finds."""
    if is_model_file(name) or os.path.isfile(name) or os.sep in name:
        if not os.path.lexists(name):
            raise ModelNotFound(f"{name}: no such file")
        from heurcache.formats.miopen.models import load_any

        return load_any(Path(name))
    return cache.get_model(str(parse_arch(name)), solver, borrow=borrow)
