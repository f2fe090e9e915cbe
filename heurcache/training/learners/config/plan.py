"""How large a network to train, and for how long."""

from typing import NamedTuple

# Below this many wins, the fine features of a convolution only help to memorise its layers.
_DETAIL_FROM = 2000
_DETAIL = 0.3


class Plan(NamedTuple):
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


def plan_for(wins: int, has_tiles: bool) -> Plan:
    if not has_tiles:  # Steps are cheap without the pair network.
        return Plan(min(max(wins // 5, 150), 3000), 256, _DETAIL, hidden_width=96, rank=16)
    detail = _DETAIL if wins >= _DETAIL_FROM else 0.0
    steps = min(max(wins // 3, 150), 3000)
    return Plan(steps, 64, detail, hidden_width=32, rank=8, weight_decay=1.0, config_dropout=0.1)
