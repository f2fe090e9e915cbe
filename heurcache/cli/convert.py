"""`heurcache convert`."""

from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.files import check_replaceable
from heurcache._runtime.text import counted
from heurcache.cli import _options
from heurcache.cli._output import complain, say
from heurcache.formats.base import ReadOptions
from heurcache.formats.conversion import read_runs
from heurcache.formats.tuners.converted import is_converted_table, write_runs


def command(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Tuners' files, or folders of them.")
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="TABLE.csv", help="The table to write.")
    ],
    where: _options.WhereOption = None,
    device: _options.DeviceOption = None,
    force: _options.ForceOption = False,
) -> None:
    """Write tuners' files as one CSV table, with a row for each run.

    It reads Kernel Tuner's caches, T4, Triton's .autotune.json, Inductor's autotune and
    AutoHeuristic logs, TunableOp's results, hipblaslt-bench's output, the CUTLASS profiler's,
    vLLM's and SGLang's configs, MIOpen's databases and tune's timings. train, eval and diff read
    the same files, and the table, with no column flags.

    \b
    Example:
      heurcache convert ~/.triton/cache -o runs.csv --where kernel=matmul_kernel
    """
    runs, summaries = read_runs(files, ReadOptions(device=device, where=where or ()), output)
    if not force:
        check_replaceable(output, "a converted table", is_converted_table)
    for summary in summaries:
        complain(summary)
    write_runs(output, runs)
    say(f"wrote {output} ({counted(len(runs), 'row')})")
