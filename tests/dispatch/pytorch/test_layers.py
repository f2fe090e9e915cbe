"""Tests of `Dispatcher.attach`."""

import copy
import json
import pickle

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
