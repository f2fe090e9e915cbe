"""Tests of the dispatcher's arguments, its results, and its choice of kernel."""

import contextvars
import threading
import weakref

import numpy as np
import pytest

from heurcache import ConvProblem, DeadlineExceeded, InvalidInput, InvalidProblem, ModelCache
from heurcache.cache import source
from heurcache.dispatch import Deadlines, Dispatcher, Kernel, NoKernel, planner
from tests.dispatch.rig import (
    PROBLEM,
    Raises,
    W,
    X,
    answer,
    batch,
    eventually,
    filled,
    gives,
    on_batch,
    write_model,
)
from tests.toy import HANG_S

NAMES = ["a", "b", "c", "d"]
FOUR = [gives(name, value) for value, name in enumerate(NAMES)]
ERRATUM = '[[erratum]]\narch = "cpu"\nkernel = "{}"\nwhen = {{batch = 1}}\nreason = "wrong sums"\n'


def test_the_default_dispatcher_convolves():
    random = np.random.default_rng(0)
    x, w = random.random((2, 3, 9, 8), np.float32), random.random((4, 3, 3, 2), np.float32)
    padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (2, 3))[:, :, ::2, ::2]
    y = Dispatcher().conv(x, w, stride=2, padding=(1, 0))
    np.testing.assert_allclose(y, np.einsum("nchwyx,kcyx->nkhw", windows, w), rtol=1e-5)
    assert y.dtype == np.float32 and y.flags.writeable


@pytest.mark.parametrize(
    ("x", "w", "options", "named"),
    [
        (X.tolist(), W, {}, "x has type list"),
        (X, None, {}, "w has type NoneType"),
        (X.astype(np.float64), W, {}, "x has dtype float64"),
        (X, W.astype(np.float16), {}, "float32 but w has float16"),
        (X[0], W, {}, "input"),
        (X, W[:, :1], {}, "channels"),
        (X[:0], W, {}, "batch|input"),
        (X, np.ones((3, 2, 5, 5), np.float32), {}, "output"),
        (X, W, {"stride": 0}, "stride"),
        (X, W, {"padding": "same"}, "padding"),
        (X, W, {"dilation": (1, 1, 1)}, "dilation"),
        (X, W, {"groups": 2}, "group"),
    ],
)
def test_a_wrong_argument_is_named(make, x, w, options, named):
    with pytest.raises(InvalidProblem, match=named):
        make(*FOUR).conv(x, w, **options)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"kernels": []}, "kernels"),
        ({"kernels": [print]}, "kernels"),
        ({"kernels": FOUR + FOUR[:1]}, "2 are named 'a'"),
        ({"deadlines": 3}, "deadlines"),
        ({"reset": True}, "reset"),
        ({"cache": "models"}, "cache"),
        ({"state_dir": __file__}, "this is a file"),
        ({"state_dir": 3}, "state_dir"),
        ({"winners": "winners.json"}, "winners"),
        ({"winners": {"conv1": "a"}}, "winners: 'conv1'"),
        ({"winners": {PROBLEM.key: 3}}, "winners"),
    ],
)
def test_a_wrong_option_is_named(options, named):
    with pytest.raises(InvalidInput, match=named):
        Dispatcher(**{"kernels": FOUR, **options})


@pytest.mark.parametrize("fields", [("", print), (3, print), ("k", None), ("k", print, True)])
def test_a_malformed_kernel_is_refused(fields):
    with pytest.raises(InvalidInput):
        Kernel(*fields)


def test_a_kernel_cannot_change_the_inputs(make):
    def scribble(problem, x, w):
        x *= 2

    x = batch(1)
    assert answer(make(Kernel("scribble", scribble), gives("good", 1)).conv(x, W)) == 1
    assert (x == 1).all() and x.flags.writeable


@pytest.mark.parametrize("result", [None, np.zeros(3), np.zeros(PROBLEM.output_shape, int)])
def test_a_result_of_the_wrong_shape_or_type_is_that_kernels_failure(make, result):
    dispatcher = make(Kernel("wrong", lambda *_: result), gives("good", 1))
    assert answer(dispatcher.conv(X, W)) == 1
    assert "wrong: passed over: raised" in dispatcher.explain(PROBLEM)


def test_the_result_has_the_inputs_dtype(make):
    assert make(gives("k", 1)).conv(np.float16(X), np.float16(W)).dtype == np.float16


