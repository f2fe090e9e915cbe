"""A convolution as the solvers' rules speak of it."""

from heurcache.families.conv.convolution import (
    Convolution,
    form_of,
    kind_of,
    sizes_of,
)

F, B, W = "forward", "backward_data", "backward_weights"

CHANNELS_FIRST, CHANNELS_LAST = ("NCHW", "NCDHW"), ("NHWC", "NDHWC")


class Conv:
    """A problem in the letters of MIOpen's source. Sizes are those of the forward convolution.

    n: batch. c, k: input and output channels. g: groups. cg, kg: channels in a group.
    i, o, f: pixels of one input image, output image and filter. e: bytes in an element.
    """

    __slots__ = (
        *("c", "cg", "direction", "e", "f", "form", "g"),
        *("i", "k", "kg", "kind", "n", "o", "problem", "sizes"),
    )

    def __init__(self, problem: Convolution) -> None:
        self.problem = problem
        self.form = form = form_of(problem)
        self.direction: str = form.direction
        self.kind = kind_of(problem)
        self.sizes = s = sizes_of(problem)
        self.n, self.c, self.k, self.g, self.cg, self.kg = s[:6]
        self.i, self.f, self.o = s[6] * s[7] * s[8], s[9] * s[10] * s[11], s[12] * s[13] * s[14]
        self.e: int = ELEMENT_BYTES[form.dtypes[0]]

    # These five are (height, width): every solver that asks for them is 2D.
    image = property(lambda p: p.sizes[7:9])
    filter = property(lambda p: p.sizes[10:12])
    out = property(lambda p: p.sizes[13:15])
    pad = property(lambda p: p.sizes[16:18])
    stride = property(lambda p: p.sizes[19:21])

    # Elements of the input, the weights and the output.
    x = property(lambda p: p.n * p.c * p.i)
    w = property(lambda p: p.k * p.cg * p.f)
    y = property(lambda p: p.n * p.k * p.o)

    dtype = property(lambda p: p.form.dtypes[0])
    channels_first = property(lambda p: p.form.layouts[0] in CHANNELS_FIRST)
    strided = property(lambda p: p.sizes[18:21] != (1, 1, 1))
    pointwise = property(lambda p: p.f == 1 and p.sizes[15:18] == (0, 0, 0))

    # The channels that a kernel reads, and those that it writes.
    source = property(lambda p: p.c if p.direction == F else p.k)
    result = property(lambda p: p.k if p.direction == F else p.c)


ELEMENT_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1, "int32": 4, "fp8": 1, "bf8": 1}


def divide(sizes: tuple[int, ...], divisors: tuple[int, ...]) -> bool:
    return not any(size % divisor for size, divisor in zip(sizes, divisors, strict=True))
