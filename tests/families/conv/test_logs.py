import bz2
import gzip
import io
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heurcache import ConvProblem, InvalidProblem, read_problems
from heurcache.families.conv import scan
from heurcache.families.conv.problem import read_log

PREFIX = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver"
LOG = f"""Epoch 1 \N{EM DASH} starting
{PREFIX} convfp16 -n 8 -c 4 -H 9 -W 9 -k 2 -m conv -F 1 -t 1
{PREFIX} bnormfp16 -n 8 -c 2 -H 7 -W 7 -m 1

{PREFIX} convfp16 -n 8 -c 4 -H 9 \\
  -W 9 -k 2 -m conv -F 4 -t 1
{PREFIX} bnormfp16 -n 8 -c 2 -H 7 -W 7 -m 1
layernorm --input 10x32x42x32 -t 1
{PREFIX} convfp16 -n 8 -c 4 -H 9 -W 9 -k 2 -m conv -F 1 -t 1
"""
KEYS = [
    "4-9-9-3x3-2-7-7-8-0x0-1x1-1x1-0-NCHW-FP16-F",
    "2-7-7-3x3-4-9-9-8-0x0-1x1-1x1-0-NCHW-FP16-W",
]
IMPOSSIBLE = "512-1-1-7x7-4096-1-1-8-0x0-1x1-1x1-0-NCHW-FP32-F"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "run.log"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def keys(path):
    return [problem.key for problem in read_problems(path)]


def test_commands_and_listed_keys_are_calls_but_keys_in_messages_are_not(saved):
    other = KEYS[0].replace("FP16", "BF16")
    messages = "".join(f"Info2 [FindRecord] Looking for key {key}\n" for key in (other, *KEYS))
    counts = read_log(saved((messages + LOG) * 1000 + KEYS[1])).counts
    assert [(problem.key, calls) for problem, calls in counts.items()] == [
        (other, 1),
        (KEYS[0], 2000),
        (KEYS[1], 1001),
    ]


def test_other_operations_are_counted(saved):
    path = saved(LOG)
    log = read_log(path)
    assert [problem.key for problem in log.problems] == KEYS
    assert log.notes == [f"{path}: passed over other operations: bnormfp16 (2), layernorm (1)"]


@pytest.mark.parametrize(
    "content",
    [
        LOG.replace("\n", "\r\n").encode("utf-16"),
        b"\xfe\xff" + LOG.encode("utf-16-be"),
        LOG.encode("utf-16-le"),
        LOG.encode("utf-8-sig"),
        LOG.encode("cp1252"),
        LOG.replace("\n", "\r").encode(),
        LOG.rstrip().encode(),
        gzip.compress(LOG.encode("utf-16")),
        bz2.compress(LOG.encode()),
    ],
    ids=range(9),
)
def test_files_as_people_save_them(saved, content):
    assert keys(saved(content)) == KEYS


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(LOG.encode())))
    assert keys("-") == KEYS


@pytest.mark.parametrize("repeats", [1, 2000])
def test_a_bad_convolution_is_reported_with_its_line(saved, repeats):
    path = saved(LOG * repeats + f"{PREFIX} conv -c 30 -g 4\n" + LOG)
    with pytest.raises(InvalidProblem, match=rf"run.log, line {9 * repeats + 1}: groups"):
        read_problems(path)


def test_a_database_is_read_past_its_impossible_records(saved, caplog):
    path = saved("".join(f"{key}=fft:1,0,a\n" for key in (KEYS[0], IMPOSSIBLE, KEYS[1])))
    assert keys(path) == KEYS
    assert "skipped 1 unusable keys" in caplog.text
    assert "line 2: output height" in caplog.text


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (f"{PREFIX} pool -n 1\n" * 3, r"only other operations: pool \(3\)"),
        ("loss 0.3\nloss 0.2\n", "2 unrelated lines, from 'loss 0.3'"),
        ("\n \n", "it is empty"),
        (b"SQLite format 3\0\x10\0", "SQLite"),
        (gzip.compress(LOG.encode())[:-20], "cannot read it"),
        (f"{IMPOSSIBLE}=fft:1,0,a", "line 1: output height"),
        (f"{KEYS[0]}\n{IMPOSSIBLE}", "line 2: output height"),
    ],
    ids=range(7),
)
def test_an_unusable_file_is_an_error_that_names_what_was_found(saved, content, named):
    with pytest.raises(InvalidProblem, match=named):
        read_problems(saved(content))


