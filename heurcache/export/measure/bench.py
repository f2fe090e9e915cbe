"""The `Timer` that runs on the GPU. It checks a configuration's output, and then times it."""

import math
from collections.abc import Mapping
from importlib import import_module
from typing import NamedTuple, Protocol

import torch
import triton
import triton.testing

from heurcache.errors import InvalidInput
from heurcache.export.engines import TITLES
from heurcache.export.measure.layer import MoeLayer
from heurcache.export.measure.tensors import Batch, RandomTensors
from heurcache.export.measure.timer import Config, Timing

# No value of a token's output may differ from the default's by more than this share of that
# token's largest value. Tiles add in different orders, and 8-bit activations magnify the rounding.
MAX_RELATIVE_ERROR = 0.05

# A small batch reaches few experts, whose weights would stay in the L2 cache if it were simply
# repeated. It is therefore timed with enough routings to reach each expert this often on average.
_VISITS_PER_EXPERT = 2
_MAX_ROUTINGS = 16
# A CUDA graph is filled with this much work, and its median time over several replays is taken.
_GRAPH_MS = 10


class Adapter(Protocol):
    """An engine's part in running one layer."""

    version: str

    def file_name(self) -> str:
        """Return the name of the file that the engine looks for on this machine."""

    def default_config(self, tokens: int) -> Config:
        """Return the configuration that the engine uses if it has no tuned file."""

    def load(self) -> RandomTensors:
        """Put the weights on the GPU, and return the source of batches for them."""

    def run(self, batch: Batch, config: Config) -> torch.Tensor:
        """Return the layer's output, computed with this configuration."""


class _Inputs(NamedTuple):
    """The batches of one token count, and the default's output for the first of them."""

    tokens: int
    batches: list[Batch]
    expected: torch.Tensor


class Bench:
    """Times one layer in this process. Raises `InvalidInput` if this machine cannot run it."""

    def __init__(self, layer: MoeLayer) -> None:
        self._layer = layer
        self._adapter = _open_adapter(layer)
        self._tensors = self._adapter.load()
        self._inputs: _Inputs | None = None

    def versions(self) -> Mapping[str, str]:
        return {
            "gpu": torch.cuda.get_device_name(),
            self._layer.name.engine: self._adapter.version,
            "triton": triton.__version__,
            "torch": str(torch.__version__),
        }

    def default_config(self, tokens: int) -> Config:
        return self._adapter.default_config(tokens)

    def time(self, tokens: int, config: Config) -> Timing:
        """Check and time a configuration. If this raises, the GPU may be unusable from now on."""
        try:
            inputs = self._inputs_for(tokens)
            error = self._relative_error(inputs, config)
        except Exception as failure:
            # Most failures are a compiler's, and do no harm. After any other, this raises again.
            torch.cuda.synchronize()
            is_full = isinstance(failure, torch.cuda.OutOfMemoryError)
            return Timing(failure=f"{type(failure).__name__}: {failure}", is_temporary=is_full)
        if not error <= MAX_RELATIVE_ERROR:
            how = f"by {error:.0%}" if math.isfinite(error) else "beyond measure"
            return Timing(failure=f"its output differs from the default's {how}", is_wrong=True)

        def run_all() -> None:
            for batch in inputs.batches:
                self._adapter.run(batch, config)

        total_ms = triton.testing.do_bench_cudagraph(run_all, rep=_GRAPH_MS, return_mode="median")
        return Timing(float(total_ms) / len(inputs.batches))

    def _inputs_for(self, tokens: int) -> _Inputs:
        """Return a token count's inputs. Only the latest are kept, since they may be large."""
        if self._inputs is None or self._inputs.tokens != tokens:
            self._inputs = None
            layer = self._layer
            needed = math.ceil(_VISITS_PER_EXPERT * layer.total_experts / (tokens * layer.top_k))
            batches = self._tensors.batches(tokens, min(needed, _MAX_ROUTINGS))
            expected = self._adapter.run(batches[0], self.default_config(tokens)).float()
            if not (expected.isfinite().all() and expected.any()):
                raise ArithmeticError("the default's output is all zeros, or is not finite")
            self._inputs = _Inputs(tokens, batches, expected)
        return self._inputs

    def _relative_error(self, inputs: _Inputs, config: Config) -> float:
        """Return the largest error of any token, as a share of that token's largest value."""
        batch = inputs.batches[0]
        # The engine's buffers are reused without being cleared, so they may still hold the right
        # answer. Other tokens are run first, or a kernel that wrote nothing could pass.
        other_tokens = batch._replace(hidden_states=-batch.hidden_states)
        self._adapter.run(other_tokens, self.default_config(inputs.tokens))

        output = self._adapter.run(batch, config).float()
        errors = (output - inputs.expected).abs().amax(dim=-1)
        # A token whose experts are all on other GPUs has an output of zeros.
        largest = inputs.expected.abs().amax(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
        return float((errors / largest).max())


def _open_adapter(layer: MoeLayer) -> Adapter:
    """Import the engine, and check that the file being written is the one it reads here."""
    name, title = layer.name, TITLES[layer.name.engine]
    try:
        module = import_module(f"{__package__}.adapter_{name.engine}")
    except ImportError as error:
        raise InvalidInput(
            f"{title}'s MoE kernel cannot be imported ({error}). Its installation may be "
            "incomplete, or its version may be too old or too new for this heurcache."
        ) from error
    if not torch.cuda.is_available():
        raise InvalidInput("PyTorch finds no GPU. Without --measure, none is needed.")
    adapter: Adapter = module.Adapter(layer)
    if (wanted := adapter.file_name()) != str(name):
        raise InvalidInput(
            f"on this machine's {torch.cuda.get_device_name()}, {title} looks for {wanted}, not "
            f"for {name}. Correct --device, or choose another GPU with CUDA_VISIBLE_DEVICES."
        )
    return adapter
