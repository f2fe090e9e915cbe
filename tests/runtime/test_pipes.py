import io
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count, repeat

import pytest

from heurcache import InvalidInput
from heurcache._runtime import pipes
from heurcache._runtime.files import open_bytes
from heurcache.families.conv import scan
from heurcache.formats.miopen import databases
from heurcache.formats.tables.table import read_mappings
from heurcache.workload import Workload

COMMAND = b"MIOpenDriver convfp16 -n 8 -c 64 -H 56 -W 56 -k 64 -p 1 -q 1 -F 1\n"
MAX_TEST_BYTES = 2**27  # A test's endless pipe does end here, so that a failure is no hang.


@contextmanager
def piped(blocks):
    """Provide the path of a pipe into which another thread writes the blocks."""
    reader, writer = os.pipe()

    def write():
        written = 0
        with suppress(BrokenPipeError), open(writer, "wb") as stream:
            for block in blocks:
                if (written := written + stream.write(block)) > MAX_TEST_BYTES:
                    break

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        try:
            yield f"/dev/fd/{reader}"
        finally:
            os.close(reader)
        writing.result()


def noise():
    return map(random.Random(0).randbytes, repeat(2**16))


def numbered_lines():
    return (b"step %d\n" % number for number in count())


@pytest.mark.parametrize("read", [Workload.read, databases.read_database, read_mappings])
@pytest.mark.parametrize("device", ["/dev/zero", "/dev/urandom"])
def test_a_device_is_refused(read, device):
    with pytest.raises(InvalidInput, match=f"{device}: .*it is a device"):
        read(device)


def test_the_null_device_is_an_empty_file():
    with open_bytes(os.devnull) as stream:
        assert stream.read() == b""


@pytest.mark.parametrize("read", [Workload.read, databases.read_database, read_mappings])
@pytest.mark.parametrize("text", [b"y\n", b"\0", COMMAND, COMMAND + b"loss 0.5\n"])
def test_a_pipe_that_repeats_itself_is_refused(read, text, monkeypatch):
    monkeypatch.setattr(pipes, "MAX_REPEATED_BYTES", 2**21)
    with piped(repeat(text * 1000)) as path, pytest.raises(InvalidInput, match="repeats the same"):
        read(path)


@pytest.mark.parametrize(
    ("read", "blocks", "cause"),
    [
        (Workload.read, noise, "binary data"),
        (Workload.read, numbered_lines, "no convolution in its first"),
        (Workload.read, lambda: (block.hex().encode() for block in noise()), "one of its lines"),
        (databases.read_database, noise, "not a database's records"),
        (databases.read_database, numbered_lines, "not a database's records"),
    ],
)
def test_a_pipe_that_never_comes_to_the_point_is_refused(read, blocks, cause, monkeypatch):
    monkeypatch.setattr(scan, "MAX_PIPED_LINES", 10_000)
    monkeypatch.setattr(scan, "MAX_PIPED_UNDECODABLE", 10_000)
    monkeypatch.setattr(databases, "MAX_PIPED_LINES", 1000)
    monkeypatch.setattr(pipes, "MAX_LINE_BYTES", 2**20)
    with piped(blocks()) as path, pytest.raises(InvalidInput, match=cause):
        read(path)


def test_a_long_log_is_counted_exactly_and_a_file_has_no_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "MAX_PIPED_LINES", 10)
    chatter = b"loss 0.5\n" * 100_000
    with piped([COMMAND * 50_000, chatter, COMMAND]) as path:
        assert list(Workload.read(path).counts.values()) == [50_001]
    (tmp_path / "log").write_bytes(chatter + COMMAND)
    assert list(Workload.read(tmp_path / "log").counts.values()) == [1]


def test_reading_ahead_changes_no_byte(monkeypatch):
    monkeypatch.setattr(pipes, "_BLOCK_BYTES", 16)
    generator = random.Random(0)
    for _ in range(500):
        content = b"".join(
            bytes(generator.choices(b"ab\n", k=generator.randint(1, 9))) * generator.randint(0, 30)
            for _ in range(4)
        )
        reader, buffer, seen = pipes.PipeReader(io.BytesIO(content)), bytearray(7), b""
        while size := reader.readinto(buffer):
            seen += buffer[:size]
        assert seen == content
