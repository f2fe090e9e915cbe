"""`enable`: PyTorch's convolutions reach the advisor, and nothing else about them changes."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from heurcache import ConvProblem, ModelCache
from heurcache.miopen import Advisor, enable
from tests.miopen.folder import FIND, records

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

HANG_S = 60
DIRECTIONS = ("forward", "backward_data", "backward_weights")
OPERATORS = ("aten::convolution", "aten::convolution_backward", "aten::_convolution")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / FIND).touch()
    return tmp_path


@pytest.fixture
def asked(monkeypatch):
    """The problems that reach any advisor, each with the options of the call."""
    calls, prepare = {}, Advisor.prepare

    def recording(self, problem, **options):
        calls[problem] = options
        return prepare(self, problem, **options)

    monkeypatch.setattr(Advisor, "prepare", recording)
    return calls


@pytest.fixture
def hook(folder, asked):
    with enable(folder, rehearse=True) as hook:
        yield hook


def plain(batch=2, **options):
    return ConvProblem((batch, 16, 8, 8), (32, 16, 3, 3), padding=1, **options)


def image(batch=2, channels=16):
    return torch.randn(batch, channels, 8, 8)


def conv():
    return nn.Conv2d(16, 32, 3, padding=1)


def test_a_training_step_gives_all_three_directions(hook, asked, folder):
    conv()(image().requires_grad_()).sum().backward()
    assert list(asked) == [plain(direction=direction) for direction in DIRECTIONS]
    stats = hook.stats()
    assert (stats.guessed, stats.find, stats.measured) == (3, 0, 0)
    assert set(records(folder / FIND)) == {problem.key for problem in asked}


def test_a_gradient_that_is_not_needed_is_not_prepared(hook, asked):
    conv()(image()).sum().backward()
    assert [problem.direction for problem in asked] == ["forward", "backward_weights"]


def test_transposed_and_one_dimensional_layers_are_spelt_as_miopen_gets_them(hook, asked):
    functional.conv_transpose2d(image(), torch.ones(16, 4, 3, 3), stride=2, output_padding=1)
    functional.conv1d(torch.ones(1, 4, 50), torch.ones(8, 4, 5), dilation=2)
    assert list(asked) == [
        ConvProblem((2, 4, 18, 18), (16, 4, 3, 3), stride=2, direction="backward_data"),
        ConvProblem((1, 4, 1, 50), (8, 4, 1, 5), dilation=(1, 2)),
    ]


def test_autocast_inference_mode_and_compiled_and_traced_graphs_are_seen(hook, asked):
    layer = conv()
    with torch.autocast("cpu", torch.bfloat16):
        layer(image(1))
    with torch.inference_mode():
        layer(image(2))
    with torch.no_grad():
        torch.compile(layer, backend="aot_eager")(image(3))
        torch.jit.trace(layer, image(2))(image(4))
    assert list(asked) == [plain(1, dtype="bf16"), plain(2), plain(3), plain(4)]


@pytest.mark.parametrize(("switch", "layout"), [("1", "NHWC"), ("0", "NCHW")])
def test_channels_last_reaches_miopen_only_with_pytorchs_switch(
    hook, asked, monkeypatch, switch, layout
):
    monkeypatch.setenv("PYTORCH_MIOPEN_SUGGEST_NHWC", switch)
    conv()(image().to(memory_format=torch.channels_last))
    assert list(asked) == [plain(layout=layout)]


def test_what_pytorch_does_not_give_to_miopen_is_not_prepared(hook, asked):
    conv().double()(image().double())
    nn.Conv2d(16, 16, 3, dilation=2, groups=4)(image())
    conv()(image(0))
    with torch.backends.cudnn.flags(enabled=False):
        conv()(image())
    assert asked == {}
    assert hook.stats().notes == ("MIOpen was turned off by torch.backends.cudnn.enabled",)


def test_the_immediate_and_deterministic_switches_are_heeded_for_a_shape_seen_before(hook, asked):
    conv()(image())
    assert (asked[plain()]["immediate"], asked[plain()]["deterministic"]) == (False, False)
    with torch.backends.miopen.flags(immediate=True):
        conv()(image())
    assert asked[plain()]["immediate"] is True
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        conv()(image())
    assert asked[plain()]["deterministic"] is True


def test_a_shape_seen_before_does_not_reach_the_advisor(hook, asked):
    conv()(image())
    asked.clear()
    conv()(image())
    assert asked == {}


def test_results_are_the_same_bit_for_bit_and_disable_restores_pytorch(folder, asked):
    def step():
        torch.manual_seed(0)
        network = nn.Sequential(conv(), nn.ReLU(), nn.ConvTranspose2d(32, 4, 2, 2))
        source = image().requires_grad_()
        output = network(source)
        output.square().sum().backward()
        return [output, source.grad, *(weight.grad for weight in network.parameters())]

    def tables():
        return list(map(torch._C._dispatch_dump_table, OPERATORS))

    expected, before = step(), tables()
    with enable(folder, rehearse=True):
        assert tables() != before
        assert all(map(torch.equal, step(), expected))
        with pytest.raises(RuntimeError, match="channels"):
            conv()(image(channels=3))
    asked.clear()
    conv()(image(7))
    assert (tables(), asked) == (before, {})
    assert not list(folder.glob("*.time"))


def test_no_thread_runs_a_shape_before_its_record_is_written(folder, monkeypatch):
    entered, release, prepare = threading.Event(), threading.Event(), Advisor.prepare

    def held(self, problem, **options):
        entered.set()
        assert release.wait(HANG_S)
        return prepare(self, problem, **options)

    monkeypatch.setattr(Advisor, "prepare", held)
    with enable(folder, rehearse=True) as hook, ThreadPoolExecutor(2) as pool:
        first = pool.submit(conv(), image())
        assert entered.wait(HANG_S)
        arrived, report = threading.Event(), hook._watch.on_new_call
        hook._watch.on_new_call = lambda *call: (arrived.set(), report(*call))
        second = pool.submit(conv(), image())
        second.add_done_callback(lambda _: arrived.set())
        assert arrived.wait(HANG_S)
        ran_early = second.done()
        release.set()
        first.result(HANG_S), second.result(HANG_S)
    assert not ran_early


def damage(folder):
    (folder / FIND).write_bytes(b"\0" * 100)


def block_the_locks(folder):
    (folder / "miopen-lockfiles").write_text("")


def lose_the_name(folder):
    (folder / FIND).unlink()


def lack_a_model(folder):
    (folder / FIND).rename(folder / "gfx120140.HIP.3_6_0_a.ufdb.txt")


@pytest.mark.parametrize("fault", [damage, block_the_locks, lose_the_name, lack_a_model])
def test_a_fault_gives_one_warning_and_the_job_goes_on(folder, caplog, fault):
    fault(folder)
    with caplog.at_level(logging.WARNING), enable(folder, rehearse=True) as hook:
        for batch in (1, 2, 3):
            assert conv()(image(batch)).shape == (batch, 32, 8, 8)
    assert len(caplog.records) == 1
    assert (hook.stats().guessed, hook.stats().find) == (0, 3)


def test_a_real_job_leaves_no_guess_on_which_immediate_mode_would_fail(folder, models, monkeypatch):
    monkeypatch.setattr("heurcache.miopen.advisor.cache_for", lambda _: ModelCache([models]))
    with enable(folder, rehearse=True) as hook:
        hook._rehearse = False  # As if the CPU were a ROCm device.
        conv()(image()).sum().backward()
        # The pick for the weight gradient is CK, whose workspace is unknown.
        assert list(records(folder / FIND)) == [plain().key, plain(direction=DIRECTIONS[2]).key]
    assert list(records(folder / FIND)) == [plain().key]


@pytest.mark.parametrize("first_to_go", [0, 1])
def test_two_hooks_may_be_disabled_in_either_order(folder, first_to_go):
    before = list(map(torch._C._dispatch_dump_table, OPERATORS))
    with enable(folder, rehearse=True) as outer, enable(folder, rehearse=True) as inner:
        hooks = [outer, inner]
        conv()(image(1))
        gone = hooks.pop(first_to_go)
        gone.disable()
        conv()(image(2))
    assert (gone.stats().guessed, hooks[0].stats().guessed) == (1, 2)
    assert list(map(torch._C._dispatch_dump_table, OPERATORS)) == before


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_the_tracer_does_not_see_the_hook(hook, asked):
    traced = torch.jit.trace(conv(), image(), check_trace=False)
    assert list(asked) == [plain()]
    assert traced(image(3)).shape == (3, 32, 8, 8)


def test_dynamo_does_not_compile_what_the_advisor_calls(hook, monkeypatch):
    compiling, prepare = [], Advisor.prepare

    def foreign_code(self, problem, **options):
        compiling.append((torch.ones(1) + 1, torch.compiler.is_compiling())[1])
        return prepare(self, problem, **options)

    @torch.compiler.disable(recursive=False)
    def uncompiled(source, weight):
        return torch.conv2d(source, weight)

    monkeypatch.setattr(Advisor, "prepare", foreign_code)
    torch.compile(lambda *tensors: uncompiled(*tensors), backend="eager")(image(), conv().weight)
    assert compiling == [False]


@pytest.mark.parametrize("is_miopens_folder", [True, False])
def test_a_folder_that_miopen_does_not_read_is_remarked_on(folder, monkeypatch, is_miopens_folder):
    monkeypatch.setenv("MIOPEN_USER_DB_PATH", str(folder if is_miopens_folder else folder / "b"))
    with enable(folder, rehearse=True) as hook:
        hook._rehearse = False  # As if the CPU were a ROCm device.
        conv()(image())
    assert any("MIOPEN_USER_DB_PATH" in note for note in hook.stats().notes) != is_miopens_folder
