import pytest
from hypothesis import given
from hypothesis import strategies as st

from heurcache import ConvProblem, InvalidProblem
from heurcache.families.conv.keys import format_perf_key, parse_perf_key


@pytest.mark.parametrize(
    ("find_key", "perf_key"),
    [
        (
            "1024-16-34-60-3x3x3-128-16-34-60-1-1x1x1-1x1x1-1x1x1-0-NCDHW-BF16-F",
            "3x1024x34x60x16x3x3x3x128x1x1x1x1x1x1x1x1x1x1x0x1xNCDHWxBF16xF",
        ),
        (
            "1024-1-501-1x16-512-1-3006-1-0x5-1x6-1x1-0-NCHW-BF16-B",
            "2x1024x1x501x1x1x16x1x512x1x0x5x0x1x6x0x1x1x0x0x1xNCHWxBF16xB",
        ),
        (
            "8-20-21-22-1x2x3-4-22-12-9-5-1x2x3-1x2x3-1x1x1-0-NDHWC-NDHWC-NDHWC-FP32-F_g2_cxTF32",
            "3x8x21x22x20x2x3x1x4x5x2x3x1x2x3x1x1x1x1x0x2xNDHWCxFP32xFxTF32",
        ),
    ],
)
def test_the_two_kinds_of_key_match(find_key, perf_key):
    assert ConvProblem.parse(perf_key).key == find_key
    assert format_perf_key(ConvProblem.parse(find_key)) == perf_key


@given(*[st.integers(1, 7)] * 3, st.integers(0, 4), st.integers(1, 2))
def test_a_backward_key_takes_the_smallest_input_that_fits(out, taps, stride, pad, dilation):
    key = f"2x4x{out}x1x1x{taps}x1x1x8x1x{pad}x0x0x{stride}x1x0x{dilation}x1x0x0x1xNCHWxFP32xW"
    span = dilation * (taps - 1) + 1
    fits = [size for size in range(1, 99) if (size + 2 * pad - span) // stride + 1 == out]
    if fits:
        assert parse_perf_key(key).input_shape == (1, 8, fits[0], 1)
        assert format_perf_key(parse_perf_key(key)) == key
    else:
        with pytest.raises(InvalidProblem, match="output size"):
            parse_perf_key(key)
