"""An export never puts a guess where a measurement is known, with the shipped models."""

import json
import sys

import pytest

import heurcache as hc
from heurcache.cache.settings import SHIPPED
from heurcache.cache.tuned_files import tuned_files_in
from heurcache.export import installed
from heurcache.export.config_folder import COPIES_FILE, complete_folder, may_replace, write_rows
from heurcache.export.engine_folder import write_target
from heurcache.export.engine_target import Target
from heurcache.export.serving import BATCH_SIZES, rows_for, shipped_row
from heurcache.families.serving.layer import gpu_for
from heurcache.formats.reading import read_datasets
from heurcache.formats.serving.files import FileName, nearest_count, read_name, rows_in
from heurcache.formats.serving.packages import CONFIG_FOLDERS
from heurcache.ranking.verification import save
from heurcache.training.earlier_rows import with_earlier_rows
from heurcache.training.learners.base import TrainingJob
from heurcache.training.pipeline import train

ROW = {"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 7}
ROW |= {"num_warps": 4, "num_stages": 2}
MIXTRAL = FileName("vllm", "NVIDIA_H200", 3584, experts=8)
UNTUNED = FileName("sglang", "NVIDIA_H20", 2560, experts=48)


@pytest.fixture(scope="module")
def cache():
    return hc.ModelCache([SHIPPED])


@pytest.fixture(autouse=True)
def install(tmp_path, monkeypatch):
    """Hide any real engine, and return a function that adds a MoE file to a stand-in for one."""
    site = tmp_path / "site"
    site.mkdir()
    for engine in ("vllm", "sglang"):
        monkeypatch.delitem(sys.modules, engine, raising=False)
        (site / engine).mkdir()
        (site / engine / "__init__.py").write_text("raise AssertionError('it was imported')")
    monkeypatch.syspath_prepend(site)

    def add(engine, path, rows):
        path = site / engine / CONFIG_FOLDERS[engine, "fused_moe"][0] / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(rows))
        return path

    return add


def release(engine, solver="fused_moe"):
    return tuned_files_in([], solver).releases[engine]


def export(name, cache, **options):
    return rows_for(name, gpu_for(name.device), cache, **options)


def with_erratum(tmp_path, lines):
    path = tmp_path / "errata.toml"
    path.write_text(f'[[erratum]]\narch = "sm90"\nkernel = "fused_moe"\nreason = "hangs"\n{lines}')
    return hc.ModelCache([SHIPPED], errata=path)


@pytest.mark.parametrize(
    ("engine", "solver", "path"),
    [
        # Its tiles are deeper than the scales' block.
        (
            "vllm",
            "fused_moe",
            "E=128,N=384,device_name=NVIDIA_B200,dtype=fp8_w8a8,block_shape=[128,128].json",
        ),
        # Its rows choose another kernel.
        ("sglang", "block_gemm", "SPLIT_K"),
        ("sglang", "fused_moe", "USE_TMA"),
        # heurcache knows no such GPU, and its rows lack a key.
        ("vllm", "fused_moe", "grf_mode"),
    ],
)
def test_a_file_that_the_engine_ships_is_written_unchanged(cache, engine, solver, path):
    files = release(engine, solver).files
    if path not in files:
        path = max(other for other in files if path in str(files[other]))
    found = rows_for(read_name(f"{engine}/{path}"), gpu_for("H20"), cache)
    assert list(found.rows.items()) == list(rows_in(files[path]).items())
    assert found.engine_has_it and "has this file already" in found.notes[0]


def test_the_installed_engines_copy_comes_first_however_sparse_or_large(cache, install):
    huge = ROW | {"BLOCK_SIZE_M": 256, "BLOCK_SIZE_N": 256, "num_stages": 9}
    install("vllm", str(MIXTRAL), {"triton_version": "3.4.0", "512": huge, "4": ROW})
    found = export(MIXTRAL, cache)
    assert (list(found.rows.items()), found.engine_has_it) == ([(512, huge), (4, ROW)], True)
    assert found.notes[0].startswith("The installed vLLM has this file already")
    assert (shipped_row(MIXTRAL, 100, cache), shipped_row(UNTUNED, 100, cache)) == (ROW, None)


def test_a_file_that_only_a_later_release_ships_is_not_said_to_be_installed(cache, install):
    install("vllm", "E=1,N=1,device_name=NVIDIA_H20.json", {"1": ROW})
    found = export(MIXTRAL, cache)
    assert found.rows == rows_in(release("vllm").files[str(MIXTRAL)])
    assert not found.engine_has_it and "already" not in str(found.notes)


