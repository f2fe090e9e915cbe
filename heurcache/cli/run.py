"""`heurcache run`."""

from typing import Annotated

import typer

from heurcache.cli import _miopen
from heurcache.devices.names import parse_arch

# Whatever follows the program's name is the program's, with or without `--` before it.
CONTEXT = {"allow_interspersed_args": False}


def command(
    program: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    db: _miopen.DbOption = None,
    system_db: _miopen.SystemDbOption = None,
    arch: _miopen.ArchOption = None,
    rehearse: Annotated[
        bool,
        typer.Option("--rehearse", help="Count convolutions on the CPU as the GPU's, to fill DIR."),
    ] = False,
) -> None:
    """Run a PyTorch program, and skip MIOpen's Find for each new shape that can be guessed.

    \b
    Examples:
      heurcache run -- python train.py
      heurcache run -- torchrun --nproc-per-node 8 train.py
    """
    from heurcache.miopen.run.launch import launch

    if arch is not None:
        parse_arch(arch)  # A misspelt option is refused before the job starts.
    launch(program, db=db, system_db=system_db or (), arch=arch, rehearse=rehearse)
