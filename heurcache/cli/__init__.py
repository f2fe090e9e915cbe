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
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from types import ModuleType
from typing import Annotated, Any, TextIO, cast

import typer

from heurcache import __version__
from heurcache.cli._output import BAD_INPUT, CHECK_FAILED, complain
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
    results, remarks = _Guarded(sys.stdout, stops=True), _Guarded(sys.stderr, stops=False)
    status: int | str | None = None
    with redirect_stdout(cast(TextIO, results)), redirect_stderr(cast(TextIO, remarks)):
        try:
            _app(arguments[0] if arguments else None)(arguments, prog_name="heurcache")
        except SystemExit as stop:
            status = stop.code
        except HeurcacheError as error:
            complain(f"error: {error}")
            status = BAD_INPUT
        finally:
            logging.getLogger("heurcache").removeHandler(handler)
            with suppress(SystemExit):
                results.flush()
        if results.fault:
            complain(f"error: cannot write to standard output: {results.fault}")
        remarks.flush()
    sys.exit(BAD_INPUT if results.fault or (remarks.fault and not status) else status)


class _Guarded:
    """A standard stream that may be full or closed. Losing results `stops` the command.

    Losing remarks does not, since an hour's training is worth more than its progress lines. A
    reader that has had enough, such as `head`, is no `fault`.
    """

    def __init__(self, stream: TextIO | None, *, stops: bool) -> None:
        self.fault: str | None = None
        self._stream, self._stops = stream, stops

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":  # Typer would write there, past the guard.
            raise AttributeError(name)
        return getattr(self._stream or io.StringIO(), name)

    def write(self, text: str) -> int:
        with self._watched():
            if self._stream is None:
                raise OSError("it is closed")
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._watched():
            if self._stream is not None:
                self._stream.flush()

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not isinstance(error, BrokenPipeError):
                self.fault = error.strerror or str(error)
            if self._stream is not None:  # Or Python would fail on what is left, at exit.
                with suppress(OSError), open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._stops:
                sys.exit(CHECK_FAILED)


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
