"""Taking guesses out again."""

import os
import shutil
from pathlib import Path

import pytest

from heurcache import InvalidInput
from heurcache.families.conv.keys import format_perf_key
from heurcache.formats.miopen.guesses import LEDGER
from heurcache.miopen.undo import Undone, undo
from tests.miopen.folder import BASE, CK, FIND, MEASURED, PERF, TUNED, A, B, learnt, state

OTHER = "gfx942130.HIP.3_6_2_b"


def test_undo_spares_what_miopen_has_replaced_or_added(export, db):
    export(A, B)
    timed = f"{A.key}=GemmFwdRest:0.3,0,x;{CK}:0.4,0,x"
    extended = (db / FIND).read_text().splitlines()[2] + ";ConvMore:0.9,0,x"
    (db / FIND).write_text("\n".join([MEASURED, timed, extended, ""]))
    (db / PERF).write_text((db / PERF).read_text().replace("Guess<1>", "Guess<1>;ConvMore:7", 1))
    assert undo(db) == [Undone(db / FIND, 1, 1, 0), Undone(db / PERF, 2, 0, 0)]
    assert (db / FIND).read_text() == f"{MEASURED}\n{timed}\n{B.key}=ConvMore:0.9,0,x\n"
    assert (db / PERF).read_text() == f"{TUNED}\n{format_perf_key(A)}=ConvMore:7\n"
    assert not (db / LEDGER).exists()


def test_marked_guesses_are_found_in_a_copy_without_the_ledger(export, db, tmp_path, cli):
    export(A, B)
    copy = shutil.copytree(db, tmp_path / "copy", ignore=shutil.ignore_patterns(LEDGER))
    status, out, err = cli("export", "miopen", "--undo", "--db", copy)
    assert (status, f"removed 2 lines from {copy / FIND}" in out) == (0, True)
    assert "kept 2 configurations" in err
    assert state(copy) == {FIND: f"{MEASURED}\n".encode(), PERF: (db / PERF).read_bytes()}
    shutil.copy(db / FIND, copy / "backup.txt")
    assert undo(copy / "backup.txt") == [Undone(copy / "backup.txt", 2, 0, 0)]
    assert (copy / "backup.txt").read_text() == f"{MEASURED}\n"


def test_a_renamed_database_loses_the_configurations_listed_under_its_former_name(export, db):
    export(A)
    for name in (FIND, PERF):
        (db / name).rename(db / name.replace(BASE, OTHER))
    (db / FIND.replace(BASE, "gfx942130.HIP.3_7_0_c")).touch()
    undo(db)
    assert (db / f"{OTHER}.ufdb.txt").read_text() == f"{MEASURED}\n"
    assert (db / f"{OTHER}.udb.txt").read_text() == f"{TUNED}\n"
    assert not (db / LEDGER).exists()


@pytest.mark.parametrize("by_name", [False, True])
def test_only_the_named_database_is_touched(export, db, by_name):
    export(A, name=f"{OTHER}.ufdb.txt", out_of_domain=True)
    before = state(db)
    export(A, name=FIND)
    assert state(db)[FIND] != before[FIND]
    undo(db, name=FIND) if by_name else undo(db / FIND)
    assert state(db) == before


def test_a_folder_with_nothing_to_undo_is_left_as_it_is(db):
    assert undo(db) == undo(db / "absent") == []
    assert sorted(os.listdir(db)) == [PERF, FIND]
    with pytest.raises(InvalidInput, match="no such database"):
        undo(db, name="typo.txt")


def test_a_ledger_of_format_1_is_undone(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "guesses-1", tmp_path / "db")
    assert len(learnt(folder)) == 2
    assert undo(folder) == [Undone(folder / FIND, 1, 0, 0), Undone(folder / PERF, 1, 0, 0)]
    assert state(folder) == {FIND: f"{MEASURED}\n".encode(), PERF: f"{TUNED}\n".encode()}


def test_an_export_after_a_rename_does_not_make_the_configurations_permanent(export, db):
    export(A)
    for name in (FIND, PERF):
        (db / name).rename(db / name.replace(BASE, "gfx942130.HIP.3_5_2_other"))
    export(A, B)
    assert [(entry.removed, entry.changed) for entry in undo(db)] == [(2, 0), (2, 0)]
    assert sorted(state(db).values()) == [f"{TUNED}\n".encode(), f"{MEASURED}\n".encode()]
