"""The layer that is measured, which takes a few more sizes than a file's name has."""

import math
from typing import NamedTuple

from heurcache.errors import InvalidInput
from heurcache.families.serving.launch import int4_depth
from heurcache.families.serving.layer import SGLANG
from heurcache.formats.serving.files import FileName

INT4 = "int4_w4a16"
INT4_WEIGHTS_PER_BYTE = 2


class MoeLayer(NamedTuple):
    """One GPU's part of a mixture-of-experts layer."""

    name: FileName
    hidden: int
    top_k: int
    # The experts on all GPUs together. Under expert parallelism, this GPU has only some of them.
    total_experts: int

    @property
    def experts(self) -> int:
        """The number of experts on this GPU."""
        return self.name.experts or 0

    @property
    def width(self) -> int:
        """The width of an expert on this GPU. SGLang's names count int4 weights in bytes."""
        is_in_bytes = self.name.engine == SGLANG and self.name.dtype == INT4
        return self.name.n * INT4_WEIGHTS_PER_BYTE if is_in_bytes else self.name.n

    @property
    def block_shape(self) -> list[int] | None:
        """The rows and columns of weights that share a scale, as both engines take them.

        A name does not tell the size of an int4 group, so this is the largest usual one that fits.
        """
        if self.name.dtype == INT4:
            return [0, int4_depth(math.gcd(self.width, self.hidden))]
        return [self.name.block_n, self.name.block_k] if self.name.has_block else None


def layer_for(
    name: FileName, hidden: int | None, top_k: int | None, total_experts: int | None
) -> MoeLayer:
    """Complete a layer with typical sizes. Raises `InvalidInput` if it cannot be measured."""
    if name.experts is None:
        raise InvalidInput("--measure times only MoE layers, not dense GEMMs")
    if name.down:
        raise InvalidInput("--measure times both GEMMs of a layer together, so not a _down file")
    if name.dtype == "fp8_w8a16":
        raise InvalidInput(f"--measure cannot run the engine's kernel for {name.dtype}")
    total_experts = total_experts or name.experts
    typical = name._replace(device="H100").layer(1)  # These sizes do not depend on the GPU.
    layer = MoeLayer(name, hidden or typical["k"], top_k or typical["top_k"], total_experts)
    if total_experts < name.experts:
        raise InvalidInput(f"one GPU cannot have {name.experts} of {total_experts} experts")
    # The other experts may be on other GPUs, as when each of 8 GPUs holds one of Mixtral's.
    return layer._replace(total_experts=max(total_experts, layer.top_k))
