"""A stand-in for vLLM and its GPU, with the interface that the adapter uses and made-up times.

`tools/check/adapters.py` checks that this interface is the real one.
"""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from tools.bench.measure import plain_default

DEVICE = "NVIDIA H100 80GB HBM3"
# Configurations with these numbers of stages misbehave. The first three would be the fastest.
WRITES_NOTHING, MISSES_A_VALUE, GIVES_NAN, DOES_NOT_COMPILE = 5, 6, 7, 8


class Engine:
    def __init__(self):
        self.config = None
        self.call_count = 0
        self._buffer = torch.zeros(0)

    @contextmanager
    def override_config(self, config):
        self.config = config
        yield

    def fused_experts_impl(self, hidden_states, w1, w2, topk_weights, topk_ids, **_):
        """Scale each token by a weight of its first expert, into a buffer that is reused."""
        self.call_count += 1
        stages = self.config["num_stages"]
        if stages == DOES_NOT_COMPILE:
            raise RuntimeError("out of resource: shared memory")
        if stages != WRITES_NOTHING:
            rounding = 1 + self.config["BLOCK_SIZE_K"] / 50_000
            self._buffer = hidden_states * w1[topk_ids[:, :1] % len(w1), 0, 0] * rounding
        if stages == MISSES_A_VALUE:
            self._buffer[-1, self._buffer[-1].abs().argmax()] = 0
        if stages == GIVES_NAN:
            self._buffer[0, 0] = torch.nan
        return self._buffer.clone()

    def do_bench_cudagraph(self, function, **_):
        """Charge each call of the kernel 1 ms, divided by its stages."""
        count_before = self.call_count
        function()
        return (self.call_count - count_before) / self.config["num_stages"]


def install(monkeypatch):
    """Make `import vllm` find the stand-in, and PyTorch find a GPU."""
    engine = Engine()
    package = "vllm.model_executor.layers.fused_moe"
    platform = SimpleNamespace(device_type="cpu", fp8_dtype=lambda: torch.float8_e4m3fn)
    modules = {
        "vllm": SimpleNamespace(__version__="0.0.0"),
        "vllm.platforms": SimpleNamespace(current_platform=platform),
        package: SimpleNamespace(override_config=engine.override_config),
        f"{package}.fused_moe": SimpleNamespace(
            fused_experts_impl=engine.fused_experts_impl,
            get_default_config=lambda tokens, *_: plain_default(tokens),
            get_config_file_name=lambda experts, width, *_: (
                f"E={experts},N={width},device_name={DEVICE.replace(' ', '_')}.json"
            ),
        ),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: DEVICE)
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda **_: True)
    monkeypatch.setattr("torch.cuda.synchronize", lambda: None)
    monkeypatch.setattr("triton.testing.do_bench_cudagraph", engine.do_bench_cudagraph)
