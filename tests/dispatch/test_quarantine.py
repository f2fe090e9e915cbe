"""Tests of kernels that raise, and of the quarantine, its folder and its command."""

import json
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

from heurcache import ConvProblem
from heurcache.dispatch import Kernel, NoKernel, QuarantineEntry, faults, quarantine
from heurcache.dispatch.quarantine_file import QuarantineFile
from tests.dispatch.rig import (
    PROBLEM,
    QUICK,
    Raises,
    W,
    X,
    answer,
    batch,
    eventually,
    gives,
    on_batch,
)

FIXTURE = Path(__file__).parents[1] / "fixtures" / "quarantine-1.jsonl"


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def convict(make, state):
    """Make a dispatcher on `state`, and have it quarantine a kernel that then works again."""

    def convict(name="bad", **options):
        run = Raises(RuntimeError("no"))
        dispatcher = make(Kernel(name, run), gives("good", 1), state_dir=state, **options)
        assert {answer(dispatcher.conv(batch(n), W)) for n in (1, 2, 3)} == {1}
        run.error = None
        return dispatcher

    return convict


def stored(state):
    return set(QuarantineFile(state).read().entries)


def test_one_exception_passes_a_kernel_over_for_that_problem_only_and_for_a_while(make):
    run = Raises(MemoryError())
    dispatcher = make(Kernel("big", run), gives("good", 1))
    assert answer(dispatcher.conv(X, W)) == 1
    run.error = None
    assert answer(dispatcher.conv(batch(2), W)) == 7
    answers = [answer(dispatcher.conv(X, W)) for _ in range(faults.INITIAL_SKIPS + 2)]
    assert answers == [1] * faults.INITIAL_SKIPS + [7, 7] and not dispatcher.quarantined


def test_a_kernel_that_was_passed_over_is_still_the_last_resort(make):
    run = Raises(RuntimeError("once"))
    dispatcher = make(Kernel("only", run))
    with pytest.raises(NoKernel, match="only: raised RuntimeError: once") as caught:
        dispatcher.conv(X, W)
    assert caught.value.__cause__ is run.error
    run.error = None
    assert answer(dispatcher.conv(X, W)) == 7


@pytest.mark.parametrize(("error", "out"), [(MemoryError(), set()), (ValueError(), {"k"})])
def test_repeats_on_one_problem_count_unless_memory_ran_out(make, error, out):
    dispatcher = make(Kernel("k", Raises(error)), gives("good", 1))
    for _ in range(100):
        dispatcher.conv(X, W)
    assert dispatcher.quarantined == out


def test_a_success_resets_the_count_of_consecutive_faults(make):
    run = Raises(None)
    dispatcher = make(Kernel("k", run), gives("good", 1))
    for n in range(1, 12):
        run.error = ValueError() if n % 3 else None
        dispatcher.conv(batch(n), W)
    assert not dispatcher.quarantined


def test_a_hang_is_recorded_with_the_calls_before_it(make, block, caplog):
    dispatcher = make(Kernel("bad", block(), on_batch(1)), gives("good", 1), deadlines=QUICK)
    for n in (3, 2, 1):
        dispatcher.conv(batch(n), W)
    (entry,) = dispatcher.quarantine_entries()
    before = [f"{ConvProblem(batch(n).shape, W.shape)} by good on MainThread" for n in (3, 2)]
    assert [call.partition(" on ")[0] for call in entry.last_calls] == [
        call.partition(" on ")[0] for call in before
    ]
    assert (entry.arch, entry.kernel, entry.problem) == ("cpu", "bad", PROBLEM.key)
    assert entry.reason == "hung: it overran the kernel deadline of 0.25 s"
    assert entry.last_calls[-1] in caplog.text
    assert "bad: quarantined: hung" in dispatcher.explain(PROBLEM)


def test_the_error_says_why_every_kernel_is_out_and_its_advice_works(make, convict, state, cli):
    convict()
    dispatcher = make(gives("bad", 7), state_dir=state)
    with pytest.raises(NoKernel, match="bad: quarantined: failed 3 times in a row") as caught:
        dispatcher.conv(X, W)
    advice = str(caught.value).partition("run: heurcache ")[2]
    assert cli(*advice.split()) == (0, "lifted bad on cpu\n", "")
    assert answer(dispatcher.conv(X, W)) == 7


def test_lifting_lets_the_kernel_run_again(convict, state):
    dispatcher = convict()
    assert dispatcher.lift("good") == [] and dispatcher.quarantined == {"bad"}
    assert dispatcher.lift() == ["bad"] and not stored(state)
    assert answer(dispatcher.conv(X, W)) == 7


def test_a_lift_by_the_command_reaches_a_running_dispatcher(convict, state, cli):
    dispatcher = convict()
    assert cli("quarantine", "lift", "bad", "--state-dir", state)[0] == 0
    eventually(lambda: answer(dispatcher.conv(X, W)) == 7)


