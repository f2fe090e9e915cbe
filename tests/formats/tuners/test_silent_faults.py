"""Files that could be read as something that they do not say."""

from math import inf
from pathlib import Path

import pytest

from heurcache import InvalidInput
from heurcache.formats.reading import read_datasets
from heurcache.formats.tuners.base import DAMAGED, UNREADABLE_TIME
from heurcache.formats.tuners.gathering import gather

FIXTURES = Path(__file__).parents[2] / "fixtures" / "tuners"
RESULT = "GemmTunableOp_Half_TN,tn_96_8_320"


@pytest.fixture
def read(tmp_path):
    def run(text):
        (tmp_path / "file").write_text(text)
        return gather([str(tmp_path / "file")])

    return run


def changed(name, old, new):
    text = (FIXTURES / name).read_text()
    assert old in text
    return text.replace(old, new, 1)


def times(gathered):
    return [run.time_ms for run in gathered.runs]


@pytest.mark.parametrize(
    ("name", "old", "new", "lost_ms", "place"),
    [
        ("cutlass.csv", ",0.5,", ",0.5.1,", 0.5, ", line 2"),
        ("cutlass.csv", ",0.5,", ",#####,", 0.5, ", line 2"),
        ("cutlass.csv", ",0.5,", ",,", 0.5, ", line 2"),
        ("hipblaslt.log", ",800,25,", ",800,2S,", 0.025, ", line 9"),
        ("inductor.log", "0.0250 ms", "0.02[W]50 ms", 0.025, ", line 6"),
        ("autoheuristic.txt", ",0.5\n", ",0.5x\n", 0.5, ", line 3"),
        ("kernel-tuner.json", '"time": 12.5', '"time": "12..5"', 12.5, ""),
        ("softmax.autotune.json", "0.375", '"quick"', 0.375, ""),
        ("t4.json", "3.5", '"3.5.0"', 3.5, ""),
    ],
)
def test_a_time_that_cannot_be_read_is_no_failure(read, name, old, new, lost_ms, place):
    expected = times(read(changed(name, old, old)))
    expected.remove(lost_ms)
    gathered = read(changed(name, old, new))
    assert times(gathered) == expected
    assert gathered.skipped[UNREADABLE_TIME] == 1
    assert f"file{place}: cannot read" in gathered.describe()


@pytest.mark.parametrize(
    ("cell", "time_ms"),
    [('"1,234.5"', 1234.5), ('"1.234,5"', 1234.5), ("OOM", inf), ("-nan", inf)],
)
def test_other_spellings_of_a_time(read, cell, time_ms):
    assert times(read(changed("cutlass.csv", ",0.5,", f",{cell},")))[0] == time_ms


@pytest.mark.parametrize(("old", "new"), [("passed", "pas"), (",32,80,9,9,0.5", ",80,9,9,0.5")])
def test_a_garbled_cutlass_row_is_neither_a_failure_nor_a_time(read, old, new):
    gathered = read(changed("cutlass.csv", old, new))
    assert (times(gathered), gathered.skipped) == ([inf, 0.75, inf, inf], {DAMAGED: 1})


def cuda_file(device, version="130101"):
    return (
        f"Validator,PT_VERSION,2.14.1\nValidator,CUBLASLT_VERSION,{version}\n"
        f"Validator,CUDA_DEVICE,{device}\n{RESULT},Default,0.5\n"
    )


def hipblaslt_winners(compute_units, version="a1"):
    return (
        f"Git Version: {version}\n"
        "transA,transB,m,n,k,hipblaslt-Gflops,us,solution_index,gcnArchName,CUs\n"
        f"T,N,8,8,8,1,2.5,7,gfx942:xnack-,{compute_units}\n"
    )


@pytest.mark.parametrize(
    "texts",
    [
        (cuda_file("9.0:NVIDIA H200"), cuda_file("9.0:NVIDIA H20")),
        (cuda_file("8.9:NVIDIA L4"), cuda_file("8.9:NVIDIA L4", "120300")),
        (hipblaslt_winners(304), hipblaslt_winners(80)),
        (hipblaslt_winners(304), hipblaslt_winners(304, "b2")),
    ],
)
def test_winners_of_unlike_devices_or_libraries_are_not_mixed(tmp_path, texts):
    for name, text in {"a": texts[0], "b": texts[1], "joined": "".join(texts)}.items():
        (tmp_path / name).write_text(text)
    for names in (["a", "b"], ["joined"]):
        with pytest.raises(InvalidInput, match="unlike devices"):
            read_datasets([tmp_path / name for name in names])


