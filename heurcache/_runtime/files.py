"""Reads users' files in any common compression or encoding, and writes files atomically."""

import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TextIO, cast

import webencodings

from heurcache._runtime.partial_files import partial_file, remove_abandoned_partials
from heurcache._runtime.pipes import PipeReader
from heurcache.errors import InvalidInput

StrPath = str | os.PathLike[str]

_READ_BUFFER_BYTES = 2**16
_READ_WRITE_BITS = 0o666  # A file that takes its mode from a folder must not become executable.
_UNCHANGED = -1  # Tells `os.fchown` to leave the owner or the group as it is.


def label(path: StrPath) -> str:
    """Return the name to use for `path` in a message."""
    return "standard input" if os.fspath(path) == "-" else os.fspath(path)


def is_pipe(path: StrPath) -> bool:
    """Say whether `path` (`-` is standard input) is a pipe or a socket, which may never end."""
    status = _status_of(path)
    return status is not None and (stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode))


def _status_of(path: StrPath) -> os.stat_result | None:
    try:
        return os.fstat(sys.stdin.fileno()) if os.fspath(path) == "-" else os.stat(path)
    except (AttributeError, OSError, ValueError):  # Standard input may be absent, or not a file.
        return None


def _is_device(path: StrPath) -> bool:
    """Say whether `path` is a device, such as a disk or /dev/zero. The null device is not one."""
    status = _status_of(path)
    if status is None or not (stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode)):
        return False
    return not os.path.samestat(status, os.stat(os.devnull))


class _DecompressedStream(io.RawIOBase):
    """Turns every read error into `OSError`, since each decompressor has its own error class."""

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

    A failure to open or read, also inside the `with` block, raises `InvalidInput`. So does a
    device such as /dev/zero, and a pipe that seems to be endless.
    """
    # Imported late, because it loads four decompressors that ranking does not need.
    from xopen import xopen

    try:
        with ExitStack() as stack:
            if os.fspath(path) == "-":
                if sys.stdin is None:
                    raise OSError("it is closed")
                stream = io.BufferedReader(cast(Any, sys.stdin.buffer))
                stack.callback(stream.detach)
            else:
                # We reopen the file by its descriptor to hide its name from xopen, which would
                # trust the name's suffix over the content.
                descriptor = stack.enter_context(open(path, "rb")).fileno()
                stream = stack.enter_context(open(descriptor, "rb", closefd=False))
            if _is_device(path) and not stream.isatty():
                raise OSError("it is a device, which may be endless. Give a file or a pipe.")
            content = xopen(stream, "rb", threads=0)
            source = PipeReader(content) if is_pipe(path) else content
            yield io.BufferedReader(_DecompressedStream(source), _READ_BUFFER_BYTES)
    except OSError as error:
        cause = error.strerror or error
        raise InvalidInput(f"{label(path)}: cannot read it: {cause}") from error


@contextmanager
def open_text(path: StrPath, *, errors: str = "replace") -> Iterator[TextIO]:
    """Open `path` as `open_bytes` does, and decode it.

    The text is read as UTF-16 if it starts with that byte-order mark, and as UTF-8 otherwise.
    """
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
    """Yield a stream whose content appears at `path` only when the block ends without error.

    Missing folders are created. With `replace=False`, an existing file is an error. A file that is
    replaced keeps its owner and mode. A new file gets the owner and mode of `owned_like`, which may
    be a file or a folder. Any failure to write raises `InvalidInput`. The partial files that killed
    writers left in the same folder are removed.
    """
    target = Path(os.path.realpath(path))
    try:
        # Without this check, the rename would also replace a device such as /dev/null.
        if target.exists() and not target.is_file():
            raise InvalidInput(f"{path}: cannot write it: it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned_partials(target.parent)
        with partial_file(target.parent) as (partial, stream):
            with stream:
                template = target if target.is_file() else owned_like
                if template is not None:
                    _copy_owner_and_mode(template, stream.fileno())
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            if replace:
                os.replace(partial, target)
            else:
                os.link(partial, target)  # Unlike a rename, this fails if the target exists.
    except OSError as error:
        raise InvalidInput(f"{path}: cannot write it: {error.strerror or error}") from error


def write_atomically(
    path: StrPath, data: bytes | str, *, replace: bool = True, owned_like: Path | None = None
) -> None:
    """Write `data` through `atomic_writer`; text is written as UTF-8."""
    with atomic_writer(path, replace=replace, owned_like=owned_like) as stream:
        stream.write(data.encode() if isinstance(data, str) else data)


def check_replaceable(path: StrPath, kind: str, is_that_kind: Callable[[Path], bool]) -> None:
    """Raise `InvalidInput` if a command would replace a file that is not its own earlier output.

    `kind` describes the output, as in "a report". `is_that_kind` is asked only about a regular file
    that has some content, and a file that it cannot read counts as another kind.
    """
    if not os.path.isfile(path) or os.path.getsize(path) == 0:
        return
    with suppress(InvalidInput, OSError):
        if is_that_kind(Path(path).absolute()):
            return
    raise InvalidInput(
        f"{path} exists, and is not {kind} that heurcache wrote. Name another file, or give "
        "--force to replace it."
    )


def append_line(path: Path, line: str, *, owned_like: Path) -> None:
    """Add a line to a text file, whole or not at all. The caller keeps other writers out.

    It is not flushed to the disk. A new file gets the owner and mode of `owned_like`.
    """
    if not path.exists():
        write_atomically(path, f"{line}\n", owned_like=owned_like)
        return
    with open(path, "r+b", buffering=0) as stream:
        size = stream.seek(0, os.SEEK_END)
        stream.seek(max(0, size - 1))
        separator = "" if stream.read(1) in (b"", b"\n") else "\n"
        unwritten = f"{separator}{line}\n".encode()
        try:
            while unwritten:  # On a full disk, the first write may be short and the next fails.
                unwritten = unwritten[stream.write(unwritten) :]
        except BaseException as error:
            stream.truncate(size)
            if isinstance(error, OSError):
                error.filename = os.fspath(path)
            raise


def make_folders(path: Path) -> None:
    """Create a folder and its missing parents.

    When root creates a folder inside a user's folder, the new folder is given to that user.
    """
    for folder in reversed((path, *path.parents)):
        if not folder.is_dir():
            folder.mkdir(exist_ok=True)
            if os.name == "posix" and os.geteuid() == 0:
                parent = folder.parent.stat()
                # Most network file systems do not let even root change a folder's owner.
                with suppress(OSError):
                    os.chown(folder, parent.st_uid, parent.st_gid, follow_symlinks=False)


def _copy_owner_and_mode(template: Path, descriptor: int) -> None:
    if os.name != "posix":
        return
    status = template.stat()
    # The group and the owner are set separately. Only root may change a file's owner, but any user
    # may change its group to one that they belong to.
    for owner, group in ((_UNCHANGED, status.st_gid), (status.st_uid, _UNCHANGED)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    mode = stat.S_IMODE(status.st_mode)
    os.fchmod(descriptor, mode & _READ_WRITE_BITS if stat.S_ISDIR(status.st_mode) else mode)
