"""Tuners' files and folders through `convert`, `train`, `eval` and `diff`."""

import csv
import json
import shutil
from math import inf
from pathlib import Path

import pytest

import heurcache
from heurcache import InvalidInput
from heurcache.formats.base import ReadOptions
from heurcache.formats.reading import read_datasets, read_for
from heurcache.model.model import load_model, network_of
from heurcache.training.learners.base import TrainingJob

FIXTURES = Path(__file__).parents[2] / "fixtures" / "tuners"
WITH_RUNS = sorted(path.name for path in FIXTURES.iterdir() if path.name != "triton.log")


def read_dataset(*paths, solver="s", **options):
    """Read files that give a single dataset. A relative path names a fixture."""
    (dataset,) = read_datasets([FIXTURES / path for path in paths], ReadOptions(solver, **options))
    return dataset


def rows_of(path):
    with open(path, newline="") as stream:
        return list(csv.DictReader(stream))


@pytest.fixture
def cache(tmp_path):
    """Triton's cache folder. `add` is fastest with the block that is nearest its size."""

    def write(kernel, size):
        timings = [
            [{"kwargs": {"BLOCK": block}, "num_warps": 4}, [max(block / size, size / block), 0, 9]]
            for block in (16, 256, 4096)
        ]
        folder = tmp_path / "cache" / f"{kernel}{size}"
        folder.mkdir(parents=True)
        document = {"key": [size, "torch.float16"], "configs_timings": timings}
        (folder / f"{kernel}.autotune.json").write_text(json.dumps(document))
        (folder / f"{kernel}.json").write_text('{"hash": "0", "num_warps": 4}')
        (folder / f"{kernel}.cubin").write_bytes(b"\x7fELF\0\0\xff")

    for size in (*range(10, 20), *range(250, 260), *range(4090, 4100)):
        write("add", size)
    write("scan", 77)
    return tmp_path / "cache"


@pytest.mark.parametrize("name", WITH_RUNS)
def test_the_converted_table_reads_as_its_source_does(cli, tmp_path, name):
    assert cli("convert", FIXTURES / name, "-o", tmp_path / "t.csv")[0] == 0
    direct, converted = read_dataset(name), read_dataset(tmp_path / "t.csv")
    assert converted.records == direct.records
    assert converted.device == direct.device
    assert converted.to_provenance() == direct.to_provenance()


def test_convert_writes_a_row_for_each_run_and_no_time_for_a_failure(cli, tmp_path):
    status, out, err = cli("convert", FIXTURES / "autoheuristic.txt", "-o", tmp_path / "t.csv")
    assert (status, out) == (0, f"wrote {tmp_path / 't.csv'} (3 rows)\n")
    assert "(AutoHeuristic log): 1 problem, 2 timings, 1 failed or wrong run" in err
    found = [
        (row["m"], row["choice"], row["BLOCK_K"], row["time_ms"])
        for row in rows_of(tmp_path / "t.csv")
    ]
    assert found == [
        ("8", "extern_mm", "", "0.5"),
        ("8", "triton", "32", ""),
        ("8", "extern_mm", "", "125.5"),
    ]


def test_convert_writes_format_1_and_escapes_text_that_looks_like_a_formula(cli, tmp_path):
    cli("convert", FIXTURES / "converted-1.csv", "-o", tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text() == (FIXTURES / "converted-1.csv").read_text()


def test_convert_takes_any_measurements(cli, tmp_path):
    assert cli("convert", FIXTURES.parent / "timings-1.jsonl", "-o", tmp_path / "t.csv")[0] == 0
    (source,) = read_datasets([FIXTURES.parent / "timings-1.jsonl"])
    times = [sorted(record.times_ms) for record in read_dataset(tmp_path / "t.csv").records]
    assert times == [sorted(record.times_ms) for record in source.records]


def test_convert_neither_reads_its_own_output_nor_replaces_an_input(cli, tmp_path):
    shutil.copy(FIXTURES / "cutlass.csv", tmp_path)
    for _ in range(2):
        assert "(5 rows)" in cli("convert", tmp_path, "-o", tmp_path / "t.csv")[1]
    for given in (tmp_path, tmp_path / "cutlass.csv"):
        status, _, err = cli("convert", given, "-o", tmp_path / "cutlass.csv")
        assert (status, "which is an input" in err) == (2, True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (FIXTURES / "triton.log", "holds no times"),
        (FIXTURES.parent / "quarantine-1.jsonl", "no tuner's file"),
        (FIXTURES / "absent", "no such file"),
        (FIXTURES.parent / "format-1", "no file of measurements. It holds gfx942.hcm"),
        ("-", "Save it to a file"),
    ],
)
def test_convert_explains_why_it_refuses_an_input(cli, tmp_path, given, message):
    status, _, err = cli("convert", given, "-o", tmp_path / "t.csv")
    assert (status, message in err, list(tmp_path.iterdir())) == (2, True, [])


