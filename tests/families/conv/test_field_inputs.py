"""What real logs and reports hold besides clean commands and keys."""

import pytest

from heurcache import ConvProblem, InvalidProblem, read_problems

TAG = "MIOpen(HIP): Command [LogCmdConvolution] "
COMMAND = (
    "./bin/MIOpenDriver convbfp16 -n 16 -c 48 -H 28 -W 28 -k 96 -y 3 -x 3 -p 1 -q 1 -u 1 -v 1 "
    "-l 1 -j 1 --in_layout NHWC --fil_layout NHWC --out_layout NHWC -m conv -g 24 -F 1 -t 1"
)
KEY = "48-28-28-3x3-96-28-28-16-1x1-1x1-1x1-0-NHWC-NHWC-NHWC-BF16-F_g24"
FIRST = KEY.replace("-16-", "-8-")
TRANSPOSED = (
    "./bin/MIOpenDriver conv -n 1 -c 8 -H 5 -W 5 -k {} -y 3 -x 3 -p 1 -q 1 -u 1 -v 1 -l 1 -j 1 "
    "-m trans -g 4 -F 1 -t 1"
)


def keys(text):
    return [problem.key for problem in ConvProblem.parse_all(text)]


@pytest.fixture
def file_keys(tmp_path):
    def read(text):
        (tmp_path / "run.log").write_text(text)
        return [problem.key for problem in read_problems(tmp_path / "run.log")]

    return read


@pytest.mark.parametrize(
    ("text", "channels", "warning"),
    [
        (TAG + TRANSPOSED.format(3), 12, ""),
        (TAG + TRANSPOSED.format(4), 16, ""),
        (
            f"[conv job] 7 MIOpen 1.5: Command [LogCmdFindConvolution] {TRANSPOSED.format(4)}",
            16,
            "",
        ),
        (f"MIOpen(OpenCL): miopenConvolutionForward: {TRANSPOSED.format(4)}", 16, ""),
        (TRANSPOSED.format(3), 12, "for one group"),
        (TRANSPOSED.format(4), 4, "the total"),
        ("conv -n 1 -c 8 -H 5 -W 5 -k 4 -p 1 -q 1 -m trans -g 4 -F 1", 4, ""),
    ],
)
def test_a_logged_transposed_layer_has_k_for_one_group(caplog, text, channels, warning):
    assert keys(text) == [f"8-5-5-3x3-{channels}-5-5-1-1x1-1x1-1x1-0-NCHW-FP32-B_g4"]
    assert warning in caplog.text if warning else not caplog.records


def test_an_ambiguous_transposed_command_is_reported(caplog):
    with pytest.raises(InvalidProblem, match="give -k 12"):
        keys("conv -c 8 -k 3 -g 4 -m trans")
    keys(TAG + TRANSPOSED.format(3).replace("-u 1", "-u 2"))
    assert "output padding" in caplog.text


@pytest.mark.parametrize(
    ("command", "suffix"),
    [
        ("conv -F 1 -t 1 -M 0 -S 3", "FP32-F_cxTF32"),
        ("conv -F 2 -g 3 -k 3 --math_type 0", "FP32-B_g3_cxTF32"),
        ("conv -F 1 -M 1", "FP32-F"),
        ("convfp16 -F 1 -M 0", "FP16-F"),
    ],
)
def test_math_type(caplog, command, suffix):
    assert ConvProblem.parse(command).key.endswith(suffix)
    assert not caplog.records


