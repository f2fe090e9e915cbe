"""Runs each broken cache and advisor once. tools/check/stress.py runs each of them 20 times."""

import os
import re
import sys
from types import SimpleNamespace

import pytest

from heurcache import ModelCache
from heurcache.stress.harness import CannotTest
from heurcache.stress.preemption import Pair, sweep
from heurcache.stress.report import StressOptions, Tally, histogram
from heurcache.stress.runner import run
from heurcache.stress.targets import choose
from tests.stress.broken import CAUGHT_BY
from tests.stress.broken_advisors import CAUGHT_FOR


@pytest.fixture
def finding(toys):
    def find(name, scenario, **changes):
        options = StressOptions(
            (scenario,), rounds=1, cache=f"tests.stress.broken:{name}", **changes
        )
        (found,) = run(options, choose([toys], (), None, own=[toys])).findings
        assert found.scenario == scenario
        return found

    return find


@pytest.mark.parametrize("name", CAUGHT_BY)
def test_it_catches_a_broken_cache_for_the_right_reason(finding, name):
    scenario, cause = CAUGHT_BY[name]
    if scenario == "fork" and not hasattr(os, "fork"):
        pytest.skip("this system has no fork")
    found = finding(name, scenario)
    assert found.kind == "broken"
    assert cause in found.message
    assert ", stopped at " in found.message


@pytest.mark.parametrize(
    ("name", "scenario", "cause"),
    [
        ("NoSingleFlight", "latch", "loads, not 1"),
        ("LosesHits", "churn", "requests counted as"),
        ("SharedError", "damaged", "one shared exception object"),
    ],
)
def test_freely_running_threads_find_faults_too(finding, name, scenario, cause):
    assert cause in finding(name, scenario).message


@pytest.mark.skipif(sys.platform != "linux", reason="MIOpen's lock is known only for Linux")
@pytest.mark.parametrize("name", CAUGHT_FOR)
def test_it_catches_a_broken_advisor_for_the_right_reason(toys, name):
    # The run ends at its first finding, which nearly always comes in the first round.
    options = StressOptions(("advisor",), rounds=20, advisor=f"tests.stress.broken_advisors:{name}")
    (found,) = run(options, choose([toys], (), None, own=[toys])).findings
    assert found.kind == "broken"
    assert re.search(CAUGHT_FOR[name], found.message)


def test_a_hang_is_a_finding_with_every_threads_stack(finding):
    found = finding("OneLoadAtATime", "mixed", threads=3, deadline_s=3)
    assert (found.kind, found.message) == ("hang", "the round did not end within 3 s")
    # The threads are the three callers, the slow loader and the main thread.
    assert found.stacks.count("Thread 0x") == 5
    assert found.stacks.count("broken.py") == 4


def test_a_crash_is_a_finding_with_its_stack(finding):
    found = finding("Segfaults", "latch", threads=1)
    assert (found.kind, found.round) == ("crash", 1)
    assert "SIGSEGV" in found.message
    assert "in get_model" in found.stacks


def test_an_abort_at_exit_is_a_finding(finding):
    found = finding("AbortsAtExit", "exit", threads=2)
    assert found.message == "the interpreter's exit ended with the signal SIGABRT"


def test_percentiles_are_within_two_percent():
    tally = Tally("latch")
    tally.latencies.update(dict(histogram(range(1000, 1_001_000, 1000))))
    assert tally.calls == 1000
    assert tally.percentile_us(50) == pytest.approx(500, rel=0.02)
    assert tally.percentile_us(99) == pytest.approx(990, rel=0.02)
    assert Tally("none").percentile_us(50) is None


def test_a_sweep_that_finds_no_line_to_stop_at_is_an_error():
    harness = SimpleNamespace(cache_type=ModelCache, new_cache=lambda: ModelCache([]))
    idle = Pair("two idle calls", lambda cache: None, lambda cache: None)
    with pytest.raises(CannotTest, match=r"no line to stop at in .*load_once\.py"):
        list(sweep(harness, idle))
