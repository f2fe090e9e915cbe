"""The configurations that a measurement may try, and the model's ranking of them."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import product

from heurcache.cache.model_cache import ModelCache
from heurcache.cache.view import CacheView
from heurcache.devices.gpus import Gpu
from heurcache.devices.names import arch_of
from heurcache.errors import InvalidInput
from heurcache.export.measure.layer import MoeLayer
from heurcache.export.measure.timer import Config
from heurcache.export.similar import known_gpu
from heurcache.export.tuned_rows import why_forbidden
from heurcache.families.serving import FUSED_MOE, SERVING
from heurcache.families.serving.launch import with_defaults, with_split_k
from heurcache.families.serving.layer import VLLM, Layer
from heurcache.ranking.ranking import Ranking, exclusions_of

# This is the grid that both engines' own tuners search on NVIDIA's GPUs.
NVIDIA_GRID = {
    "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (64, 128, 256),
    "GROUP_SIZE_M": (1, 16, 32, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}
# Their grids for AMD's GPUs are far larger, and this is the part where most tuned rows lie.
_AMD_GRID = {
    "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_N": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_K": (32, 64, 128, 256),
    "GROUP_SIZE_M": (1, 4, 8, 16, 32),
    "num_warps": (2, 4, 8),
    "num_stages": (2,),
    "waves_per_eu": (0, 2),
}


class Candidates:
    """The grid, and every configuration that the model holds, less those that are ruled out.

    They are the same for all token counts, but errata may forbid more at some of those.
    """

    def __init__(self, layer: MoeLayer, gpu: Gpu, cache: ModelCache) -> None:
        self._layer = layer
        self._is_amd = gpu.is_amd
        self._cache = cache
        self._arch = str(arch_of(gpu))
        # The file's name may spell a GPU that only --arch describes.
        self._device = gpu.name if gpu == known_gpu(gpu.name) else self._arch
        self._rankings: dict[int, Ranking] = {}

        network = CacheView(cache, self._arch).ranker(FUSED_MOE).network
        if network.family is not SERVING:
            raise InvalidInput(f"{network.path} was not learnt from vLLM's or SGLang's files")
        known = [config for config in network.catalog.names if not isinstance(config, str)]
        distinct = {self.key(config): config for config in (*self._grid(), *known)}
        self.configs: list[Config] = list(distinct.values())
        launch_rules = exclusions_of(self._rank(1))._replace(errata=())
        unlaunchable = launch_rules.among(self.configs)
        self.configs = [c for index, c in enumerate(self.configs) if index not in unlaunchable]
        if not self.configs:
            raise InvalidInput(f"nothing is left to measure: a tile {unlaunchable[0]}")

    def key(self, config: Config) -> Hashable:
        """Return a key that is equal for two rows if they launch the same kernel."""
        complete = with_defaults(config, self._is_amd)
        complete.setdefault("SPLIT_K", 1)
        return frozenset(complete.items())

    def as_row(self, config: Config) -> Config:
        """Return a candidate as the engine's file must hold it."""
        name = self._layer.name
        return with_split_k(config, is_vllm=name.engine == VLLM, dtype=name.dtype)

    def ranking(self, tokens: int) -> Ranking:
        """Return the model's ranking of `configs`."""
        if tokens not in self._rankings:
            self._rankings[tokens] = self._rank(tokens)
        return self._rankings[tokens]

    def is_forbidden(self, tokens: int, row: Config) -> bool:
        """Say whether an erratum forbids a row, which need not be one of `configs`."""
        errata = exclusions_of(self.ranking(tokens)).errata
        return why_forbidden(row, self._layer.name, self._problem(tokens), errata) is not None

    def _rank(self, tokens: int) -> Ranking:
        return self._cache.rank(self._arch, self._problem(tokens), FUSED_MOE, self.configs)

    def _problem(self, tokens: int) -> Layer:
        layer = self._layer
        problem = layer.name._replace(device=self._device).layer(tokens)
        # Under expert parallelism, only a share of each token's experts is on this GPU.
        local_top_k = max(1, round(layer.top_k * layer.experts / layer.total_experts))
        return {**problem, "k": layer.hidden, "top_k": local_top_k}

    def _grid(self) -> Iterator[Config]:
        grid: dict[str, Sequence[int]] = dict(_AMD_GRID if self._is_amd else NVIDIA_GRID)
        # Some layers allow only a depth below the grid's, such as those with blocks of 32.
        if block_shape := self._layer.block_shape:
            grid["BLOCK_SIZE_K"] = sorted({*grid["BLOCK_SIZE_K"], block_shape[1]})
        for values in product(*grid.values()):
            yield dict(zip(grid, values, strict=True))
