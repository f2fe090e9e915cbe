"""Finding a user's MIOpen: its build, its device and its databases."""

import subprocess
import sys

import pytest

from heurcache import InvalidInput
from heurcache.devices.names import Arch
from heurcache.miopen import folders, locks
from heurcache.miopen.installation import Installation
from heurcache.miopen.undo import undo
from tests.miopen.folder import BASE, FIND, A


@pytest.mark.parametrize(
    ("stem", "device"),
    [
        ("gfx120140", Arch("gfx1201", 32)),
        ("gfx1201_32", Arch("gfx1201", 32)),
        ("gfx115128", Arch("gfx1151", 20)),
        ("gfx110060", Arch("gfx1100", 48)),
        ("gfx110136", Arch("gfx1101", 27)),
        ("gfx1103c", Arch("gfx1103", 6)),
        ("gfx1250100", Arch("gfx1250", 256)),
        ("gfx90a_xnack6e", Arch("gfx90a", 110)),
        ("gfx906_nosramecc_60", Arch("gfx906", 60)),
    ],
)
def test_an_empty_database_tells_the_build_and_the_device(tmp_path, stem, device):
    (tmp_path / f"{stem}.HIP.3_6_2_0a1b-dirty.ufdb.txt").touch()
    found = Installation.find(tmp_path)
    assert (found.device, found.version, found.build.xnack) == (device, (3, 6, 2), "xnack" in stem)


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("gfx942130.HIP.3_6_2_a", ["gfx942130"]),
        ("gfx942e4.HIP.3_6_2_a", ["gfx942e4"]),
        ("gfx94250.HIP.3_6_2_a", ["gfx942130"]),
        ("gfx942_38.HIP.3_6_2_a", ["gfx942130"]),
        ("gfx94250.HIP.3_5_2_a", ["gfx942130", "gfx942e4"]),
        ("gfx110054.HIP.3_6_2_a", ["gfx110060"]),
        ("gfx1100_48.HIP.3_5_2_a", ["gfx110060"]),
        ("gfx110136.HIP.3_6_2_a", []),
    ],
)
def test_the_system_database_is_chosen_as_miopen_does(tmp_path, name, chosen):
    (system := tmp_path / "system").mkdir()
    for stem in ("gfx942130", "gfx942e4", "gfx110060", "gfx110020"):
        (system / f"{stem}.HIP.fdb.txt").touch()
    found = Installation.find(tmp_path, name=f"{name}.ufdb.txt").system_databases
    assert [path.name.partition(".")[0] for path in found] == chosen


@pytest.mark.skipif(sys.platform != "linux", reason="MIOpen tests the file system on Linux only")
def test_a_home_on_a_network_file_system_moves_the_user_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    assert folders.default_user_folder() == tmp_path / "home/.config/miopen"
    told = subprocess.run(["stat", "-f", "-c", "%t", tmp_path], capture_output=True, check=True)
    monkeypatch.setitem(folders._NETWORK_FILE_SYSTEMS, int(told.stdout, 16), "this one")
    assert folders.default_user_folder() == tmp_path / "temp/.config/miopen"
    monkeypatch.setenv("MIOPEN_USER_DB_PATH", "~/chosen")
    assert folders.default_user_folder() == tmp_path / "home/chosen"


@pytest.fixture
def driver(tmp_path):
    """Install a MIOpenDriver that runs this line of shell."""

    def install(line):
        (path := tmp_path / "rocm" / "bin" / "MIOpenDriver").parent.mkdir(parents=True)
        path.write_text(f"#!/bin/sh\n{line}\n")
        path.chmod(0o755)

    return install


def test_the_local_miopen_tells_the_name_where_the_folder_does_not(driver, tmp_path):
    driver(f'touch "$MIOPEN_USER_DB_PATH/{FIND}"')
    folder = tmp_path / "db"
    assert Installation.find(folder).name == BASE
    assert not folder.exists()
    with pytest.raises(InvalidInput, match="the local GPU is gfx942@304"):
        Installation.find(folder, arch="MI210")
    folder.mkdir()
    (folder / "gfx942130.HIP.3_4_0_.ufdb.txt").touch()
    (folder / FIND).touch()
    assert Installation.find(folder).name == BASE


def test_pytorchs_miopen_is_asked_before_rocms(driver, tmp_path, monkeypatch):
    driver(f'touch "$MIOPEN_USER_DB_PATH/{FIND}"')
    wheels = "gfx942130.HIP.3_6_2_wheel"
    (tmp_path / "torch.py").write_text(
        f"import os; open(os.environ['MIOPEN_USER_DB_PATH'] + '/{wheels}.ufdb.txt', 'w'); exit()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("heurcache.devices.detection.detect", lambda: Arch("gfx942", 304))
    assert Installation.find(tmp_path / "db").name == wheels


def test_a_miopen_that_fails_is_quoted(driver, tmp_path, caplog):
    driver("echo 'no device' >&2; exit 1")
    with pytest.raises(InvalidInput, match="has no database that MIOpen wrote"):
        Installation.find(tmp_path / "db")
    assert "made MIOpen write no database: no device" in caplog.text


def test_our_own_lock_files_are_no_sign_of_a_build(export, db):
    export(A, name="gfx942130.HIP.9_9_9_typo.ufdb.txt", out_of_domain=True)
    undo(db)
    assert Installation.find(db).name == BASE
    (db / locks.LOCK_FOLDER / "gfx942130.HIP.3_6_2_a.ufdb.txt.lock").touch()
    with pytest.raises(InvalidInput, match="several MIOpen builds"):
        Installation.find(db)
