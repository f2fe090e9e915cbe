import csv
import json
import tarfile
import zipfile

import pytest

import heurcache as hc
from heurcache.devices.names import ANY
from heurcache.formats.base import ReadOptions
from heurcache.formats.reading import read_datasets
from heurcache.formats.serving.files import read_name
from heurcache.formats.serving.kept import kept_files
from heurcache.formats.serving.packages import CONFIG_FOLDERS

KEYS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
BLOCK = "dtype=fp8_w8a8,block_shape"


def row(m=16, k=128, **more):
    return dict(zip(KEYS, (m, 64, k, 1, 4, 3), strict=True)) | more


def write(folder, name, rows, encoding="utf-8"):
    (path := folder / f"{name}.json").parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(rows, indent=4), encoding)
    return path


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("E=8,N=64,device_name=NVIDIA_A100-SXM4-80GB.json", "vllm"),
        ("triton_3_4_0/E=8,N=64,device_name=NVIDIA_H20_down.json", "sglang"),
        (f"sglang/E=8,N=64,device_name=NVIDIA_H20,{BLOCK}=[128,128].json", "vllm"),
        (f"N=8,K=64,device_name=NVIDIA_H20,{BLOCK}=[128, 128].json", "sglang"),
        ("E=8,N=64,device_name=X,dtype=fp8_w8a8,per_channel_quant=True_down.json", "sglang"),
    ],
)
def test_a_name_is_written_as_it_was_read(name, engine):
    assert (str(read_name(name)), read_name(name).engine) == (name.split("/")[-1], engine)


def test_a_folder_or_its_archive_is_read_without_copies_or_broken_rows(tmp_path):
    folder, rows = tmp_path / "configs", {"triton_version": "3.4", "1": row(k=256, USE_TMA=True)}
    rows |= {"2": None, "4": row(num_stages=None), "8": row(SPLIT_K=4)}
    for device in ("NVIDIA_H20", "NVIDIA_H200", "AMD_Radeon_Graphics"):
        write(folder, f"E=8,N=128,device_name={device},{BLOCK}=[128,128]", rows)
    write(folder, "E=8,N=64,device_name=AMD_Instinct_MI325_OAM", {"1": row(kpack=2)}, "utf-8-sig")
    write(folder, f"N=8,K=64,device_name=NVIDIA_L4,{BLOCK}=[128, 128]", {"1": row()})
    with tarfile.open(tmp_path / "all.tar.gz", "w:gz") as archive:
        archive.add(folder, "configs")
    for given in (folder, tmp_path / "all.tar.gz"):
        moe, dense = read_datasets([given])
        assert (moe.solver, moe.device, str(dense.device)) == ("fused_moe", ANY, "sm89@l4")
        found = [(record.problem["device"], *record.candidates) for record in moe.records]
        assert found == [("mi325x", row(kpack=2)), ("h200", row(k=128))]
        assert sorted(moe.skipped.values()) == [1, 1, 1, 4]
        assert "'AMD_Radeon_Graphics' is no GPU" in moe.summary
        kept = kept_files(moe.to_provenance(), "")
        assert [rows[1].get("USE_TMA") for rows in kept.own.values()] == [True, True, None]


@pytest.mark.parametrize(
    ("name", "cut", "message"),
    [("config", None, "not named as the engines"), ("E=8,N=8,device_name=H20", -3, "cut short")],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, name, cut, message):
    path = write(tmp_path, name, {"1": row()})
    path.write_text(path.read_text()[:cut])
    with pytest.raises(hc.InvalidInput, match=message):
        read_datasets([path])


def test_a_row_without_warps_or_stages_gets_tritons_defaults(tmp_path):
    rows = {"1": {key: row()[key] for key in KEYS[:4]}}
    path = write(tmp_path, f"N=8,K=64,device_name=AMD_Instinct_MI300X,{BLOCK}=[128,128]", rows)
    assert read_datasets([path])[0].records[0].candidates == (row(num_stages=2),)


