"""Models of MIOpen's real solvers whose answer is known beforehand."""

import numpy as np

from heurcache.families.conv.convolution import ROW_FIELDS
from heurcache.model.build import assemble
from heurcache.model.metadata import KnownCandidate, Metadata, RecipeSpec
from heurcache.model.recipes.plain import CONV_SIDE
from heurcache.ranking.verification import save
from tests import toy


def write(folder, times_ms, arch="gfx942", solver=None, **fields):
    """Save a model that gives every problem these times, by name, and ranks in the order given."""
    names = list(times_ms)
    known = [KnownCandidate(name, {}) for name in names]
    metadata = Metadata(arch, solver, CONV_SIDE, RecipeSpec("one-hot-1", names), known, **fields)
    scores = -np.arange(len(names))[:, None]
    log_times = np.log(list(times_ms.values()))[:, None]
    ones = toy.input_encoder(np.full((len(ROW_FIELDS), 1), 10))
    return save(assemble(metadata, ones, toy.linear(scores, log_times)), folder)
