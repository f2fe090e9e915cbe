import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heurcache import ConvProblem, InvalidProblem
from heurcache.families.conv.arguments import LONG_NAMES

DEFAULTS = [
    "3-32-32-3x3-32-30-30-100-0x0-1x1-1x1-0-NCHW-FP32-F",
    "32-30-30-3x3-3-32-32-100-0x0-1x1-1x1-0-NCHW-FP32-B",
    "32-30-30-3x3-3-32-32-100-0x0-1x1-1x1-0-NCHW-FP32-W",
]
FLAGS = "-n 8 -c 64 -H 56 -W 56 -k 16 -F 1"
COMMAND = f"MIOpenDriver convfp16 {FLAGS}"
KEY = "64-56-56-3x3-16-54-54-8-0x0-1x1-1x1-0-NCHW-FP16-F"
PERF_KEY = "2x64x56x56x1x3x3x1x16x8x0x0x0x1x1x0x1x1x0x0x1xNCHWxFP16xF"


def keys(text):
    return [problem.key for problem in ConvProblem.parse_all(text)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "MIOpen(HIP): Command [LogCmdConvolution] MIOpenDriver.exe convbfp16 -n 32 -c 64 "
            "-H 256 -W 256 -k 64 -p 1 -q 1 --in_layout NHWC --fil_layout NHWC --out_layout NHWC "
            "-F 1",
            "64-256-256-3x3-64-256-256-32-1x1-1x1-1x1-0-NHWC-NHWC-NHWC-BF16-F",
        ),
        ("$ ./MIOpenDriver conv", " ".join(DEFAULTS)),
        (
            "me@box:~# MIOPEN_FIND_MODE=1 \\\n> ./bin/MIOpenDriver convfp16 -n 1 -c 260 -H 35 "
            "-W 35 -k 308 -u 2 -v 2 -F 1",
            "260-35-35-3x3-308-17-17-1-0x0-2x2-1x1-0-NCHW-FP16-F",
        ),
        (
            '"MIOpenDriver convbfp16 --batchsize 2 --conv_stride_d 0 --in_h 14 --in_w 14 '
            '--fil_h 1 --fil_w 1 --in_channels 1664 --out_channels 128 --forw 2"',
            "128-14-14-1x1-1664-14-14-2-0x0-1x1-1x1-0-NCHW-BF16-B",
        ),
        (
            "sudo /opt/rocm/bin/MIOpenDriver conv -x 20 -y 5 -W 700 -H 161 -c 1 -n 4 -u 2 -v 2 "
            "-F 0 -m trans -F 1",
            "1-161-700-5x20-32-325-1418-4-0x0-2x2-1x1-0-NCHW-FP32-B",
        ),
        (
            "MIOpenDriver convbfp16 -n 1 -c 512 --in_d 61 -H 45 -W 80 -k 512 -y 5 -x 5 -p 2 -q 2 "
            "--spatial_dim 3 -g 512 -F 1",
            "512-61-45-80-3x5x5-512-59-45-80-1-0x2x2-1x1x1-1x1x1-0-NCDHW-BF16-F_g512",
        ),
        (
            "Try `MIOpenDriver convint8 -n 32 -c 64 -H 56 -W 56 -k 64 -y 1 -x 1 -F 1` first.",
            "64-56-56-1x1-64-56-56-32-0x0-1x1-1x1-0-NCHW-INT8INT8INT32-F",
        ),
        (
            "MIOpenDriver convfp16 ~n 128 ~c 512 ~H 13 ~W 13 ~k 1000 ~y 1 ~x 1 \N{EM DASH}forw 2"
            "".replace("~", "\N{EN DASH}"),
            "1000-13-13-1x1-512-13-13-128-0x0-1x1-1x1-0-NCHW-FP16-B",
        ),
        (
            "Info2 [FindRecord] Looking for key "
            '256-512-768-1x1-128-512-768-1-0x0-1x1-1x1-0-NCHW-BF16-F in file ""',
            "256-512-768-1x1-128-512-768-1-0x0-1x1-1x1-0-NCHW-BF16-F",
        ),
        (
            "64-7-7-3x3-64-7-7-2-1x1-1x1-1x1-0-NCHW-FP16-F="
            "GemmFwdRest:0.02,56448,miopenConvolutionFwdAlgoGEMM",
            "64-7-7-3x3-64-7-7-2-1x1-1x1-1x1-0-NCHW-FP16-F",
        ),
        (
            "2x128x1x30060x1x1x4x1x64x1x0x1x0x1x2x0x1x1x0x0x1xNCHWxBF16xB",
            "128-1-30060-1x4-64-1-60120-1-0x1-1x2-1x1-0-NCHW-BF16-B",
        ),
        ("conv", " ".join(DEFAULTS)),
        ("conv -F 7 -g 0", " ".join(DEFAULTS)),
        ("conv -F 3", " ".join(DEFAULTS[:2])),
        ("conv -F 6", " ".join(DEFAULTS[1:])),
        ("conv -F 1 --in_d 9 --fil_d junk -Y 5 -b 1", DEFAULTS[0]),
        (
            "convfp16 -n 32 -c 256 -H 56 -W 56 -k 512 -y 1 -x 1 -u 2 -v 2 -F 5",
            "256-56-56-1x1-512-28-28-32-0x0-2x2-1x1-0-NCHW-FP16-F "
            "512-28-28-1x1-256-56-56-32-0x0-2x2-1x1-0-NCHW-FP16-W",
        ),
        (
            "conv -n 32 -c 3 -H 224 -W 224 -k 64 -y 7 -x 7 -p 3 -q 3 -u 2 -v 2 -I NHWC -f NHWC "
            "-O NHWC -F 1",
            "3-224-224-7x7-64-112-112-32-3x3-2x2-1x1-0-NHWC-NHWC-NHWC-FP32-F",
        ),
        (
            "conv --batchsize 64 -c 256 -H 56 -W 56 -k 256 -p 1 -q 1 -u 2 -v 2 --group_count 32 "
            "--forw 2",
            "256-28-28-3x3-256-56-56-64-1x1-2x2-1x1-0-NCHW-FP32-B_g32",
        ),
        (
            "convbfp16 -n 1 -c 128 -H 1 -W 30060 -k 128 -y 1 -x 3 -p 0 -q 5 -l 1 -j 5 -m conv "
            "-g 1 -F 1 -t 1",
            "128-1-30060-1x3-128-1-30060-1-0x5-1x1-1x5-0-NCHW-BF16-F",
        ),
        (
            "convbfp16 -n 1 -c 1024 --in_d 16 -H 34 -W 60 -k 128 --pad_d 1 -p 1 -q 1 "
            "--spatial_dim 3 -F 1",
            "1024-16-34-60-3x3x3-128-16-34-60-1-1x1x1-1x1x1-1x1x1-0-NCDHW-BF16-F",
        ),
        (
            "convbfp16 -n 1 -c 96 -! 3 -H 866 -W 1250 -k 96 -_ 3 -I NDHWC -f NDHWC -O NDHWC -F 1",
            "96-3-866-1250-3x3x3-96-1-864-1248-1-0x0x0-1x1x1-1x1x1-0-NDHWC-NDHWC-NDHWC-BF16-F",
        ),
        (
            "conv -_ 3 '-!' 20 -@ 2 -\\$ 1 -# 4 -^ 3 -F 1",
            "3-20-32-32-2x3x3-32-5-30-30-100-1x0x0-4x1x1-3x1x1-0-NCDHW-FP32-F",
        ),
        (
            "conv -n 64 -c 128 -H 16 -W 16 -k 64 -y 4 -x 4 -p 1 -q 1 -u 2 -v 2 -m trans -F 7",
            "64-32-32-4x4-128-16-16-64-1x1-2x2-1x1-0-NCHW-FP32-F "
            "128-16-16-4x4-64-32-32-64-1x1-2x2-1x1-0-NCHW-FP32-B "
            "128-16-16-4x4-64-32-32-64-1x1-2x2-1x1-0-NCHW-FP32-W",
        ),
        (
            "conv -c 8 -k 4 -g 2 -H 5 -W 5 -u 2 -v 3 -Y 1 -X 2 -m trans -z same -I NHWC -F 2",
            "4-12-17-3x3-8-5-5-100-0x0-2x3-1x1-0-NCHW-NCHW-NHWC-FP32-F_g2",
        ),
        (
            "conv -n 32 -H 224 -W 224 -k 64 -y 7 -x 7 -u 2 -v 2 -z same -F 1",
            "3-224-224-7x7-64-111-111-32-2x2-2x2-1x1-0-NCHW-FP32-F",
        ),
        ("conv -p 3 -q 3 -z valid -F 1", DEFAULTS[0]),
        ("conv -l 2 -z same -F 1", "3-32-32-3x3-32-28-30-100-0x0-1x1-2x1-0-NCHW-FP32-F"),
        ("conv -I NHWC -F 2", "32-30-30-3x3-3-32-32-100-0x0-1x1-1x1-0-NCHW-NCHW-NHWC-FP32-B"),
        ("conv -U fp8 -R -1 -T bf8 -F 1", DEFAULTS[0] + "_ciFP8_coBF8"),
        ("convbfp8 -F 1", DEFAULTS[0].replace("FP32", "BF8")),
        ("conv -Z 1 -L 4 -f CHWN -F 1", DEFAULTS[0].replace("NCHW", "NCHWc-CHWNc-NCHWc")),
    ],
)
def test_reading(text, expected):
    assert keys(text) == expected.split()


