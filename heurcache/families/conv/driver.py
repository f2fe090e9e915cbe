"""Converting between a problem and the MIOpenDriver command that runs it."""

from collections.abc import Mapping

from heurcache._runtime.text import brief
from heurcache.errors import InvalidProblem
from heurcache.families.conv.convolution import Convolution, form_of
from heurcache.families.conv.flags import (
    CAST_FLAGS,
    CAST_TYPES,
    LAYOUT_FLAGS,
    SHAPE_FLAGS,
    FlagValues,
)
from heurcache.families.conv.form import (
    BACKWARD_DATA,
    BACKWARD_WEIGHTS,
    CHANNELS_FIRST,
    DIRECTIONS,
    FORWARD,
    TRANSPOSED_DIRECTIONS,
    Form,
)
from heurcache.families.conv.keys import format_find_key, in_key_order, smallest_input
from heurcache.families.conv.layouts import with_miopens_layouts

PROGRAM = "MIOpenDriver"

# The data types of (input, weights, output) for each sub-command.
SUBCOMMANDS = {
    "conv": ("fp32", "fp32", "fp32"),
    "convfp16": ("fp16", "fp16", "fp16"),
    "convbfp16": ("bf16", "bf16", "bf16"),
    "convint8": ("int8", "int8", "int32"),
    "convfp8": ("fp8", "fp8", "fp8"),
    "convbfp8": ("bf8", "bf8", "bf8"),
}
_ALL_INT8 = ("int8", "int8", "int8")
_SUBCOMMANDS_BY_DTYPES = {dtypes: name for name, dtypes in SUBCOMMANDS.items()}
_SUBCOMMANDS_BY_DTYPES[_ALL_INT8] = "convint8"

# We end a command with these shell comments to say what no flag can, so that it reads back as the
# same problem. The first is for MIOpen's databases, which record `convint8` with an int8 output.
# The second keeps the layouts as named, although MIOpen would infer others from the strides.
_INT8_OUTPUT_COMMENT = "# int8 output"
_EXACT_LAYOUTS_COMMENT = "# exact layouts"

# The value of -F is a mask of these bits. A value of 0 asks for all three directions.
_DIRECTION_BITS = {FORWARD: 1, BACKWARD_DATA: 2, BACKWARD_WEIGHTS: 4}


def format_driver_line(problem: Convolution) -> str:
    """Write `problem` as a command, as MIOpen logs it. Raises `InvalidProblem` if none runs it."""
    form = form_of(problem)
    if missing := _missing_driver_feature(form):
        raise InvalidProblem(
            f"no command spells {format_find_key(problem)}: {PROGRAM} has no {missing}"
        )
    batch, in_channels, *image = problem.input_shape
    out_channels, _, *filter_sizes = problem.weight_shape
    words = [
        f"{PROGRAM} {_SUBCOMMANDS_BY_DTYPES[form.dtypes]} -n {batch} -c {in_channels}",
        *_per_axis_flags("in", tuple(image)),
        f"-k {out_channels}",
        *_per_axis_flags("fil", tuple(filter_sizes)),
        *_per_axis_flags("pad", problem.padding),
        *_per_axis_flags("conv_stride", problem.stride),
        *_per_axis_flags("dilation", problem.dilation),
    ]
    if form.spatial_dim == 3:
        words.append("--spatial_dim 3")
    for flag, layout in zip(LAYOUT_FLAGS, form.layouts, strict=True):
        if layout not in CHANNELS_FIRST:
            words.append(f"--{flag} {layout.removesuffix('c')}")
    if form.layouts[0].endswith("c"):
        words.append("--tensor_vect 1 --vector_length 4")  # A key does not hold the length.
    for flag, cast in zip(CAST_FLAGS, form.casts, strict=True):
        if cast:
            words.append(f"--{flag} {cast}")
    words.append(f"-m conv -g {problem.groups} -F {_DIRECTION_BITS[form.direction]} -t 1")
    if form.tf32:
        words.append("-M 0")
    if form.dtypes == _ALL_INT8:
        words.append(_INT8_OUTPUT_COMMENT)
    if with_miopens_layouts(problem) != problem:
        words.append(_EXACT_LAYOUTS_COMMENT)
    return " ".join(words)


def _missing_driver_feature(form: Form) -> str | None:
    """Name what the driver would need in order to run this form, or return `None` if it can."""
    subcommand = _SUBCOMMANDS_BY_DTYPES.get(form.dtypes)
    if subcommand is None:
        return f"sub-command for the types {'/'.join(form.dtypes)}"
    if form.bias:
        return "flag for a fused bias"
    if form.tf32 and subcommand != "conv":
        return "TF32 for other types than fp32"
    if any(cast and cast not in CAST_TYPES for cast in form.casts):
        return "cast to an integer type"
    if len({layout.endswith("c") for layout in form.layouts}) > 1:
        return "way to vectorise only some of the tensors"
    return None


