"""`export vllm` and `export sglang`, with the shipped models."""

import json
import tarfile

import pytest

from heurcache.cli import _options

MIXTRAL = {"model_type": "mixtral", "num_local_experts": 8, "intermediate_size": 14336}
QWEN = {"model_type": "qwen3_moe", "num_experts": 128, "moe_intermediate_size": 768}
QWEN["intermediate_size"] = 6144
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
DEEPSEEK = {"architectures": ["DeepseekV3ForCausalLM"], "n_routed_experts": 256} | FP8
DEEPSEEK |= {"moe_intermediate_size": 2048, "intermediate_size": 18432}
DBRX = {"model_type": "dbrx", "ffn_config": {"moe_num_experts": 16, "ffn_hidden_size": 10752}}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4}}
GROUP = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}
GROUP["input_activations"] = {"num_bits": 8}
CHANNELS = {"quant_method": "compressed-tensors", "config_groups": {"group_0": GROUP}}
H20, BLOCK = "device_name=NVIDIA_H20", "dtype=fp8_w8a8,block_shape"
UNTUNED = "--experts 48 --width 2560"


@pytest.fixture(scope="module")
def shipped():
    return _options.open_cache(None)


@pytest.fixture
def export(cli, tmp_path, shipped, monkeypatch):
    """Return a function that exports.

    It returns the file's relative path, its rows and the output, or else the error message.
    """
    monkeypatch.setattr(_options, "open_cache", lambda _: shipped)  # One load for all the tests.
    # SGLang's own files are not copied in, so that the folder holds only the new file.
    monkeypatch.setattr("heurcache.cli.export._engine.complete_folder", lambda *_: [])

    def run(engine, words, config=None, device="NVIDIA H20"):
        arguments = ["export", engine, "--device", device, "-o", tmp_path / "out", *words.split()]
        if config is not None:
            (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
            arguments += ["--model", tmp_path / "config.json"]
        status, out, error = cli(*arguments)
        if status:
            assert (status, out) == (2, "")
            return error
        [path] = (tmp_path / "out").rglob("*.json")
        return path.relative_to(tmp_path / "out"), json.loads(path.read_text()), out

    return run


@pytest.mark.parametrize(
    ("engine", "words", "config", "name"),
    [
        ("vllm", "--tp 4", MIXTRAL, f"E=8,N=3584,{H20}"),
        ("vllm", "--tp 4 --ep", {"text_config": QWEN}, f"E=32,N=768,{H20}"),
        ("vllm", "--tp 8", DBRX, f"E=16,N=1344,{H20}"),
        ("vllm", "--tp 8", DEEPSEEK, f"E=256,N=256,{H20},{BLOCK}=[128,128]"),
        ("sglang", "--tp 8", DEEPSEEK, f"E=257,N=256,{H20},{BLOCK}=[128, 128]"),
        ("sglang", "--tp 8 --ep", DEEPSEEK, f"E=32,N=2048,{H20},{BLOCK}=[128, 128]"),
        ("vllm", "--tp 8 --dtype bf16", DEEPSEEK, f"E=256,N=256,{H20}"),
        ("vllm", "", QWEN | AWQ, f"E=128,N=768,{H20},dtype=int4_w4a16"),
        ("sglang", "", QWEN | AWQ, f"E=128,N=384,{H20},dtype=int4_w4a16"),
        (
            *("sglang", "", QWEN | {"quantization_config": CHANNELS}),
            f"E=128,N=768,{H20},dtype=fp8_w8a8,per_channel_quant=True",
        ),
        ("vllm", "--gemm 640,512", None, f"N=640,K=512,{H20},{BLOCK}=[128,128]"),
        ("sglang", "--gemm 640,512", None, f"N=640,K=512,{H20},{BLOCK}=[128, 128]"),
    ],
)
def test_the_file_gets_the_name_and_the_place_that_the_engine_expects(
    export, engine, words, config, name
):
    path, rows, out = export(engine, words, config)
    assert path.name == f"{name}.json"
    assert all(map(str.isdigit, rows))
    if config is None:
        assert (len(path.parts), "/configs/" in out) == (1, True)
    elif engine == "vllm":
        assert (len(path.parts), "export VLLM_TUNED_CONFIG_FOLDER=/" in out) == (1, True)
    else:
        assert path.match("configs/triton_*_*_*/*") and "export SGLANG_MOE_CONFIG_DIR=/" in out


@pytest.mark.parametrize(
    ("engine", "device", "words", "spelt"),
    [
        ("vllm", "NVIDIA H200 NVL", UNTUNED, "NVIDIA_H200"),
        ("vllm", "NVIDIA H200 NVL", "--gemm 640,512", "NVIDIA_H200_NVL"),
        ("sglang", "NVIDIA H200 NVL", UNTUNED, "NVIDIA_H200_NVL"),
        ("vllm", "NVIDIA GH200 480GB", UNTUNED, "NVIDIA_GH200_480GB"),
        ("vllm", "h100", UNTUNED, "NVIDIA_H100_80GB_HBM3"),
        ("vllm", "AMD Instinct MI300X VF", UNTUNED, "AMD_Instinct_MI300X"),
        ("sglang", "AMD Instinct MI300X VF", UNTUNED, "AMD_Instinct_MI300X_VF"),
        ("vllm", "Orin (nvgpu)", f"{UNTUNED} --arch sm87", "Orin_(nvgpu)"),
        ("vllm", "NVIDIA X9/Z", f"{UNTUNED} --arch sm90@100", "NVIDIA_X9_Z"),
    ],
)
def test_the_device_is_spelt_as_the_engine_spells_it(export, engine, device, words, spelt):
    name = export(engine, words, device=device)[0].stem
    assert f"device_name={spelt}" in name.split(",")


@pytest.mark.parametrize(("device", "kib"), [("T4", 64), ("L4", 99), ("H200", 227), ("MI300X", 64)])
@pytest.mark.parametrize(
    ("words", "size", "block"),
    [("--dtype float32", 4, 0), ("--dtype fp8_w8a8 --block-shape 64,64", 1, 64)],
)
def test_predictions_fit_and_respect_the_scales(export, device, kib, words, size, block):
    _, rows, out = export("sglang", f"{UNTUNED} {words}", device=device)
    assert "18 rows are predictions" in out and "nearest in the training data" in out
    for row in rows.values():
        m, n, k = (row[f"BLOCK_SIZE_{axis}"] for axis in "MNK")
        buffers = row["num_stages"] - (device != "H200" or m < 64)
        assert max(buffers, 1) * (m + n) * k * size <= kib << 10
        assert block % k == 0
        assert len(row) == 6 or device == "MI300X"


@pytest.mark.parametrize(
    ("device", "warns"),
    [("A100", True), ("Radeon RX 7900 XTX", True), ("L4", False), ("MI300X", False)],
)
def test_fp8_on_a_gpu_without_it_gets_a_warning(export, device, warns):
    out = export("sglang", f"{UNTUNED} --dtype fp8_w8a8", device=device)[2]
    assert ("has no FP8" in out) == warns


def test_the_output_says_how_a_shape_differs_from_the_nearest_tuned_one(export):
    out = export("vllm", "--experts 8 --width 3585", device="H200")[2]
    assert "Yours has width 3585 instead of 3584." in out


def test_a_shape_that_was_learnt_gets_its_tuned_rows(export, data):
    name = "E=8,N=3584,device_name=NVIDIA_H200.json"
    with tarfile.open(data / "serving/vllm-fused_moe.tar.xz") as archive:
        tuned = json.load(archive.extractfile(f"configs/{name}"))
    path, rows, out = export("vllm", "--tp 4", MIXTRAL, "NVIDIA_H200")
    assert (path.name, rows, "predictions" in out) == (name, tuned, False)


def test_a_row_of_the_other_engine_is_cut_down_to_the_scales_block(export):
    words = "--experts 128 --width 512 --dtype fp8_w8a8 --block-shape 128,128"
    _, rows, out = export("sglang", words, device="B200")
    assert "were cut down" in out
    assert max(row["BLOCK_SIZE_K"] for row in rows.values()) == 128


def test_a_file_is_replaced_only_when_asked(export, tmp_path):
    path = tmp_path / "out" / export("vllm", UNTUNED)[0]
    path.write_text("{}")
    assert ("--force" in export("vllm", UNTUNED), path.read_text()) == (True, "{}")
    assert len(export("vllm", f"{UNTUNED} --force")[1]) == 18


@pytest.mark.parametrize(
    ("words", "config", "device", "message"),
    [
        ("", {"model_type": "llama", "intermediate_size": 8}, "H20", "--experts E --width N"),
        ("", {"model_type": "new", "num_experts": 8, "intermediate_size": 8}, "H20", "--experts E"),
        ("", QWEN | {"num_experts": "many"}, "H20", "num_experts is 'many'"),
        ("", QWEN | {"quantization_config": {"quant_method": "mxfp4"}}, "H20", "give --dtype"),
        ("", [], "H20", "not a model's config"),
        ("--tp 5", QWEN, "H20", "--tp 5 does not divide moe_intermediate_size"),
        (UNTUNED, None, "NVIDIA X9", "--arch"),
        (UNTUNED, None, "GH200", "goes by several names"),
        (f"{UNTUNED} --arch H20", None, "../../x", "cannot be part of a file's name"),
        (f"{UNTUNED} --tp 2", None, "H20", "split a --model"),
        ("--experts 8", None, "H20", "--width N"),
        (f"{UNTUNED} --block-shape 128,128", None, "H20", "needs --dtype"),
        (f"{UNTUNED} --dtype fp8_w8a8 --block-shape 128,8", None, "H20", "nothing to rank"),
        (f"{UNTUNED} --dtype fp8", None, "H20", "not one of"),
        ("--gemm 8,8 --dtype fp16", None, "H20", "only for fp8_w8a8"),
        ("--gemm 8", None, "H20", "two sizes"),
    ],
)
def test_a_bad_request_is_refused_and_nothing_is_written(
    export, tmp_path, words, config, device, message
):
    assert message in export("sglang", words, config, device)
    assert not (tmp_path / "out").exists()