@pytest.mark.parametrize(
    "text",
    [
        f"# {COMMAND}",
        f"> {COMMAND}",
        f"PS C:\\Users\\me> & 'C:\\Program Files\\ROCm\\bin\\MIOpenDriver.exe' convfp16 {FLAGS}",
        f'"C:\\rocm\\miopendriver.exe" convfp16 {FLAGS}',
        f"1234 MIOpen(OpenCL) 12.5: Command [LogCmdFindConvolution] ./bin/{COMMAND} -t 1 -S 85",
        f"env A=1 B='x y' sudo -E {COMMAND} 2>&1 | tail -n 3",
        f"{COMMAND} > out.txt && echo -n done",
        f"{COMMAND}; sleep 1",
        f"{COMMAND}  # slower with -n 16",
        f"I ran this:\n\n```bash\n{COMMAND}\n```\n- and it hangs\n",
        f"| 3 | **{COMMAND}** | 0.5 |",
        f"It fails ({COMMAND}).",
        f"Run {COMMAND}. With -n 2 it works.",
        f"Run {COMMAND} and wait",
        f"<code>{COMMAND}</code>",
        f"\N{LEFT DOUBLE QUOTATION MARK}{COMMAND}\N{RIGHT DOUBLE QUOTATION MARK}",
        f'{{"log": "{COMMAND}\\n", "other": "-n 3"}}',
        f'0.5,"{COMMAND}",ok',
        str(COMMAND.split()),
        f"\x1b[1;32m{COMMAND}\x1b[0m",
        COMMAND.replace(" ", "\N{NO-BREAK SPACE}"),
        COMMAND.replace(" ", " \t "),
        COMMAND.replace(" -", " \\ \r\n    -"),
        COMMAND.replace(" ", " \\\n> "),
        COMMAND.replace(" -", " `\n>> -"),
        COMMAND.replace(" -", " ^\n-"),
        COMMAND.replace(" -", " \\ -"),
        f"{COMMAND} (forward only) [2 ms]",
        f"Test: conv --verbose\nMIOpenDriver conv: failed\nme@box:~$ convfp16 {FLAGS}",
        COMMAND.replace("-H 56", "-H 5\\\n6"),
        COMMAND.replace(" -H", "\n-H"),
        COMMAND.replace("-H 56", "-H\n56"),
        COMMAND.replace("-F 1", "-m\nconv -F\n1"),
        COMMAND.replace("-n 8", "--batchsize=8").replace("-c 64", "-c64").replace("-H", "--in\\_h"),
        f"{COMMAND} -I 'NCHW' -m \"conv\" -t 1 -V 0 -S -1 -s 1 -i 9 -w 1 -C /tmp/x --time 1",
        f"$ convfp16 {FLAGS}",
        f"python driver.py convfp16 {FLAGS}",
        f"MIOpenDriver is slow.\ngrep conv -n notes.txt\n# conv\n{COMMAND}\nMIOpenDriver conv -h",
        f"MIOpenDriver CBAInfer -F 4 -m conv -n 2 -c 4\n{COMMAND}",
        f"Use MIOpenDriver conv to run it\n{COMMAND}\n{KEY}\n{PERF_KEY}",
        f"- `{KEY}`.",
        f"\ufeff  {KEY.lower()}\r\n",
        KEY.replace("-", "\N{EN DASH}"),
        f"{PERF_KEY}=ConvBinWinogradRxSf3x2:303",
        f"config 64x56x56x3x3x16x54x54x8xNCHWxFP16x0x0x1x1x1x1x1xF, key {KEY}",
    ],
)
def test_surroundings_do_not_change_the_reading(text, caplog):
    assert keys(text) == [KEY]
    assert not caplog.records