def test_a_damaged_file_of_the_installed_engine_is_named(cache, install):
    path = install("vllm", str(MIXTRAL), {})
    path.write_text('{"1": ')
    with pytest.raises(hc.InvalidInput, match=f"{path.name}: its JSON is damaged"):
        export(MIXTRAL, cache)


@pytest.mark.parametrize(("triton", "stages"), [("3.4.0", 4), ("3.5.0", 10), (None, 10)])
def test_sglang_reads_the_file_of_its_triton_or_else_the_newest(cache, install, triton, stages):
    for minor in (4, 10, 9):
        install("sglang", f"triton_3_{minor}_0/{UNTUNED}", {"1": ROW | {"num_stages": minor}})
    assert export(UNTUNED, cache, triton_version=triton).rows[1]["num_stages"] == stages


def test_a_sparse_file_of_the_other_engine_is_filled_in(cache):
    name = FileName("vllm", "NVIDIA_H100_80GB_HBM3", 1280, experts=128)
    [path] = [path for path in release("sglang").files if path.endswith(f"/{name}")]
    tuned = rows_in(release("sglang").files[path])
    found = export(name, cache)
    assert min(tuned) > 1000 and {m: found.rows[m] for m in tuned} == tuned
    assert all(m / 2 <= nearest_count(found.rows, m) <= 2 * m for m in BATCH_SIZES)
    assert found.rows[1]["BLOCK_SIZE_M"] == 16 and "rows are predictions" in str(found.notes)


def test_top_k_and_the_hidden_size_reach_the_model(cache):
    layer = {"engine": "sglang", "experts": 48, "n": 2560, "top_k": 1, "k": 512}
    rows = export(UNTUNED, cache, top_k=1, hidden=512).rows
    assert rows == {m: cache.rank("H20", layer | {"m": m}, "fused_moe").best for m in BATCH_SIZES}
    assert rows != export(UNTUNED, cache).rows


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_erratum_replaces_only_the_tuned_rows_that_it_forbids(cache, tmp_path, engine):
    name = MIXTRAL._replace(engine=engine)
    tuned = export(name, cache).rows
    erratum = "config = { BLOCK_SIZE_M = 16 }\nwhen_fields = { m = { min = 2 } }"
    found = export(name, with_erratum(tmp_path, erratum))
    forbidden = [m for m in tuned if tuned[m]["BLOCK_SIZE_M"] == 16 and m >= 2]
    assert forbidden and [m for m in tuned if found.rows[m] != tuned[m]] == forbidden
    assert all(found.rows[m]["BLOCK_SIZE_M"] != 16 for m in forbidden)
    assert not found.engine_has_it and "errata: hangs" in str(found.notes)


def test_a_down_file_keeps_the_tuned_rows_that_an_erratum_spares(tmp_path, install):
    name = UNTUNED._replace(down=True)
    install("sglang", f"triton_3_4_0/{name}", {"1": ROW, "2": ROW | {"GROUP_SIZE_M": 5}})
    cache = with_erratum(tmp_path, "config = { GROUP_SIZE_M = 7 }")
    written = write_target(Target(name, gpu_for("H20"), []), tmp_path / "out", cache)
    assert json.loads(written.path.read_text())["2"]["GROUP_SIZE_M"] == 5


def test_an_erratum_sees_the_warps_that_triton_adds(tmp_path, install):
    install("vllm", str(MIXTRAL), {"1": {key: ROW[key] for key in ROW if key != "num_warps"}})
    rows = export(MIXTRAL, with_erratum(tmp_path, "config = { num_warps = 4 }")).rows
    assert rows[1]["num_warps"] != 4


def test_sglangs_folder_holds_every_file_that_it_would_hide(cli, tmp_path):
    sizes = "--experts", UNTUNED.experts, "--width", UNTUNED.n
    _, out, _ = cli("export", "sglang", "--device", "H20", *sizes, "-o", tmp_path / "out")
    root = tmp_path / "out" / "configs"
    found = {p.relative_to(root).as_posix(): json.loads(p.read_text()) for p in root.glob("*/*")}
    [written] = [path for path in found if path.endswith(f"/{UNTUNED}")]
    del found[written]
    assert found == release("sglang").files and f"copies of {len(found)} " in out
    assert len(found) >= 458 and any(path.endswith("_down.json") for path in found)


