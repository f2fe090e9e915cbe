import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heurcache import ConvProblem
from heurcache.dispatch.kernels import builtin_kernels, direct, pieces, winograd

NAMES = [
    *("gemm_1x1", "torch_nchw", "torch_channels_last", "onnxruntime", "im2col_gemm"),
    *("depthwise", "winograd_2x2", "winograd_4x4"),
]


def kernel(name):
    if name.startswith("torch"):
        pytest.importorskip("torch")
    return {builtin.name: builtin for builtin in builtin_kernels(torch=name.startswith("torch"))}[
        name
    ]


def reference(problem, x, w):
    """Compute a convolution by its definition, one output position at a time, in float64."""
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *((p, p) for p in problem.padding)])
    w = w.astype(float).reshape(problem.groups, len(w) // problem.groups, -1)
    y = np.empty(problem.output_shape)
    for position in np.ndindex(y.shape[2:]):
        axes = position, problem.stride, problem.dilation, problem.weight_shape[2:]
        reach = [slice(i * s, i * s + d * (f - 1) + 1, d) for i, s, d, f in zip(*axes, strict=True)]
        patch = x[..., *reach].reshape(len(x), problem.groups, 1, -1)
        y[..., *position] = (patch * w).sum(-1).reshape(len(x), -1)
    return y


def arrays(problem, seed=0):
    random = np.random.default_rng(seed)
    dtype = np.float16 if problem.dtype == "fp16" else np.float32
    shapes = problem.input_shape, problem.weight_shape
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def assert_close(y, expected):
    tolerance = 1e-3 if y.dtype == np.float16 else 2e-5
    assert y.shape == expected.shape
    assert np.abs(y - expected).max() <= tolerance * max(np.abs(expected).max(), 1)


def unaligned(a):
    return np.frombuffer(b"-" + a.tobytes(), a.dtype, offset=1).reshape(a.shape)


STORAGES = [
    np.copy,
    np.asfortranarray,
    unaligned,
    lambda a: np.flip(np.flip(a).copy()),
    lambda a: np.repeat(a, 2, -1)[..., ::2],
    lambda a: np.moveaxis(np.moveaxis(a, 1, -1).copy(), -1, 1),
    lambda a: np.broadcast_to(a[:1], a.shape),
    lambda a: a.astype(a.dtype.newbyteorder()),
]


@st.composite
def problems(draw, name):
    tiled, pointwise = name.startswith("winograd"), name == "gemm_1x1"
    axes = 2 if tiled else draw(st.sampled_from([2, 2, 3]))

    def per_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * axes))

    taps = per_axis(3, 3) if tiled else per_axis(1, 1 if pointwise else 7 - axes)
    stride, dilation = per_axis(1, 1 if tiled else 3), per_axis(1, 1 if tiled else 3)
    padding, spare = per_axis(0, 0 if pointwise else 7 - 2 * axes), per_axis(0, 27 - 8 * axes)
    every = zip(taps, dilation, padding, spare, strict=True)
    size = [max(d * (f - 1) + 1 - 2 * p, 1) + more for f, d, p, more in every]
    groups = 1 if tiled else draw(st.integers(1, 4))
    channels = 1 if name == "depthwise" else draw(st.integers(1, 9))
    return ConvProblem(
        (draw(st.integers(1, 3)), channels * groups, *size),
        (draw(st.integers(1, 9)) * groups, channels, *taps),
        *(stride, padding, dilation, groups),
        dtype=draw(st.sampled_from(["fp32", "fp32", "fp16"])),
    )


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", NAMES)
def test_matches_the_definition(name):
    chosen = kernel(name)

    @settings(max_examples=60)
    @given(problems(name), st.sampled_from(STORAGES), st.sampled_from(STORAGES), st.booleans())
    def check(problem, store_x, store_w, in_pieces):
        x, w = arrays(problem)
        x, w = store_x(x), store_w(w)
        x.flags.writeable = w.flags.writeable = False
        before = x.tobytes(), w.tobytes()
        assert chosen.applies(problem)
        with pytest.MonkeyPatch.context() as patch:
            if in_pieces:  # Take the paths of a large problem.
                patch.setattr(pieces, "_MIN_WORK", 1)
                patch.setattr(pieces, "thread_count", lambda: 5)
                patch.setattr(direct, "_SMALL_PRODUCT", 0)
                patch.setattr(direct, "SCRATCH_FLOATS", 2000)
                patch.setattr(winograd, "SCRATCH_FLOATS", 500)
                if name.startswith("torch"):
                    patch.setattr("heurcache.dispatch.kernels.pytorch._MAX_FLOATS", 0)
                    patch.setattr("heurcache.dispatch.kernels.pytorch._MAX_WORK", 2**14)
            y = chosen.run(problem, x, w)
        assert_close(y, reference(problem, x, w))
        assert y.dtype == x.dtype.type and y.flags.c_contiguous and y.flags.writeable
        assert not (np.shares_memory(y, x) or np.shares_memory(y, w))
        assert (x.tobytes(), w.tobytes()) == before

    check()


