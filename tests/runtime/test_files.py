import bz2
import gzip
import lzma

import pytest

from heurcache import InvalidInput
from heurcache._runtime.files import atomic_writer, open_text, write_atomically
from heurcache._runtime.text import printable


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_reads_alike_however_it_was_saved(tmp_path, compress, encoding):
    (tmp_path / "file").write_bytes(compress("µs\r\nnext\r".encode(encoding)))
    with open_text(tmp_path / "file") as stream:
        assert list(stream) == ["µs\n", "next\n"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(gzip.compress(b"text" * 99, mtime=0)[:-9], "cannot read it"), (b"\xb5s", "Save it as UTF-8")],
)
def test_a_bad_file_is_named(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    with (
        pytest.raises(InvalidInput, match=f"file: .*{cause}"),
        open_text(tmp_path / "file", errors="strict") as stream,
    ):
        stream.read()


def test_an_interrupted_write_loses_nothing(tmp_path):
    write_atomically(tmp_path / "file", "old")
    with pytest.raises(KeyboardInterrupt), atomic_writer(tmp_path / "file") as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]


def test_a_new_file_never_replaces_one(tmp_path):
    write_atomically(tmp_path / "file", "old", replace=False)
    with pytest.raises(InvalidInput, match="File exists"):
        write_atomically(tmp_path / "file", "new", replace=False)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_replacing_a_file_keeps_its_permissions(tmp_path):
    (tmp_path / "file").touch(0o600)
    write_atomically(tmp_path / "file", "new")
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_control_characters_cannot_reach_a_terminal():
    assert printable("a\x1b[2J\r\u202eµ\n") == "a\\x1b[2J\\r\\u202eµ\n"
