"""Waiting for MIOpen's own lock, and for other exports."""

import fcntl
import hashlib
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from heurcache import InvalidInput
from heurcache.miopen import locks
from tests.miopen.folder import FIND, PERF, A, B, layer, records
from tests.toy import HANG_S

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="MIOpen's lock is Linux's")

TRY_LOCK = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"


def lock_in_folder(db, _):
    return db / "miopen-lockfiles" / f"{FIND}.lock"


def lock_in_temp(db, temp):
    return temp / "miopen-lockfiles" / f"{hashlib.md5(bytes(db)).hexdigest()}_{FIND}.lock"


def is_free(path):
    return not subprocess.run(
        [sys.executable, "-c", TRY_LOCK, path], capture_output=True
    ).returncode


@pytest.mark.parametrize("lock_path", [lock_in_folder, lock_in_temp])
def test_a_measurement_appended_under_miopens_lock_is_kept(
    export, db, tmp_path, monkeypatch, lock_path
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (path := lock_path(db, tmp_path)).parent.mkdir()
    waiting = Event()
    monkeypatch.setattr(locks.time, "sleep", lambda _: waiting.set())
    with ThreadPoolExecutor() as pool, open(path, "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        with open(db / FIND, "a") as appending:  # As MIOpen does, under its lock.
            exported = pool.submit(export, A)
            exported.add_done_callback(lambda _: waiting.set())
            assert waiting.wait(HANG_S)
            appending.write(f"{B.key}=GemmFwdRest:1,0,x\n")
        lock.close()
        assert exported.result(HANG_S).written == [A]
    assert list(records(db / FIND)) == [layer(9).key, B.key, A.key]


def test_exports_with_different_temporary_folders_exclude_each_other(
    export, db, tmp_path, monkeypatch
):
    monkeypatch.setattr(locks, "TIMEOUT_S", 0)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with locks.DatabaseLocks(
        db, ["gfx950100.HIP.3_5_2_a.ufdb.txt"]
    ).held():  # It shares only the ledger.
        monkeypatch.setenv("TMPDIR", str(db))
        with pytest.raises(InvalidInput, match="another export"):
            export(A)
    assert export(A).written == [A]


def test_miopen_is_kept_out_and_any_user_can_open_the_lock_afterwards(db, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    paths = [lock_in_folder(db, tmp_path), lock_in_temp(db, tmp_path)]
    with locks.DatabaseLocks(db, [FIND]).held():
        assert not any(map(is_free, paths))
    assert all(map(is_free, paths))
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o666}
    assert {stat.S_IMODE(path.parent.stat().st_mode) for path in paths} == {0o777}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_meanwhile_does_not_keep_the_lock(db):
    (started, tell_started), (finish, tell_finish) = os.pipe(), os.pipe()
    with locks.DatabaseLocks(db, [FIND]).held():
        if (child := os.fork()) == 0:
            os.write(tell_started, b".")
            os.read(finish, 1)
            os._exit(0)
    try:
        os.read(started, 1)
        assert is_free(lock_in_folder(db, None))
    finally:
        os.write(tell_finish, b".")
        os.waitpid(child, 0)


def test_a_lock_file_that_is_a_link_is_refused(export, db):
    lock_in_folder(db, None).parent.mkdir()
    lock_in_folder(db, None).symlink_to(db / PERF)
    with pytest.raises(InvalidInput, match="symbolic links"):
        export(A)
