"""Small models: configurations that need no weights, and checkpoints that Transformers makes."""

import json

from rig.checkpoints.tokenizer import write_tokenizer

_COMMON = {
    "dtype": "bfloat16",
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_hidden_layers": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
CONFIGS = {
    "NemotronHForCausalLM": {
        "model_type": "nemotron_h",
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "M-*-",
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 64,
        "n_groups": 1,
    },
    "Qwen3NextForCausalLM": {
        **_EXPERTS,
        "model_type": "qwen3_next",
        "layer_types": ["linear_attention", "full_attention"],
        "num_experts": 4,
        "shared_expert_intermediate_size": 128,
    },
    "DeepseekV4ForCausalLM": {
        **_EXPERTS,
        "model_type": "deepseek_v4",
        "num_attention_heads": 8,
        "head_dim": 512,
        "o_groups": 1,
        "n_routed_experts": 8,
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
    },
    "DeepseekV32ForCausalLM": {
        **_EXPERTS,
        "model_type": "deepseek_v32",
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_group": 1,
        "topk_group": 1,
        "index_topk": 2048,
        "index_n_heads": 64,
        "index_head_dim": 128,
    },
}


def write_config(architecture, folder):
    folder.mkdir(parents=True)
    config = {**_COMMON, **CONFIGS[architecture], "architectures": [architecture]}
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, config["vocab_size"])
    return folder


def write_checkpoint(kind, folder, **settings):
    """A random model of three layers, as Transformers builds and saves that kind."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    names = ("vocab_size", "hidden_size", "num_attention_heads", "max_position_embeddings")
    sizes = {name: _COMMON[name] for name in (*names, "bos_token_id", "eos_token_id")}
    config = AutoConfig.for_model(kind, **sizes, num_hidden_layers=3, **settings)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).half().save_pretrained(folder)
    write_tokenizer(folder, config.vocab_size)
    return folder
