"""Writing a set of files into the folder that an engine is pointed at."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from heurcache.cache.model_cache import ModelCache
from heurcache.errors import InvalidInput
from heurcache.export.config_folder import write_rows
from heurcache.export.engine_target import Target
from heurcache.export.engines import TITLES, VARIABLES
from heurcache.export.serving import Export, rows_for
from heurcache.export.shipped import read_json
from heurcache.families.serving import BLOCK_GEMM, FUSED_MOE
from heurcache.formats.serving.files import Rows, rows_in
from heurcache.formats.serving.packages import CONFIG_FOLDERS

# Times a file's rows and others on the GPU, and returns the fastest.
Measure = Callable[[Target, Rows, Path], Rows]


class Written(NamedTuple):
    """A file that is now in the folder."""

    path: Path
    notes: list[str]


def write_target(
    target: Target,
    folder: Path,
    cache: ModelCache,
    *,
    force: bool = False,
    measure: Measure | None = None,
) -> Written:
    """Write one file. Raises `InvalidInput` if it cannot be made, or other rows would be lost."""
    path = target.path_in(folder)
    export = _export_of(target, cache)
    if target.name.down and not export.was_tuned:
        export = _rows_of_first_gemm(target, path, cache)
    if measure is not None and is_measurable(target):
        # `measure` has checked that the file may be replaced.
        write_rows(path, measure(target, export.rows, path), folder, force=True)
        return Written(path, target.notes)
    write_rows(path, export.rows, folder, force=force)
    return Written(path, [*target.notes, *export.notes])


def is_measurable(target: Target) -> bool:
    """Say whether `--measure` can time the kernel that a file is for."""
    return target.name.solver == FUSED_MOE and not target.name.down


def instructions(
    engine: str, targets: Sequence[Target], folder: Path, *, is_installed: bool
) -> list[str]:
    """Return the lines that say how to make the engine read these files."""
    solvers = {target.name.solver for target in targets}
    quoted = shlex.quote(str(folder.absolute()))
    lines = []
    if FUSED_MOE in solvers:
        lines += ["To use the MoE configs:", f"  export {VARIABLES[engine]}={quoted}"]
    if BLOCK_GEMM in solvers and is_installed:
        lines += [
            "To take the dense configs out again:",
            f"  heurcache export {engine} --uninstall",
        ]
    elif BLOCK_GEMM in solvers:
        lines += [
            f"{TITLES[engine]} reads dense configs only from its own package. This puts them "
            "there, and --uninstall takes them out again:",
            f"  heurcache export {engine} --install -o {quoted}",
            "Or copy them into",
            f"  {engine}/{CONFIG_FOLDERS[engine, BLOCK_GEMM][0]}/",
        ]
    return lines


def _export_of(target: Target, cache: ModelCache) -> Export:
    return rows_for(
        target.name,
        target.gpu,
        cache,
        top_k=target.top_k,
        hidden=target.hidden,
        triton_version=target.triton_version,
    )


def _rows_of_first_gemm(target: Target, path: Path, cache: ModelCache) -> Export:
    """Return the rows for a `_down` file that neither the engine nor the user has.

    Without the file, the engine uses the first GEMM's rows, which may be tuned ones. A prediction
    must not take their place.
    """
    first = path.with_name(path.name.replace("_down.json", ".json"))
    if first.is_file():
        rows: Rows = rows_in(read_json(first))
    else:
        rows = _export_of(target._replace(name=target.name._replace(down=False)), cache).rows
    if not all(isinstance(row, dict) for row in rows.values()):
        raise InvalidInput(f"{first}: a row of it is not a JSON object")
    plain = {m: {key: row[key] for key in row if key != "USE_TMA"} for m, row in rows.items()}
    return Export(plain, [f"It repeats the rows of {first.name}, as the engine does without it."])
