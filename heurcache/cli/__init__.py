"""The `heurcache` command. Each public module here is one command, its function `command`.

A package is a group of commands. A command imports what is slow or optional inside its
function, since `--help` imports them all.
"""

import importlib
import io
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Annotated

import typer

from heurcache import __version__
from heurcache.cli._output import BAD_INPUT, complain
from heurcache.errors import HeurcacheError

_HELP = """Rank GPU kernels in microseconds with small per-architecture models.

Exit status: 0 done, 1 a check failed, 2 bad input.

\b
Example:
  heurcache rank --arch MI300X "convfp16 -n 128 -c 64 -H 56 -W 56 -k 64 -p 1 -q 1 -F 1"
"""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line and exit with its status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name must not fail to print in any locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = _Warnings(logging.WARNING)
    logging.getLogger("heurcache").addHandler(handler)
    try:
        _app(arguments[0] if arguments else None)(arguments, prog_name="heurcache")
    except HeurcacheError as error:
        complain(f"error: {error}")
        sys.exit(BAD_INPUT)
    finally:
        logging.getLogger("heurcache").removeHandler(handler)
        try:
            sys.stdout.flush()
        except BrokenPipeError:  # As under `| head`. Keep Python from failing on it at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(f"warning: {record.getMessage()}")


def _app(wanted: str | None) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["--help"], "max_content_width": 100},
    )
    app.callback(help=_HELP)(_top_level)
    _add_commands(app, sys.modules[__name__], wanted)
    return app


def _add_commands(app: typer.Typer, package: ModuleType, wanted: str | None = None) -> None:
    names = [one.name for one in pkgutil.iter_modules(package.__path__) if one.name[0] != "_"]
    for name in [wanted] if wanted in names else names:
        module = importlib.import_module(f"{package.__name__}.{name}")
        if hasattr(module, "__path__"):
            group = typer.Typer(help=module.__doc__, no_args_is_help=True, rich_markup_mode=None)
            _add_commands(group, module)
            app.add_typer(group, name=name)
        else:
            app.command(name, context_settings=getattr(module, "CONTEXT", None))(module.command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"heurcache {__version__}")
        raise typer.Exit


def _top_level(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass
