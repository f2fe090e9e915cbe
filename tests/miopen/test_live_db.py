"""The advisor's files, while MIOpen and other advisors write to them too."""

import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from heurcache import InvalidInput, ModelCache
from heurcache.formats.miopen.guesses import JOURNAL, LEDGER, read_ledger
from heurcache.miopen import Advisor, live_db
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
