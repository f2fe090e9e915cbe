import copy
import pickle

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from heurcache import ConvProblem, InvalidProblem
from heurcache.families.conv.convolution import ROW_FIELDS, TRAIT_BITS, conv_rows, named_sizes
from heurcache.families.conv.form import LAYOUTS
from heurcache.families.conv.keys import parse_find_key
from heurcache.families.conv.sizes import derive_sizes
from heurcache.families.conv.validation import check_shape

X, W = (32, 256, 56, 56), (512, 256, 1, 1)


@st.composite
def problems(draw, **fixed):
    axes = draw(st.sampled_from([2, 3]))

    def per_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * axes))

    def one_or_three(names):
        name = st.sampled_from(names)
        return draw(name | st.tuples(name, name, name))

    groups, channels, filters = (draw(st.sampled_from([1, 2, 3, 8])) for _ in range(3))
    form = {
        "dtype": one_or_three(["fp32", "fp16", "int8", "int32", "fp8", "bf8"]),
        "layout": one_or_three(LAYOUTS[axes]),
        "direction": draw(st.sampled_from(["forward", "backward_data", "backward_weights"])),
        "casts": draw(st.none() | st.tuples(*[st.sampled_from([None, "fp8", "bf16"])] * 3)),
        "tf32": draw(st.booleans()),
    }
    return ConvProblem(
        (draw(st.sampled_from([1, 2, 2**24, 2**24 + 1])), groups * channels, *per_axis(5, 6)),
        (groups * filters, channels, *per_axis(1, 3)),
        per_axis(1, 2),
        per_axis(0, 1),
        per_axis(1, 2),
        groups,
        **form | fixed,
    )


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({}, "256-56-56-1x1-512-28-28-32-0x0-2x2-1x1-0-NCHW-FP32-F"),
        ({"direction": "backward_data"}, "512-28-28-1x1-256-56-56-32-0x0-2x2-1x1-0-NCHW-FP32-B"),
        (
            {"dtype": np.float16, "layout": "nhwc"},
            "256-56-56-1x1-512-28-28-32-0x0-2x2-1x1-0-NHWC-NHWC-NHWC-FP16-F",
        ),
        (
            {"dtype": ["int8", "int8", "int32"]},
            "256-56-56-1x1-512-28-28-32-0x0-2x2-1x1-0-NCHW-INT8INT8INT32-F",
        ),
        (
            {"layout": ("NHWC", "NCHW", "NCHW"), "direction": "backward_weights"},
            "512-28-28-1x1-256-56-56-32-0x0-2x2-1x1-0-NCHW-NCHW-NHWC-FP32-W",
        ),
        (
            {"casts": ("fp8", None, "bf8"), "tf32": True},
            "256-56-56-1x1-512-28-28-32-0x0-2x2-1x1-0-NCHW-FP32-F_ciFP8_coBF8_cxTF32",
        ),
    ],
)
def test_key_is_spelt_as_miopen_does(options, key):
    assert ConvProblem(X, W, stride=2, **options).key == key


def test_3d_grouped_key():
    problem = ConvProblem(
        (1, 512, 61, 45, 80), (512, 1, 3, 5, 5), padding=(0, 2, 2), groups=512, dtype="bf16"
    )
    assert problem.key == "512-61-45-80-3x5x5-512-59-45-80-1-0x2x2-1x1x1-1x1x1-0-NCDHW-BF16-F_g512"
    assert problem.output_shape == (1, 512, 59, 45, 80)
    assert problem.facts()["depthwise"]


@given(problems())
def test_key_reads_back_as_the_same_problem(problem):
    for twin in (parse_find_key(problem.key), pickle.loads(pickle.dumps(problem))):
        assert (twin, hash(twin), twin.facts()) == (problem, hash(problem), problem.facts())
    assert copy.deepcopy(problem) == problem


DRIVER_TYPES = ["fp32", "fp16", "bf16", "fp8", "bf8", "int8", ("int8", "int8", "int32")]


@given(st.one_of(problems(dtype="fp32"), *(problems(dtype=t, tf32=False) for t in DRIVER_TYPES)))
def test_driver_line_reads_back_as_the_same_problem(problem):
    assume(len({name.endswith("c") for name in problem.facts()["layout"].split("/")}) == 1)
    assert ConvProblem.parse(problem.driver_line) == problem


def test_driver_line_is_spelt_as_miopen_logs_it():
    assert ConvProblem(X, W, stride=2, direction="backward_weights", tf32=True).driver_line == (
        "MIOpenDriver conv -n 32 -c 256 -H 56 -W 56 -k 512 -y 1 -x 1 -p 0 -q 0 -u 2 -v 2 -l 1 -j 1 "
        "-m conv -g 1 -F 4 -t 1 -M 0"
    )


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"dtype": ("fp16", "fp16", "fp32")}, "types fp16/fp16/fp32"),
        ({"dtype": "int32"}, "types int32"),
        ({"bias": True}, "bias"),
        ({"dtype": "fp16", "tf32": True}, "TF32"),
        ({"casts": ("int8", None, None)}, "cast"),
        ({"layout": ("NCHWc", "NCHW", "NCHWc")}, "vectorise"),
    ],
)
def test_a_problem_that_the_driver_cannot_run_has_no_driver_line(options, named):
    with pytest.raises(InvalidProblem, match=f"no command spells 256-56-56.*{named}"):
        _ = ConvProblem(X, W, **options).driver_line


@given(st.lists(problems(), min_size=2, max_size=6))
def test_problems_are_equal_exactly_when_their_keys_are(sample):
    assert len(set(sample)) == len({problem.key for problem in sample})


