"""The hyperparameters of a configuration model. A manifest can override each one by its name."""

from typing import NamedTuple

# With fewer wins than this, a convolution's detailed features only help to memorise its layers.
_MIN_WINS_FOR_DETAIL = 2000


class ConfigSettings(NamedTuple):
    """The size of the network and the length of its training."""

    steps: int
    batch: int
    # The width of the hidden layers that encode a problem.
    width: int
    # The length of the problem's and the configuration's encodings, whose dot product is a score.
    rank: int
    # The width of the small network that sees how a tile fits a problem. With 0, there is none.
    pair_width: int
    # The factor on a convolution's detailed features. With 0, only its GEMM's outline is seen.
    detail: float
    weight_decay: float
    dropout: float = 0.2
    learning_rate: float = 0.01


def settings_for(wins: int, *, has_tiles: bool) -> ConfigSettings:
    """Return the default settings for this many wins. `has_tiles` is whether names give tiles."""
    if wins < _MIN_WINS_FOR_DETAIL:
        return ConfigSettings(
            steps=max(wins // 3, 150),
            batch=64,
            width=32,
            rank=8,
            pair_width=32 if has_tiles else 0,
            detail=0.0 if has_tiles else 0.3,
            weight_decay=1.0,
        )
    return ConfigSettings(
        steps=min(500 + wins // 32, 3000),
        batch=256,
        width=128,
        rank=24,
        pair_width=16 if has_tiles else 0,
        detail=0.4,
        weight_decay=0.5,
    )