def test_repeats_give_their_median_and_a_failed_winner_is_dropped():
    dataset = read_dataset("autoheuristic.txt")
    assert [record.times_ms for record in dataset.records] == [(63, inf)]
    assert "1 runs repeat" in dataset.summary
    winners = read_dataset("tunableop.csv")
    assert [(record.candidates[0]["solution"], record.times_ms) for record in winners.records] == [
        ("Default", None),
        ("Gemm_Rocblas_-77", None),
        ("Gemm_Hipblaslt_TN_9", None),
    ]
    assert winners.device.name == "gfx90a"


def test_the_solver_chooses_among_kernels_or_else_takes_them_all():
    assert [dataset.solver for dataset in read_datasets([FIXTURES / "inductor.log"])] == [
        "addmm",
        "bmm",
    ]
    chosen = read_dataset("inductor.log", solver="bmm")
    assert [record.problem for record in chosen.records] == [
        {"m": 10, "n": 30, "k": 20, "batch": 6}
    ]
    assert "left other kernels: addmm" in chosen.summary
    assert read_dataset("inductor.log", where=["KERNEL=bmm"]).records == chosen.records
    both = read_dataset("inductor.log")
    assert [record.problem["kernel"] for record in both.records] == ["addmm", "bmm"]
    assert "so all are taken" in both.summary


def test_a_kernel_with_nothing_to_rank_is_named(tmp_path):
    (tmp_path / "log").write_text("AUTOTUNE mm(2x3, 3x4)\n  mm 1.0 ms 100.0%\n")
    with pytest.raises(InvalidInput, match="No problem has two configurations"):
        read_dataset(tmp_path / "log")
    (tmp_path / "lost").write_text("GemmTunableOp_Half_TN,tn_1_2_3,Default,inf\n")
    with pytest.raises(InvalidInput, match="1 failed or wrong run\nNo problem"):
        read_dataset(tmp_path / "lost")
    datasets = read_datasets([FIXTURES / "inductor.log", tmp_path / "log"])
    assert [dataset.solver for dataset in datasets] == ["addmm", "bmm"]
    assert datasets[0].summary.endswith("two configurations: mm")


@pytest.mark.parametrize(
    ("line", "hold_out_by"),
    [
        ("GemmTunableOp_Half_TN,tn_{layer}_{batch}_64,Default,1\n", ("m", "k")),
        ("AUTOTUNE mm({batch}x64, 64x{layer})\n a 1 ms 100%\n b 2 ms 50%\n", ("n", "k")),
        ("AUTOTUNE scan({batch}x{layer})\n a 1 ms 100%\n b 2 ms 50%\n", ("size0_1",)),
        ("AUTOTUNE mm({batch}x64, 64x64)\n a 1 ms 100%\n b 2 ms 50%\n", ()),
    ],
)
def test_the_batch_sizes_of_a_layer_are_held_out_together(tmp_path, line, hold_out_by):
    lines = [line.format(layer=8 * i, batch=j) for i in range(1, 7) for j in range(1, 10)]
    (tmp_path / "log").write_text("".join(lines))
    assert read_dataset(tmp_path / "log").hold_out_by == hold_out_by


def test_a_folder_of_the_engines_files_converts_and_reads_back_as_it_was(cli, tmp_path):
    tile = {f"BLOCK_SIZE_{axis}": 64 for axis in "MNK"} | {"GROUP_SIZE_M": 1, "num_stages": 2}
    for device, more in (("NVIDIA_H200", {}), ("AMD_Instinct_MI300X", {"waves_per_eu": 2})):
        rows = {m: tile | {"num_warps": m * (2 + 2 * len(more))} | more for m in (1, 2)}
        (tmp_path / f"E=8,N=512,device_name={device}.json").write_text(json.dumps(rows))
    direct = read_dataset(tmp_path)
    assert "(4 rows)" in cli("convert", tmp_path, "-o", tmp_path / "t.csv")[1]
    converted = read_dataset(tmp_path / "t.csv")
    assert (converted.family, converted.device) == (direct.family, direct.device)
    assert converted.records == direct.records