@pytest.mark.parametrize(
    ("invoker", "key"),
    [
        ("48x28x28x3x3x96x28x28x16xNHWCxNHWCxNHWCxBF16x1x1x1x1x1x1x24xFxDefault", KEY),
        (
            "8x5x6x1x3x4x9x8x2xNCHWxFP32xTF32xx0x0x2x1x1x1x1xWxScalexGPURef",
            "8-5-6-1x3-4-9-8-2-0x0-2x1-1x1-0-NCHW-FP32-W_cxTF32",
        ),
        (
            "4x7x8x9x1x3x3x6x7x6x7x2xNCDHWxFP16xciFP8coBF8x0x0x0x1x1x1x1x1x1x2xF",
            "4-7-8-9-1x3x3-6-7-6-7-2-0x0x0-1x1x1-1x1x1-0-NCDHW-FP16-F_g2_ciFP8_coBF8",
        ),
        (
            "4x8x8x1x1x4x8x8x1xNCHWxINT8INT8INT32x0x0x1x1x1x1x1xFxBilinear",
            "4-8-8-1x1-4-8-8-1-0x0-1x1-1x1-0-NCHW-INT8INT8INT32-F",
        ),
    ],
)
def test_invoker_keys(invoker, key):
    assert keys(invoker) == keys(f"Info2 [GetInvoker] for problem {invoker} and solver") == [key]


@pytest.mark.parametrize("strides", ["_si_75264-1-2688-96", "_si_9x1x8x7_so_9x1x8x7_sw_18x1x6x2"])
def test_strides_are_dropped_with_a_warning(caplog, file_keys, strides):
    assert keys(KEY + strides) == [KEY]
    assert file_keys(f"{KEY}{strides}=fft:1,0,a\nLooking for key {KEY}{strides} in file") == [KEY]
    assert "as if the tensors were packed (1 line)" in caplog.messages[0]
    assert "(2 lines)" in caplog.messages[1]


@pytest.mark.parametrize(
    "text",
    [
        *(f"MIOpenDriver {op} -n 8 -c 4" for op in ("conv$P", "conv${P}", 'conv"$P"', "conv%P%")),
        *(f"MIOpenDriver {op} -n 8 -c 4" for op in ("$OP", '"${OP}"', "convfp$BITS", "conv{t}")),
        *(f"conv -n {n} -c 4" for n in ("$N", "${N}", "$((2 * N))", "$(nproc)", "1$N", "%N%")),
        *(f"conv -n {n} -c 4" for n in ("$env:N", "{n}", "{{ n }}", "%d", '"$1"', "!N!")),
        *(f"MIOpenDriver conv {rest}" for rest in ("$ARGS", '"$@"', "$A -F 1", "-n 8 ${MORE}")),
        *(f"MIOpenDriver conv {rest}" for rest in ("-$FLAG 8", "--in_layout=$L", "--new $X")),
        *(
            f"conv -F 1 {rest}"
            for rest in ("-n `nproc` -c 4", "-n <N>", '-n 1"$N"', "<more flags>")
        ),
        "conv$P -n 8 -c 4",
        "convfp16 $SHAPE -F 1",
        "$DRIVER conv -n $N -c $C",
        f"{TAG}MIOpenDriver conv -n $N",
    ],
)
def test_a_variable_is_refused(text, file_keys):
    with pytest.raises(InvalidProblem, match=r"line 2: .*variable"):
        file_keys(f"{KEY}\n{text}\n")


def test_flags_after_a_harmless_variable_are_still_read():
    command = COMMAND.replace("./bin", "${ROCM}/bin").replace("-c 48", "-C ${DIR} -i $(f) -c 48")
    assert keys(f"{command} > $LOG") == [KEY]


@pytest.mark.parametrize(
    ("line", "seen_from", "whole_from"),
    [
        (TAG + COMMAND, len(TAG), len(TAG + COMMAND) - len(" -t 1")),
        (COMMAND, len("./bin/MIOpenDriver c"), len(COMMAND) - len(" -t 1")),
        (f"{KEY}=fft:1,0,a", 3, len(KEY) + 1),
    ],
    ids=["logged", "listed", "record"],
)
def test_a_file_cut_anywhere_gives_no_wrong_problem(caplog, file_keys, line, seen_from, whole_from):
    first = line.replace("-n 16", "-n 8").replace(KEY, FIRST)
    for end in range(len(line) + 1):
        caplog.clear()
        found = file_keys(f"{first}\n{line[:end]}")
        assert found == [FIRST, KEY][: 1 + (end >= whole_from)], line[:end]
        if seen_from <= end < whole_from:
            assert "skipped 1 unusable" in caplog.text or "cut short" in caplog.text, line[:end]


