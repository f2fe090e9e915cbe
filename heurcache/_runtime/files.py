"""Reading users' files as they saved them, and writing ours whole or not at all."""

import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TextIO, cast

import webencodings

from heurcache.errors import InvalidInput

StrPath = str | os.PathLike[str]


def label(path: StrPath) -> str:
    """Return what to call `path` in a message."""
    return "standard input" if os.fspath(path) == "-" else os.fspath(path)


class _Content(io.RawIOBase):
    """Fails with `OSError` alone, where each decompressor has an error class of its own."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._source.readinto(buffer))
        except Exception as error:
            raise OSError(getattr(error, "strerror", None) or str(error)) from error


@contextmanager
def open_bytes(path: StrPath) -> Iterator[io.BufferedReader]:
    """Open `path` (`-` is standard input), decompressing it if its content is compressed.

    A failure to open or read, also inside the `with` block, raises `InvalidInput`.
    """
    from xopen import xopen  # It loads four decompressors, which a pick does not need.

    try:
        with ExitStack() as stack:
            if os.fspath(path) == "-":
                if sys.stdin is None:
                    raise OSError("it is closed")
                stream = io.BufferedReader(cast(Any, sys.stdin.buffer))
                stack.callback(stream.detach)
            else:
                # By number, since xopen would trust a name's suffix over the content.
                number = stack.enter_context(open(path, "rb")).fileno()
                stream = stack.enter_context(open(number, "rb", closefd=False))
            yield io.BufferedReader(_Content(xopen(stream, "rb", threads=0)), 2**16)
    except OSError as error:
        cause = error.strerror or error
        raise InvalidInput(f"{label(path)}: cannot read it: {cause}") from error


@contextmanager
def open_text(path: StrPath, *, errors: str = "replace") -> Iterator[TextIO]:
    """Like `open_bytes`, as text: UTF-16 after its byte-order mark, otherwise UTF-8."""
    with open_bytes(path) as stream:
        _, encoding = webencodings.decode(stream.peek(2)[:2], webencodings.UTF8)
        text = io.TextIOWrapper(
            stream, "utf-8-sig" if encoding.name == "utf-8" else "utf-16", errors
        )
        try:
            yield text
        except UnicodeDecodeError as error:
            raise InvalidInput(
                f"{label(path)}: not UTF-8 or UTF-16 text ({error.reason}). Save it as UTF-8."
            ) from error
        finally:
            text.detach()


@contextmanager
def atomic_writer(
    path: StrPath, *, replace: bool = True, owned_like: Path | None = None
) -> Iterator[IO[bytes]]:
    """Give a stream whose content appears at `path` only when the block ends without error.

    Missing folders are made. With `replace=False` an existing file is an error. A file that is
    replaced keeps its owner and mode, and a new one gets those of the file or folder `owned_like`.
    """
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        if target.exists() and not target.is_file():  # A rename would replace /dev/null too.
            raise InvalidInput(f"{path}: cannot write it: it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "xb") as stream:
                if example := (target if target.is_file() else owned_like):
                    _copy_owner_and_mode(example, stream.fileno())
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            (os.replace if replace else os.link)(partial, target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidInput(f"{path}: cannot write it: {error.strerror or error}") from error


def write_atomically(
    path: StrPath, data: bytes | str, *, replace: bool = True, owned_like: Path | None = None
) -> None:
    """Write `data` through `atomic_writer`; text is written as UTF-8."""
    with atomic_writer(path, replace=replace, owned_like=owned_like) as stream:
        stream.write(data.encode() if isinstance(data, str) else data)


def make_folders(path: Path) -> None:
    """Make a folder and its parents. Those that root makes in a user's folder are that user's."""
    for folder in reversed((path, *path.parents)):
        if not folder.is_dir():
            folder.mkdir(exist_ok=True)
            if os.name == "posix" and os.geteuid() == 0:
                parent = folder.parent.stat()
                with suppress(OSError):  # Root has no such right on most network file systems.
                    os.chown(folder, parent.st_uid, parent.st_gid, follow_symlinks=False)


def _copy_owner_and_mode(example: Path, descriptor: int) -> None:
    if os.name != "posix":
        return
    status = example.stat()
    # Only root may give a file away, but anyone may give it to a group that they are in.
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    mode = stat.S_IMODE(status.st_mode)
    os.fchmod(descriptor, mode & 0o666 if stat.S_ISDIR(status.st_mode) else mode)
