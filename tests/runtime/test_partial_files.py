import os
import signal

from heurcache._runtime import partial_files
from heurcache._runtime.files import atomic_writer, write_atomically


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_next_writer_removes_what_a_killed_one_left(tmp_path):
    if (child := os.fork()) == 0:
        try:
            with atomic_writer(tmp_path / "killed"):
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    os.waitpid(child, 0)
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    for name in ("notes.partial", ".download.partial"):
        (tmp_path / name).touch()
    write_atomically(tmp_path / "next", "whole")
    assert names_in(tmp_path) == [".download.partial", "next", "notes.partial"]


def test_a_live_writer_keeps_its_file_until_it_is_renamed(tmp_path, monkeypatch):
    replace = os.replace

    def replace_after_another_writer(source, target):
        partial_files.remove_abandoned_partials(tmp_path)
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_after_another_writer)
    with atomic_writer(tmp_path / "slow") as stream:
        stream.write(b"slow")
        write_atomically(tmp_path / "quick", "quick")
    assert [(tmp_path / name).read_text() for name in names_in(tmp_path)] == ["quick", "slow"]


def test_a_file_that_is_removed_before_its_writer_locks_it_is_made_again(tmp_path, monkeypatch):
    claim = partial_files._claim

    def claim_too_late(path, descriptor):
        monkeypatch.setattr(partial_files, "_claim", claim)
        partial_files.remove_abandoned_partials(tmp_path)
        return claim(path, descriptor)

    monkeypatch.setattr(partial_files, "_claim", claim_too_late)
    write_atomically(tmp_path / "file", "whole")
    assert names_in(tmp_path) == ["file"]