@pytest.mark.parametrize("share", [lambda a: a, lambda a: a[:]], ids=["itself", "a view"])
def test_a_buffer_that_the_kernel_keeps_is_not_handed_out(make, share):
    scratch = filled(PROBLEM, 1)
    y = make(Kernel("reuses", lambda *_: share(scratch))).conv(X, W)
    scratch[...] = 2
    assert answer(y) == 1


@pytest.mark.parametrize("share", [lambda a: a, lambda a: a[:]], ids=["itself", "a view"])
def test_a_fresh_result_is_neither_copied_nor_kept(make, share):
    addresses = []

    def run(problem, x, w):
        y = filled(problem, 1)
        addresses.append(y.ctypes.data)
        return share(y)

    dispatcher, x = make(Kernel("fresh", run)), batch(1)
    y = dispatcher.conv(x, W)
    assert addresses == [y.ctypes.data]
    references = weakref.ref(x), weakref.ref(y)
    del x, y
    assert [reference() for reference in references] == [None, None]


def test_a_kernel_sees_the_callers_context(make):
    variable = contextvars.ContextVar("variable")
    variable.set(5)
    assert answer(make(Kernel("k", lambda p, x, w: filled(p, variable.get()))).conv(X, W)) == 5


def test_thirty_two_threads_are_inside_kernels_at_once(make, callers):
    together = threading.Barrier(32)

    def run(problem, x, w):
        together.wait(HANG_S)
        return filled(problem, len(x))

    dispatcher = make(Kernel("k", run))
    results = callers.map(lambda n: answer(dispatcher.conv(batch(n), W)), range(1, 33))
    assert list(results) == list(range(1, 33))


def test_kernels_are_tried_in_the_models_order_and_unknown_ones_last(make, tmp_path):
    write_model(tmp_path, NAMES)
    cache = ModelCache([tmp_path])
    order = cache.rank("cpu", PROBLEM).names
    assert order != NAMES
    given = ["z", *NAMES[:3], "y"]
    tried = []

    def failing(name):
        return Kernel(name, lambda *_: tried.append(name))

    with pytest.raises(NoKernel):
        make(*map(failing, given), cache=cache).conv(X, W)
    assert tried == [name for name in order if name != "d"] + ["z", "y"]


def test_a_swapped_model_changes_the_pick(make, tmp_path):
    cache = ModelCache([tmp_path])
    dispatcher, picks = make(*FOUR, cache=cache), set()
    for seed in range(4):
        write_model(tmp_path, NAMES, seed)
        cache.refresh()
        pick = NAMES[int(answer(dispatcher.conv(X, W)))]
        assert pick == cache.rank("cpu", PROBLEM).best
        picks.add(pick)
    assert len(picks) > 1


def test_a_measured_winner_goes_first_where_it_may_run(make):
    other = ConvProblem(batch(2).shape, W.shape)
    kernels = *FOUR, gives("picky", 9, applies=on_batch(9))
    dispatcher = make(*kernels, winners={PROBLEM.key: "c", other.key: "picky"})
    assert [answer(dispatcher.conv(batch(n), W)) for n in (1, 2, 3)] == [2, 0, 0]
    assert "1. c: the measured winner" in dispatcher.explain(PROBLEM)


def test_applies_filters_and_is_asked_once_a_problem(make):
    asked = []
    dispatcher = make(gives("no", 0, applies=asked.append), gives("yes", 1))
    assert [answer(dispatcher.conv(X, W)) for _ in range(3)] == [1, 1, 1]
    assert asked == [PROBLEM]


def test_a_problem_that_no_kernel_takes_is_invalid(make):
    with pytest.raises(InvalidProblem, match="picky: does not apply"):
        make(gives("picky", 0, applies=on_batch(9))).conv(X, W)


@pytest.mark.parametrize("damaged", [False, True])
def test_without_a_model_the_order_is_fixed_with_one_warning_and_one_search(
    make, tmp_path, caplog, monkeypatch, damaged
):
    monkeypatch.setattr(planner, "SEARCH_AGAIN_S", HANG_S)
    if damaged:
        (tmp_path / "cpu.hcm").write_bytes(b"half a file")
    cache = ModelCache([tmp_path])
    dispatcher = make(*FOUR, cache=cache)
    assert {answer(dispatcher.conv(batch(n), W)) for n in range(1, 20)} == {0}
    (warning,) = caplog.messages
    assert "fixed order" in warning and "cpu.hcm" in warning
    assert cache.stats().misses == 1