def _per_axis_flags(prefix: str, sizes: tuple[int, ...]) -> list[str]:
    # The depth flag is written long, because short names such as `-!` and `-$` upset a shell.
    flags = [f"--{prefix}_d"] if len(sizes) == 3 else []
    flags += [f"-{SHAPE_FLAGS[f'{prefix}_{axis}'].short_name}" for axis in "hw"]
    return [f"{flag} {size}" for flag, size in zip(flags, sizes, strict=True)]


def driver_problems(
    subcommand: str, given: Mapping[str, str], text: str, *, k_per_group: bool
) -> list[Convolution]:
    """Return the problems that a command runs, in the order of `DIRECTIONS`.

    `given` maps the flags' long names to their values. `text` is the command as it was written,
    and is searched for our own two comments. `k_per_group` says that a transposed layer's `-k`
    counts one group's channels, as in MIOpen's log, and not the total that the driver takes.
    """
    if subcommand not in SUBCOMMANDS:
        raise InvalidProblem(f"{brief(subcommand)} is not one of {', '.join(SUBCOMMANDS)}")
    flags = FlagValues(given)
    image = flags.per_axis("in", minimum=1)
    filters = flags.per_axis("fil", minimum=1)
    stride = flags.per_axis("conv_stride", minimum=1)
    dilation = flags.per_axis("dilation", minimum=1)
    padding = flags.per_axis("pad", minimum=0)
    pad_mode = flags.choice("pad_mode", "default", "same", "valid")
    mask = int(flags.choice("forw", *"01234567"))
    directions = {name for name, bit in _DIRECTION_BITS.items() if mask == 0 or mask & bit}
    groups = max(1, flags.number("group_count"))
    c, k = flags.number("in_channels", minimum=1), flags.number("out_channels", minimum=1)

    # The flags describe the driver's input. For a transposed layer, that is the output of the plain
    # convolution, so the tensors come in the same reversed order as in a backward key.
    is_transposed = flags.choice("mode", "conv", "trans") == "trans"
    key_order = BACKWARD_DATA if is_transposed else FORWARD
    if is_transposed:
        directions = {TRANSPOSED_DIRECTIONS[direction] for direction in directions}
        if k_per_group:
            k *= groups
        elif k % groups:
            raise InvalidProblem(
                f"groups ({groups}) must divide -k ({k}). If this is from MIOpen's log, "
                f"where a transposed layer's -k is for one group, give -k {k * groups}"
            )
        smallest = tuple(map(smallest_input, image, filters, padding, stride, dilation))
        image = _transposed_output(smallest, flags.per_axis("trans_output_pad", minimum=0), stride)
    elif pad_mode != "default" and (max(dilation) == 1 or max(filters) == 1):
        if pad_mode == "same":
            padding = tuple(map(_same_padding, image, filters, stride))
        else:
            padding = (0,) * len(image)

    in_channels, out_channels = in_key_order((c, k), key_order)
    casts = flags.casts()
    is_all_int8 = subcommand == "convint8" and _INT8_OUTPUT_COMMENT in text
    dtypes = _ALL_INT8 if is_all_int8 else SUBCOMMANDS[subcommand]
    tf32 = flags.choice("math_type", "0", "1") == "0" and subcommand == "conv"
    problems = [
        Convolution(
            (flags.number("batchsize", minimum=1), in_channels, *image),
            (out_channels, max(1, in_channels // groups), *filters),
            stride,
            padding,
            dilation,
            groups,
            dtype=in_key_order(dtypes, key_order),
            layout=in_key_order(flags.layouts(), key_order),
            direction=direction,
            casts=in_key_order(casts, key_order),
            tf32=tf32,
        )
        for direction in DIRECTIONS
        if direction in directions
    ]
    if _EXACT_LAYOUTS_COMMENT in text:
        return problems
    return [with_miopens_layouts(problem) for problem in problems]


def _same_padding(size: int, filter_size: int, stride: int) -> int:
    """Return the padding that the driver gives one axis in the mode `same`."""
    last_step = size % stride or stride
    return max(filter_size - last_step, 0) // 2


def _transposed_output(
    smallest: tuple[int, ...], output_padding: tuple[int, ...], stride: tuple[int, ...]
) -> tuple[int, ...]:
    """Return a transposed layer's output sizes, given those that it has without output padding."""
    for pad, step in zip(output_padding, stride, strict=True):
        if pad >= step:
            raise InvalidProblem(f"trans_output_pad ({pad}) must be below the stride ({step})")
    sizes = tuple(size + pad for size, pad in zip(smallest, output_padding, strict=True))
    if min(sizes) < 1:
        raise InvalidProblem("the transposed output size would be below 1: too much padding")
    return sizes
