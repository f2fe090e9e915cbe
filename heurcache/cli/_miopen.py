"""The options that say which MIOpen a command is for."""

from pathlib import Path
from typing import Annotated

import typer

ArchOption = Annotated[
    str | None,
    typer.Option(
        "--arch", metavar="A", help="Such as MI300X. Default: as the databases' name says."
    ),
]
DbOption = Annotated[
    Path | None,
    typer.Option(
        "--db", metavar="DIR", help="MIOpen's user databases. Default: where MIOpen keeps them."
    ),
]
NameOption = Annotated[
    str | None,
    typer.Option(
        "--name", metavar="FILE", help="The find-db's name. Default: as MIOpen wrote it in DIR."
    ),
]
SystemDbOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--system-db",
        metavar="DIR",
        help="MIOpen's system databases. Default: those that are installed.",
    ),
]
