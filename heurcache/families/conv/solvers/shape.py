"""`Conv`: a convolution's sizes, under the names that the solvers' rules use.

Refusals are worded in the letters of MIOpen's source: N is the batch size, C and K are the input
and output channels, G is the number of groups, HxW is the input image, HoxWo is the output image,
and YxX is the filter.
"""

from heurcache.families.conv.convolution import Convolution, form_of, kind_of, sizes_of
from heurcache.families.conv.form import CHANNELS_FIRST, ELEMENT_BYTES, FORWARD
from heurcache.families.conv.sizes import DILATION_AXES, PADDING_AXES, STRIDE_AXES, size_slice

_CHANNELS = size_slice("batch", "out_per_group")
_EXTENTS = size_slice("in_d", "out_w")
_IMAGE_2D = size_slice("in_h", "in_w")
_FILTER_2D = size_slice("fil_h", "fil_w")
_OUTPUT_2D = size_slice("out_h", "out_w")
_PADDING_2D = size_slice("pad_h", "pad_w")
_STRIDE_2D = size_slice("stride_h", "stride_w")
_DILATION_2D = size_slice("dilation_h", "dilation_w")


class Conv:
    """A view of a problem for the rules. Its sizes are those of the forward convolution.

    One is made for each pick that a rule must check, so only the most used values are computed
    in advance.
    """

    __slots__ = (
        "batch",
        "direction",
        "element_bytes",
        "filter_pixels",
        "form",
        "groups",
        "in_channels",
        "in_per_group",
        "in_pixels",
        "kind",
        "out_channels",
        "out_per_group",
        "out_pixels",
        "problem",
        "sizes",
    )

    def __init__(self, problem: Convolution) -> None:
        self.problem = problem
        self.form = form = form_of(problem)
        self.direction = form.direction
        self.element_bytes = ELEMENT_BYTES[form.dtypes[0]]
        self.kind = kind_of(problem)
        self.sizes = sizes = sizes_of(problem)
        (
            self.batch,
            self.in_channels,
            self.out_channels,
            self.groups,
            self.in_per_group,
            self.out_per_group,
        ) = sizes[_CHANNELS]
        in_d, in_h, in_w, fil_d, fil_h, fil_w, out_d, out_h, out_w = sizes[_EXTENTS]
        # The pixels in one channel of one input image, one filter and one output image.
        self.in_pixels = in_d * in_h * in_w
        self.filter_pixels = fil_d * fil_h * fil_w
        self.out_pixels = out_d * out_h * out_w

    # The next six are (height, width). Every solver whose rules read them runs only in 2D.

    @property
    def image(self) -> tuple[int, ...]:
        return self.sizes[_IMAGE_2D]

    @property
    def filter(self) -> tuple[int, ...]:
        return self.sizes[_FILTER_2D]

    @property
    def output(self) -> tuple[int, ...]:
        return self.sizes[_OUTPUT_2D]

    @property
    def padding(self) -> tuple[int, ...]:
        return self.sizes[_PADDING_2D]

    @property
    def stride(self) -> tuple[int, ...]:
        return self.sizes[_STRIDE_2D]

    @property
    def dilation(self) -> tuple[int, ...]:
        return self.sizes[_DILATION_2D]

    @property
    def input_elements(self) -> int:
        return self.batch * self.in_channels * self.in_pixels

    @property
    def weight_elements(self) -> int:
        return self.out_channels * self.in_per_group * self.filter_pixels

    @property
    def output_elements(self) -> int:
        return self.batch * self.out_channels * self.out_pixels

    @property
    def max_tensor_elements(self) -> int:
        return max(self.input_elements, self.weight_elements, self.output_elements)

    @property
    def max_image_elements(self) -> int:
        """The elements in one input image or in one output image, whichever has more."""
        return max(self.in_channels * self.in_pixels, self.out_channels * self.out_pixels)

    @property
    def max_channels(self) -> int:
        return max(self.in_channels, self.out_channels)

    @property
    def batch_out_pixels(self) -> int:
        """The output pixels of the whole batch: N*Ho*Wo."""
        return self.batch * self.out_pixels

    @property
    def patch_elements(self) -> int:
        """The input elements that one output element is computed from: C/G*Y*X."""
        return self.in_per_group * self.filter_pixels

    @property
    def read_channels(self) -> int:
        """The channels that a kernel reads. Backward kernels read the output's gradient."""
        return self.in_channels if self.direction == FORWARD else self.out_channels

    @property
    def written_channels(self) -> int:
        return self.out_channels if self.direction == FORWARD else self.in_channels

    @property
    def dtype(self) -> str:
        """The data type of the input."""
        return self.form.dtypes[0]

    @property
    def is_channels_first(self) -> bool:
        return self.form.layouts[0] in CHANNELS_FIRST

    @property
    def is_strided(self) -> bool:
        return self.sizes[STRIDE_AXES] != (1, 1, 1)

    @property
    def is_dilated(self) -> bool:
        return self.sizes[DILATION_AXES] != (1, 1, 1)

    @property
    def is_pointwise(self) -> bool:
        """Whether the filter is 1x1 and the input is not padded."""
        return self.filter_pixels == 1 and self.sizes[PADDING_AXES] == (0, 0, 0)


def are_multiples(sizes: tuple[int, ...], divisors: tuple[int, ...]) -> bool:
    """Say whether each size is a multiple of the divisor in the same position."""
    return not any(size % divisor for size, divisor in zip(sizes, divisors, strict=True))


def ceil_div(size: int, block: int) -> int:
    """Return the number of blocks that it takes to cover `size`."""
    return -(-size // block)
