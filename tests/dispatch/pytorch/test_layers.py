"""Tests of `Dispatcher.attach`."""

import copy
import functools
import json
import pickle
from types import MethodType

import pytest

from heurcache import InvalidInput
from heurcache.dispatch import Dispatcher

torch = pytest.importorskip("torch")
nn = torch.nn

LAYERS = {
    "1D": (lambda: nn.Conv1d(4, 6, 3, 2, 2, 2), (2, 4, 9)),
    "3D": (lambda: nn.Conv3d(4, 6, (1, 2, 3), padding=(0, 1, 2), groups=2), (2, 4, 3, 4, 5)),
    "no batch": (lambda: nn.Conv2d(4, 6, 3, bias=False), (4, 5, 5)),
    "same": (lambda: nn.Conv2d(4, 6, (2, 3), padding="same", dilation=(3, 2)), (2, 4, 7, 8)),
    "valid": (lambda: nn.Conv2d(4, 6, 3, padding="valid"), (2, 4, 5, 5)),
    "reflect": (lambda: nn.Conv2d(4, 6, 3, padding=(1, 2), padding_mode="reflect"), (2, 4, 5, 5)),
    "circular": (lambda: nn.Conv1d(4, 6, 4, padding="same", padding_mode="circular"), (2, 4, 9)),
    "normed": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 6, 3)), (2, 4, 5, 5)),
    "lazy": (lambda: nn.LazyConv2d(6, 3), (2, 4, 5, 5)),
}


def calls(dispatcher):
    return sum(op["runs"] for op in json.loads(dispatcher.profile.json())["summary"])


def step(module, x):
    y = module(x)
    return y, torch.autograd.grad(y.float().square().mean(), [x, *module.parameters()])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_gives_the_same_values_and_gradients_and_goes_back(kind):
    torch.manual_seed(0)
    make, shape = LAYERS[kind]
    layer, x, dispatcher = make(), torch.randn(shape, requires_grad=True), Dispatcher()
    with dispatcher.attach(layer):
        found = step(layer, x)
    torch.testing.assert_close(found, step(layer, x))
    assert calls(dispatcher) == 1


def test_a_network_that_was_compiled_before_follows_attach_and_remove():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 2, 3, 2))
    net.to(memory_format=torch.channels_last)
    compiled = torch.compile(net, backend="aot_eager", fullgraph=True)
    x, dispatcher = torch.randn(2, 3, 8, 8, requires_grad=True), Dispatcher()
    expected = step(compiled, x)
    attached = dispatcher.attach(net)
    found = step(compiled, x)
    torch.testing.assert_close(found, expected, check_stride=True)
    attached.remove()
    attached.remove()
    step(compiled, x)
    assert attached.layers == ("0", "2") and calls(dispatcher) == 2


def test_autocast_and_an_empty_batch():
    layer, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        expected = step(layer, x)
        with Dispatcher().attach(layer):
            torch.testing.assert_close(step(layer, x), expected, atol=0.02, rtol=0.02)
            assert layer(x[:0]).shape == (0, 4, 6, 6)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))]
)
def test_a_copy_is_torchs_alone(duplicate):
    layer, x, dispatcher = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8), Dispatcher()
    with dispatcher.attach(layer):
        twin = duplicate(layer)
        torch.testing.assert_close(twin(x), layer(x))
        assert list(layer.state_dict()) == ["weight", "bias"] and calls(dispatcher) == 1


def test_what_cannot_be_attached_is_named(caplog):
    class Own(nn.Conv2d):
        def forward(self, x):
            return x

    net = nn.Sequential(nn.ConvTranspose2d(1, 1, 1), Own(1, 1, 1), nn.Conv2d(1, 1, 1))
    Dispatcher().attach(net)
    assert "0 is transposed" in caplog.text and "1 is dispatched only if" in caplog.text
    for module, cause in [(net, "already"), (net[0], "no Conv1d"), ("net", "must be a torch")]:
        with pytest.raises(InvalidInput, match=cause):
            Dispatcher().attach(module)


def tiled(layer, x, w, bias):
    """A replacement for `_conv_forward`, as seamless tiling patches in."""
    return nn.functional.conv2d(nn.functional.pad(x, (1, 1, 1, 1), "circular"), w, bias)


def patch_layer(layer, monkeypatch):
    layer._conv_forward = MethodType(tiled, layer)


def wrap_layer(layer, monkeypatch):
    inner = layer._conv_forward
    layer._conv_forward = lambda x, w, bias: -inner(x, w, bias)


def patch_class(layer, monkeypatch):
    disguised = functools.wraps(nn.Conv2d._conv_forward)(lambda *given: tiled(*given))
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", disguised)


def patch_function(layer, monkeypatch):
    monkeypatch.setattr(nn.functional, "conv2d", lambda *given: -torch.conv2d(*given))


def pad_one_side(layer, monkeypatch):
    layer.padding_mode, layer._reversed_padding_repeated_twice = "circular", (2, 0, 0, 2)


def set_single_numbers(layer, monkeypatch):
    layer.stride, layer.padding = 2, (2,)


def use_special_weights(layer, monkeypatch):
    class Negated(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return -result.as_subclass(torch.Tensor) if func is torch.conv2d else result

    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Negated))


@pytest.mark.parametrize("when", ["before attach", "while attached"])
@pytest.mark.parametrize(
    "change",
    [
        *(patch_layer, wrap_layer, patch_class, patch_function),
        *(pad_one_side, set_single_numbers, use_special_weights),
    ],
)
def test_a_programs_change_to_a_layer_holds_during_and_after(change, when, monkeypatch):
    layer, x, dispatcher = nn.Conv2d(3, 4, 3, padding=1), torch.randn(2, 3, 8, 8), Dispatcher()
    twin = copy.deepcopy(layer)
    if when == "before attach":
        change(layer, monkeypatch)
    with dispatcher.attach(layer):
        if when == "while attached":
            change(layer, monkeypatch)
        during = layer(x)
    dispatched = calls(dispatcher)
    change(twin, monkeypatch)
    torch.testing.assert_close([during, layer(x)], [twin(x), twin(x)])
    assert calls(dispatcher) == dispatched


def test_a_patched_layer_is_named_and_the_others_are_dispatched(caplog):
    net = nn.Sequential(*(nn.Conv2d(3, 3, 3) for _ in range(3)))
    patch_layer(net[0], None)
    unpatched = net[1]._conv_forward = MethodType(nn.Conv2d._conv_forward, net[1])
    with Dispatcher().attach(net) as attached:
        assert attached.layers == ("1", "2")
        del net[2]._conv_forward
    assert "0 computes its own convolution" in caplog.text
    assert vars(net[1])["_conv_forward"] is unpatched


def test_a_layer_can_be_attached_again_after_a_copy_or_a_patch_that_outlived_remove():
    layer, x, dispatcher = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8), Dispatcher()
    with Dispatcher().attach(layer):
        twin, saved_by_patch = copy.deepcopy(layer), layer._conv_forward
    layer._conv_forward = saved_by_patch
    with dispatcher.attach(layer), dispatcher.attach(twin):
        torch.testing.assert_close(layer(x), twin(x))
    assert calls(dispatcher) == 2
