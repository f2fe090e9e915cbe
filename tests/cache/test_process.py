"""Tests of the cache when the process forks or exits, and that importing it prints nothing."""

import itertools
import json
import os
import threading
import time
from types import SimpleNamespace

import pytest

from heurcache import ModelCache
from heurcache._runtime import gate
from heurcache.cache import source
from tests.cache.helpers import Hold, in_child, needs_fork, run_script, spawn, until
from tests.formats.miopen import sets
from tests.toy import HANG_S, PROBLEM


@pytest.fixture
def ranks_right(cache):
    expected = ModelCache(cache.folders).rank("gfx942", PROBLEM).scores
    return lambda: cache.rank("gfx942", PROBLEM).scores == expected


@pytest.fixture
def fork_waits(monkeypatch):
    """An event that is set once a fork waits for a thread to leave onnxruntime.

    The gate's clock is stopped, so the fork never gives up waiting.
    """
    waits = threading.Event()
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda s: (waits.set(), time.sleep(s)))
    monkeypatch.setattr(gate, "time", clock)
    return waits


def hold_an_encoder(cache, path):
    """Stop a thread inside the encoder. Return the `Hold` that stops it, and its future."""
    cache.rank("gfx942", PROBLEM.parse("conv -F 1"))
    network, held = cache.get_model("gfx942")._network, Hold()
    owner = network._one_row._idle_buffers[0] if path == "rank" else network.encoder._session
    run = owner.run
    owner.run = lambda *given: (held(), run(*given))[1]
    inside = spawn(getattr(cache, path), "gfx942", PROBLEM if path == "rank" else [PROBLEM])
    held.wait()
    return held, inside


@needs_fork
def test_a_child_inherits_neither_a_held_lock_nor_an_unfinished_change(cache, ranks_right):
    cache.get_model("gfx942")
    held = Hold()

    def half_way():
        with cache._store._lock:
            (entry,) = cache._store._ready.values()
            value, entry.value = entry.value, None
            held()
            entry.value = value

    holder = spawn(half_way)
    held.wait()
    status = in_child(ranks_right)
    held.release()
    holder.result(HANG_S)
    assert status == 0


@needs_fork
def test_a_slow_read_delays_neither_a_fork_nor_the_childs_own_load(
    cache, ranks_right, fork_waits, monkeypatch
):
    held, read = Hold(), source.read_file
    monkeypatch.setattr(source, "read_file", lambda path: (held(), read(path))[1])
    loader = spawn(ranks_right)
    held.wait()
    forker = spawn(in_child, ranks_right)
    until(lambda: forker.done() or fork_waits.is_set())
    held.release()
    assert not fork_waits.is_set()
    assert forker.result() == 0
    assert loader.result(HANG_S)


@needs_fork
@pytest.mark.parametrize("path", ["rank", "rank_many"])
def test_a_fork_waits_for_a_running_encoder(cache, ranks_right, fork_waits, path):
    held, inside = hold_an_encoder(cache, path)
    forker = spawn(in_child, ranks_right)
    until(lambda: forker.done() or fork_waits.is_set())
    held.release()
    assert fork_waits.is_set()
    assert forker.result(HANG_S) == 0
    assert inside.result(HANG_S)


@needs_fork
def test_no_new_encoder_starts_while_a_fork_waits(cache, fork_waits, monkeypatch):
    held, _ = hold_an_encoder(cache, "rank")
    forker = spawn(in_child, lambda: True)
    assert fork_waits.wait(HANG_S)
    model = cache.get_model("gfx942")
    turned_back, fork_lock = threading.Event(), gate._fork_lock

    class WatchedForkLock:
        release, __exit__ = fork_lock.release, fork_lock.__exit__
        is_held_by_this_thread = fork_lock.is_held_by_this_thread

        def __enter__(self):
            turned_back.set()
            fork_lock.acquire()

    monkeypatch.setattr(gate, "_fork_lock", WatchedForkLock())
    late = spawn(model.encode_input, dict.fromkeys(model.input_params, 1.0))
    until(lambda: turned_back.is_set() or late.done())
    ran_early = late.done()
    held.release()
    assert not ran_early
    assert forker.result(HANG_S) == 0
    assert late.result(HANG_S).any()


@needs_fork
def test_a_fork_stops_waiting_for_a_stuck_encoder(cache, ranks_right, monkeypatch, caplog):
    held, inside = hold_an_encoder(cache, "rank")
    clock = SimpleNamespace(monotonic=itertools.count().__next__, sleep=lambda _: None)
    monkeypatch.setattr(gate, "time", clock)
    status = spawn(in_child, lambda: ranks_right() and not gate.running).result(HANG_S)
    held.release()
    assert status == 0
    assert "still running" in caplog.text
    assert inside.result(HANG_S)


def test_sessions_have_no_thread_pool(cache):
    options = cache.get_model("gfx942")._network.encoder._session.get_session_options()
    assert options.intra_op_num_threads == options.inter_op_num_threads == 1


@needs_fork
def test_a_child_keeps_the_models_and_gets_a_periodic_refresh_of_its_own(tmp_path, put):
    put(), put("gfx950")
    cache = ModelCache(tmp_path, refresh_interval=0.005)
    model, _ = cache.get_model("gfx950"), cache.get_model("gfx942")

    def check():
        new = put(seed=1)
        until(lambda: cache.get_model("gfx942").digest == new)
        return cache.get_model("gfx950").digest == model.digest

    assert in_child(check) == 0


