"""Reading users' files as they saved them, and writing ours whole or not at all."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TextIO, cast

from heurcache.errors import InvalidInput

StrPath = str | os.PathLike[str]

_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma}


def label(path: StrPath) -> str:
    """Return what to call `path` in a message."""
    return "standard input" if os.fspath(path) == "-" else os.fspath(path)


@contextmanager
def open_bytes(path: StrPath) -> Iterator[io.BufferedReader]:
    """Open `path` (`-` is standard input), decompressing gzip, bzip2 and xz by their content.

    A failure to open or read, also inside the `with` block, raises `InvalidInput`.
    """
    try:
        with ExitStack() as stack:
            stream: Any
            if os.fspath(path) == "-":
                stream = io.BufferedReader(cast(Any, sys.stdin.buffer))
                stack.callback(stream.detach)
            else:
                stream = stack.enter_context(open(path, "rb"))
            head = stream.peek(8)
            for magic, module in _DECOMPRESSORS.items():
                if head.startswith(magic):
                    stream = stack.enter_context(io.BufferedReader(module.open(stream)))
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInput(f"{label(path)}: cannot read it: {cause}") from error


@contextmanager
def open_text(path: StrPath, *, errors: str = "replace") -> Iterator[TextIO]:
    """Like `open_bytes`, as text: UTF-16 after its byte-order mark, otherwise UTF-8."""
    with open_bytes(path) as stream:
        utf16 = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = io.TextIOWrapper(stream, "utf-16" if utf16 else "utf-8-sig", errors)
        try:
            yield text
        except UnicodeDecodeError as error:
            raise InvalidInput(
                f"{label(path)}: not UTF-8 or UTF-16 text ({error.reason}). Save it as UTF-8."
            ) from error
        finally:
            text.detach()


@contextmanager
def atomic_writer(path: StrPath, *, replace: bool = True) -> Iterator[IO[bytes]]:
    """Give a stream whose content appears at `path` only when the block ends without error.

    Missing folders are made. With `replace=False` an existing file is an error.
    """
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        if target.exists() and not target.is_file():  # A rename would replace /dev/null too.
            raise InvalidInput(f"{path}: cannot write it: it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            if target.is_file():
                shutil.copymode(target, partial)
            (os.replace if replace else os.link)(partial, target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidInput(f"{path}: cannot write it: {error.strerror or error}") from error


def write_atomically(path: StrPath, data: bytes | str, *, replace: bool = True) -> None:
    """Write `data` through `atomic_writer`; text is written as UTF-8."""
    with atomic_writer(path, replace=replace) as stream:
        stream.write(data.encode() if isinstance(data, str) else data)
