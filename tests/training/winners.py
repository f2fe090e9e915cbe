"""Configurations as MIOpen spells them, and winners that follow a simple rule."""

from heurcache import ConvProblem
from heurcache.families.base import Record

SOLVER = "ConvHipImplicitGemmGroupFwdXdlops"
TWIN = "ConvHipImplicitGemm3DGroupFwdXdlops"
ASSEMBLY = (
    "fwd,nhwc,bf16,0,1,128,256,32,32,32,8,1,2,2,2,0,0,0,0,0,1,8,2,1,1,4,1,64,1,8,4,1,1,4,1,64,205"
)


def ck(tile_n, specialization="Default", vector=8):
    return (
        f"DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle<256, 128, {tile_n}, 32, {specialization}, "
        f"32, 32, 2, 2, {vector}, {vector}, 8, 1, 1, 1>"
    )


def conv(inputs, outputs, window=3, dims=2, **options):
    shapes = (2, inputs, *[32] * dims), (outputs, inputs, *[window] * dims)
    return ConvProblem(*shapes, **{"dtype": "bf16", **options})


def by_width(outputs, window):
    return ck(32 if outputs <= 64 else 256, "Filter1x1Pad0" if window == 1 else "Default")


def winners(rule=by_width, dims=2):
    return [
        Record(conv(inputs, outputs, window, dims), (rule(outputs, window),), None)
        for inputs in (16, 32, 64, 128, 256)
        for outputs in (16, 24, 32, 256, 512, 1024)
        for window in (1, 3)
    ]