def test_a_quarantine_is_for_one_arch(make, convict, state):
    convict(arch="MI300X")
    assert make(gives("bad", 7), arch="gfx942", state_dir=state).quarantined == {"bad"}
    other = make(gives("bad", 7), arch="gfx950", state_dir=state)
    assert answer(other.conv(X, W)) == 7 and not other.quarantined


def test_nothing_is_written_until_a_kernel_is_quarantined(make, state):
    make(gives("good", 1), state_dir=state).conv(X, W)
    assert not state.exists()


def test_writers_that_race_lose_nothing(convict, state, callers):
    names = [f"k{i}" for i in range(8)]
    list(callers.map(convict, names))
    eventually(lambda: stored(state) == {("cpu", name) for name in names})


def test_a_held_lock_stops_no_call_and_the_entry_is_saved_later(convict, state, monkeypatch):
    monkeypatch.setattr(quarantine, "MAX_SYNC_WAIT_S", 0.02)
    state.mkdir()
    with FileLock(state / "quarantine.lock"):
        dispatcher = convict()
        assert dispatcher.quarantined == {"bad"} and not stored(state)
    eventually(lambda: dispatcher.conv(X, W).size and stored(state))


def test_a_stuck_disk_stops_no_call(make, state, block, monkeypatch):
    stuck, read = block(), QuarantineFile.read
    monkeypatch.setattr(quarantine, "MAX_SYNC_WAIT_S", 0.02)
    monkeypatch.setattr(QuarantineFile, "read", lambda self: stuck() or read(self))
    dispatcher = make(gives("good", 1), state_dir=state)
    assert {answer(dispatcher.conv(X, W)) for _ in range(50)} == {1}
    stuck.wait_until_entered()
    assert len(stuck.calls) == 1


@pytest.mark.parametrize("junk", [b"", b"\0\xff junk", b'{"format": 1}\n{"arch": "cp', b"[" * 9999])
def test_a_damaged_file_is_set_aside_and_restored_from_memory(convict, state, junk, caplog):
    dispatcher = convict()
    (state / "quarantine.jsonl").write_bytes(junk)
    assert dispatcher.quarantined == {"bad"} and stored(state) == {("cpu", "bad")}
    assert "damaged" in caplog.text
    if junk:
        assert junk[-4:] in (state / "quarantine.damaged").read_bytes()


def test_a_damaged_line_does_not_affect_the_other_lines(make, convict, state):
    convict("first"), convict("second")
    path = state / "quarantine.jsonl"
    path.write_bytes(path.read_bytes()[:-20])
    assert make(gives("good", 1), state_dir=state).quarantined == {"first"}


def test_a_newer_format_is_left_alone(convict, state, caplog, cli):
    state.mkdir()
    (state / "quarantine.jsonl").write_text('{"format": 2}\n')
    assert convict().quarantined == {"bad"}
    assert (state / "quarantine.jsonl").read_text() == '{"format": 2}\n'
    assert caplog.text.count("Upgrade heurcache") == 1
    status, _, error = cli("quarantine", "--state-dir", state)
    assert status == 2 and "format 2" in error


@pytest.fixture
def saved(state):
    state.mkdir()
    shutil.copy(FIXTURE, state / "quarantine.jsonl")
    return state


def test_format_1_opens(make, saved):
    assert make(gives("good", 1), state_dir=saved).quarantine_entries() == [
        QuarantineEntry(
            arch="cpu",
            kernel="winograd_4x4",
            reason="hung: it overran the kernel deadline of 1 s",
            problem="64-56-56-3x3-64-56-56-20-1x1-1x1-1x1-0-NCHW-FP32-F",
            time="2026-12-25T12:50:41+00:00",
            last_calls=(
                "64-56-56-1x1-64-56-56-20-0x0-1x1-1x1-0-NCHW-FP32-F by gemm_1x1 on MainThread",
            ),
        )
    ]


def test_the_command_lists(cli, saved):
    status, out, _ = cli("quarantine", "--state-dir", saved, "--calls")
    assert status == 0 and "winograd_4x4" in out and "by gemm_1x1" in out and "\x1b" not in out
    out = cli("quarantine", "list", "--arch", "MI300X", "--json", "--state-dir", saved)[1]
    assert json.loads(out)["kernel"] == "mine"


def test_the_command_lifts_only_what_is_named(cli, saved):
    assert cli("quarantine", "lift", "--all", "--arch", "gfx942", "--state-dir", saved)[0] == 0
    assert stored(saved) == {("cpu", "winograd_4x4")}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["lift"], "--all"),
        (["lift", "mine", "--all"], "--all"),
        (["lift", "mine", "typo"], "typo is not quarantined"),
        (["drop"], "list or lift"),
        (["--state-dir", "nowhere"], "no folder"),
    ],
)
def test_the_command_refuses_bad_input_and_changes_nothing(cli, saved, arguments, named):
    folder = [] if "--state-dir" in arguments else ["--state-dir", saved]
    status, _, error = cli("quarantine", *folder, *arguments)
    assert status == 2 and named in error and len(stored(saved)) == 2
