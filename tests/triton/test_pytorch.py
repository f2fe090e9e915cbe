"""Tests of `autotune` under torch.compile and `torch.library.wrap_triton`.

Most use a real `JITFunction`, as on a GPU, whose launches are noted instead of being compiled.
"""

import pytest

import heurcache as hc
from heurcache.triton import autotune
from tests.triton.kernels import Matmul, block_configs, tl, torch, triton


def fill(out, N, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0, tl.arange(0, BLOCK) < N)


def jit_kernel(**options):
    """Return a kernel whose time is its block size, and the list of the blocks that it launches."""
    launched = []

    def bench(call, quantiles):
        call()
        return launched[-1]

    function = triton.JITFunction(fill)
    function.run = lambda *_, BLOCK, **__: launched.append(BLOCK)
    configs = block_configs(128, 64, 32, 16)
    return autotune(configs, ["N"], do_bench=bench, **options)(function), launched


def blocks_in_graph(kernel, mode="fake"):
    """Trace a wrapped launch, and return the blocks that Inductor would be given to time."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
    from torch.fx.experimental.proxy_tensor import make_fx

    def launch(out):
        torch.library.wrap_triton(kernel)[(1,)](out, out.shape[0])

    graph = make_fx(launch, tracing_mode=mode)(torch.zeros(8)).graph
    [index] = [node.kwargs["kernel_idx"] for node in graph.nodes if "kernel_idx" in node.kwargs]
    return sorted(config.kwargs["BLOCK"] for config in kernel_side_table.get_kernel(index).configs)


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_torch_compile_leaves_the_search_alone():
    matmul = Matmul(budget=8, restore_value=["out"])

    @torch.compile(backend="eager")
    def model(x, size):
        out = x + 1
        matmul.kernel[(1,)](out, size)
        return out * 2

    for size in (64, 64, 128):
        assert model(torch.zeros(1), size).item() == 2 * (1 + matmul.tile["block_m"])
    assert len(matmul.times_ms) == 16


def test_the_budget_holds_when_dynamo_recognises_triton_kernels(monkeypatch):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)  # It is true on a GPU.
    kernel, launched = jit_kernel(budget=2)

    @torch.compile(backend="eager")
    def model(x):
        out = x + 1
        kernel[(1,)](out, 8)
        return out * 2

    model(torch.zeros(8))
    model(torch.zeros(8))
    assert launched[2:] == [min(launched[:2])] * 2
    assert len(kernel.cache) == 1


def test_wrap_triton_takes_an_interpreted_kernel():
    matmul, out = Matmul(budget=2, reset_to_zero=["out"]), torch.zeros(1)
    torch.library.wrap_triton(matmul.kernel)[(1,)](out, 64)
    assert (len(matmul.times_ms), out.item()) == (2, matmul.tile["block_m"])


def test_a_wrapped_kernel_is_tuned_once_outside_a_graph():
    kernel, launched = jit_kernel(budget=2)
    for _ in range(2):
        torch.library.wrap_triton(kernel)[(1,)](torch.zeros(8), 8)
    assert launched[2:] == [min(launched[:2])] * 2


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_a_graph_gets_the_budget_or_else_the_stored_winner(mode):
    assert blocks_in_graph(jit_kernel()[0], mode) == [16, 32, 64, 128]
    kernel, launched = jit_kernel(budget=3)
    assert len(blocks_in_graph(kernel, mode)) == 3
    kernel[(1,)](torch.zeros(8), 8)
    assert blocks_in_graph(jit_kernel(budget=3)[0], mode) == [launched[-1]]


def test_a_graph_gets_one_guess_for_a_kernel_whose_inputs_must_be_restored(caplog):
    assert len(blocks_in_graph(jit_kernel(budget=3, restore_value=["out"])[0])) == 1
    assert "only a guess" in caplog.text


@pytest.mark.parametrize(("mode", "size"), [("fake", 8), ("symbolic", 999)])
def test_a_graph_gets_no_configuration_that_could_be_forbidden(tmp_path, mode, size):
    errata = tmp_path / "errata.toml"
    errata.write_text(
        '[[erratum]]\narch = "*"\nkernel = "fill"\nreason = "wrong"\n'
        f"config = {{ BLOCK = 16 }}\nwhen_fields = {{ N = {size} }}"
    )
    kernel, _ = jit_kernel(cache=hc.ModelCache([tmp_path], errata=errata))
    assert blocks_in_graph(kernel, mode) == [32, 64, 128]
