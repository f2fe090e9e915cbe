"""MIOpen's own names for layouts. tests/miopen compares them with a running MIOpen."""

import pytest

from heurcache import ConvProblem

CHANNELS_LAST = "-I NHWC -O NHWC"


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        (f"-c 8 -k 8 -y 1 -x 1 {CHANNELS_LAST}", "NHWC"),
        (f"-c 8 -k 8 -g 8 -y 7 -x 1 {CHANNELS_LAST} --fil_layout NHCW", "NHWC"),
        (f"-c 8 -k 8 {CHANNELS_LAST}", ("NHWC", "NCHW", "NHWC")),
        (f"-c 1 -k 1 -W 1 -x 1 {CHANNELS_LAST} -f NHWC", "NCHW"),
        ("-c 8 -k 8 -y 1 -x 1", "NCHW"),
    ],
)
def test_a_command_gets_the_first_layout_that_fits_all_three_tensors(flags, layout):
    assert ConvProblem.parse(f"conv -n 2 {flags} -F 1").layout == layout


def test_a_problem_that_miopen_would_rename_still_reads_back():
    problem = ConvProblem((2, 8, 9, 9), (8, 8, 1, 1), layout=("NHWC", "NCHW", "NHWC"))
    assert ConvProblem.parse(problem.driver_line) == ConvProblem.parse(problem.key) == problem