def test_validators_apply_to_their_own_results_only(read):
    amd = f"Validator,GCN_ARCH_NAME,gfx942:xnack-\n{RESULT},Default,0.5\n"
    cuda = cuda_file("8.9:NVIDIA L4")
    name = "NVIDIA L4 sm89, cuBLASLt 130101"
    assert [run.device for run in read(amd + cuda).runs] == ["gfx942", name]
    assert read("".join(sorted(cuda.splitlines(True)))).runs[0].device == name
    with pytest.raises(InvalidInput, match="line 6 gives 'CUDA_DEVICE' a second value"):
        read("".join(sorted((cuda + cuda_file("9.0:NVIDIA H200")).splitlines(True))))


@pytest.mark.parametrize("cell", ["note", "7", ""])
@pytest.mark.parametrize("position", range(5))
def test_an_extra_column_hides_no_failed_winner(read, position, cell):
    rows = [f"{RESULT},Gemm_Rocblas_5,0.5".split(","), f"{RESULT}0,Default,inf".split(",")]
    for row in rows:
        row.insert(position, cell)
    text = "Validator,PT_VERSION,2.9\n" + "".join(",".join(row) + "\n" for row in rows)
    found = [(run.config["solution"], run.time_ms) for run in read(text).runs]
    assert found == [("Gemm_Rocblas_5", 0.5), ("Default", inf)]


def test_a_winner_that_failed_in_other_words_is_no_winner(read):
    assert times(read(f"{RESULT},Default,error\n")) == [inf]
    with pytest.raises(InvalidInput, match="line 2: winner is 'FALSCH', not true or false"):
        read("problem,m,configuration,tile,time_ms,winner,table_format\n1,8,1,64,,FALSCH,1\n")


def test_a_wrong_result_is_seen_through_decimal_commas(read):
    log = "transA;transB;m;n;k;hipblaslt-Gflops;us;norm_error\nT;N;8;8;8;1;2,5;0,9\n"
    assert times(read(log)) == [inf]


def inductor_block(op, dtype, settings):
    rows = [
        f"  triton_{op}_{index} 0.5 ms 100.0% BLOCK_M={tile}, {settings}, num_warps=4\n"
        for index, tile in enumerate((64, 128))
    ]
    return f"AUTOTUNE {op}(2x4x64)\ndtypes: torch.{dtype}\n{''.join(rows)}"


@pytest.mark.parametrize(
    ("op", "dtype", "settings", "of_problem"),
    [
        (
            "flex_attention",
            "float16",
            "HAS_FULL_BLOCKS=True, QK_HEAD_DIM=80, QK_HEAD_DIM_ROUNDED=128, SM_SCALE=5e, 05, NEW=3",
            {"HAS_FULL_BLOCKS": True, "QK_HEAD_DIM": 80, "SM_SCALE": 5e-05, "NEW": 3},
        ),
        ("flex_decoding", "float16", "SAFE_M_BOUNDARY=True, V_HEAD_DIM=64", {"V_HEAD_DIM": 64}),
        ("mm", "float32", "ALLOW_TF32=True, EVEN_K=True", {"ALLOW_TF32": True}),
        ("mm", "float16", "ALLOW_TF32=True, USE_FAST_ACCUM=False, A_ROW_MAJOR=True", {}),
        ("scaled_mm", "float8_e5m2", "USE_FAST_ACCUM=True", {"USE_FAST_ACCUM": True}),
        ("convolution", "float16", "CONV_STRIDE=2, UNROLL=False", {"CONV_STRIDE": 2}),
    ],
)
def test_only_what_inductor_tunes_is_configuration(read, op, dtype, settings, of_problem):
    run = read(inductor_block(op, dtype, settings)).runs[0]
    assert run.config == {"choice": f"triton_{op}", "BLOCK_M": 64, "num_warps": 4}
    assert {name: value for name, value in run.problem.items() if name.isupper()} == of_problem


def test_an_unknown_flex_setting_that_varies_within_a_block_is_tuned(read):
    log = inductor_block("flex_attention", "float16", "NEW=1").replace("NEW=1", "NEW=2", 1)
    assert [run.config["NEW"] for run in read(log).runs] == [2, 1]


def test_choices_under_an_unreadable_heading_join_no_other_block(read):
    block = inductor_block("mm", "float16", "GROUP_M=8")
    gathered = read(block + block.replace("2x4x64", "s0x64"))
    assert (len(gathered.runs), gathered.skipped.total()) == (2, 2)
