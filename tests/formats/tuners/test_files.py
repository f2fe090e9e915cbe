"""The reader of each tuner's file, on made-up fixtures that contain that format's pitfalls."""

import gzip
import json
from math import inf
from pathlib import Path

import pytest

from heurcache import InvalidInput
from heurcache.formats.tuners import base, detection
from heurcache.formats.tuners.gathering import gather

FIXTURES = Path(__file__).parents[2] / "fixtures" / "tuners"

BLUR, T4 = {"size_x": 640, "size_y": 480}, {"file": "t4"}
SOFTMAX = {"key_0": 300, "key_1": True, "dtype": "torch.bfloat16", "dtype_2": "torch.int32"}
ADDMM = {"m": 48, "n": 96, "k": 320, "dtype": "torch.bfloat16", "layout": "BNT"}
BMM = {"m": 10, "n": 30, "k": 20, "batch": 6}
TRITON_MM = {"choice": "triton_mm", "ACC_TYPE": "tl.float32"}
FEATURES = {"m": 8, "k": 16, "n": 24, "mat1_dtype": "torch.float16"}
TILES = {"BLOCK_M": 16, "BLOCK_K": 32, "BLOCK_N": 64, "num_stages": 2, "num_warps": 4}
TN = {"op": "Gemm", "dtype": "Half", "transA": "T", "transB": "N", "m": 96, "n": 8, "k": 320}
BATCHED = {"op": "GemmStridedBatched", "dtype": "float", "transA": "N", "m": 10, "n": 20, "k": 30}
SCALED = {"op": "ScaledGemm", "dtype": "Float8_e4m3fn_Float8_e5m2_Half", "rowwise": 1}
LT = {"transA": "T", "transB": "N", "batch_count": 1, "m": 100, "n": 200, "k": 500, "lda": 512}
GEMM = {"m": 40, "n": 50, "k": 60, "A": "f16:column"}


def solution(index, tile_m):
    name = f"Cijk_Alik_MT{tile_m}x16x8_SN"
    return {"solution_index": index, "solution": name, "tile_m": tile_m, "tile_n": 16, "tile_k": 8}


EXPECTED = {
    "kernel-tuner.json": [
        (BLUR, {"threads": 32, "mode": "row"}, 12.5),
        (BLUR, {"threads": 64, "mode": "row"}, inf),
        (BLUR, {"threads": 128, "mode": "row"}, inf),
        (BLUR, {"threads": 32, "mode": "tile"}, inf),
        (BLUR, {"threads": 64, "mode": "tile"}, 2.25),
    ],
    "t4.json": [
        (T4, {"threads": threads}, time)
        for threads, time in {32: 3.5, 64: 1.5, 96: 4.5, 128: inf, 256: inf}.items()
    ],
    "softmax.autotune.json": [
        (SOFTMAX, {"BLOCK": 128, "num_warps": 2}, 0.5),
        (SOFTMAX, {"BLOCK": 512, "num_warps": 4, "maxnreg": 96}, 0.375),
        (SOFTMAX, {"BLOCK": 4096, "num_warps": 8}, inf),
    ],
    "inductor.log": [
        (ADDMM, TRITON_MM | {"BLOCK_M": 16, "num_warps": 2}, 0.02),
        (ADDMM, {"choice": "bias_addmm"}, 0.025),
        (ADDMM, TRITON_MM | {"BLOCK_M": 256, "num_warps": 8}, inf),
        (BMM, {"choice": "bmm"}, inf),
        (BMM, {"choice": "triton_bmm", "BLOCK_M": 16, "num_warps": 2}, 0.01),
        (BMM, {"choice": "triton_bmm", "BLOCK_M": 32, "num_warps": 4}, 0.04),
    ],
    "autoheuristic.txt": [
        (FEATURES, {"choice": "extern_mm"}, 0.5),
        (FEATURES, {"choice": "triton", **TILES}, inf),
        (FEATURES, {"choice": "extern_mm"}, 125.5),
    ],
    "tunableop.csv": [
        (TN, {"solution": "Default"}, 0.25),
        (TN | BATCHED | {"batch_count": 6, "lda": 16}, {"solution": "Gemm_Rocblas_-77"}, None),
        (TN | SCALED, {"solution": "Gemm_Hipblaslt_TN_9"}, 0.5),
        (TN | {"n": 16}, {"solution": "Gemm_Hipblaslt_6"}, inf),
    ],
    "hipblaslt.log": [
        (LT | {"a_type": "f16_r"}, solution(7, 32), inf),
        (LT | {"a_type": "f16_r"}, solution(9, 64) | {"splitK": 4}, 0.025),
        (LT | {"a_type": "f16_r"}, solution(9, 64), 0.1255),
    ],
    "cutlass.csv": [
        (GEMM, {"Operation": "op_32_n", "cta_m": 32}, 0.5),
        (GEMM, {"Operation": "op_64_n", "cta_m": 64}, inf),
        (GEMM, {"Operation": "op_96_n", "cta_m": 96}, 0.75),
        (GEMM | {"A": "f16:row"}, {"Operation": "op_32_t", "cta_m": 32}, inf),
        (GEMM | {"m": 80}, {"Operation": "op_32_n", "cta_m": 32}, inf),
    ],
    "converted-1.csv": [
        ({"m": 64, "device": "x"}, {"m": 16, "act": "=relu"}, 0.5),
        ({"m": 64, "device": "x"}, {"m": 32}, inf),
    ],
}


