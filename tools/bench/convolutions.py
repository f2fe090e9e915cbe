"""An endless supply of realistic convolutions that a process has not ranked yet."""

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import heurcache as hc
from heurcache.formats.miopen.databases import read_database


class Workload:
    """Layers of convolutions, each time at a batch size that no earlier call has used."""

    def __init__(self, layers: Sequence[hc.ConvProblem]) -> None:
        order = np.random.default_rng(0).permutation(len(layers))
        self._layers = itertools.cycle([layers[index] for index in order])
        self._uses: Counter[tuple[Any, ...]] = Counter()

    def arguments(self, count: int) -> list[tuple[Any, ...]]:
        """Return what `build` needs to construct the next problems."""
        return [
            (
                (self._next_batch(layer), *layer.input_shape[1:]),
                *(layer.weight_shape, layer.stride, layer.padding, layer.dilation, layer.groups),
                *(layer.dtype, layer.layout, layer.direction),
            )
            for layer in itertools.islice(self._layers, count)
        ]

    def problems(self, count: int) -> list[hc.ConvProblem]:
        return build(self.arguments(count))

    def _next_batch(self, layer: hc.ConvProblem) -> int:
        key = layer.input_shape[1:], layer.weight_shape, layer.dtype, layer.layout, layer.direction
        self._uses[key] += 1
        return self._uses[key]


def read_layers(data: Path) -> list[hc.ConvProblem]:
    """Return the problems of AMD's database for the MI300X."""
    records = read_database(data / "system-db" / "gfx942130.HIP.fdb.txt.bz2")[0].records
    return [record.problem for record in records if isinstance(record.problem, hc.ConvProblem)]


def build(arguments: Sequence[tuple[Any, ...]]) -> list[hc.ConvProblem]:
    return [
        hc.ConvProblem(
            input_shape,
            weight_shape,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            dtype=dtype,
            layout=layout,
            direction=way,
        )
        for input_shape, weight_shape, stride, padding, dilation, groups, dtype, layout, way in (
            arguments
        )
    ]
