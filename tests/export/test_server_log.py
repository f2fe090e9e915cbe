"""`--log`, and putting dense files into an engine's package."""

import json

import pytest

from heurcache.cli import _options
from heurcache.errors import InvalidInput
from heurcache.export import engine_folder, installed, server_log
from heurcache.export.server_log import missing_files

MOE = "E=48,N=2560,device_name=NVIDIA_H20.json"
DOWN = MOE.replace(".json", "_down.json")
DENSE = "N=640,K=512,device_name=NVIDIA_L40S,dtype=fp8_w8a8,block_shape=[128,128].json"
SPACED = DENSE.replace("128,128", "128, 128")
DENSE_FOLDER = "model_executor/layers/quantization/utils/configs"
VLLM_MOE = "Using default MoE config. Performance might be sub-optimal! Config file not found at"
GEMM = "Using default W8A8 Block FP8 kernel config. Config file not found at"
VLLM_LOG = (
    f"\x1b[1;36m(Worker_TP0 pid=7)\x1b[0;0m WARNING [fused_moe.py:1] {VLLM_MOE} /my dir/{MOE}, "
    f"/site/vllm/model_executor/layers/fused_moe/configs/{MOE}\x1b[0m\r\n"
    f"(Worker_TP1 pid=8) {VLLM_MOE} ['/a/{MOE}', '/b/{MOE}']\n"
    "INFO Using configuration from /a/E=8,N=8,device_name=NVIDIA_H20.json for MoE layer.\n"
    f"{GEMM} /site/vllm/{DENSE_FOLDER}/{DENSE}"
)


@pytest.fixture(scope="module")
def shipped():
    return _options.open_cache(None)


