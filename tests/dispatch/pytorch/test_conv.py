"""Compares `conv` with torch's own under autograd, torch.func, the tracers and torch.compile."""

import gc

import numpy as np
import pytest

from heurcache import HeurcacheError, InvalidProblem
from heurcache.dispatch import Dispatcher, Kernel

torch = pytest.importorskip("torch")
F, func = torch.nn.functional, torch.func
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
GEOMETRY = {"stride": (2, 1), "padding": 1, "dilation": (1, 2), "groups": 2}


@pytest.fixture
def operands():
    torch.manual_seed(0)
    return torch.randn(3, 4, 7, 6), torch.randn(6, 2, 3, 2), torch.randn(6)


def opaque(problem, x, w):
    """Convolve in a way that autograd cannot follow, as a GPU kernel would."""
    geometry = problem.stride, problem.padding, problem.dilation, problem.groups
    return torch.from_numpy(F.conv2d(x.detach(), w.detach(), None, *geometry).numpy())


@pytest.fixture
def dispatcher(make):
    return make(Kernel("opaque", opaque))


def runs(dispatcher):
    return len(dispatcher.profile.chrome_trace().split('"name": "opaque"')) - 1


def loss(f):
    return lambda *given: f(*given).square().mean()


def backward(f, *given):
    given = [tensor.clone().requires_grad_() for tensor in given]
    return torch.autograd.grad(loss(f)(*given), given)


def forward_ad(f, x, w, b):
    with torch.autograd.forward_ad.dual_level():
        y = f(torch.autograd.forward_ad.make_dual(x, x.cos()), w, b)
        return torch.autograd.forward_ad.unpack_dual(y).tangent


def twice(tensor):
    return torch.stack([tensor, tensor.cos()], 1)


def traced_by_fx(f, x, w, b):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(f)(x, w, b)(x.cos(), w, b)


USES = {
    "plain": lambda f, *given: f(*given),
    "backward": backward,
    "grad": lambda f, *given: func.grad(loss(f), (0, 1, 2))(*given),
    "second derivative": lambda f, *given: func.grad(loss(func.grad(loss(f))), 1)(*given),
    "hessian": lambda f, x, w, b: func.hessian(loss(f), 1)(x[:1], w, b),
    "jvp": lambda f, *given: func.jvp(f, given, tuple(map(torch.cos, given))),
    "forward-mode": forward_ad,
    "vmap of x": lambda f, x, w, b: func.vmap(f, (1, None, None))(twice(x), w, b),
    "vmap of w": lambda f, x, w, b: func.vmap(f, (None, 1, 1))(x, twice(w), twice(b)),
    "vmap of all": lambda f, *given: func.vmap(f, 1)(*map(twice, given)),
    "each sample's grad": lambda f, x, w, b: func.vmap(func.grad(loss(f), 1), (1, None, None))(
        twice(x), w, b
    ),
    "jit.trace": lambda f, x, w, b: torch.jit.trace(f, (x, w, b))(x[:2].cos(), w, b),
    "make_fx": traced_by_fx,
    "compile": lambda f, *given: backward(
        torch.compile(f, backend="aot_eager", fullgraph=True, dynamic=True), *given
    ),
    "compiled grad": lambda f, *given: torch.compile(func.grad(loss(f)), backend="eager")(*given),
}


@pytest.mark.parametrize("use", USES)
def test_the_answer_is_torchs(dispatcher, operands, use):
    found = USES[use](lambda x, w, b: dispatcher.conv(x, w, bias=b, **GEOMETRY), *operands)
    reference = {"compile": "backward", "compiled grad": "grad"}.get(use, use)
    expected = USES[reference](lambda x, w, b: F.conv2d(x, w, b, **GEOMETRY), *operands)
    torch.testing.assert_close(found, expected[0] if use == "compiled grad" else expected)
    assert runs(dispatcher)


