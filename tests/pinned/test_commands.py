"""What each command prints, and that stored files of every version still open."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import onnxruntime
import pytest

import heurcache as hc
from heurcache.dispatch import Dispatcher, Kernel
from tests.pinned.pins import CK, FIXTURES, assert_holds, assert_same_text, golden

KEY = "64-56-56-3x3-64-56-56-128-1x1-1x1-1x1-0-NCHW-FP16-F"
LINE = "convfp16 -n 128 -c 64 -H 56 -W 56 -k 64 -p 1 -q 1 -F 1"
NHWC = "convbfp16 -n 2 -c 64 -H 32 -W 32 -k 256 -y 1 -x 1 -F 1 --in_layout NHWC --out_layout NHWC"
TOY, TABLE = "--models format-1 --arch gfx942", "--models table-1 --arch sm90 --solver mm"
INSTANCES = f"--models instance-1 --arch gfx942 --solver {CK}"
TOWERS = "--models miopen-recipes --arch gfx942 --candidates instances.txt"
ALGORITHM = "0,miopenConvolutionFwdAlgoGEMM"
FIND_DB = "gfx942130.HIP.fdb.txt"
USER_FIND_DB = "gfx942130.HIP.3_5_2_9d056e8e328.ufdb.txt"
PLAN = "plan run.log --models format-2 --arch gfx942"
EXPORT = f"export miopen --db user-db --name {USER_FIND_DB}"

INPUTS = {
    "run.log": f"noise\nMIOpenDriver {LINE}\nMIOpenDriver {LINE[:-1]}2\nMIOpenDriver {LINE}\n",
    "instances.txt": "Plain<64, 32, Default>\nVarying<256l+128m, 32, Default, 16, Version: v1>+2\n",
    FIND_DB: f"{KEY}=FwdA:1,{ALGORITHM};FwdB:4,{ALGORITHM};GemmFwdRest:2,{ALGORITHM}\n"
    f"{KEY.replace('-128-', '-127-')}=FwdB:1,{ALGORITHM};Winograd:2,{ALGORITHM}\n",
    "mm.csv": "m,dtype,causal,block_m,kernel,maxnreg,us\n"
    "120,fp16,True,32,gemm_t32x64_go,None,300\n120,fp16,True,128,gemm_t128x128_v2,96,200\n"
    "24,fp32,False,32,gemm_t32x64_go,None,90\n24,fp32,False,128,gemm_t128x128_v2,96,60\n",
}

TEXT = {
    "rank": [
        f"rank {TOY} {LINE}",
        f"rank {TOY} --file run.log --top 1",
        f"rank {TOY} {KEY} --candidate Bwd --candidate Unknown --candidate FwdA",
        f"rank {TABLE} m=120,dtype=fp16,causal=true",
        f"rank {INSTANCES} {NHWC} --fil_layout NHWC",
        f"rank {TOY} 'conv -n 0'",
        f"rank {TOY}",
    ],
    "explain": [f"explain {TOY} {KEY}", f"explain {TABLE} m=5000,dtype=fp16,causal=true"],
    "verify": ["verify format-1 instance-1 miopen-recipes table-1", "verify absent.hcm"],
    "eval": [
        f"eval {FIND_DB} {TOY}",
        f"eval {FIND_DB} format-1/gfx942.hcm miopen-recipes/gfx942.hcm --max-slowdown 5%",
        f"eval mm.csv {TABLE}",
    ],
    "diff": [
        f"diff format-1/gfx942.hcm miopen-recipes/gfx942.hcm {FIND_DB}",
        "diff format-1/gfx942.hcm miopen-recipes/gfx942.hcm run.log",
        "diff table-1/sm90.mm.hcm table-1/sm90.mm.hcm mm.csv",
    ],
    "quarantine": [
        "quarantine list --state-dir state --calls",
        "quarantine lift absent --state-dir state",
        "quarantine lift mine --state-dir state",
        "quarantine --state-dir state",
        "quarantine lift --all --state-dir state",
        "quarantine --state-dir state",
    ],
    "plan": [PLAN, f"{PLAN} --top 1", f"{PLAN} --budget 1", "plan absent.log --arch gfx942"],
    "export": [
        f"{EXPORT} run.log --check",
        f"{EXPORT} run.log",
        f"{EXPORT} run.log --check",
        f"{EXPORT} --undo",
    ],
}

JSON = {
    "rank": [
        f"rank {TOY} --file run.log",
        "rank --models format-1 --arch sm90 --solver mm m=5,n=1 --candidate a=1,b=0 "
        "--candidate a=4,b=2",
        f"rank {TABLE} m=120,dtype=fp16,causal=true",
        f"rank {INSTANCES} {NHWC}",
        f"rank --models miopen-recipes --arch MI308X {KEY}",
        f"rank {TOWERS} --solver {CK} {KEY}",
        f"rank {TOWERS} --solver {CK.replace('Fwd', 'Wrw')} {KEY[:-1]}W",
    ],
    "eval": [f"eval {FIND_DB} {TOY}", f"eval mm.csv {TABLE}"],
    "diff": [f"diff format-1/gfx942.hcm miopen-recipes/gfx942.hcm {FIND_DB}"],
    "quarantine": ["quarantine list --state-dir state"],
    "plan": [f"{PLAN} --budget 1"],
    "export": [f"{EXPORT} run.log"],
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """Work in a copy of the stored files, with the inputs beside them."""
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    (tmp_path / "state").mkdir()
    shutil.copy(FIXTURES / "quarantine-1.jsonl", tmp_path / "state" / "quarantine.jsonl")
    for name, text in INPUTS.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "user-db").mkdir()
    # A MIOpen that is installed on this machine must not change what the export prints.
    monkeypatch.setenv("MIOPEN_SYSTEM_DB_PATH", str(tmp_path / "system-db"))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    for variable in ("MIOPEN_USER_DB_PATH", "MIOPEN_FIND_MODE", "MIOPEN_FIND_ENFORCE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def documents(out):
    return [json.loads(line) for line in out.splitlines()]


@pytest.mark.parametrize("command", TEXT)
def test_a_command_prints_the_pinned_text(cli, here, command):
    transcript = ""
    for line in TEXT[command]:
        status, out, err = cli(*shlex.split(line))
        assert status == 0 or err, "a failure says why"
        transcript += f"$ heurcache {line}\n{out.replace(f'{here}/', '')}[exit {status}]\n\n"
    assert_same_text(transcript, golden(f"{command}.txt", transcript))


@pytest.mark.parametrize("command", JSON)
def test_a_command_prints_the_pinned_json(cli, here, command):
    found = {}
    for line in JSON[command]:
        status, out, err = cli(*shlex.split(line), "--json")
        assert status == 0, err
        found[line] = documents(out.replace(f"{here}/", ""))
    assert_holds(found, golden(f"{command}.json", found))


def test_models_lists_a_stored_model(cli, here):
    arguments = "models", "--models", "table-1", "--arch", "sm90"
    (row,) = [line for line in cli(*arguments)[1].splitlines() if line.split()[1] == "mm"]
    assert re.fullmatch(r"sm90 +mm +7 kB +made-up.csv +slowdown 0.0%, open 1.000 .*", row)
    listed = documents(cli(*arguments, "--json")[1].replace(f"{here}/", ""))
    found = [model for model in listed if model["solver"] == "mm"]
    assert_holds(found, golden("models.json", found))


def test_python_m_reads_standard_input(cli):
    arguments = shlex.split(f"rank {TOY} --file")
    command = [sys.executable, "-m", "heurcache", *arguments, "-"]
    done = subprocess.run(command, input=INPUTS["run.log"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == cli(*arguments, "run.log")[:2]


def test_pack_makes_a_stored_model_again_from_its_parts(cli, here):
    with zipfile.ZipFile("table-1/sm90.mm.hcm") as archive:
        archive.extractall("parts")
    status, out, _ = cli("pack", "parts", "-o", "packed")
    assert status == 0
    assert re.fullmatch(r"packed/sm90.mm.hcm: [\d,]+ bytes, 3 test vectors, \w{12}\n", out)
    problem = {"m": 120, "dtype": "fp16", "causal": True}
    old = hc.ModelCache(["table-1"]).rank("sm90", problem, "mm")
    new = hc.ModelCache(["packed"]).rank("sm90", problem, "mm")
    assert (new.names, new.scores, new.times_ms) == (old.names, old.scores, old.times_ms)


def test_convert_writes_the_pinned_tables(cli, here):
    transcript = ""
    for name in ("softmax.autotune.json", "kernel-tuner.json", "inductor.log", "tunableop.csv"):
        table = f"{name}.converted.csv"
        status, out, err = cli("convert", f"tuners/{name}", "-o", table)
        assert status == 0, err
        transcript += f"{out}{(here / table).read_text()}\n"
    assert_same_text(transcript, golden("convert.txt", transcript))


def test_export_onnx_writes_a_graph_with_the_documented_names(cli):
    assert cli(*f"export onnx {TOY} -o graph.onnx".split())[0] == 0
    session = onnxruntime.InferenceSession("graph.onnx")
    assert [tensor.name for tensor in session.get_inputs()] == ["problem"]
    assert [tensor.name for tensor in session.get_outputs()] == ["scores", "times_ms"]
    metadata = session.get_modelmeta().custom_metadata_map
    assert {"fields", "candidates", "rules", "domain", "input", "arch", "digest"} <= metadata.keys()


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_serving_export_has_the_pinned_file_name_and_keys(cli, here, engine):
    options = "--device H200 --experts 48 --width 2560 --dtype fp8_w8a8 -o tuned"
    status, _, err = cli("export", engine, *options.split())
    assert status == 0, err
    # SGLang's folder also holds copies of its packaged files, none of which is for this layer.
    (path,) = (here / "tuned").rglob("E=48,N=2560,*.json")
    rows = json.loads(path.read_text())
    # The folder is named after whichever Triton is installed, if any.
    place = re.sub(r"/triton_\d+_\d+_\d+/", "/triton_X_Y_Z/", path.relative_to(here).as_posix())
    found = {"path": place, "rows": list(rows), "keys": list(rows["1"])}
    assert_holds(found, golden(f"export-{engine}.json", found))


def test_a_dispatcher_obeys_a_stored_quarantine():
    kernels = [Kernel(name, lambda *_: None) for name in ("winograd_4x4", "other")]
    (entry,) = Dispatcher(kernels=kernels, state_dir="state").quarantine_entries()
    assert (entry.kernel, entry.time) == ("winograd_4x4", "2026-12-25T12:50:41+00:00")


def test_stored_timings_are_read_whole(cli):
    status, out, err = cli("eval", "timings-1.jsonl", "format-1/gfx942.hcm", "--json")
    assert (status, documents(out)[0]["records"], "5 results" in err) == (0, 1, True)


@pytest.mark.parametrize("table", ["recorded.csv", "recorded.jsonl"])
def test_a_stored_recording_is_read_whole(cli, table):
    arguments = f"rank {TABLE} m=1,dtype=fp16,causal=true --json --candidates table-1/{table}"
    (ranking,) = documents(cli(*arguments.split())[1])
    found = [candidate["name"] for candidate in ranking["candidates"]]
    assert_holds(found, golden("recorded.json", found))


def test_tune_times_records_and_resumes(cli, here):
    key = "4-5-5-1x1-3-5-5-1-0x0-1x1-1x1-0-NCHW-FP32-F"
    arguments = "tune", key, "-o", "new.jsonl", "--kernels", "tests.pinned.pins:POINTWISE"
    status, out, err = cli(*arguments, "--winners", "winners.json")
    assert (status, "added 1 results" in err) == (0, True)
    assert re.fullmatch(rf"Problem +Winner +ms +Timed\n{key} +pointwise +\d+\.\d{{3}} +1\n", out)
    assert json.loads((here / "winners.json").read_text()) == {key: "pointwise"}
    (row,) = documents((here / "new.jsonl").read_text())
    assert_holds(row, {"heurcache_timings": 1, "problem": key, "arch": "cpu", "status": "ok"})
    status, out, err = cli(*arguments, "--json")
    assert (status, "added 0 results" in err) == (0, True)
    expected = {"problem": key, "arch": "cpu", "device": row["device"], "winner": "pointwise"}
    expected |= {"times_ms": {"pointwise": row["time_ms"]}, "failed": {}}
    assert_holds(documents(out), [expected])


def test_stress_reports(cli):
    line = f"stress {INSTANCES} --scenario latch --threads 4 --iterations 2 --rounds 2 --seed 7"
    status, out, _ = cli(*line.split())
    assert (status, out.splitlines()[0]) == (0, "4 threads, 2 iterations, seed 7")
    assert re.search(
        r"^scenario +rounds +loads +calls +calls/s +p50 us +p99 us +result$", out, re.M
    )
    assert re.search(r"^latch +2 +2 +\d+ .* ok$", out, re.M)
    measured = r'"(\w*(?:_us|_s|seconds|folder))": [^,}]+'
    found = json.loads(re.sub(measured, r'"\1": "varies"', cli(*line.split(), "--json")[1]))
    assert_holds(found, golden("stress.json", found))