def test_several_lines_give_their_problems_in_order_without_repeats():
    text = f"conv -F 4\n{KEY} {DEFAULTS[1]}\nMIOpenDriver conv && {COMMAND}"
    assert keys(text) == [DEFAULTS[2], KEY, DEFAULTS[1], DEFAULTS[0]]


def test_parse_refuses_a_command_that_means_three_problems():
    with pytest.raises(InvalidProblem, match="3 problems"):
        ConvProblem.parse("MIOpenDriver conv")


def test_each_unknown_flag_warns_once(caplog):
    with caplog.at_level(logging.WARNING, "heurcache"):
        assert keys(f"convfp16 --colour 1 --quiet {FLAGS}\n{COMMAND} --colour 0") == [KEY]
    assert caplog.messages == [
        "line 1: ignored the unknown flag '--colour'",
        "line 1: ignored the unknown flag '--quiet'",
    ]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("MIOpenDriver bnorm -n 5 -c 33 -H 27 -W 1 -m 1", "bnorm"),
        ("MIOpenDriver conv -c 30 -k 64 -g 4", "group"),
        ("MIOpenDriver conv -H 2 -W 2 -y 7 -x 7", "output"),
        ("gemmfp16 --a_w 32", "gemmfp16"),
        ("MIOpenDriver convfp64 -n 1", "convfp64"),
        ("conv -n 1.5", "batchsize.*'1.5'"),
        ("conv -n 1,024", "batchsize"),
        ("conv -n 0", "batchsize.*at least 1"),
        ("conv -n 99999999999", "batch size"),
        ("conv -n -c 3", "-n has no value"),
        ("conv -n 1 2 -c 3", "'2' stands where a flag should"),
        ("conv -n 1 (batch size) -c 3", "stands where a flag should"),
        ("conv -H 2*28 -c 3", "in_h"),
        ("conv -n 1 $SHAPE", "shell variable"),
        ("conv -u 0 -z same", "stride"),
        ("conv -p -1", "pad_h"),
        ("conv -F 8", "forw"),
        ("conv -_ 4", "spatial_dim"),
        ("conv -m dw", "mode"),
        ("conv -I NWHC", "layout"),
        ("conv -U int4", "in_cast_type"),
        ("conv -Z 1", "vector_length"),
        ("conv -m trans -Y 1", "trans_output_pad"),
        ("conv -m trans -H 1 -p 2", "output"),
        ("512-1-1-7x7-4096-1-1-8-0x0-1x1-1x1-0-NCHW-FP32-F", "output"),
        (KEY[:30], "not a find-db key"),
        (f"{KEY}\n{KEY[:30]}", "line 2: .* not a find-db key"),
        (f"{KEY}\n{KEY.replace('56', '5.6', 1)}", "line 2: .* not a find-db key"),
        (PERF_KEY[2:], "not a perf-db key"),
        ("", "no convolution"),
        ("hello", "no convolution in 'hello'"),
        (None, "must be text"),
    ],
)
def test_errors_name_the_cause(text, named):
    with pytest.raises(InvalidProblem, match=named):
        ConvProblem.parse_all(text)


WORDS = st.one_of(
    st.sampled_from([f"-{name}" for name in LONG_NAMES]),
    st.sampled_from(["conv", "MIOpenDriver", "trans", "same", "NHWC", "\\\n", "'", "`", "\n", KEY]),
    st.integers(-2, 9).map(str),
    st.integers().map(str),
    st.text(max_size=4),
)


@settings(max_examples=200)
@given(st.sampled_from(["conv ", KEY, PERF_KEY]), st.integers(0, 60), st.lists(WORDS, max_size=10))
def test_any_text_gives_problems_or_invalid_problem(start, cut, words):
    try:
        problems = ConvProblem.parse_all(start[:cut] + " ".join(words) + start[cut:])
    except InvalidProblem:
        return
    assert problems
    assert [ConvProblem.parse(problem.key) for problem in problems] == problems