def text_of(name):
    return (FIXTURES / name).read_text()


@pytest.fixture
def read(tmp_path):
    def run(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return gather([str(tmp_path / name)])

    return run


def run_tuples(gathered):
    return [(run.problem, run.config, run.time_ms) for run in gathered.runs]


def prefixed(text, prefix):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize(
    "save",
    [
        str,
        str.rstrip,
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: gzip.compress(text.encode("utf-8-sig")),
    ],
    ids=["plain", "no last line end", "windows", "gzip"],
)
def test_every_run_is_read(read, name, save):
    assert run_tuples(read(name, save(text_of(name)))) == EXPECTED[name]


@pytest.mark.parametrize(
    ("name", "kernel", "device"),
    [
        ("kernel-tuner.json", "blur", "NVIDIA A100-PCIE-40GB"),
        ("softmax.autotune.json", "softmax", ""),
        ("autoheuristic.txt", "mm", "sm90"),
        ("tunableop.csv", "gemm", "gfx90a, hipBLASLt 1000-abc"),
        ("hipblaslt.log", "gemm", "AMD Instinct MI210 gfx90a"),
    ],
)
def test_a_file_names_its_kernel_and_device(read, name, kernel, device):
    assert {(run.kernel, run.device) for run in read(name, text_of(name)).runs} == {
        (kernel, device)
    }


@pytest.mark.parametrize("name", ["inductor.log", "hipblaslt.log", "cutlass.csv"])
def test_lines_are_found_late_in_a_log_and_behind_a_prefix(read, name, monkeypatch):
    monkeypatch.setattr(detection, "_CHUNK_CHARS", 300)
    before = text_of("triton.log") + "loss 0.5, lr 0.1\n" * 300
    log = prefixed(before + text_of(name), "\x1b[36m(Worker pid=7)\x1b[0m 12:00:01 INFO ")
    assert run_tuples(read("job.out", log)) == EXPECTED[name]


@pytest.mark.parametrize("name", ["cutlass.csv", "converted-1.csv"])
def test_a_file_that_a_spreadsheet_saved_with_decimal_commas_is_read(read, name):
    assert (
        run_tuples(read(name, text_of(name).replace(",", ";").replace(".", ","))) == EXPECTED[name]
    )


@pytest.mark.parametrize("name", ["kernel-tuner.json", "tunableop.csv", "cutlass.csv"])
def test_a_file_cut_anywhere_gives_only_runs_that_were_in_it(read, name):
    text, counts = text_of(name), set()
    for length in range(len(text) // 2, len(text)):
        try:
            runs = run_tuples(read(name, text[:length]))
        except InvalidInput:
            continue
        fields = 2 if name == "tunableop.csv" else 3  # A winner's time is never used.
        assert [run[:fields] for run in runs] == [
            run[:fields] for run in EXPECTED[name][: len(runs)]
        ]
        counts.add(len(runs))
    assert len(counts) >= 3


@pytest.mark.parametrize("name", ["autoheuristic.txt", "hipblaslt.log"])
def test_a_time_that_was_cut_short_is_not_read_as_a_fast_run(read, name):
    gathered = read(name, text_of(name).partition("125.5")[0] + "1")
    assert run_tuples(gathered) == EXPECTED[name][:2]
    assert gathered.skipped == {base.DAMAGED: 1}


def test_a_cache_that_was_resumed_after_a_torn_record(read):
    text = text_of("kernel-tuner.json").replace('"times": [12, 13], "compile_time": 0.1},', '"ti')
    gathered = read("cache", text.replace("}}\n}", "},"))
    assert run_tuples(gathered) == EXPECTED["kernel-tuner.json"][1:]
    assert "skipped 1 torn or damaged" in gathered.describe()


def test_a_cache_with_sorted_keys_and_another_objective(read):
    cache = json.loads(text_of("kernel-tuner.json")) | {"objective": "GFLOP/s", "problem_size": "n"}
    cache["cache"]["32,row"]["GFLOP/s"] = "RuntimeFailedConfig"
    gathered = read("a.json", json.dumps(cache, sort_keys=True, indent=4))
    assert [(run.problem, run.time_ms) for run in gathered.runs if run.time_ms < inf] == [
        ({"file": "a"}, 2.25)
    ]
    assert "tuned for 'GFLOP/s'" in gathered.notes[0]


def test_the_blocks_of_several_processes_are_kept_apart(read):
    lines = text_of("inductor.log").splitlines(keepends=True)[1:]
    first, second = lines[:7], lines[7:]

    def interleaved(first_tag, second_tag):
        pairs = zip(first, ["\n", "\n", *second], strict=True)
        return "".join(first_tag + line + second_tag + other_line for line, other_line in pairs)

    assert run_tuples(read("log", interleaved("[rank0]:", "[rank1]:"))) == EXPECTED["inductor.log"]
    with pytest.raises(InvalidInput, match="skipped 6 mixed with another process's"):
        read("log", interleaved("", ""))


def test_a_row_with_no_time_is_skipped_even_if_the_header_has_an_empty_name(read):
    gathered = read("log", text_of("hipblaslt.log").replace("Gflops,us\n", "Gflops,,us\n"))
    assert (run_tuples(gathered), gathered.skipped) == (
        EXPECTED["hipblaslt.log"][:2],
        {base.DAMAGED: 2},
    )


def test_the_stride_of_a_convolution_is_part_of_its_problem(read):
    log = "AUTOTUNE convolution(1x3, 8x3)\n  convolution 1.0 ms 100.0%\n"
    log += "  triton_convolution2d_0 2.0 ms 50.0% BLOCK_M=16, STRIDE_H=2, num_warps=4\n"
    problem = {"size0_0": 1, "size0_1": 3, "size1_0": 8, "size1_1": 3, "STRIDE_H": 2}
    config = {"choice": "triton_convolution2d", "BLOCK_M": 16, "num_warps": 4}
    assert run_tuples(read("log", log)) == [
        (problem, {"choice": "convolution"}, 1),
        (problem, config, 2),
    ]


def test_choices_without_settings_or_names_stay_apart_and_get_a_note(read):
    old = "AUTOTUNE mm(2x3, 3x4)\n  triton_mm_1 1.0 ms 100.0%\n  triton_mm_0 2.0 ms 50.0%\n"
    gathered = read("log", old)
    assert [run.config["choice"] for run in gathered.runs] == ["triton_mm_1", "triton_mm_0"]
    assert "only by a counter" in gathered.notes[0]
    bare = [line for line in text_of("hipblaslt.log").splitlines() if "--" not in line]
    gathered = read("log", "\n".join(bare))
    assert [run.config["solution"] for run in gathered.runs] == [f"unnamed_{i}" for i in range(3)]
    assert "--print_kernel_info" in gathered.notes[0]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("triton.log", str, r"\(Triton printed log\) holds no times.*TRITON_CACHE_AUTOTUNING=1"),
        ("tunableop.csv", lambda _: "GemmTunableOp_Half_TN,tn_1_2_3\n", "no times.*1 not tuned"),
        ("t4.json", lambda text: text[:-9], "JSON is damaged or cut short: .* line 10"),
        ("t4.json", lambda text: text.replace('"us"', '"cycles"'), "unit of time is 'cycles'"),
        ("t4.json", lambda text: text.replace(": 32", ": " + "[" * 10**5), "nested too deeply"),
        ("t4.json", lambda text: text.replace(": 32", ": 1" + "0" * 30), "beyond the limit"),
        ("kernel-tuner.json", lambda text: text[:-4] + '\n"x": {,' * 999, "more than 100"),
        (
            "converted-1.csv",
            lambda text: text.replace("problem,m", "m,problem"),
            "not in the order",
        ),
        ("converted-1.csv", lambda text: text.replace(",1\n", ",2\n"), "Upgrade heurcache"),
    ],
)
def test_the_error_names_the_file_and_its_fault(read, name, change, message):
    with pytest.raises(InvalidInput, match=f"{name}.*{message}"):
        read(name, change(text_of(name)))


@pytest.mark.parametrize(
    ("name", "problems", "timings", "fastest"),
    [
        ("kerneltuner-vector-add.json", 1, 15, 0.0317577),
        ("kerneltuner-convolution-unclosed.json", 1, 192, 1.73327),
        ("t4-convolution-a100.json", 1, 54, 1.21507),
        ("inductor-mm.log", 1, 10, 0.013),
        ("inductor-cpu-2.13.log", 1, 2, 0.0147),
        ("tunableop-gfx1151.csv", 2038, 2038, 77.281),
        ("tunableop-gfx942-old.csv", 7, 6, 0.182),
        ("hipblaslt-bench-old.log", 1, 1, 0.02454),
        ("hipblaslt-bench-readme.log", 2, 2, 0.0104),
        ("cutlass-profiler-stdout.log", 12, 8, 481.022),
    ],
)
def test_real_files(data, name, problems, timings, fastest):
    runs = gather([str(data / "tuner-samples" / name)]).runs
    assert len({repr(run.problem) for run in runs}) == problems
    assert sum(run.time_ms < inf for run in runs) == timings
    first = min(run.time_ms for run in runs if run.problem == runs[0].problem)
    assert first == pytest.approx(fastest, rel=1e-5)
