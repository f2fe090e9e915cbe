"""Kernels for the tests, with made-up timers. Importing this skips a test if Triton is missing."""

import math

import pytest

import heurcache.triton
from tools import simulate_table

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = triton.language

HANG_S = 60
BLOCKS = (16, 64, 256, 1024)
FAILING_BLOCK = 2048
SIZES = (8, 12, 16, 40, 50, 64, 150, 200, 256, 700, 900, 1024)
TILES = simulate_table.configs(200)


def block_configs(*blocks):
    return [triton.Config({"BLOCK": block}) for block in blocks]


class Doubler:
    """An interpreted kernel that is fastest with the smallest block that covers its input."""

    def __init__(self, decorate=lambda kernel: kernel, extra=(), autotune=None, **options):
        configs = [*block_configs(*BLOCKS, FAILING_BLOCK), *extra]
        autotune = autotune or triton.autotune

        @decorate
        @autotune(configs, key=["N"], do_bench=self.bench, **options)
        @triton.jit
        def double(x, y, N, BLOCK: tl.constexpr):
            offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(y + offsets, 2 * tl.load(x + offsets, offsets < N), offsets < N)

        self.kernel = double

    def bench(self, call, quantiles):
        call()
        self.timed.append(self.block)
        if self.block == FAILING_BLOCK:
            raise triton.OutOfResources(FAILING_BLOCK, 1024, "shared memory")
        time_ms = math.ceil(self.size / self.block) * (1 + self.block**0.5)
        return [time_ms, 0.9 * time_ms, 1.1 * time_ms]

    def grid(self, arguments):
        self.block = arguments["BLOCK"]
        return (triton.cdiv(self.size, self.block),)

    def __call__(self, size, dtype="float32", out=None):
        """Launch the kernel, check its result, and return the blocks that were timed."""
        self.size, self.timed = size, []
        x = torch.arange(size).to(getattr(torch, dtype))
        y = torch.zeros(size, dtype=getattr(torch, out or dtype))
        self.kernel[self.grid](x, y, N=size)
        assert torch.equal(y, (2 * x).to(y.dtype))
        return self.timed


def tile_time_ms(size, tile):
    problem = {"m": size, "n": size, "k": size, "dtype": "float32"}
    config = [tile[name] for name in simulate_table.CONFIG]
    return float(simulate_table.times_ms(problem, [config])[0])


class Matmul:
    """An interpreted kernel with 200 tiles, which is timed as a simulated matmul of size N."""

    def __init__(self, before_timing=lambda: None, **options):
        configs = [self._config(tile) for tile in TILES]

        @heurcache.triton.autotune(configs, ["N"], do_bench=self.bench, **options)
        @triton.jit
        def tiled(out, N, block_m: tl.constexpr, block_n: tl.constexpr, block_k: tl.constexpr):
            tl.store(out, tl.load(out) + block_m)

        self.kernel = tiled
        self.before_timing = before_timing
        self.times_ms = []

    def _config(self, tile):
        def note_launch(arguments):
            self.size, self.tile = arguments["N"], tile

        sizes = {name: tile[name] for name in ("block_m", "block_n", "block_k")}
        return triton.Config(sizes, tile["num_warps"], tile["num_stages"], pre_hook=note_launch)

    def bench(self, call, quantiles):
        self.before_timing()
        call()
        self.times_ms.append(self.launched_time_ms)
        if self.launched_time_ms == math.inf:
            raise triton.OutOfResources(2, 1, "shared memory")
        return self.launched_time_ms

    @property
    def launched_time_ms(self):
        return tile_time_ms(self.size, self.tile)

    def __call__(self, size):
        """Launch the kernel, and return the launch's share of the best tile's speed."""
        self.kernel[(1,)](torch.zeros(1), size)
        return min(tile_time_ms(size, tile) for tile in TILES) / self.launched_time_ms


def stub(key, other):
    """The Python function inside every `StubFunction`."""


class StubFunction:
    """Stands for a compiled kernel, and only notes its launches."""

    def __init__(self, source):
        self.fn = stub
        self.arg_names = ["key", "other"]
        self.cache_key = source
        self.launches = []

    def run(self, *_, **keywords):
        self.launches.append(keywords)


class Stub:
    """A tuned `StubFunction`, whose time in milliseconds is by default its block size."""

    def __init__(self, blocks=(4, 2, 1, 3), *, timer=float, source="v1", wrap=None, **options):
        self.function, self.timer = StubFunction(source), timer
        decorate = heurcache.triton.autotune(
            block_configs(*blocks), ["key"], do_bench=self.bench, **options
        )
        self.kernel = decorate(wrap(self.function) if wrap else self.function)

    @property
    def block(self):
        return self.function.launches[-1]["BLOCK"]

    def bench(self, call, quantiles):
        call()
        self.timed.append(self.block)
        return [self.timer(self.block)] * len(quantiles)

    def __call__(self, key=8, other=0):
        """Launch the kernel, and return the blocks that were timed, in ascending order."""
        self.timed = []
        self.kernel[(1,)](key, other)
        return sorted(self.timed)