def typical(name, batch=2, side=20):
    taps = 1 if name == "gemm_1x1" else 3
    groups = 32 if name == "depthwise" else 1
    shapes = (batch, 32, side, side), (64, 32 // groups, taps, taps)
    return ConvProblem(*shapes, padding=taps // 2, groups=groups)


@pytest.mark.parametrize("name", NAMES)
def test_serves_32_threads_and_sees_weights_change(name, monkeypatch):
    monkeypatch.setattr(pieces, "thread_count", lambda: 3)
    problem, run = typical(name), kernel(name).run
    x, w = arrays(problem)
    expected = reference(problem, x, w)

    def call(scale):
        own = w.copy()
        run(problem, x, own)
        own *= scale
        assert_close(run(problem, x, own) / scale, expected)

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(call, range(2, 34)))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", NAMES)
def test_a_nan_or_infinity_reaches_only_the_outputs_that_read_it(name):
    problem = typical(name)
    x, w = arrays(problem)
    x[0, 3, 5, 5], x[1, 0, 9, 2] = np.nan, np.inf
    y = kernel(name).run(problem, x, w)
    np.testing.assert_allclose(y, reference(problem, x, w), atol=1e-3)


@pytest.mark.parametrize("name", ["winograd_2x2", "winograd_4x4"])
def test_only_an_outlier_that_would_spoil_its_neighbours_makes_winograd_give_way(name):
    problem = typical(name)
    x, w = arrays(problem)
    with mock.patch.object(winograd, "im2col_gemm", side_effect=AssertionError):
        kernel(name).run(problem, np.maximum(x, 0), w)
    x[0, 3, 5, 5] = -1e9  # As a mask is often written.
    y = kernel(name).run(problem, x, w)
    np.testing.assert_allclose(y, reference(problem, x, w), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("name", ["im2col_gemm", "depthwise", "winograd_4x4"])
def test_scratch_does_not_grow_with_the_image(name, monkeypatch):
    monkeypatch.setattr(pieces, "thread_count", lambda: 1)
    # Laying out all of this problem's patches at once would take 104 MB.
    problem, run = typical(name, 1, 300), kernel(name).run
    x, w = (np.ones(shape, np.float32) for shape in (problem.input_shape, problem.weight_shape))
    tracemalloc.start()
    try:
        y = run(problem, x, w)
        assert tracemalloc.get_traced_memory()[1] - y.nbytes < 12 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("weight", "options", "special"),
    [
        ((8, 8, 3, 3), {"padding": 1}, ["winograd_2x2", "winograd_4x4"]),
        ((8, 8, 3, 3), {"stride": (1, 2)}, []),
        ((8, 8, 3, 3), {"dilation": 2}, []),
        ((8, 8, 3, 1), {}, []),
        ((8, 4, 3, 3), {"groups": 2}, []),
        ((2**17, 8, 3, 3), {}, ["winograd_2x2"]),
        ((16, 1, 3, 3), {"groups": 8}, ["depthwise"]),
        ((8, 4, 1, 1), {"stride": 2, "groups": 2}, ["gemm_1x1"]),
        ((8, 8, 1, 1), {"padding": (0, 1)}, []),
    ],
)
def test_applicability(weight, options, special):
    problem = ConvProblem((1, 8, 9, 9), weight, **options)
    served = {builtin.name for builtin in builtin_kernels(torch=False) if builtin.applies(problem)}
    assert served == {"onnxruntime", "im2col_gemm", *special}


@pytest.mark.parametrize(
    "form", [{"direction": "backward_data"}, {"layout": "NHWC"}, {"dtype": "int8"}]
)
def test_no_kernel_takes_what_it_would_compute_wrongly(form):
    problem = ConvProblem((1, 1, 9, 9), (8, 1, 1, 1), **form)
    assert not any(builtin.applies(problem) for builtin in builtin_kernels(torch=False))


def test_the_fixed_order():
    pytest.importorskip("torch")
    assert [builtin.name for builtin in builtin_kernels()] == NAMES


@pytest.mark.parametrize(
    "shapes", [[(2, 4, 7, 6), (6, 2, 3, 2)], [(1, 4, 4, 5, 6), (6, 2, 2, 3, 2)]]
)
def test_the_gpu_kernels_on_tensors(shapes):
    torch = pytest.importorskip("torch")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    problem = ConvProblem(*shapes, stride=2, padding=1, groups=2)
    x, w = arrays(problem)
    kernels = builtin_kernels(gpu=True)
    assert [builtin.name for builtin in kernels] == ["gpu_nchw", "gpu_channels_last"]
    for builtin in kernels:
        tensors = torch.tensor(x, device=device), torch.tensor(w, device=device)
        y = builtin.run(problem, *tensors)
        assert y.device == tensors[0].device
        np.testing.assert_allclose(y.cpu().numpy(), reference(problem, x, w), atol=2e-2)  # TF32
        with torch.autocast(device, torch.bfloat16):
            assert builtin.run(problem, *tensors).dtype == torch.bfloat16


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.sampled_from([1, 2**23, 2**26, 2**36]),
    st.integers(1, 50),
    st.none() | st.integers(1, 200),
    st.integers(1, 7),
)
def test_boxes_are_contiguous_and_cover_each_cell_once(shape, work, min_cells, max_cells, count):
    cells = np.arange(math.prod(shape)).reshape(shape)
    with mock.patch.object(pieces, "thread_count", lambda: count):
        parts = [
            cells[box]
            for box in pieces.split_into_boxes(
                shape, work, min_cells=min_cells, max_cells=max_cells
            )
        ]
    assert [cell for part in parts for cell in part.flat] == list(cells.flat)
    assert all(
        part.flags.c_contiguous and 0 < part.size <= (max_cells or cells.size) for part in parts
    )
