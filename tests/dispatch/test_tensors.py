"""Tests with torch tensors. The GPU's stream is a fake, except where a test uses a real device."""

import contextlib
import threading
from types import SimpleNamespace

import pytest

from heurcache import DeadlineExceeded, HeurcacheError, InvalidProblem
from heurcache.dispatch import Deadlines, Dispatcher, Kernel, NoKernel
from tests.dispatch.rig import QUICK, W, X
from tests.toy import HANG_S

torch = pytest.importorskip("torch")
x, w = torch.from_numpy(X), torch.from_numpy(W)


def conv(problem, x, w):
    return torch.nn.functional.conv2d(x, w)


def test_tensors_go_to_the_built_in_tensor_kernels_and_carry_gradients():
    weight = w.clone().requires_grad_()
    dispatcher = Dispatcher()
    dispatcher.conv(x, weight).sum().backward()
    assert torch.equal(weight.grad, torch.full_like(w, 16))
    assert "gpu_nchw" in dispatcher.profile.summary()


def test_the_callers_modes_reach_the_kernel_and_do_not_linger(make):
    seen = []

    def run(problem, x, w):
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        seen.append((problem.dtype, problem.layout, *modes))
        return conv(problem, x, w)

    dispatcher = make(Kernel("k", run))
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert dispatcher.conv(x.bfloat16(), w).dtype == torch.bfloat16
    with torch.inference_mode():
        dispatcher.conv(x.to(memory_format=torch.channels_last), w)
    assert dispatcher.conv(x, w).dtype == torch.float32
    assert seen == [
        ("bf16", "NCHW", False, False),
        ("fp32", "NHWC", False, True),
        ("fp32", "NCHW", True, False),
    ]


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        (x, W, "w has type ndarray"),
        (X, w, "w has type Tensor"),
        (x, w.to("meta"), "w is on meta"),
        (x.double(), w.double(), "float64"),
        (x, w.half(), "float16"),
    ],
)
def test_a_wrong_tensor_is_named(make, first, second, named):
    with pytest.raises(InvalidProblem, match=named):
        make(Kernel("k", conv)).conv(first, second)


@pytest.fixture
def stream(monkeypatch):
    """A stream whose `queued` functions run when something waits for it."""
    from heurcache.dispatch import tensors

    def record_event():
        earlier, stream.queued = stream.queued, []
        return SimpleNamespace(synchronize=lambda: [work() for work in earlier])

    @contextlib.contextmanager
    def make_current(what):
        stream.current.append((threading.get_ident(), what))
        yield

    stream = SimpleNamespace(device="gpu 1", queued=[], current=[], record_event=record_event)
    monkeypatch.setattr(tensors, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "device", make_current)
    monkeypatch.setattr(torch.cuda, "stream", make_current)
    return stream


def test_the_deadline_covers_completion_on_the_callers_stream(make, stream, block):
    hang = block()

    def launch(problem, x, w):
        me = threading.get_ident()
        assert stream.current == [(me, "gpu 1"), (me, stream)]
        stream.queued.append(hang)
        return torch.zeros(problem.output_shape)

    kernels = Kernel("launches", launch), Kernel("next", lambda p, x, w: torch.ones(p.output_shape))
    dispatcher = make(*kernels, deadlines=QUICK)
    assert dispatcher.conv(x, w).all() and dispatcher.quarantined == {"launches"}


def test_earlier_work_on_the_stream_is_not_held_against_the_kernel(make, stream, block):
    earlier, ran = block(), threading.Event()
    stream.queued.append(earlier)
    dispatcher = make(Kernel("k", lambda *_: ran.set()), deadlines=Deadlines(0.05, 0.05, 0.5))
    with pytest.raises(DeadlineExceeded, match="queueing"):
        dispatcher.conv(x, w)
    earlier.release.set()
    assert not ran.wait(0.05) and not dispatcher.quarantined


def test_an_error_of_earlier_work_is_not_the_kernels(make, stream):
    stream.queued.append(lambda: 1 / 0)
    with pytest.raises(HeurcacheError, match="earlier work"):
        make(Kernel("k", conv)).conv(x, w)


def test_the_best_device_there_is_computes_under_autocast(callers):
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def work():
        side = torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else torch.no_grad()
        with side, torch.autocast(device, torch.bfloat16):
            return Dispatcher().conv(x.to(device), w.to(device))

    y = callers.submit(work).result(HANG_S)
    assert (y.device.type, y.dtype) == (device, torch.bfloat16) and (y == 2).all()


def test_int8_tensors_get_what_torch_gives():
    x, w = (torch.full(shape, 3, dtype=torch.int8) for shape in ((1, 2, 4, 4), (2, 2, 3, 3)))
    assert torch.equal(Dispatcher().conv(x, w), torch.nn.functional.conv2d(x, w))


@pytest.mark.parametrize("owner", ["torch", "a view", "numpy"])
def test_a_kernel_that_reuses_its_buffer_cannot_change_an_earlier_result(make, owner):
    buffer = torch.zeros(1, 3, 4, 4)
    array = buffer.clone().numpy()

    def run(problem, x, w):
        if owner == "numpy":
            return torch.from_numpy(array).copy_(conv(problem, x, w))
        return (buffer if owner == "torch" else buffer[:]).copy_(conv(problem, x, w))

    dispatcher = make(Kernel("k", run))
    first = dispatcher.conv(x, w)
    dispatcher.conv(-x, w)
    assert (first == 2).all()


def test_a_new_result_is_not_copied(make):
    addresses = []

    def run(problem, x, w):
        y = conv(problem, x, w)
        addresses.append(y.data_ptr())
        return y

    assert [make(Kernel("k", run)).conv(x, w).data_ptr()] == addresses


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("then_raises", [False, True])
def test_a_kernel_that_writes_to_its_input_fails_the_call(make, mode, then_raises):
    def run(problem, x, w):
        y = conv(problem, x.mul_(2), w)
        return 1 / 0 if then_raises else y

    dispatcher = make(Kernel("writes", run), Kernel("next", conv))
    with mode(), pytest.raises(NoKernel, match="writes changed its input"):
        dispatcher.conv(x.clone(), w)