@pytest.mark.parametrize(
    ("options", "other_options"),
    [
        ({"input_shape": (2**24, 256, 56, 56)}, {"input_shape": (2**24 + 1, 256, 56, 56)}),
        ({"dtype": "fp8"}, {"dtype": "bf8"}),
        ({"dtype": "int8"}, {"dtype": ("int8", "int8", "int32")}),
        ({"layout": "NCHW"}, {"layout": "CHWN"}),
        ({}, {"tf32": True}),
        ({}, {"bias": True}),
        ({}, {"casts": (None, "fp8", None)}),
    ],
)
def test_problems_that_a_model_reads_alike_are_still_distinct(options, other_options):
    shapes = {"input_shape": X, "weight_shape": W}
    first, second = ConvProblem(**shapes | options), ConvProblem(**shapes | other_options)
    assert conv_rows([first]).tolist() == conv_rows([second]).tolist()
    assert first != second


@given(problems(), problems())
def test_problems_that_agree_in_a_traits_bits_agree_in_the_trait(first, second):
    for trait, bits in TRAIT_BITS.items():
        if first._kind & bits == second._kind & bits:
            assert first.facts()[trait] == second.facts()[trait]


def test_row_holds_the_named_fields():
    problem = ConvProblem(
        (2, 12, 20, 30), (8, 3, 5, 7), (1, 2), (3, 4), (2, 1), 4, dtype="bf16", layout="NHWC"
    )
    row = dict(zip(ROW_FIELDS, conv_rows([problem])[0].tolist(), strict=True))
    assert list(row.values())[:15] == [2, 12, 8, 4, 3, 2, 1, 20, 30, 1, 5, 7, 1, 18, 16]
    assert list(row.values())[15:24] == [0, 3, 4, 1, 1, 2, 1, 2, 1]
    assert [name for name in ROW_FIELDS[24:] if row[name]] == ["is_bf16", "is_channels_last"]
    assert (problem.facts()["in_alignment"], problem.facts()["out_alignment"]) == (1, 2)


def test_named_sizes_agree_with_the_facts():
    problem = ConvProblem((2, 12, 9, 20, 30), (8, 3, 2, 5, 7), (3, 1, 2), (0, 3, 4), (1, 2, 1), 4)
    sizes = named_sizes(problem)
    assert (sizes.batch, sizes.in_per_group, sizes.fil_w, sizes.stride_d) == (2, 3, 7, 3)
    assert sizes._asdict().items() <= problem.facts().items()


def test_numpy_integers_do_not_overflow():
    small = np.array([1, 3, 250, 250], np.uint8)
    problem = ConvProblem(small, [8, 3, 3, 3], np.int64(1), np.array([10, 10], np.uint8))
    assert problem == ConvProblem((1, 3, 250, 250), (8, 3, 3, 3), padding=10)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"input_shape": (0, 256, 56, 56)}, "input batch size"),
        ({"input_shape": (32, 256, -56, 56)}, "input height"),
        ({"input_shape": (32, 256, 56, 56.0)}, "input width"),
        ({"input_shape": (32, 256, 56, 2**31)}, "input width"),
        ({"input_shape": (32, 256, 56)}, "input shape"),
        ({"input_shape": None}, "input shape"),
        ({"input_shape": (32, 56, 56, 256)}, "weight channels"),
        ({"weight_shape": (512, 256, 1, 1, 1)}, "weight shape"),
        ({"weight_shape": (512, 256, 57, 1)}, "output height"),
        ({"weight_shape": (512, 256, 3, 3), "dilation": (1, 30)}, "output width"),
        ({"groups": 3}, "groups"),
        ({"groups": 0}, "groups"),
        ({"stride": 0}, "stride"),
        ({"stride": (1, 1, 1)}, "stride"),
        ({"padding": -1}, "padding"),
        ({"padding": "same"}, "padding"),
        ({"padding": 2**30}, "output height"),
        ({"dilation": 0}, "dilation"),
        ({"dtype": "fp64"}, "dtype"),
        ({"dtype": ("fp16", "fp16")}, "dtype"),
        ({"layout": "NCDHW"}, "layout"),
        ({"direction": "up"}, "direction"),
    ],
)
def test_an_impossible_problem_names_the_field(change, named):
    with pytest.raises(InvalidProblem, match=named):
        ConvProblem(**{"input_shape": X, "weight_shape": W} | change)


@given(st.sampled_from([2, 3]), st.data())
def test_the_quick_check_refuses_what_the_thorough_one_does(axes, data):
    parts = [[2, 4] + [3] * axes, [4, 2] + [2] * axes, [1] * axes, [0] * axes, [1] * axes, [2]]
    for _ in range(2):
        part = data.draw(st.sampled_from(parts))
        value = data.draw(st.sampled_from([-1, 0, 1, 4, 2**31 - 1, 2**31]))
        part[data.draw(st.integers(0, len(part) - 1))] = value
    arguments = (*parts[:5], parts[5][0])
    try:
        check_shape(*arguments)
    except InvalidProblem:
        with pytest.raises((ValueError, ZeroDivisionError)):
            derive_sizes(*arguments)
    else:
        assert derive_sizes(*arguments)[0] == axes


def test_a_key_with_the_wrong_output_size_is_refused():
    with pytest.raises(InvalidProblem, match=r"output size is 5x5.*give 4x4"):
        parse_find_key("128-10-10-3x3-256-5-5-100-0x0-2x2-1x1-0-NCHW-BF16-F")


def test_a_problem_cannot_be_changed():
    for name in ("groups", "dtype", "key", "anything"):
        with pytest.raises(AttributeError):
            setattr(ConvProblem(X, W), name, 2)
