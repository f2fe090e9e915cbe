"""A model of four real solvers that gives every problem the same scores."""

import numpy as np

from heurcache import ConvProblem
from heurcache.devices.names import Arch
from heurcache.families.base import Record
from heurcache.families.conv import CONV
from heurcache.families.conv.convolution import ROW_FIELDS
from heurcache.formats.base import Dataset
from heurcache.model.build import assemble
from heurcache.model.metadata import KnownCandidate, LossCurve, Metadata, RecipeSpec, Rules
from heurcache.model.recipes.plain import CONV_SIDE
from heurcache.ranking.verification import with_checks
from heurcache.training.measured_winners import with_winners
from tests import toy

NAIVE, GEMM, WINO = "ConvDirectNaiveConvFwd", "GemmFwdRest", "ConvBinWinogradRxSf3x2"
GTC, FURY = "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC", "ConvWinoFuryRxS<2-3>"
CK = "ConvHipImplicitGemmGroupFwdXdlops"
SCORES = {NAIVE: 9, WINO: 6, GTC: 4, GEMM: 1}
TIMES_MS = {NAIVE: 0.5, WINO: 2, GTC: 1, GEMM: 4}
# The naive solver is known to win on problems up to this size.
TINY_FLOPS = 10**6


def conv(batch=8, size=56, groups=1, **options):
    options = {"dtype": "fp16", "padding": 1} | options
    return ConvProblem((batch, 64, size, size), (64, 64 // groups, 3, 3), groups=groups, **options)


def package(overruled=()):
    """Return a model that gives every problem `SCORES` and `TIMES_MS`."""
    nodes = [("Gemm", ["row", "zeros", "bias"], "encoding")]
    weights = {"zeros": np.zeros((len(ROW_FIELDS), 1)), "bias": [1]}
    metadata = Metadata(
        *(
            "gfx942",
            None,
            CONV_SIDE,
            RecipeSpec("one-hot-1", list(SCORES)),
            list(map(KnownCandidate, SCORES)),
        ),
        domain=[{"batch": {"max": 64}}, {"batch": {"max": 128}}],
        trained_compute_units=[304, 228],
        format=2,
        rules=Rules(overruled, [{"flops": {"max": TINY_FLOPS}}]),
        doubt=LossCurve([0.0, 4.0], [0.08, 0.0], lent_regions=1, lent_loss=0.02),
    )
    heads = [[score] for score in SCORES.values()], np.log([[time] for time in TIMES_MS.values()])
    encoder = toy.graph(nodes, {"row": len(ROW_FIELDS)}, ["encoding"], weights)
    return with_checks(assemble(metadata, encoder, toy.linear(*heads)), [conv()])


def won_by(name, problem):
    return Record(problem, (NAIVE, name) if name != NAIVE else (GEMM, name), (2.0, 1.0))


def with_measurements():
    first = [won_by(GEMM, conv(2)), won_by(WINO, conv(3)), won_by(NAIVE, conv(4))]
    first += [won_by(GEMM, conv(5, size)) for size in range(3, 103)]
    second = [won_by(GTC, conv(2)), won_by(GTC, conv(6))]
    parts = ((first, 304), (second, 228))
    return with_winners(
        package(), [Dataset(CONV, ("db",), None, r, Arch("gfx942", n)) for r, n in parts]
    )