def test_a_model_that_appears_later_is_taken_up(make, tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "SEARCH_AGAIN_S", 0.05)
    dispatcher = make(*FOUR)
    assert answer(dispatcher.conv(X, W)) == 0
    write_model(tmp_path, ["c"])
    eventually(lambda: answer(dispatcher.conv(X, W)) == 2)


def test_a_stuck_model_load_holds_up_no_convolution(make, tmp_path, monkeypatch, block):
    write_model(tmp_path, ["c"])
    stuck, load = block(), source.load_model
    monkeypatch.setattr(source, "load_model", lambda *a: stuck() or load(*a))
    monkeypatch.setattr(planner, "MAX_LOAD_WAIT_S", 0.05)
    dispatcher = make(*FOUR)
    assert answer(dispatcher.conv(X, W)) == 0
    assert "still loading" in dispatcher.explain(PROBLEM)
    stuck.release.set()
    eventually(lambda: answer(dispatcher.conv(X, W)) == 2)
    assert len(stuck.calls) == 1 and not dispatcher.quarantined


@pytest.mark.parametrize("with_model", [False, True])
def test_errata_forbid_a_kernel_until_they_are_removed(make, tmp_path, with_model):
    if with_model:
        write_model(tmp_path, ["a"])
    errata = tmp_path / "errata.toml"
    errata.write_text(ERRATUM.format("a"))
    cache = ModelCache([tmp_path], errata=errata)
    dispatcher = make(*FOUR, cache=cache)
    assert [answer(dispatcher.conv(batch(n), W)) for n in (1, 2)] == [1, 0]
    errata.write_text("erratum = []")
    cache.refresh()
    assert answer(dispatcher.conv(X, W)) == 0
    errata.write_text(ERRATUM.format("*"))
    cache.refresh()
    with pytest.raises(NoKernel, match=r"(?s)d: errata: wrong sums.*remove it"):
        dispatcher.conv(X, W)


def test_no_kernel_runs_under_errata_that_cannot_be_read(make, tmp_path):
    errata = tmp_path / "errata.toml"
    errata.write_text("[[erratum")
    cache, run = ModelCache([tmp_path], errata=errata), Raises(None)
    dispatcher = make(Kernel("k", run), cache=cache)
    with pytest.raises(InvalidInput, match=r"errata\.toml"):
        dispatcher.conv(X, W)
    assert run.calls == 0
    errata.write_text("")
    cache.refresh()
    assert answer(dispatcher.conv(X, W)) == 7


def test_stuck_errata_end_at_the_call_deadline(make, monkeypatch, block):
    stuck = block()
    monkeypatch.setattr(planner.CacheView, "forbidden_kernels", lambda *_: stuck())
    with pytest.raises(DeadlineExceeded, match=r"call deadline.*errata"):
        make(*FOUR, deadlines=Deadlines(0.02, 0.02, 0.05)).conv(X, W)


def test_explain_names_the_model_and_why_each_kernel_is_dropped(make, tmp_path):
    path = write_model(tmp_path, ["a", "b"])
    (tmp_path / "errata.toml").write_text(ERRATUM.format("b"))
    cache = ModelCache([tmp_path], errata=tmp_path / "errata.toml")
    run = Raises(None)
    kernels = [
        Kernel("a", run),
        Kernel("b", run),
        Kernel("picky", run, on_batch(9)),
        Kernel("broken", run, lambda problem: 1 / 0),
        Kernel("new", run),
    ]
    text = make(*kernels, cache=cache).explain(PROBLEM.key)
    order, dropped = text.split("\ndropped\n")
    assert str(path) in order and cache.get_model("cpu").digest in order
    assert "1. a: score" in order and "2. new: " in order
    assert dropped.splitlines() == [
        "  b: errata: wrong sums",
        "  picky: does not apply to this problem",
        "  broken: its applies() raised ZeroDivisionError: division by zero",
    ]
    assert run.calls == 0


def test_a_bias_is_added_to_each_filters_result(make):
    dispatcher = make(gives("one", 1))
    y = dispatcher.conv(X, W, bias=np.float32([1, 2, 3]))
    assert (y == np.float32([2, 3, 4])[:, None, None]).all()
    for wrong, named in [
        ({"bias": np.float32([1])}, "one for each filter"),
        ({"bias": np.float16([1, 2, 3])}, "bias has float16"),
        ({"bias": [1, 2, 3]}, "bias has type list"),
        ({"x": np.ma.masked_equal(X, 1)}, "masked"),
        ({"padding": 10**6}, "check the padding"),
    ]:
        with pytest.raises(InvalidProblem, match=named):
            dispatcher.conv(**{"x": X, "w": W} | wrong)