def test_copies_follow_the_installed_sglang_and_spare_the_users_files(cache, install, tmp_path):
    folder = tmp_path / "out"
    paths = [f"triton_3_4_0/{UNTUNED._replace(n=n)}" for n in (1, 2, 3, 4)]
    upgraded, removed, edited, users = (folder / "configs" / path for path in paths)
    originals = [install("sglang", path, {"1": ROW}) for path in paths]
    write_rows(users, {2: ROW}, folder)
    complete_folder("sglang", folder, cache)
    edited.write_text(json.dumps({"3": ROW}))
    assert [may_replace(path, folder) for path in (upgraded, edited, users)] == [True, False, False]

    for path in paths:
        install("sglang", path, {"9": ROW})
    originals[1].unlink()
    copies, overrides = complete_folder("sglang", folder, cache)
    assert [list(json.loads(path.read_text())) for path in (upgraded, edited, users)] == [
        ["9"], ["3"], ["2"],
    ]  # fmt: skip
    assert not removed.exists() and "copies of 1 " in copies
    assert edited.name in overrides and users.name in overrides and upgraded.name not in overrides


def test_errata_reach_the_copies(install, tmp_path):
    path = f"triton_3_4_0/{UNTUNED._replace(down=True)}"
    install("sglang", path, {"1": ROW, "2": ROW | {"GROUP_SIZE_M": 1}})
    complete_folder("sglang", tmp_path, with_erratum(tmp_path, "config = { GROUP_SIZE_M = 7 }"))
    rows = json.loads((tmp_path / "configs" / path).read_text())
    assert rows["1"]["GROUP_SIZE_M"] != 7 and rows["2"] == ROW | {"GROUP_SIZE_M": 1}


def test_the_list_of_copies_leads_nowhere_outside_the_folder(cache, install, tmp_path):
    install("sglang", f"triton_3_4_0/{UNTUNED}", {"1": ROW})
    (outside := tmp_path / "E=1,N=1.json").write_text("")
    (folder := tmp_path / "out").mkdir()
    (folder / "configs").mkdir()
    empty = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    (folder / COPIES_FILE).write_text(f"{empty}  configs/../../{outside.name}\n")
    complete_folder("sglang", folder, cache)
    assert outside.exists()


def test_an_earlier_prediction_that_hides_a_file_of_vllm_is_pointed_out(cache, tmp_path):
    write_rows(tmp_path / str(MIXTRAL), export(MIXTRAL, cache).rows, tmp_path)
    assert complete_folder("vllm", tmp_path, cache) == []
    with pytest.raises(hc.InvalidInput, match="--force"):
        write_rows(tmp_path / str(MIXTRAL), {1: ROW}, tmp_path)
    write_rows(tmp_path / str(MIXTRAL), {1: ROW}, tmp_path, force=True)
    assert str(MIXTRAL) in complete_folder("vllm", tmp_path, cache)[0]


def test_training_on_your_own_files_adds_to_the_tuned_rows(cache, tmp_path):
    pytest.importorskip("torch")
    name = FileName("vllm", "NVIDIA_A800-SXM4-80GB", 2560, experts=48)
    shipped = next(
        filter(lambda other: other.device == name.device, map(read_name, release("vllm").files))
    )
    other_row = ROW | {"GROUP_SIZE_M": 9}

    def train_on(name, rows):
        (tmp_path / str(name)).write_text(json.dumps(rows))
        datasets = read_datasets([tmp_path / str(name)])
        job = TrainingJob(datasets[0].device, "fused_moe", settings={"steps": 3, "members": 1})
        inputs = with_earlier_rows(job, datasets, [tmp_path / "models"])
        save(train(inputs.job, inputs.datasets, inputs.related), tmp_path / "models")
        return inputs.notes

    train_on(name, {1: ROW, 2: ROW})  # A single configuration is no reason to refuse.
    assert "1 files from your earlier" in train_on(shipped, {1: ROW, 3: other_row})[1]
    ours = hc.ModelCache([tmp_path / "models"])

    engines_rows = export(shipped, cache).rows
    assert export(shipped, ours).rows == engines_rows | {1: ROW, 3: other_row}
    assert ours.rank("A800", shipped.layer(64), "fused_moe").best == engines_rows[64]
    assert ours.rank("A800", name.layer(2), "fused_moe").best == ROW
    # A model of a few small batches must not choose the tiles for large ones.
    rows = export(name, ours).rows
    assert (rows[1], rows[2], rows[4096]) == (ROW, ROW, export(name, cache).rows[4096])


def test_the_engine_is_found_without_being_imported(install, tmp_path):
    assert installed.config_folder("vllm", "fused_moe") is None
    path = install("vllm", str(MIXTRAL), {})
    assert installed.config_folder("vllm", "fused_moe") == path.parent
    assert "vllm" not in sys.modules
