"""The advisor's files, while MIOpen and other advisors write to them too."""

import io
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from heurcache import InvalidInput, ModelCache
from heurcache._runtime.files import append_line
from heurcache.formats.miopen.guesses import JOURNAL, LEDGER, read_ledger, spell_guess
from heurcache.miopen import Advisor, live_db, user_db
from heurcache.miopen.locks import DatabaseLocks
from heurcache.miopen.undo import undo
from tests.miopen.folder import (
    CK,
    FIND,
    GEMM,
    MEASURED,
    PERF,
    TUNED,
    A,
    B,
    layer,
    learnt,
    measure,
    records,
    state,
)

HANG_S = 60


@pytest.fixture
def advisor(db, models):
    return Advisor(db, cache=ModelCache([models]))


def test_running_guesses_are_never_read_as_measurements_and_can_be_undone(advisor, db):
    before, measured = state(db), learnt(db)
    assert advisor.prepare(A).configuration == "Guess<1>"
    assert "Guess<1>" in (db / PERF).read_text()
    assert learnt(db) == measured
    undo(db)
    assert state(db) == before


def test_a_journal_of_format_1_is_read():
    folder = Path(__file__).parents[1] / "fixtures" / "journal-1"
    assert read_ledger(folder)[PERF].lines == [
        f"2x64x8x8x1x3x3x1x64x2x1x1x0x1x1x0x1x1x0x0x1xNCHWxFP32xF={CK}:Guess<1>"
    ]


def test_the_oldest_running_guesses_are_dropped_and_nothing_else(advisor, export, db, monkeypatch):
    monkeypatch.setattr(live_db, "MAX_RUNNING_GUESSES", 10)
    monkeypatch.setattr(live_db, "_DROPPED_AT_ONCE", 3)
    advisor.prepare(A)
    export(A, B)  # The export adopts the one, and adds the other.
    problems = [layer(batch) for batch in range(20, 45)]
    for problem in problems:
        assert advisor.prepare(problem).action == "guessed"
        assert len(records(db / FIND)) <= 3 + 10
    kept = [layer(9), A, B, *problems[-10:]]
    assert list(records(db / FIND)) == [problem.key for problem in kept]
    assert len(records(db / PERF)) == len(kept)
    assert MEASURED in (db / FIND).read_text() and TUNED in (db / PERF).read_text()
    assert sum(len(entry.lines) for entry in read_ledger(db).values()) == 2 + 12


def test_a_measurement_that_arrives_while_we_decide_is_not_hidden(advisor, db, monkeypatch):
    decide = advisor.decider.guess

    def decide_while_miopen_measures(*arguments, **options):
        measure(db / FIND, A, {GEMM: 1})
        return decide(*arguments, **options)

    monkeypatch.setattr(advisor.decider, "guess", decide_while_miopen_measures)
    assert advisor.prepare(A).action == "measured"
    assert (db / FIND).read_text().count(A.key) == 1


def test_two_advisors_that_decide_at_once_write_one_line(advisor, db, models, monkeypatch):
    other = Advisor(db, cache=ModelCache([models]))
    both_deciding = threading.Barrier(2, timeout=HANG_S)
    for decider in (advisor.decider, other.decider):

        def decide(*arguments, original=decider.guess, **options):
            both_deciding.wait()
            return original(*arguments, **options)

        monkeypatch.setattr(decider, "guess", decide)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(each.prepare, A) for each in (advisor, other)]
        assert [future.result(HANG_S).action for future in futures] == ["guessed"] * 2
    assert (db / FIND).read_text().count(A.key) == 1
    assert (db / PERF).read_text().count("Guess<1>") == 1


def test_a_guess_that_miopen_replaced_with_a_measurement_is_noticed(advisor, db):
    advisor.prepare(A)
    advisor.prepare(B)
    kept = [line for line in (db / FIND).read_text().splitlines() if not line.startswith(A.key)]
    (db / "new").write_text("\n".join([f"{A.key}={GEMM}:1,0,x", *kept, ""]))
    (db / "new").replace(db / FIND)
    assert [advisor.prepare(problem).action for problem in (A, B)] == ["measured", "guessed"]


def test_a_last_line_with_no_line_break_stays_whole(advisor, db):
    (db / FIND).write_text(MEASURED)
    advisor.prepare(A)
    assert (db / FIND).read_text().splitlines()[0] == MEASURED


def test_a_full_disk_leaves_no_part_of_a_line(db, models):
    for batch in range(100, 140):
        measure(db / FIND, layer(batch, dtype="fp16"), {GEMM: 1})
    advisor, before = Advisor(db, cache=ModelCache([models])), (db / FIND).read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 20, limits[1]))
    try:
        with pytest.raises(InvalidInput, match=f"{FIND}: cannot write it"):
            advisor.prepare(A)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (db / FIND).read_bytes() == before


def test_an_export_moves_the_journal_into_the_ledger(advisor, export, db):
    advisor.prepare(A)
    assert (db / JOURNAL).exists() and not (db / LEDGER).exists()
    export(B)
    assert not (db / JOURNAL).exists()
    assert len(read_ledger(db)[PERF].lines) == 2


def test_a_database_that_miopen_is_replacing_is_not_taken_for_empty(advisor, db, monkeypatch):
    problem = layer(dtype="fp16")
    measure(db / FIND, problem, {GEMM: 1})
    # MIOpen holds its lock while it deletes the file and then renames the new one into place.
    (db / FIND).rename(db / "new")
    held = DatabaseLocks.held

    def hold_after_miopen(*arguments):
        (db / "new").rename(db / FIND)
        return held(*arguments)

    monkeypatch.setattr(DatabaseLocks, "held", hold_after_miopen)
    assert advisor.prepare(problem).action == "measured"


@pytest.mark.parametrize("name", [FIND, JOURNAL])
def test_a_file_that_goes_while_an_advisor_starts_is_no_error(
    advisor, db, models, monkeypatch, name
):
    advisor.prepare(A)
    real_open = io.open

    def open_too_late(path, *arguments, **options):
        if path == db / name and path.exists():
            path.rename(db / "new")
        return real_open(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr("builtins.open", open_too_late)
        patch.setattr("io.open", open_too_late)
        starting = Advisor(db, cache=ModelCache([models]))
    (db / name).write_text((db / "new").read_text() + "\n")
    assert starting.prepare(layer(9)).action == "measured"


def test_a_guess_that_arrives_while_we_decide_must_suit_our_mode(advisor, db, monkeypatch):
    decide = advisor.decider.guess
    inexact = f"{A.key}={GEMM}:{spell_guess(1000)},0,miopenConvolutionFwdAlgoGEMM\n"

    def decide_while_another_job_guesses(*arguments, **options):
        with open(db / FIND, "a") as stream:
            stream.write(inexact)
        return decide(*arguments, **options)

    monkeypatch.setattr(advisor.decider, "guess", decide_while_another_job_guesses)
    advice = advisor.prepare(A, immediate=True)
    assert (db / FIND).read_text().splitlines() == [MEASURED, advice.guess.record]


def test_a_job_that_dies_just_after_its_append_has_told_miopen(advisor, db, monkeypatch):
    def append_and_die(path, line, owned_like):
        append_line(path, line, owned_like=owned_like)
        if path.name == FIND:
            raise SystemExit

    monkeypatch.setattr(user_db, "append_line", append_and_die)
    last_read_ns = time.monotonic_ns()
    with pytest.raises(SystemExit):
        advisor.prepare(A)
    # Other jobs now find the guess in the file, and so will not announce it themselves.
    assert int((db / f"{FIND}.time").read_text()) > last_read_ns