def test_a_compiled_function_dispatches_every_call_with_its_real_sizes(dispatcher, operands):
    x, w, _ = operands
    compiled = torch.compile(
        lambda x: dispatcher.conv(x, w, groups=2), backend="eager", fullgraph=True
    )
    for batch in (3, 2, 4, 4):
        compiled(x.new_ones(batch, *x.shape[1:]))
    assert runs(dispatcher) == 4 and len(dispatcher.profile.summary().splitlines()) == 2 + 3


def test_arrays_inside_a_compiled_function(operands):
    dispatcher, (x, w, b) = Dispatcher(), operands

    @torch.compile(backend="eager")
    def f(x):
        return torch.from_numpy(dispatcher.conv(x.numpy(), w.numpy(), bias=b.numpy(), **GEOMETRY))

    torch.testing.assert_close(f(x), F.conv2d(x, w, b, **GEOMETRY))


def test_a_trace_that_outlives_its_dispatcher_says_so(make, operands):
    held = [make(Kernel("opaque", opaque))]
    traced = torch.jit.trace(lambda x, w: held[0].conv(x, w, groups=2), operands[:2])
    held.clear()
    gc.collect()
    with pytest.raises((HeurcacheError, RuntimeError), match="no longer exists"):
        traced(*operands[:2])


@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("which", ["neither", "x", "w", "a slice"])
def test_the_result_has_the_layout_that_torch_gives(dimensions, which):
    last = torch.channels_last if dimensions == 2 else torch.channels_last_3d
    x, w = torch.ones(2, 4, *[5] * dimensions), torch.ones(3, 4, *[2] * dimensions)
    x = x.to(memory_format=last) if which in ("x", "a slice") else x
    w = w.to(memory_format=last) if which == "w" else w
    y = Dispatcher().conv(x[..., 1:] if which == "a slice" else x, w, bias=torch.ones(3))
    assert y.is_contiguous(memory_format=torch.contiguous_format if which == "neither" else last)


def test_a_result_is_never_the_input_and_has_its_type(make):
    x, w = torch.ones(1, 1, 2, 2), torch.ones(1, 1, 1, 1)
    make(Kernel("same", lambda problem, x, w: x[:])).conv(x, w).zero_()
    assert x.all()
    assert make(Kernel("wide", lambda problem, x, w: x.double())).conv(x, w).dtype == x.dtype


MISTAKES = {
    "sparse_coo": lambda x, w: {"x": x.to_sparse()},
    "w is a torch.sparse": lambda x, w: {"w": w.to_sparse()},
    "nested": lambda x, w: {"x": torch.nested.as_nested_tensor(list(x))},
    "mkldnn": lambda x, w: {"x": x.to_mkldnn()},
    "complex64": lambda x, w: {"x": x.cfloat()},
    "N, C, H, W": lambda x, w: {"x": x[0, 0, 0]},
    "stride must be a whole": lambda x, w: {"stride": 1.0},
    "check the padding": lambda x, w: {"padding": 10**6},
    "one for each filter": lambda x, w: {"bias": torch.ones(1)},
    "bias has torch.float16": lambda x, w: {"bias": torch.ones(6).half()},
    "bias has type ndarray": lambda x, w: {"bias": np.ones(6, np.float32)},
    "no kernel applies": lambda x, w: {"x": x.char(), "w": w.char(), "dilation": 2},
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("named", MISTAKES)
def test_a_callers_mistake_is_named_and_counts_against_no_kernel(tmp_path, operands, named):
    dispatcher, (x, w, _) = Dispatcher(state_dir=tmp_path), operands
    sound = {"x": x, "w": w, "groups": 2}
    dispatcher.conv(**sound)
    for _ in range(4):
        with pytest.raises(InvalidProblem, match=named):
            dispatcher.conv(**sound | MISTAKES[named](x, w))
    assert not Dispatcher(state_dir=tmp_path).quarantined


def test_torchs_own_refusal_of_an_inference_tensor_counts_against_no_kernel(operands):
    dispatcher, (x, w, _) = Dispatcher(), operands
    with torch.inference_mode():
        x = x.clone()
    for _ in range(4):
        with pytest.raises(RuntimeError, match="Inference tensors"):
            dispatcher.conv(x, w.requires_grad_(), groups=2)
    assert not dispatcher.quarantined