def test_all_rows_of_a_sweep_are_winners_unless_it_is_read_as_a_plain_table(tmp_path):
    header = ["weight_type", "M", "E", "topk", "H", "N", *KEYS, "avg_duration"]
    rows = [["w13", 4, 8, 2, 64, 32, *row(m).values(), us] for m, us in ((16, 7.05), (32, 7))]
    with open(path := tmp_path / "moe_dse_A40_99.csv", "w", newline="") as stream:
        csv.writer(stream).writerows([header, *rows])
    [(problem, *found)] = read_datasets([path])[0].records
    assert (problem["device"], problem["top_k"], problem["k"]) == ("a40", 2, 64)
    assert found == [(row(32), row(16)), None]
    [table] = read_datasets([path], ReadOptions("mine", problem=["M"], config=KEYS))
    assert table.records[0].problem == {"M": 4}
    with pytest.raises(hc.InvalidInput, match="give --device"):
        read_datasets([path.rename(tmp_path / "sweep.csv")])


def test_a_model_of_your_own_files_is_trained_judged_and_exported(cli, tmp_path):
    pytest.importorskip("torch")
    for n in range(1, 9):
        rows = {m: row(16 if m < 99 else 64, num_stages=2 + n % 3) for m in (n, 512 + n)}
        write(tmp_path / "tuned", f"E=8,N={n * 256},device_name=NVIDIA_H20", rows)
    status, out, _ = cli("train", tmp_path / "tuned", "-o", tmp_path)
    assert (status, "sm90@h20.fused_moe.hcm" in out, "shapes held out" in out) == (0, True, True)
    assert "tuned files that the engines ship" in out
    ours = "--models", tmp_path
    assert "nearest problem" in cli("eval", tmp_path / "tuned", "--solver", "fused_moe", *ours)[1]
    assert cli("convert", tmp_path / "tuned", "-o", tmp_path / "t.csv")[1].endswith("(16 rows)\n")
    cli("export", "vllm", "--device", "H20", "--experts", 8, "--width", 640, "-o", tmp_path, *ours)
    written = json.loads((tmp_path / "E=8,N=640,device_name=NVIDIA_H20.json").read_text())
    assert (written["1"]["BLOCK_SIZE_M"], written["4096"]["BLOCK_SIZE_M"]) == (16, 64)


def write_wheel(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, rows in files.items():
            wheel.writestr(
                f"sglang/{CONFIG_FOLDERS['sglang', 'fused_moe'][0]}/{name}", json.dumps(rows)
            )
        wheel.writestr("sglang-1.2.3.dist-info/METADATA", "")
    return path


def test_a_wheel_is_kept_whole_and_its_copies_are_remembered(tmp_path):
    files = {
        "triton_3_4_0/E=8,N=64,device_name=NVIDIA_H20.json": {"8": row(), "1": row(32)},
        "triton_3_5_1/E=8,N=64,device_name=NVIDIA_H20.json": {"1": row(64)},
        "triton_3_5_1/E=8,N=64,device_name=NVIDIA_H200.json": {"1": row(64)},
        "triton_3_5_1/E=8,N=64,device_name=Intel(R)_Arc.json": {"1": None, "note": "text"},
    }
    [dataset] = read_datasets([write_wheel(tmp_path / "any.whl", files | {"../E=1.json": {}})])
    assert (len(dataset.records), len(dataset.remembered)) == (3, 1)
    kept = kept_files(json.loads(json.dumps(dataset.to_provenance(), sort_keys=True)), "")
    assert (kept.own, kept.releases) == ({}, {"sglang": ("sglang", "1.2.3", files)})
    assert list(kept.releases["sglang"].files[min(files)]) == ["8", "1"]


def test_a_wheel_that_is_cut_short_says_so(tmp_path):
    path = write_wheel(tmp_path / "any.whl", {"E=8,N=64,device_name=NVIDIA_H20.json": {"1": row()}})
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(hc.InvalidInput, match=r"any\.whl: its archive is damaged or cut short"):
        read_datasets([path])


def test_files_that_a_model_keeps_without_releases_count_as_the_users():
    stored = {"configs": [row()], "files": {"vllm/E=8,N=64,device_name=X.json": {"4": 0}}}
    kept = kept_files({"tuned_files": stored}, "")
    assert (kept.own, kept.releases) == ({read_name("E=8,N=64,device_name=X.json"): {4: row()}}, {})


def test_a_model_cannot_name_a_file_outside_the_engines_folder():
    release = {"version": "1", "files": {"../../E=8,N=64,device_name=X.json": [[], []]}}
    stored = {"configs": [], "files": {}, "releases": {"sglang": release}}
    with pytest.raises(hc.ModelCorrupt, match="no path of a tuned file"):
        kept_files({"tuned_files": stored}, "model.hcm")