def test_devices_are_not_mixed_and_nor_are_winners_with_timings():
    files = "kernel-tuner.json", "hipblaslt.log"
    with pytest.raises(InvalidInput, match="--device among: AMD Instinct MI210 gfx90a; NVIDIA"):
        read_dataset(*files)
    assert read_dataset(*files, device="a100").records == read_dataset(files[0]).records
    with pytest.raises(InvalidInput, match="winners alone"):
        read_dataset("tunableop.csv", "cutlass.csv")


def test_files_that_name_no_problem_are_a_problem_each(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        shutil.copy(FIXTURES / "t4.json", tmp_path / folder)
    assert [record.problem for record in read_dataset(tmp_path).records] == [
        {"file": f"{f}/t4.json"} for f in "ab"
    ]


@pytest.mark.parametrize("lines_before", [0, 200], ids=["as a table", "late in a log"])
def test_a_wrong_result_counts_as_a_failure_even_with_column_flags(tmp_path, lines_before):
    (tmp_path / "log").write_text("=====\n" * lines_before + (FIXTURES / "cutlass.csv").read_text())
    options = {"problem": ["m", "a"], "config": ["cta_m"], "time": "Runtime", "where": ["run=a"]}
    assert [record.times_ms for record in read_dataset(tmp_path / "log", **options).records] == [
        (0.5, inf, 0.75),
        (inf,),
    ]
    winners = read_dataset("cutlass.csv", problem=["m"], config=["cta_m"]).records
    assert [config for record in winners for config in record.candidates] == [
        {"cta_m": 32},
        {"cta_m": 96},
    ]


def test_a_table_is_read_by_its_column_flags_even_if_it_looks_like_a_tuners_file(tmp_path):
    (tmp_path / "t").write_text("op,sizes,pick\nGemmTunableOp_Half_TN,tn_1_2_3,Default\n")
    (record,) = read_dataset(tmp_path / "t", problem=["op", "sizes"], config=["pick"]).records
    assert record.problem == {"op": "GemmTunableOp_Half_TN", "sizes": "tn_1_2_3"}


def test_a_folder_of_tables_needs_their_columns(tmp_path):
    for size in (1, 2):
        (tmp_path / f"{size}.csv").write_text(f"m,tile\n{size},8\n")
    assert len(read_dataset(tmp_path, problem=["m"], config=["tile"]).records) == 2
    with pytest.raises(InvalidInput, match="a table needs --problem"):
        read_dataset(tmp_path)


def test_a_cache_folder_trains_and_is_judged_with_no_column_flags(
    cli, cache, tmp_path, monkeypatch
):
    pytest.importorskip("torch")
    usual = TrainingJob.adjusted
    monkeypatch.setattr(
        TrainingJob, "adjusted", lambda job, given: usual(job, given)._replace(steps=100)
    )
    table, model = tmp_path / "t.csv", tmp_path / "m" / "sm90.mine.hcm"
    naming = "--arch", "sm90", "--solver", "mine", "-o", model.parent
    status, _, err = cli("train", cache, *naming, "--where", "kernel=add")
    assert status == 0, err
    assert "passed over what is of no known format: add10/add.cubin" in err
    models = heurcache.ModelCache([model.parent])
    assert models.rank("sm90", {"key_0": 4000, "dtype": "fp16"}, "mine").best["BLOCK"] == 4096
    cli("convert", cache, "-o", table)
    for given in (cache, table):
        (dataset,) = read_for(network_of(load_model(model)), [given], ReadOptions())
        assert len(dataset.records) == 30  # Only the kernel that it was trained on.
        assert cli("eval", model, given, "--max-slowdown", "1%")[0] == 0
        assert cli("diff", model, model, given)[1] == "0 of 30 picks change.\n"
    assert "no column 'BLOCK'" in cli("eval", model, FIXTURES / "cutlass.csv")[2]
    for command in (["eval", model], ["diff", model, model], ["train", *naming]):
        status, _, err = cli(*command, FIXTURES / "triton.log")
        assert (status, "holds no times" in err) == (2, True)


def test_the_batch_sizes_of_one_weight_matrix_form_one_group(tmp_path):
    sizes = [(64 * weight, tokens) for weight in range(1, 6) for tokens in range(1, 8)]
    rows = "".join(f"GemmTunableOp_Half_TN,tn_{m}_{n}_32,Default,0.1\n" for m, n in sizes)
    (path := tmp_path / "results.csv").write_text(f"Validator,PT_VERSION,2.4.0\n{rows}")
    [dataset] = read_datasets([path])
    assert len(dataset.records) == 35
    assert len({dataset.group(record.problem) for record in dataset.records}) == 5
