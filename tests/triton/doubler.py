"""A kernel for Triton's interpreter, which runs on a CPU, and a clock of the tests' own."""

import math

import pytest

BLOCKS = (16, 64, 256, 1024)
FAILING = 2048
SIZES = (8, 12, 16, 40, 50, 64, 150, 200, 256, 700, 900, 1024)


class Doubler:
    """An autotuned kernel that is fastest with the smallest block that covers its input."""

    def __init__(self, decorate=lambda kernel: kernel, extra=(), autotune=None, **options):
        global torch, triton, tl
        torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton")
        tl = triton.language
        configs = [triton.Config({"BLOCK": block}) for block in (*BLOCKS, FAILING)]
        autotune = autotune or triton.autotune

        @decorate
        @autotune([*configs, *extra], key=["N"], do_bench=self.bench, **options)
        @triton.jit
        def double(x, y, N, BLOCK: tl.constexpr):
            places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(y + places, 2 * tl.load(x + places, places < N), places < N)

        self.kernel = double

    def bench(self, call, quantiles):
        call()
        self.timed.append(self.block)
        if self.block == FAILING:
            raise triton.OutOfResources(FAILING, 1024, "shared memory")
        time_ms = math.ceil(self.size / self.block) * (1 + self.block**0.5)
        return [time_ms, 0.9 * time_ms, 1.1 * time_ms]

    def grid(self, arguments):
        self.block = arguments["BLOCK"]
        return (triton.cdiv(self.size, self.block),)

    def __call__(self, size, dtype="float32", out=None):
        """Run it, check the result, and return the blocks that were timed."""
        self.size, self.timed = size, []
        x = torch.arange(size).to(getattr(torch, dtype))
        y = torch.zeros(size, dtype=getattr(torch, out or dtype))
        self.kernel[self.grid](x, y, N=size)
        assert torch.equal(y, (2 * x).to(y.dtype))
        return self.timed
