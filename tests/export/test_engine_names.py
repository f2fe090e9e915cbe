"""The names of the files that a model needs, and the notes that go with them."""

import json

import pytest

from heurcache.errors import InvalidInput
from heurcache.export.engine_target import LayerOptions, targets_for

H200 = "NVIDIA H200"
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
MOE = {"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048}
MOE |= {"hidden_size": 7168, "num_experts_per_tok": 8}
DEEPSEEK = MOE | BLOCK_FP8 | {"architectures": ["DeepseekV3ForCausalLM"]}
DEEPSEEK |= {"num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512}
DEEPSEEK |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
DEEPSEEK |= {"intermediate_size": 18432, "first_k_dense_replace": 3}
QWEN3 = {"model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25600} | BLOCK_FP8
QWEN3 |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
FP8_GROUP = {"weights": {"type": "float", "num_bits": 8}, "input_activations": {"num_bits": 8}}
INT8_GROUP = {"weights": {"type": "int", "num_bits": 8}, "input_activations": {"num_bits": 8}}
INT4_GROUP = {"weights": {"type": "int", "num_bits": 4}}
FP4_GROUP = {"weights": {"type": "float", "num_bits": 4}, "input_activations": {"num_bits": 4}}


def compressed(group, **others):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **others}


@pytest.fixture
def targets(tmp_path):
    def find(engine, config, device=H200, side_file=None, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        if side_file is not None:
            (tmp_path / "hf_quant_config.json").write_text(json.dumps(side_file))
        return targets_for(engine, LayerOptions(device, model=tmp_path / "config.json", **options))

    return find


@pytest.mark.parametrize(
    ("architecture", "device", "ep", "experts"),
    [
        ("DeepseekV3ForCausalLM", H200, False, 257),
        ("DeepseekV3ForCausalLM", H200, True, 32),
        ("DeepseekV3ForCausalLM", "MI300X", True, 33),
        ("DeepseekV3ForCausalLM", "MI210", False, 256),
        ("DeepseekV32ForCausalLM", H200, False, 256),
        ("GlmMoeDsaForCausalLM", H200, False, 257),
        ("Glm4vMoeForConditionalGeneration", H200, False, 257),
        ("Glm4vMoeForConditionalGeneration", "MI300X", False, 256),
        ("Glm4MoeLiteForCausalLM", "MI300X", False, 256),
        ("MiniMaxM3SparseForCausalLM", H200, False, 257),
        ("MiniMaxM3SparseForCausalLM", "MI300X", False, 256),
        ("MiniMaxM3SparseForCausalLM", "MI355X", False, 257),
        ("Qwen3NextForCausalLM", H200, True, 33),
        ("Qwen3_5MoeForCausalLM", H200, False, 256),
    ],
)
def test_sglang_counts_a_fused_shared_expert(targets, architecture, device, ep, experts):
    [file] = targets("sglang", MOE | {"architectures": [architecture]}, device, tp=8, ep=ep).files
    assert (file.name.experts, file.top_k, file.hidden) == (experts, 8 + experts % 2, 7168)


@pytest.mark.parametrize(
    ("changes", "experts"),
    [
        ({"quantization_config": compressed(FP8_GROUP, ignore=["re:.*shared_experts.*"])}, 256),
        ({"quantization_config": compressed(FP8_GROUP, ignore=["re:.*shared_expert_gate"])}, 257),
        ({"quantization_config": compressed(INT4_GROUP)}, 256),
        ({"n_shared_experts": 2}, 256),
        ({"n_routed_experts": 384}, 384),
    ],
)
def test_a_shared_expert_that_is_unlike_the_others_is_not_fused(targets, changes, experts):
    assert targets("sglang", DEEPSEEK | changes).files[0].name.experts == experts


@pytest.mark.parametrize(
    ("width", "n", "block"), [(1536, 192, 64), (768, 96, 32), (1408, 256, 128)]
)
def test_vllm_shrinks_blocks_or_pads_the_width(targets, width, n, block):
    [file] = targets("vllm", DEEPSEEK | {"moe_intermediate_size": width}, tp=8).files
    assert (file.name.n, file.name.block_n, file.name.block_k) == (n, block, block)


@pytest.mark.parametrize(
    ("changes", "side_file", "dtype"),
    [
        ({}, {"quantization": {"quant_algo": "FP8"}}, "fp8_w8a8"),
        ({}, {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, "fp16"),
        ({"compression_config": compressed(FP8_GROUP)}, None, "fp8_w8a8"),
        ({"quantization_config": compressed(INT8_GROUP)}, None, "fp16"),
        (
            {"quantization_config": compressed(FP8_GROUP, ignore=["re:.*\\.experts.*"])},
            None,
            "fp16",
        ),
        (BLOCK_FP8 | {"model_type": "deepseek_v4", "expert_dtype": "fp8"}, None, "fp8_w8a8"),
    ],
)
def test_quantisation_is_found_wherever_it_is_stated(targets, changes, side_file, dtype):
    assert targets("vllm", MOE | changes, side_file=side_file).files[0].name.dtype == dtype


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("changes", "side_file"),
    [
        (BLOCK_FP8 | {"expert_dtype": "fp4"}, None),
        (BLOCK_FP8 | {"model_type": "deepseek_v4"}, None),
        ({"quantization_config": {"quant_method": "fp8", "store_dtype": "mxfp4"}}, None),
        ({"compression_config": compressed(FP4_GROUP)}, None),
        ({}, {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_fp4_experts_are_refused(targets, engine, changes, side_file):
    with pytest.raises(InvalidInput, match=r"\.json: .*fp4"):
        targets(engine, MOE | changes, side_file=side_file)


@pytest.mark.parametrize(
    ("engine", "options", "message"),
    [
        ("vllm", {"dtype": "int8_w8a8"}, "no dtype"),
        ("vllm", {"dtype": "fp8_w8a16"}, "no Triton kernel"),
        ("vllm", {"dtype": "fp8_w8a8", "device": "A100"}, "Marlin"),
        ("vllm", {"dtype": "fp8_w8a8", "block_shape": (128, 128)}, "--block-shape 64,64"),
        ("sglang", {"dtype": "fp8_w8a8", "block_shape": (128, 128)}, "would not load"),
        ("sglang", {"per_channel": True}, "8-bit"),
    ],
)
def test_a_file_that_the_engine_never_reads_is_refused(engine, options, message):
    with pytest.raises(InvalidInput, match=message):
        targets_for(engine, LayerOptions(H200, experts=8, width=192)._replace(**options))


@pytest.mark.parametrize(
    ("engine", "device", "options", "flag"),
    [
        ("vllm", H200, {}, None),
        ("vllm", H200, {"ep": True}, "--moe-backend triton"),
        ("vllm", "B200", {}, "--moe-backend triton"),
        ("vllm", "MI300X", {}, "VLLM_ROCM_USE_AITER"),
        ("vllm", "L40S", {"dense": True}, "--linear-backend triton"),
        ("sglang", H200, {}, None),
        ("sglang", "B200", {}, "--moe-runner-backend triton"),
        ("sglang", H200, {"dense": True}, "--fp8-gemm-backend triton"),
        ("sglang", "L40S", {"dense": True}, None),
    ],
)
def test_the_flag_that_selects_triton_is_named_where_needed(targets, engine, device, options, flag):
    notes = " ".join(targets(engine, DEEPSEEK, device, tp=8, **options).notes)
    assert flag in notes if flag else "triton" not in notes


@pytest.mark.parametrize("device", ["RTX PRO 6000", "NVIDIA RTX PRO 6000 Blackwell"])
def test_an_ambiguous_device_has_its_variants_listed(device):
    with pytest.raises(InvalidInput, match=r"(?s)Server Edition.*Max-Q"):
        targets_for("vllm", LayerOptions(device, experts=8, width=128))


@pytest.mark.parametrize(
    ("device", "arch", "spelt"),
    [
        ("Orin (nvgpu)", "sm87", "Orin_(nvgpu)"),
        ("AMD Radeon Graphics", "gfx1150", "AMD_Radeon_Graphics"),
        ("AMD Radeon RX 7800 XT", None, "AMD_Radeon_RX_7800_XT"),
        ("RTX PRO 6000 Server", None, "NVIDIA_RTX_PRO_6000_Blackwell_Server_Edition"),
    ],
)
def test_any_real_gpu_gets_a_name(device, arch, spelt):
    [file] = targets_for("vllm", LayerOptions(device, arch, experts=8, width=128)).files
    assert file.name.device == spelt


ATTENTION = {(2112, 7168), (3072, 1536), (4096, 512), (7168, 2048)}
MLP, SHARED_EXPERT = {(4608, 7168), (7168, 2304)}, {(512, 7168), (7168, 256)}


@pytest.mark.parametrize(
    ("engine", "config", "tp", "shapes"),
    [
        ("vllm", DEEPSEEK, 8, ATTENTION | MLP | SHARED_EXPERT),
        ("sglang", DEEPSEEK, 8, ATTENTION | MLP),
        ("vllm", QWEN3, 2, {(5120, 5120), (5120, 4096), (25600, 5120), (5120, 12800)}),
        ("vllm", QWEN3, 16, {(768, 5120), (5120, 512), (3200, 5120), (5120, 1600)}),
    ],
)
def test_dense_finds_every_gemm(targets, engine, config, tp, shapes):
    files = targets(engine, config, tp=tp, dense=True).files
    assert {(file.name.n, file.name.k) for file in files} == shapes


def test_vllm_pads_the_narrow_experts_of_kimi_linear(targets):
    config = {"model_type": "kimi_linear", "num_experts": 256, "moe_intermediate_size": 1024}
    assert [targets(e, config, tp=8).files[0].name.n for e in ("vllm", "sglang")] == [256, 128]


def test_dense_refuses_a_model_without_blocks(targets):
    with pytest.raises(InvalidInput, match="not quantised in blocks"):
        targets("vllm", QWEN3 | {"quantization_config": None}, dense=True)