@pytest.mark.parametrize(
    "truncated",
    [
        TAG + COMMAND[:60] + "\n",
        TAG + COMMAND[:57],
        TAG + COMMAND[:59] + "Epoch 3 done\n",
        KEY[:33] + "\n",
        KEY[:-2] + "\n",
        f"{KEY}_si_75264-1\n",
        "2x64x56x56x1x3x3x1x16x8x0x0x0x1x1\n",
        "conv -n 4 -c\n",
    ],
)
def test_a_truncated_line_within_a_file_is_skipped(caplog, file_keys, truncated):
    assert file_keys(f"{FIRST}\n{truncated}{TAG}{COMMAND}\n") == [FIRST, KEY]
    assert "skipped 1 unusable keys or commands" in caplog.text
    assert "line 2" in caplog.text


@pytest.mark.parametrize(
    "rest",
    [
        "-c",
        "-",
        "--in_chan",
        "...",
        "-c 6...",
        "\N{HORIZONTAL ELLIPSIS}",
        "[...] -F 1",
        "\\",
        "\\\n",
    ],
)
def test_a_pasted_command_that_breaks_off_is_refused(rest):
    with pytest.raises(InvalidProblem, match="cut short"):
        keys(f"MIOpenDriver conv -n 8 {rest}")


def test_a_line_without_its_start_does_not_change_the_one_above(caplog, file_keys):
    assert file_keys(f"{TAG}{COMMAND}\n-W 9 -k 48 -m conv -g 1 -F 2 -t 1\n") == [KEY]
    assert "whose start is missing" in caplog.text


def test_the_truncated_end_of_a_typed_list_is_skipped(caplog, file_keys):
    assert len(file_keys("conv -n 8 -c 4 -H 28 -W 28 -F 1\nconv -n 8 -c 4 -H 2")) == 1
    assert "line 2: cut short" in caplog.text


def test_short_commands_that_people_type_are_whole(caplog, file_keys):
    assert len(file_keys(f"{TAG}{COMMAND}\nconv -n 8 -c 4 -F 1 ...\nconv -n 8 -c 5")) == 5
    assert not caplog.records


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("bin/ckProfiler grouped_conv_bwd_weight 1 2 0 1 0 1 2 1 4 8 8 3 3 9 9", "ckProfiler"),
        ("./bin/test_conv2d --half --cmode convfp16 --pmode default --input 1 8 9 9", "test-prog"),
        ("test_immed_conv3d --float --input 1, 8, 4, 9, 9 --weights 8, 8, 1, 1, 1", "test-program"),
        (
            "MIOpen(HIP): miopenStatus_t miopenConvolutionForward(miopenHandle_t, float){",
            "API-call",
        ),
        ("MIOpen(HIP): miopenFindConvolutionBackwardDataAlgorithm({", "API-call"),
        ("self.up = nn.ConvTranspose2d(8, 4, 3)", "PyTorch"),
        ("y = torch.nn.functional.conv3d(x, w, padding=1)", "PyTorch"),
        ("aten::miopen_convolution  12.5%  3.1ms", "PyTorch"),
        (
            "void ck::kernel_grouped_conv_fwd_xdl_cshuffle_v3<ck::GridwiseGemm<float>>()",
            "CK kernel",
        ),
        ("_ZN2ck16tensor_operation6device12_GLOBAL__N_149kernel_grouped_conv_fwdI", "CK kernel"),
        ("I! CuDNN (v8) function cudnnConvolutionForward() called:", "cuDNN"),
        ("for problem 48x28x28x3x3x96x28x28x16xNCHWxFP32x1x", "invoker keys that are cut"),
    ],
)
def test_a_form_that_is_not_read_is_named_and_counted(caplog, file_keys, line, named):
    assert file_keys(f"{line}\n{KEY}\n{line}\n") == keys(f"{KEY}\n{line}") == [KEY]
    in_file, pasted = caplog.messages
    assert named in in_file
    assert "(2 lines): " in in_file
    assert "(1 line): " in pasted
    for read in (keys, file_keys):
        with pytest.raises(InvalidProblem, match=f"did not read .*{named}"):
            read(line)
