"""Stops a throwaway process from changing anything that outlives it.

A forked child has its own copy of the parent's memory, but the two still share open files, sockets
and shared memory, and both see the same disk. These functions cut those ties, and cannot be undone.
They guard against the accidents of ordinary code, not against code that tries to escape.
"""

import contextlib
import ctypes
import mmap
import os
import stat
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Python's audit events for calls that change a file. The first argument of each is the path.
_FILE_EVENTS = frozenset(
    f"os.{name}"
    for name in (
        *("chmod", "chown", "link", "mkdir", "remove", "rename"),
        *("rmdir", "symlink", "truncate", "utime"),
    )
)
_OTHER_EVENTS = {
    "os.exec": "start a program",
    "os.fork": "start a process",
    "os.posix_spawn": "start a program",
    "os.system": "start a program",
    "subprocess.Popen": "start a program",
    "os.kill": "signal a process",
    "os.killpg": "signal a process",
    "socket.connect": "use the network",
    "socket.sendto": "use the network",
    "sqlite3.connect": "open a database",
}
# A larger region of shared memory is made read-only instead of being copied.
_MAX_COPIED_BYTES = 2**26
_MAP_FIXED = 0x10


class SideEffect(PermissionError):
    """Confined code tried to change something outside its process. The message says what."""


def forbid_side_effects() -> None:
    """Make Python raise `SideEffect` at any attempt to write a file or reach another process."""
    sys.dont_write_bytecode = True
    sys.addaudithook(_refuse_side_effect)


def _refuse_side_effect(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        path, _, flags = arguments
        if flags & _WRITE_FLAGS and not isinstance(path, int) and path != os.devnull:
            raise SideEffect(f"write to {path}")
    elif event in _FILE_EVENTS:
        raise SideEffect(f"change {arguments[0]}")
    elif event in _OTHER_EVENTS:
        raise SideEffect(_OTHER_EVENTS[event])


def detach_open_files(keep: Collection[int]) -> None:
    """Replace each inherited file descriptor, except those in `keep`, by one that is not shared.

    A file that is open only for reading is opened again at the same position, so that reading it
    does not move the parent's position. Every other descriptor then leads to the null device.
    """
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor in keep:
            continue
        try:
            status = os.fstat(descriptor)
        except OSError:  # This was the descriptor of the listing itself.
            continue
        replacement = _reopen_for_reading(descriptor) if stat.S_ISREG(status.st_mode) else None
        if replacement is None:
            replacement = os.open(os.devnull, os.O_RDWR)
        os.dup2(replacement, descriptor)
        os.close(replacement)


def _reopen_for_reading(descriptor: int) -> int | None:
    """Open a read-only file again, at its present position. This needs Linux's /proc."""
    link = f"/proc/self/fd/{descriptor}"
    try:
        # The permissions of the link tell how the file was opened.
        if os.lstat(link).st_mode & stat.S_IWUSR:
            return None
        reopened = os.open(link, os.O_RDONLY)
        os.lseek(reopened, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    except OSError:
        return None
    return reopened


def detach_shared_memory() -> None:
    """Replace each writable region of shared memory by a private copy. This needs Linux's /proc.

    A region that is too large to copy, or is a device's, is made read-only. A write to it then ends
    the process with SIGSEGV.
    """
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, *_ = line.split()
        if permissions != b"rw-s":
            continue
        start, end = (int(address, 16) for address in addresses.split(b"-"))
        region = (ctypes.c_void_p(start), ctypes.c_size_t(end - start))
        contents = _read_memory(start, end - start)
        if contents is None:
            libc.mprotect(*region, mmap.PROT_READ)
        else:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            libc.mmap(*region, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))
            ctypes.memmove(start, contents, len(contents))


def _read_memory(start: int, size_bytes: int) -> bytes | None:
    """Read through /proc, which gives an error where a direct read would crash the process."""
    if size_bytes <= _MAX_COPIED_BYTES:
        with contextlib.suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:
            contents = os.pread(memory.fileno(), size_bytes, start)
            if len(contents) == size_bytes:
                return contents
    return None
