"""What a new convolution model keeps of the model that it starts from.

The starting model is asked about common layers throughout its domain, and its answers are added to
the training data. So the new model can keep that domain, though its own records cover less.
"""

import random
from contextlib import suppress
from typing import Any

from heurcache.errors import InvalidProblem
from heurcache.families.conditions import Conditions
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.metadata import Metadata
from heurcache.training.learners.base import TrainingJob

# The rehearsed problems are drawn from these values. A value that is repeated is drawn more often.
_CHANNELS = (3, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 768, 1024, 2048)
_SIZES = (7, 8, 13, 14, 17, 19, 28, 32, 35, 38, 56, 64, 75, 100, 112, 128, 224, 256)
_BATCHES = (1, 2, 3, 4, 8, 16, 24, 32, 64, 100, 128, 256)
_FILTER_SIZES = (1, 1, 1, 3, 3, 3, 5, 7)
_STRIDES = (1, 1, 1, 2)
_DEPTHWISE_SHARE = 0.1


def rehearsed_problems(start: Metadata, count: int) -> list[ConvProblem]:
    """Draw about `count` common layers from the starting model's domain, the same in every run."""
    rng = random.Random(0)
    problems = []
    for _ in range(count):
        # Some regions have a form that only MIOpen's keys can express, such as mixed types.
        with suppress(InvalidProblem):
            problems.append(_common_problem(rng, rng.choice(start.domain or [{}])))
    return problems


def kept_domain(job: TrainingJob) -> list[Conditions]:
    """Return the regions that a new model inherits. Another arch's say nothing about this one."""
    if job.start is None or job.start.model.arch != job.arch.name:
        return []
    return list(job.start.network.metadata.domain)


def _common_problem(rng: random.Random, region: Conditions) -> ConvProblem:
    """Draw a convolution of common sizes, with a type, layout and direction that `region` has."""

    def draw_allowed(fact: str, default: Any) -> Any:
        allowed = region.get(fact, default)
        return rng.choice(allowed) if isinstance(allowed, list) else allowed

    spatial_dim = 3 if draw_allowed("spatial_dim", 2) == 3 else 2
    in_channels, out_channels = rng.choices(_CHANNELS, k=2)
    groups = 1
    if rng.random() < _DEPTHWISE_SHARE:
        groups = out_channels = in_channels
    filter_size = rng.choice(_FILTER_SIZES)
    batch = rng.choice(_BATCHES)
    image_size = rng.choice(_SIZES)
    return ConvProblem(
        (batch, in_channels, *[image_size] * spatial_dim),
        (out_channels, in_channels // groups, *[filter_size] * spatial_dim),
        stride=rng.choice(_STRIDES),
        padding=filter_size // 2,
        groups=groups,
        dtype=draw_allowed("dtype", "fp32"),
        layout=draw_allowed("layout", None),
        direction=draw_allowed("direction", "forward"),
    )