@pytest.fixture
def export(cli, tmp_path, shipped, monkeypatch):
    """Return a function that exports from a log in `tmp_path`, to the folder `out` there."""
    monkeypatch.setattr(_options, "open_cache", lambda _: shipped)
    monkeypatch.chdir(tmp_path)

    def run(engine, log, *words):
        (tmp_path / "server.log").write_text(log)
        return cli("export", engine, "--log", "server.log", "-o", "out", *words)

    return run


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Return the folder of dense files in an installed vLLM that has nothing else."""
    folder = tmp_path / "site/vllm" / DENSE_FOLDER
    folder.mkdir(parents=True)
    (tmp_path / "site/vllm/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "site")
    return folder


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize(
    "log",
    [
        VLLM_LOG.encode(),
        VLLM_LOG.encode("utf-16"),
        VLLM_LOG.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        VLLM_LOG.replace("\n", " ").encode(),
        "\n".join(json.dumps({"log": line}) for line in VLLM_LOG.splitlines()).encode(),
    ],
    ids=["plain", "utf-16", "pasted", "one line", "docker"],
)
def test_each_missing_file_is_found_once(tmp_path, monkeypatch, log):
    monkeypatch.setattr(server_log, "_CHUNK_CHARS", 50)
    (tmp_path / "log").write_bytes(log)
    files, _ = missing_files("vllm", [tmp_path / "log"])
    assert [file.spelling for file in files] == [MOE, DENSE]


@pytest.mark.parametrize(
    ("engine", "log", "message"),
    [
        ("vllm", "all is well", "no line says"),
        ("sglang", VLLM_LOG, "heurcache export vllm"),
        ("vllm", f"{VLLM_MOE} /a/E=1,N=1,device_name=../../x.json", "no line says"),
        ("vllm", "x" * 2000, "on a line"),
    ],
    ids=["no warning", "other engine", "path in name", "endless line"],
)
def test_a_log_with_nothing_to_write_is_refused(tmp_path, monkeypatch, engine, log, message):
    monkeypatch.setattr(server_log, "MAX_LINE_CHARS", 1000)
    (tmp_path / "log").write_text(log)
    with pytest.raises(InvalidInput, match=message):
        missing_files(engine, [tmp_path / "log"])


def test_the_files_get_exactly_the_logged_names(export, tmp_path):
    older_spelling = f"\n{GEMM} /site/vllm/{DENSE_FOLDER}/{SPACED}"
    status, out, _ = export("vllm", VLLM_LOG + older_spelling)
    assert (status, names_in(tmp_path / "out")) == (0, {MOE, DENSE, SPACED})
    assert "VLLM_TUNED_CONFIG_FOLDER" in out and "export vllm --install" in out


def test_a_down_file_repeats_the_rows_that_sglang_would_have_used(export, tmp_path, monkeypatch):
    monkeypatch.setattr("heurcache.cli.export._engine.complete_folder", lambda *_: [])
    folder = tmp_path / "out/configs/triton_3_5_1"
    folder.mkdir(parents=True)
    (folder / MOE).write_text('{"1": {"BLOCK_SIZE_M": 16, "USE_TMA": true}}')
    log = f"Down MoE config file not found at /x/configs/triton_3_5_1/{DOWN}; reusing the tuned"
    assert export("sglang", log)[0] == 0
    assert json.loads((folder / DOWN).read_text()) == {"1": {"BLOCK_SIZE_M": 16}}


def test_the_file_that_sglang_fell_back_on_is_not_missing(tmp_path):
    (tmp_path / "log").write_text(
        f"Config file not found at /x/configs/triton_3_5_1/{MOE}. Fallback to triton version 3.4.0 "
        f"and use MoE kernel config from /x/configs/triton_3_4_0/{MOE}."
    )
    files, _ = missing_files("sglang", [tmp_path / "log"])
    assert [file.triton_version for file in files] == ["3.5.1"]


def test_one_unknown_gpu_does_not_stop_the_other_files(export, tmp_path):
    unknown = MOE.replace("H20", "X9")
    log = f"{VLLM_MOE} /a/{unknown}\n{VLLM_LOG}"
    status, _, error = export("vllm", log)
    assert (status, names_in(tmp_path / "out")) == (2, {MOE, DENSE})
    assert unknown in error and "--arch" in error
    assert export("vllm", log, "--arch", "sm90")[0] == 0
    assert unknown in names_in(tmp_path / "out")


@pytest.mark.parametrize(("experts", "sizes"), [(96, (2, 1024)), (50, (None, None))])
def test_a_model_gives_top_k_and_the_hidden_size(export, tmp_path, monkeypatch, experts, sizes):
    config = {"num_experts": experts, "moe_intermediate_size": 2560}
    config |= {"num_experts_per_tok": 2, "hidden_size": 1024}
    (tmp_path / "config.json").write_text(json.dumps(config))
    rows_for, asked = engine_folder.rows_for, []

    def spy(*arguments, **keywords):
        asked.append((keywords["top_k"], keywords["hidden"]))
        return rows_for(*arguments, **keywords)

    monkeypatch.setattr(engine_folder, "rows_for", spy)
    assert export("vllm", f"{VLLM_MOE} /a/{MOE}", "--model", "config.json")[0] == 0
    assert asked == [sizes]


def test_each_gemm_is_written(export, cli, tmp_path):
    words = ["--device", "L40S", "--gemm", "640,512", "--gemm", "768,512", "-o", "out"]
    assert cli("export", "vllm", *words)[0] == 0
    assert names_in(tmp_path / "out") == {DENSE, DENSE.replace("640", "768")}


def test_uninstall_leaves_the_package_as_it_was(export, cli, tmp_path, package):
    own = DENSE.replace("640", "768")
    (package / own).write_text('{"1": {}}')
    assert export("vllm", VLLM_LOG, "--install")[0] == 0
    assert (package / DENSE).read_text() == (tmp_path / "out" / DENSE).read_text()
    # Our predictions must not pass for rows that the engine ships.
    assert installed.engines_own_paths(package) == [own]
    assert cli("export", "vllm", "--uninstall")[0] == 0
    assert names_in(package) == {own}


def test_a_file_that_is_not_ours_is_neither_replaced_nor_removed(export, cli, package):
    export("vllm", VLLM_LOG)
    assert "installed" in cli("export", "vllm", "--install", "-o", "out")[1]
    (package / DENSE).write_text("tuned by hand")
    assert "kept" in cli("export", "vllm", "--install", "-o", "out")[1]
    assert "kept" in cli("export", "vllm", "--uninstall")[1]
    assert (package / DENSE).read_text() == "tuned by hand"


def test_install_without_the_engine_writes_nothing(export, tmp_path):
    status, _, error = export("vllm", VLLM_LOG, "--install", "--package", tmp_path)
    assert (status, "not vLLM's package" in error, (tmp_path / "out").exists()) == (2, True, False)


def test_measure_shares_its_minutes_among_the_moe_files(export, tmp_path, monkeypatch):
    asked = []

    def measure(name, gpu, cache, rows, *, minutes, **_):
        asked.append((name.experts, minutes))
        return {1: rows[1]}

    monkeypatch.setattr("heurcache.cli.export._engine.measure_and_report", measure)
    log = f"{VLLM_LOG}\n{VLLM_MOE} /a/{MOE.replace('48', '24')}"
    assert export("vllm", log, "--measure", "6")[0] == 0
    assert asked == [(48, 3), (24, 3)]
    assert list(json.loads((tmp_path / "out" / MOE).read_text())) == ["1"]
    assert "only MoE" in export("vllm", f"{GEMM} /a/{DENSE}", "--measure", "6")[2]
