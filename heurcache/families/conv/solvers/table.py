"""`SOLVERS`: a table with one row for each of MIOpen's convolution solvers.

The rows are written in `rows/`. They hold for MIOpen 3.4 and later, and `versions.py` says which
versions have which solvers. A problem that breaks a rule cannot run. One that keeps every rule may
still be refused, because MIOpen tests more than we do.
"""

from heurcache.families.conv.form import CHANNELS_LAST
from heurcache.families.conv.solvers import workspaces
from heurcache.families.conv.solvers.rows.direct import ASSEMBLY_SOLVERS, FUSION_ID, OPENCL_SOLVERS
from heurcache.families.conv.solvers.rows.gemm import GEMM_SOLVERS
from heurcache.families.conv.solvers.rows.implicit_gemm import IMPLICIT_GEMM_SOLVERS
from heurcache.families.conv.solvers.rows.others import FFT_SOLVERS, NAIVE_SOLVERS, NEW_SOLVERS
from heurcache.families.conv.solvers.rows.solver import FLOATS, Solver
from heurcache.families.conv.solvers.rows.winograd import WINOGRAD_SOLVERS

__all__ = ["FLOATS", "FUSION_ID", "PORTED_FROM", "SOLVERS", "TRANSPOSED"]

# MIOpen 3.6 has these HIP ports in place of the OpenCL solvers. We assume that each runs the same
# problems as its original.
PORTED_FROM = {
    "ConvHipDirectFwd": "ConvOclDirectFwd",
    "ConvHipDirectFwd11x11": "ConvOclDirectFwd11x11",
    "ConvHipBwdWrW53": "ConvOclBwdWrW53",
}
_PORTED_SOLVERS = {
    port: OPENCL_SOLVERS[original]._replace(workspace=workspaces.unknown)
    for port, original in PORTED_FROM.items()
}

# A solver with this prefix transposes channels-last tensors, and then runs the Winograd solver that
# the rest of its name gives.
TRANSPOSED = "Transposed"
_TRANSPOSING_SOLVERS = {
    TRANSPOSED + name: row._replace(
        layouts=CHANNELS_LAST, workspace=workspaces.unknown, is_sure=False
    )
    for name, row in WINOGRAD_SOLVERS.items()
    if name.startswith(("ConvBinWino", "ConvWinoRage", "ConvWinoFury"))
}

SOLVERS: dict[str, Solver] = {
    **NAIVE_SOLVERS,
    **GEMM_SOLVERS,
    **IMPLICIT_GEMM_SOLVERS,
    **WINOGRAD_SOLVERS,
    **OPENCL_SOLVERS,
    **ASSEMBLY_SOLVERS,
    **FFT_SOLVERS,
    **NEW_SOLVERS,
    **_PORTED_SOLVERS,
    **_TRANSPOSING_SOLVERS,
}
