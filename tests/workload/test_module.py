"""Tests of which convolutions `Workload.from_module` finds."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from heurcache import InvalidInput
from heurcache.workload import Workload
from heurcache.workload.calls import is_channels_last

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.workload.networks import UNet, profile, unet_counts  # noqa: E402

X = torch.ones(2, 3, 12, 12)


def problem_keys(workload):
    return [problem.key for problem in workload.counts]


def directions(workload):
    """Return a letter for each call: F for forward, B for backward data, W for the weights."""
    return "".join(problem.key[-1] * calls for problem, calls in workload.counts.items())


def test_a_forward_pass_is_counted_in_order():
    assert list(Workload.from_module(UNet(), X).counts.items()) == list(unet_counts().items())


@pytest.mark.parametrize("around", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_training_adds_what_autograd_runs(around):
    net = UNet()
    with around():
        assert Workload.from_module(net, X, training=True).counts == unet_counts(training=True)


def test_frozen_layers_and_the_inputs_gradient_decide_the_backward_problems():
    net = nn.Sequential(*(nn.Conv2d(3 + i, 4 + i, 1) for i in range(3)))
    net[0].requires_grad_(False)
    net[2].weight.requires_grad_(False)
    assert directions(Workload.from_module(net, X, training=True)) == "FFFBW"
    wanted = X.clone().requires_grad_()
    assert directions(Workload.from_module(net, wanted, training=True)) == "FFFBBWB"
    assert wanted.grad is None
    frozen = Workload.from_module(net.requires_grad_(False), X, training=True)
    assert directions(frozen) == "FFF"
    assert "no output needs a gradient" in frozen.notes[0]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_run_forward_again_and_results_may_be_objects(reentrant):
    @dataclass
    class Result:
        sample: dict

    first, second = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 5, 1)

    def run(x, *, scale):
        y = checkpoint(lambda t: second(t).sin(), first(x), use_reentrant=reentrant)
        return Result({"y": scale * y})

    assert directions(Workload.from_module(run, X, training=True, scale=2)) == "FFFBWW"
    assert first.weight.grad is None
    assert second.weight.grad is None


def test_1d_3d_and_same_padding():
    cases = [
        (nn.Conv1d(4, 6, 5, 2, 1), (2, 4, 31), "4-1-31-1x5-6-1-15-2-0x1-1x2-1x1-0-NCHW-FP32-F"),
        (nn.Conv1d(4, 6, 5), (4, 9), "4-1-9-1x5-6-1-5-1-0x0-1x1-1x1-0-NCHW-FP32-F"),
        (
            nn.ConvTranspose1d(1024, 512, 16, 6, 5, device="meta", dtype=torch.bfloat16),
            (1, 1024, 501),  # As one of AMD's user databases has it.
            "1024-1-501-1x16-512-1-3006-1-0x5-1x6-1x1-0-NCHW-BF16-B",
        ),
        (
            nn.Conv3d(2, 4, (1, 3, 3), padding="same").to(memory_format=torch.channels_last_3d),
            (1, 2, 5, 6, 7),
            "2-5-6-7-1x3x3-4-5-6-7-1-0x1x1-1x1x1-1x1x1-0-NDHWC-NDHWC-NDHWC-FP32-F",
        ),
        (
            nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
            (1, 2, 6, 6),
            "2-8-8-3x3-4-6-6-1-0x0-1x1-1x1-0-NCHW-FP32-F",
        ),
    ]
    for layer, shape, key in cases:
        x = torch.empty(shape, dtype=layer.weight.dtype)
        assert problem_keys(Workload.from_module(layer, x)) == [key]


@pytest.mark.parametrize("which", ["weights", "input"])
def test_autocast_and_channels_last_reach_every_layer_even_from_the_meta_device(which):
    net, x = UNet().eval().to("meta"), X.to("meta")
    if which == "weights":
        net.to(memory_format=torch.channels_last)
    else:
        x = x.contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.float16):
        found = Workload.from_module(net, x, training=True)
    assert found.counts == unet_counts(training=True, dtype="fp16", layout="NHWC")
    assert not found.notes


def test_a_layout_by_chance_counts_only_where_pytorch_would_pass_it_on(monkeypatch, tmp_path):
    first, second = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 3)

    def run(x):  # As attention does.
        return second(first(x).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2))

    trace = profile(lambda: run(X), tmp_path / "trace.json")
    for setting, layout in (("0", "NCHW"), ("1", "NHWC")):
        monkeypatch.setenv("PYTORCH_MIOPEN_SUGGEST_NHWC", setting)
        for found in (Workload.from_module(run, X), Workload.read(trace)):
            assert [problem.layout for problem in found.counts] == ["NCHW", layout]
            assert ("1 call on channels-last tensors" in "".join(found.notes)) == (layout == "NCHW")


@pytest.mark.parametrize(
    ("version", "switch", "layouts"),
    [
        ("2.8.0+rocm6.4", None, ["NCHW", "NCDHW"]),
        ("2.8.0+rocm6.4", "1", ["NHWC", "NCDHW"]),
        ("2.9.1", None, ["NHWC", "NDHWC"]),
        ("2.10.0", None, ["NHWC", "NDHWC"]),
        ("2.10.0", "0", ["NCHW", "NCDHW"]),
        ("2.11.0", None, ["NCHW", "NCDHW"]),
        ("2.14.1", "1", ["NHWC", "NDHWC"]),
    ],
)
def test_channels_last_reaches_miopen_as_in_that_pytorch(monkeypatch, version, switch, layouts):
    flat = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    deep = nn.Conv3d(3, 4, 3).to(memory_format=torch.channels_last_3d)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.delenv("PYTORCH_MIOPEN_SUGGEST_NHWC")
    if switch is not None:
        monkeypatch.setenv("PYTORCH_MIOPEN_SUGGEST_NHWC", switch)
    found = Workload.from_module(flat, X) + Workload.from_module(deep, torch.empty(1, 3, 4, 4, 4))
    assert [problem.layout for problem in found.counts] == layouts


def test_a_grouped_layer_with_dilation_is_left_out_as_pytorch_does():
    net = nn.Sequential(nn.Conv2d(3, 3, 3, groups=3), nn.Conv2d(3, 3, 3, dilation=2, groups=3))
    found = Workload.from_module(net, X)
    assert [problem.dilation for problem in found.counts] == [(1, 1)]
    assert "1 call passed over, since PyTorch gives MIOpen no layer" in found.notes[0]


def test_a_3d_transposed_layer_hands_on_its_layout_as_on_a_gpu():
    net = nn.Sequential(nn.ConvTranspose3d(4, 4, 2, 2), nn.Conv3d(4, 4, 3))
    x = torch.empty(1, 4, 3, 3, 3).contiguous(memory_format=torch.channels_last_3d)
    assert [problem.layout for problem in Workload.from_module(net, x).counts] == ["NDHWC"] * 2


def test_channels_last_is_told_from_strides_as_torch_tells_it():
    backend = torch._C._ConvBackend.Slow2d
    for shape in itertools.product((1, 3), repeat=4):
        for order in itertools.permutations(range(4)):
            tensor = torch.empty(shape).permute(order)
            theirs = torch._C._conv_determine_backend_memory_format(tensor, X, backend)
            assert is_channels_last(tensor.shape, tensor.stride()) == (
                theirs == torch.channels_last
            )


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_autocast_for_an_absent_gpu_is_not_passed_in_silence():
    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    with torch.autocast("cuda"):
        assert 'torch.autocast("cpu", dtype)' in Workload.from_module(UNet(), X).notes[0]


def test_nothing_is_computed_or_allocated():
    with torch.device("meta"):
        net = nn.Sequential(*(nn.Conv2d(2**15, 2**15, 3, padding=1) for _ in range(4)))  # 150 GB
        x = torch.empty(64, 2**15, 256, 256)
    assert directions(Workload.from_module(net, x, training=True)) == "FFFFBBBWWWW"


def test_a_module_is_reached_through_a_method_a_closure_or_a_wrapper():
    net = nn.Conv2d(3, 4, 1, device="meta")
    for given in (net.forward, lambda x: net(x), nn.DataParallel(net), torch.compile(net)):
        assert directions(Workload.from_module(given, X, training=True)) == "FW"


def test_a_step_written_for_a_gpu_is_traced_without_one():
    net = nn.Conv2d(3, 4, 1)

    def step(x):
        with torch.autocast("cuda"):
            net(x.cuda() + torch.ones(1, device="cuda:1"))
        with torch.autocast("cuda", torch.bfloat16):
            net(x.to("cuda"))

    assert [problem.dtype for problem in Workload.from_module(step, X).counts] == ["fp16", "bf16"]


def test_a_step_that_runs_backward_itself_is_not_run_backward_again():
    net = nn.Conv2d(3, 4, 1)

    def step(x):
        loss = net(x).sum()
        loss.backward()
        return loss

    found = Workload.from_module(step, X, training=True)
    assert (directions(found), found.notes, net.weight.grad) == ("FW", (), None)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_modules_and_methods():
    net = UNet().eval()
    for given in (torch.jit.script(net), torch.jit.trace(net, X), net.forward):
        assert Workload.from_module(given, X).counts == unet_counts()
        assert given(X).sum().item() == net(X).sum().item()


def test_what_cannot_be_traced_gets_advice():
    conv = nn.Conv2d(3, 4, 1, bias=False)
    for module, x, words in [
        (lambda x: conv(x) if x.sum() > 0 else x, X, "tensor's values.*heurcache run --rehearse"),
        (lambda x: conv(x).sum().backward(), X, "Trace it with training=True"),
        (lambda x: ThreadPoolExecutor().submit(conv, x).result(), X, "on another thread"),
        (conv, X[:, :2], "Check that it takes these inputs"),
        (conv, X.half(), "float16 input and torch.float32 weights"),
        (nn.LazyConv2d(4, 1), X, "Call it once"),
        ("resnet.pt", X, "expected a torch module"),
    ]:
        with pytest.raises(InvalidInput, match=words):
            Workload.from_module(module, x)


def test_what_miopen_would_not_get_is_counted(caplog):
    found = Workload.from_module(UNet().double(), X.double())
    assert not found.counts
    assert "UNet: 6 calls passed over, since MIOpen does not run float64" in caplog.text


def test_resnet50_agrees_with_a_real_runs_trace(tmp_path):
    from tools.resnet50_layers import layers
    from tools.resnet50_networks import Reference

    net, x = Reference(shrink=16), torch.ones(2, 3, 32, 32)
    found = Workload.from_module(net, x, training=True)
    trace = profile(lambda: net(x).sum().backward(), tmp_path / "trace.json")
    assert list(found.counts.items()) == list(Workload.read(trace).counts.items())
    forward = {problem for problem in found.counts if problem.direction == "forward"}
    assert forward == {layer.problem for layer in layers(2, 32, shrink=16)}
    assert sum(found.counts.values()) == 3 * 53 - 1