@needs_fork
def test_ranking_makes_no_lazy_import_that_a_fork_could_interrupt(cache):
    script = """
import os, sys, numpy
import heurcache as hc
cache = hc.ModelCache(sys.argv[1])
model = cache.get_model("gfx942")
if os.fork() == 0:
    before = set(sys.modules)
    problem = hc.ConvProblem.parse(hc.ConvProblem.parse("conv -F 1").key)
    hc.ConvProblem(numpy.array([2, 8, 8, 8]), [8, 8, 1, 1], stride=[1, 1])
    hc.ConvProblem.parse("2x128x1x30060x1x1x4x1x64x1x0x1x0x1x2x0x1x1x0x0x1xNCHWxBF16xB")
    ranking = cache.rank("gfx942", problem, candidates=["FwdA", "new"])
    ranking.explain(), ranking.times_ms, cache.rank_many("gfx942", [problem])
    model.encode_input(dict.fromkeys(model.input_params, 1))
    print(sorted(set(sys.modules) - before), flush=True)
    os._exit(0)
os.wait()
"""
    done = run_script(script, cache.folders[0])
    assert done.stdout == "[]\n", done.stderr
    assert "Exception ignored" not in done.stderr


@needs_fork
def test_the_gate_closes_before_loggings_fork_hook(tmp_path):
    sets.write_tunanet(tmp_path)
    script = """
import os, sys
assert "logging" not in sys.modules  # The order must be heurcache's doing.

def watching(register=os.register_at_fork, **hooks):
    register(**hooks)
    if sys._getframe(1).f_globals["__name__"] == "logging":
        register(before=lambda: print(gate.closed, flush=True))  # Just ahead of logging's.

os.register_at_fork = watching
import heurcache as hc
from heurcache._runtime import gate
hc.ModelCache(sys.argv[1]).get_model("gfx942")
if os.fork() == 0:
    os._exit(0)
os.wait()
print(gate.closed)
"""
    assert run_script(script, tmp_path).stdout == "True\nFalse\n"


EXIT = """
import atexit, sys, threading, time

def last():  # Registered before heurcache's handler, so it runs after that.
    print("finished:", finished.is_set())
    print(hc.ModelCache(sys.argv[1]).rank("gfx942", problem, timeout=60).names == names)
    if finished.is_set():
        thread.join(30)
        print("alive:", thread.is_alive())

atexit.register(last)
import heurcache as hc
from heurcache._runtime import gate

stuck = sys.argv[2] == "stuck"
gate.DRAIN_S = 0.01 if stuck else 60
cache, problem = hc.ModelCache(sys.argv[1]), hc.ConvProblem.parse("conv -F 1")
names = cache.rank("gfx942", problem).names
session = cache.get_model("gfx942")._network.encoder._session
run, inside, finished, leave = session.run, *(threading.Event() for _ in range(3))
if not stuck:  # The encoder goes on only once the exit is waiting for it.
    gate.time = type("Clock", (), {"monotonic": time.monotonic, "sleep": lambda _: leave.set()})

def slow_run(*arguments):
    inside.set()
    leave.wait()
    result = run(*arguments)
    finished.set()
    return result

def work():
    while True:
        cache.rank_many("gfx942", [problem])

session.run = slow_run
thread = threading.Thread(target=work, daemon=True)
thread.start()
inside.wait()
"""


def test_exit_drains_encoders_ends_their_threads_and_lets_later_handlers_rank(cache):
    done = run_script(EXIT, cache.folders[0], "slow")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "finished: True\nTrue\nalive: False\n"


def test_exit_stops_waiting_for_a_stuck_encoder(cache):
    done = run_script(EXIT, cache.folders[0], "stuck")
    assert (done.returncode, done.stdout) == (0, "finished: False\nTrue\n")
    assert "still running" in done.stderr


def test_a_first_pick_imports_no_heavy_package_and_warns_on_standard_error(cache):
    script = """
import sys
slow = {"asyncio", "xopen", "onnx", "torch", "typer", "rich", "matplotlib"}
import heurcache as hc
hc.ModelCache(sys.argv[1], max_bytes=1).rank("gfx942", hc.ConvProblem((1, 1, 1, 1), (1, 1, 1, 1)))
hc.rank("gfx942", hc.ConvProblem((1, 1, 1, 1), (1, 1, 1, 1)))
print(sorted(slow.intersection(sys.modules)))
"""
    done = run_script(script, cache.folders[0])
    assert done.stdout == "[]\n"
    (warning,) = done.stderr.splitlines()
    assert "exceed max_bytes" in warning


QUIET = """
import json, os, sys, threading
import numpy

def threads():
    return len(os.listdir("/proc/self/task")) if sys.platform == "linux" else 0

def listen(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event.startswith(("socket.", "subprocess.", "os.mkdir", "os.system")):
        noise.append([event, str(arguments)])
    if event == "import" and arguments[0] == "onnxruntime":
        telemetry.append(os.environ.get("ORT_DISABLE_TELEMETRY"))

noise, telemetry, before = [], [], threads()
sys.addaudithook(listen)
import heurcache as hc
loads, started = hc.default_cache().stats().loads, threading.active_count() - 1
hc.ModelCache(sys.argv[1]).rank("gfx942", hc.ConvProblem((1, 1, 1, 1), (1, 1, 1, 1)))
print(json.dumps([noise, telemetry[0], loads, started, max(threads() - before, 0)]))
"""


@pytest.mark.parametrize(("given", "seen"), [(None, "1"), ("true", "true")])
def test_importing_and_ranking_are_quiet(cache, tmp_path, given, seen):
    (home := tmp_path / "home").mkdir()
    places = {"HOME": home, "TMPDIR": home, "XDG_CACHE_HOME": None}
    done = run_script(QUIET, tmp_path, cwd=home, ORT_DISABLE_TELEMETRY=given, **places)
    assert done.stderr == ""
    assert json.loads(done.stdout) == [[], seen, 0, 0, 0]
    assert not os.listdir(home)
