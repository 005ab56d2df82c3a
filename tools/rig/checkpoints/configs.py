"""Each checkpoint's config.json."""

from typing import Any

from rig.checkpoints import formats

LAYERS = 3
VOCABULARY = 512
HEADS = 4
EXPERTS = 8
# TRT-LLM's experts need no padding at these widths, on one rank or two.
HIDDEN = 256
EXPERT_WIDTH = 128
MLP_WIDTH = 256
# The FA4 and FlashInfer classes accept only a few shapes. These four are Kimi's own.
KV_LATENT = 512
NOPE_DIM = 128
ROPE_DIM = 64
VALUE_DIM = 128
Q_LATENT = 64

LLAMA_KV_HEADS = 2
LLAMA_HEAD_DIM = HIDDEN // HEADS

_COMMON: dict[str, Any] = {
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "hidden_act": "silu",
    "intermediate_size": MLP_WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "tie_word_embeddings": False,
    # No token is special, so a reply always has the length that was asked for.
    "bos_token_id": None,
    "eos_token_id": None,
}

LLAMA: dict[str, Any] = {
    **_COMMON,
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_key_value_heads": LLAMA_KV_HEADS,
    "head_dim": LLAMA_HEAD_DIM,
}

DEEPSEEK: dict[str, Any] = {
    **_COMMON,
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_key_value_heads": HEADS,
    "q_lora_rank": Q_LATENT,
    "kv_lora_rank": KV_LATENT,
    "qk_nope_head_dim": NOPE_DIM,
    "qk_rope_head_dim": ROPE_DIM,
    "v_head_dim": VALUE_DIM,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": EXPERT_WIDTH,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.827,
    "num_nextn_predict_layers": 0,
}

_FP4 = {
    "type": "float",
    "num_bits": 4,
    "strategy": "tensor_group",
    "group_size": 16,
    "symmetric": True,
}
_ROUTED_EXPERTS_IN_NVFP4 = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "experts": {
            "targets": ["Linear"],
            "format": "nvfp4-pack-quantized",
            "weights": {**_FP4, "dynamic": False},
            "input_activations": {**_FP4, "dynamic": "local"},
        }
    },
    "ignore": [
        "re:.*lm_head",
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|(gate|up|gate_up|down)_proj)$",
    ],
}

DEEPSEEK_NVFP4: dict[str, Any] = {**DEEPSEEK, "quantization_config": _ROUTED_EXPERTS_IN_NVFP4}

MIXED_LAYERS = 6
MIXED_BLOCKS: dict[str, formats.Format] = {
    "model.layers.0.mlp": formats.compressed_nvfp4,
    "model.layers.1.mlp.experts": formats.compressed_nvfp4,
    "model.layers.1.mlp.shared_experts": formats.compressed_nvfp4,
    "model.layers.2.mlp.experts": formats.int4,
    "model.layers.3.mlp.experts": formats.fp8_by_row,
    "model.layers.4.mlp.experts": formats.fp8_static,
}
DEEPSEEK_MIXED: dict[str, Any] = {
    **DEEPSEEK,
    "num_hidden_layers": MIXED_LAYERS,
    "quantization_config": formats.compressed_config(MIXED_BLOCKS),
}

# TRT-LLM's INT4 kernel reads blocks of this many inputs.
WIDE_EXPERTS = 256
EXPERT_BLOCKS: dict[str, formats.Format] = {
    "model.layers.1.mlp.experts": formats.int4,
    "model.layers.2.mlp.experts": formats.int4_to_minus_8,
    "model.layers.3.mlp.experts": formats.mxfp4,
    "model.layers.4.mlp.experts": formats.fp8_by_block,
    "model.layers.5.mlp.experts": formats.compressed_nvfp4,
}
DEEPSEEK_EXPERTS: dict[str, Any] = {
    **DEEPSEEK_MIXED,
    "moe_intermediate_size": WIDE_EXPERTS,
    "quantization_config": formats.compressed_config(EXPERT_BLOCKS),
}

DEEPSEEK_MODELOPT: dict[str, Any] = {
    **DEEPSEEK,
    "quantization_config": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "group_size": 16,
        "ignore": ["lm_head", "*self_attn*", "*shared_experts*"],
    },
}

KIMI: dict[str, Any] = {
    "architectures": ["KimiK25ForConditionalGeneration"],
    "model_type": "kimi_k25",
    "dtype": "bfloat16",
    "text_config": DEEPSEEK,
    "quantization_config": _ROUTED_EXPERTS_IN_NVFP4,
    # The tower has no weights here; it is left out with `language_model_only`.
    "vision_config": {
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "hidden_size": 64,
        "intermediate_size": 64,
    },
}

KIMI_INT4: dict[str, Any] = {
    **KIMI,
    "quantization_config": formats.compressed_config({".*mlp.experts": formats.int4}),
}

# vLLM builds Kimi's image processor whenever there is a tokenizer, even for text alone.
KIMI_PREPROCESSOR: dict[str, Any] = {
    # Up to 0.20 it loads the checkpoint's own code for that. Any class with these fields will do.
    "image_processor_type": "CLIPImageProcessor",
    "media_tokens_calculator": None,
    "num_frames_per_chunk": 4,
    "media_proc_cfg": {
        "merge_kernel_size": 2,
        "temporal_merge_kernel_size": 4,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
    },
}
