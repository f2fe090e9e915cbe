"""The `heurcache` command line. Each command parses its options, calls the library and prints.

Every public module of this package is one command, implemented by its function `command`, and every
subpackage is a group of commands. `--help` imports them all, so a command imports anything slow or
optional inside its function.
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
from heurcache.cli._command import StrictCommand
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
    handler = _WarningPrinter(logging.WARNING)
    logging.getLogger("heurcache").addHandler(handler)
    stdout = _GuardedStream(sys.stdout, exit_on_error=True)
    # Losing standard error must not stop the command: an hour's training is worth more than its
    # progress lines.
    stderr = _GuardedStream(sys.stderr, exit_on_error=False)
    status: int | str | None = None
    with redirect_stdout(cast(TextIO, stdout)), redirect_stderr(cast(TextIO, stderr)):
        try:
            app = _build_app(arguments[0] if arguments else None)
            app(arguments, prog_name="heurcache")
        except SystemExit as stop:
            status = stop.code
        except HeurcacheError as error:
            complain(f"error: {error}")
            status = BAD_INPUT
        finally:
            logging.getLogger("heurcache").removeHandler(handler)
            with suppress(SystemExit):
                stdout.flush()
        if stdout.error:
            complain(f"error: cannot write to standard output: {stdout.error}")
        stderr.flush()
    if stdout.error or (stderr.error and not status):
        status = BAD_INPUT
    sys.exit(status)


class _GuardedStream:
    """Wraps standard output or error, which may be closed or on a full disk, to avoid a traceback.

    After a write has failed, `error` says why. It stays `None` for a broken pipe, which only means
    that a reader such as `head` has had enough.
    """

    def __init__(self, stream: TextIO | None, *, exit_on_error: bool) -> None:
        self.error: str | None = None
        self._stream = stream
        self._exit_on_error = exit_on_error

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":  # Typer would write straight to it, and bypass this guard.
            raise AttributeError(name)
        return getattr(self._stream or io.StringIO(), name)

    def write(self, text: str) -> int:
        with self._handling_errors():
            if self._stream is None:
                raise OSError("it is closed")
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._handling_errors():
            if self._stream is not None:
                self._stream.flush()

    @contextmanager
    def _handling_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not isinstance(error, BrokenPipeError):
                self.error = error.strerror or str(error)
            if self._stream is not None:
                # Python flushes the stream at exit, which would fail again on what is buffered.
                with suppress(OSError), open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._exit_on_error:
                sys.exit(CHECK_FAILED)


class _WarningPrinter(logging.Handler):
    """Prints the library's logged warnings on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        complain(f"warning: {record.getMessage()}")


def _build_app(wanted: str | None) -> typer.Typer:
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
    """Add the package's commands. If `wanted` is one of them, save time by importing only that."""
    modules = pkgutil.iter_modules(package.__path__)
    names = [found.name for found in modules if not found.name.startswith("_")]
    if wanted in names:
        names = [wanted]
    for name in names:
        module = importlib.import_module(f"{package.__name__}.{name}")
        if hasattr(module, "__path__"):
            group = typer.Typer(help=module.__doc__, no_args_is_help=True, rich_markup_mode=None)
            _add_commands(group, module)
            app.add_typer(group, name=name)
        else:
            settings = getattr(module, "CONTEXT", None)
            app.command(name, cls=StrictCommand, context_settings=settings)(module.command)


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
    pass  # This function exists only to declare the options that come before a command.
