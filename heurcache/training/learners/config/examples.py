"""Tuned winners as the arrays that a network learns from."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heurcache.families.conv.convolution import ROW_FIELDS, conv_rows, kind_of
from heurcache.model.catalog import Catalog
from heurcache.model.graph import Floats
from heurcache.model.recipes.instance import PARAMS, InstanceConfig, instance_side
from heurcache.training.learners.config import geometry
from heurcache.training.learners.config.features import ConfigFeatures
from heurcache.training.learners.config.rules import Win, known_configurations
from heurcache.training.learners.conv_features import ConvFeatures

# Only the scale of the wave features rests on it, where nothing tells the device's own count.
_TYPICAL_COMPUTE_UNITS = 128
_LEAST_SPREAD = 0.25


class Examples:
    """One row a win, in every group at once. `offers[offer[i]]` marks what competed for win i."""

    def __init__(self, wins: Sequence[Win]) -> None:
        groups = sorted({win.group for win in wins})
        self.known = {group: known_configurations(group, wins) for group in groups}
        self.names = sorted({str(one.name) for known in self.known.values() for one in known})
        self.devices = sorted({(arch, is_guess) for arch, _, is_guess in groups})
        self._describe_configurations()
        offered = {(group, one.name) for group in groups for one in self.known[group]}
        self.wins = [win for win in wins if (win.group, win.name) in offered]
        self._describe_problems()
        self._find_offers()

    def compute_units(self, arch: str) -> int:
        """Return the count of the device of this arch that has most wins."""
        counts = Counter(
            _compute_units(win) for win in self.wins if win.group[::2] == (arch, False)
        )
        return counts.most_common(1)[0][0]

    def _describe_configurations(self) -> None:
        recipe = InstanceConfig(instance_side(self.names, {}))
        rows = np.array([recipe.row(name) for name in self.names], np.float32)
        self.config_features = ConfigFeatures.fit(rows)
        self.configs = self.config_features(rows)
        self.has_tiles = bool(rows[:, PARAMS.index("tile_m")].any())
        self.tiles = geometry.runner(geometry.tile_sizes, len(PARAMS))(rows)

    def _describe_problems(self) -> None:
        rows = conv_rows([win.problem for win in self.wins])
        units = np.array([_compute_units(win) for win in self.wins])
        self.sizes: Floats = np.empty((len(rows), geometry.SIZES_WIDTH), np.float32)
        for count in np.unique(units):
            build = partial(geometry.gemm_sizes, compute_units=int(count))
            self.sizes[units == count] = geometry.runner(build, len(ROW_FIELDS))(
                rows[units == count]
            )
        widths = len(ROW_FIELDS), geometry.SIZES_WIDTH
        outline = geometry.runner(geometry.outline, *widths)(rows, self.sizes)
        self.mean = outline.mean(axis=0)
        self.spread = np.maximum(outline.std(axis=0), _LEAST_SPREAD)
        self.outline: Floats = (outline - self.mean) / self.spread
        self.conv_features = ConvFeatures.fit(rows)
        self.detail = self.conv_features(rows)
        self.device = np.array([self.devices.index(win.group[::2]) for win in self.wins])

    def _find_offers(self) -> None:
        place = {name: index for index, name in enumerate(self.names)}
        catalogs = {group: Catalog(known) for group, known in self.known.items()}
        found: dict[object, int] = {}
        offers: list[NDArray[np.bool_]] = []
        for win in self.wins:
            if (win.group, kind_of(win.problem)) not in found:
                found[win.group, kind_of(win.problem)] = len(offers)
                catalog = catalogs[win.group]
                shown = catalog.offered(win.problem.facts())
                offers.append(np.zeros(len(self.names), bool))
                offers[-1][[place[str(catalog.names[i])] for i in shown]] = True
        self.offers = np.array(offers)
        self.offer = np.array([found[win.group, kind_of(win.problem)] for win in self.wins])
        self.winner = np.array([place[win.name] for win in self.wins])


def _compute_units(win: Win) -> int:
    return win.device.compute_units or _TYPICAL_COMPUTE_UNITS


# Below this many wins, the fine features of a convolution only help to memorise its layers.
_DETAIL_FROM = 2000
_DETAIL = 0.3


class ConfigSettings(NamedTuple):
    """`detail` scales the shared features of convolutions; at 0 only the GEMM's outline is seen."""

    steps: int
    batch: int
    detail: float
    hidden_width: int
    rank: int
    pair_width: int = 32
    learning_rate: float = 0.01
    weight_decay: float = 0.5
    detail_dropout: float = 0.2
    config_dropout: float = 0.0


def settings_for(wins: int, has_tiles: bool) -> ConfigSettings:
    if not has_tiles:  # Steps are cheap without the pair network.
        return ConfigSettings(
            min(max(wins // 5, 150), 3000), 256, _DETAIL, hidden_width=96, rank=16
        )
    detail = _DETAIL if wins >= _DETAIL_FROM else 0.0
    steps = min(max(wins // 3, 150), 3000)
    return ConfigSettings(
        steps, 64, detail, hidden_width=32, rank=8, weight_decay=1.0, config_dropout=0.1
    )
