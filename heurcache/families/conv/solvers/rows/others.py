"""The naive solvers, the FFT solver, and the solvers that are new in MIOpen 3.6."""

from heurcache.families.conv.solvers import workspaces
from heurcache.families.conv.solvers.needs import (
    COMMON_FILTERS,
    IMAGES_FIT_INT32,
    ONE_GROUP,
    UNDILATED,
    UNSTRIDED,
    Need,
    always,
    filter_of,
    whole_tiles,
)
from heurcache.families.conv.solvers.rows.solver import (
    ALL_DIRECTIONS,
    BWD,
    EITHER_LAYOUT,
    FLOATS,
    FP32_ONLY,
    FWD,
    WRW,
    Solver,
)
from heurcache.families.conv.solvers.shape import Conv

_NAIVE = Solver(
    is_sure=True, spatial_dims=(2, 3), dtypes=(*FLOATS, "fp8", "bf8"), layouts=EITHER_LAYOUT
)
NAIVE_SOLVERS = {
    "ConvDirectNaiveConvFwd": _NAIVE.variant(FWD, dtypes=()),
    "ConvDirectNaiveConvBwd": _NAIVE.variant(BWD),
    "ConvDirectNaiveConvWrw": _NAIVE.variant(WRW),
}


def _fills_fft_tiles(conv: Conv) -> bool:
    plane_counts = (
        conv.batch * conv.in_channels,
        conv.in_channels * conv.out_channels,
        conv.batch * conv.out_channels,
    )
    return all(count % 16 == 0 for count in plane_counts)


FFT_SOLVERS = {
    "fft": Solver(
        directions=FWD + BWD,
        needs=(
            ONE_GROUP,
            UNSTRIDED,
            UNDILATED,
            filter_of(5, 5)._replace(is_same_for_kind=lambda conv: conv.filter in COMMON_FILTERS),
            Need("padding 2", lambda conv: conv.padding == (2, 2)),
            Need(
                "a square image of 7, 14, 27 or 28",
                lambda conv: conv.image in ((7, 7), (14, 14), (27, 27), (28, 28)),
            ),
            Need("N and K of at most 512", lambda conv: max(conv.batch, conv.out_channels) <= 512),
            whole_tiles("N*C, C*K and N*K", _fills_fft_tiles),
            IMAGES_FIT_INT32,
        ),
        workspace=workspaces.fft_spectra,
        is_sure=True,
        dtypes=FP32_ONLY,
    ),
}

_DEPTHWISE = Solver(
    directions=FWD,
    needs=(
        Need(
            "as many groups as channels",
            lambda conv: conv.groups > 1 and conv.in_per_group == conv.out_per_group == 1,
        ),
    ),
    workspace=workspaces.unknown,
    dtypes=("fp16", "bf16"),
)

# We have read little of these solvers but their names and data types, so their rules are lenient.
NEW_SOLVERS = {
    "ConvHipConv": Solver(
        directions=ALL_DIRECTIONS,
        needs=(Need("TF32 for fp32", lambda conv: conv.dtype != "fp32" or conv.form.tf32, always),),
        workspace=workspaces.unknown,
        spatial_dims=(2, 3),
        layouts=EITHER_LAYOUT,
        known_on="gfx(950|125.)",
    ),
    "ConvDepthwiseFwd2D": _DEPTHWISE,
    "ConvDepthwiseFwd3D": _DEPTHWISE._replace(spatial_dims=(3,), archs="gfx9(42|50)"),
}
