"""The solvers that call a GEMM library, unfolding the input first unless the filter is 1x1."""

from heurcache.families.conv.form import BACKWARD_WEIGHTS
from heurcache.families.conv.solvers import workspaces
from heurcache.families.conv.solvers.needs import (
    IMAGES_FIT_INT32,
    POINTWISE,
    UNSTRIDED,
    Need,
    always,
    stride_of,
)
from heurcache.families.conv.solvers.rows.solver import BWD, FWD, WRW, Solver
from heurcache.families.conv.solvers.shape import Conv

# MIOpen's own cap on a GEMM solver's workspace.
_MAX_WORKSPACE_BYTES = 7_287_183_769


def _is_left_by_stride_2_solver(conv: Conv) -> bool:
    is_its_shape = conv.is_pointwise and conv.form.spatial_dim == 2 and conv.stride == (2, 2)
    return not is_its_shape or workspaces.subsampled_input_and_output(conv) > _MAX_WORKSPACE_BYTES


def _is_within_workspace_cap(conv: Conv) -> bool:
    cap_is_doubled = conv.dtype == "fp32" and conv.direction != BACKWARD_WEIGHTS
    cap = 2 * _MAX_WORKSPACE_BYTES if cap_is_doubled else _MAX_WORKSPACE_BYTES
    return workspaces.column_matrix(conv) <= cap


# Only some versions have this need, so it is in no row. `versions.build_needs` adds it.
GEMM_WORKSPACE_CAP = Need(
    f"a workspace of at most {_MAX_WORKSPACE_BYTES:,} bytes before MIOpen 3.5",
    _is_within_workspace_cap,
)

_LEFT_BY_1X1_SOLVERS = Need(
    "a problem that the 1x1 GEMM solvers leave",
    lambda conv: conv.is_strided or not conv.is_pointwise or conv.dtype == "int8",
    always,
)
_LEFT_BY_STRIDE_2_SOLVER = Need(
    "a problem that the 1x1 stride-2 GEMM solver leaves",
    _is_left_by_stride_2_solver,
    is_same_for_kind=lambda conv: not (conv.is_pointwise and conv.is_strided),
)

_GEMM = Solver(needs=(IMAGES_FIT_INT32,), is_sure=True, spatial_dims=(2, 3), dtypes=())
_SUBSAMPLING = _GEMM._replace(spatial_dims=(2,), workspace=workspaces.subsampled_input_and_output)
_UNFOLDING = _GEMM._replace(workspace=workspaces.im2col)

GEMM_SOLVERS = {
    "GemmFwd1x1_0_1": _GEMM.variant(FWD, POINTWISE, UNSTRIDED),
    "GemmBwd1x1_stride1": _GEMM.variant(BWD, POINTWISE, UNSTRIDED),
    "GemmWrw1x1_stride1": _GEMM.variant(WRW, POINTWISE, UNSTRIDED),
    "GemmFwd1x1_0_2": _SUBSAMPLING.variant(FWD, POINTWISE, stride_of(2)),
    "GemmBwd1x1_stride2": _SUBSAMPLING.variant(BWD, POINTWISE, stride_of(2)),
    "GemmFwdRest": _UNFOLDING.variant(FWD, _LEFT_BY_1X1_SOLVERS, _LEFT_BY_STRIDE_2_SOLVER),
    "GemmBwdRest": _UNFOLDING.variant(BWD, _LEFT_BY_1X1_SOLVERS, _LEFT_BY_STRIDE_2_SOLVER),
    "GemmWrwUniversal": _UNFOLDING.variant(WRW, _LEFT_BY_1X1_SOLVERS),
}