@pytest.mark.parametrize("path", ["no-such-file", ".", "a\0b", "\ud800", None])
def test_a_bad_path_is_an_invalid_problem(path):
    with pytest.raises(InvalidProblem):
        read_problems(path)


@pytest.mark.parametrize("separator", ["\n", " "])
@pytest.mark.parametrize(
    "mention", [f"{PREFIX} convfp16 -n 8 -c 4 -H 9 \\\n-W 9 -k 2 -m conv -F 1", KEYS[0]]
)
def test_nothing_is_misread_where_a_block_or_a_long_line_is_cut(monkeypatch, separator, mention):
    monkeypatch.setattr(scan, "_BLOCK_LENGTH", 700)
    monkeypatch.setattr(scan, "MAX_COMMAND_LENGTH", 1024)
    for start in range(900, 2200, 7):
        text = separator.join(["." * start, mention, "." * 3000]) + "\nconv -n 0"
        found = scan.Scan("log")
        with pytest.raises(InvalidProblem, match=f"line {text.count(chr(10)) + 1}: --batchsize"):
            found.read(io.StringIO(text))
        assert list(found.problems) == [ConvProblem.parse(KEYS[0])]


@pytest.mark.parametrize("filler", ["." * 99 + "\n", "." * 100, "." * 98 + "\\\n"])
def test_memory_does_not_grow_with_the_file(saved, filler):
    path = saved(filler * 100_000 + "\n" + LOG)
    tracemalloc.start()
    try:
        assert keys(path) == KEYS
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


@settings(max_examples=100)
@given(
    st.sampled_from([LOG.encode(), LOG.encode("utf-16"), gzip.compress(LOG.encode(), mtime=0)]),
    st.integers(0, 500),
    st.integers(0, 40),
    st.binary(max_size=12),
)
def test_any_file_gives_problems_or_invalid_problem(saved, content, at, dropped, junk):
    try:
        problems = read_problems(saved(content[:at] + junk + content[at + dropped :]))
    except InvalidProblem:
        return
    assert len(set(problems)) == len(problems) > 0


def test_every_workload_line_is_read(data, caplog):
    commands = {
        "Inception3_v1_FP16_BS128": 128,
        "Mobilenet_v1_FP32_BS64": 62,
        "Resnet50_v1.5_FP16_BS128": 59,
        "Shufflenet_v2_FP16_BS128": 47,
        "boo_conv_sample_commands": 413,
        "boo_driver_sample_commands": 3,
        "flux2.default": 27,
        "hunyuanvideo.default": 105,
    }
    found = {path.stem: len(read_problems(path)) for path in (data / "workloads").iterdir()}
    assert found == commands
    assert not caplog.records


def test_a_convolution_that_is_commented_out_is_not_read(saved, caplog):
    lines = [f"# {KEYS[1]}", "  #MIOpenDriver conv -n 3 -F 1", f"# {IMPOSSIBLE}", KEYS[0]]
    assert [problem.key for problem in read_problems(saved("\n".join(lines)))] == KEYS[:1]
    assert "2 lines commented out" in caplog.text


def test_a_hash_may_be_a_prompt_or_number_a_line(saved, caplog):
    assert len(read_problems(saved(f"#12 0.53 {PREFIX} conv -F 1 -t 1\n{KEYS[0]}\n"))) == 2
    assert len(read_problems(saved("# MIOpenDriver conv -n 3 -F 1\nDone\n"))) == 1
    assert "root's prompt" in caplog.text
