"""Small hybrid models, whose heads have the sizes that select vLLM's default kernels."""

import contextlib
import json

from rig.checkpoints.tokenizer import write_tokenizer
from tests.engines.vllm.support.harness import traced_engine

_COMMON = {
    "dtype": "bfloat16",
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_hidden_layers": 3,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": None,
}
# In each, layers 0 and 2 are recurrent and layer 1 is attention.
CONFIGS = {
    "GDN": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
    },
    "KDA": {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "pad_token_id": None,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "mla_use_nope": True,
        "linear_attn_config": {  # its layers count from 1
            "kda_layers": [1, 3],
            "full_attn_layers": [2],
            "num_heads": 12,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
            "use_full_rank_gate": True,
            "gate_lower_bound": -5.0,
        },
    },
    "Mamba2": {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "M*M-",
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 64,
        "n_groups": 2,
        "chunk_size": 64,
    },
}


def _draw_weights(worker):
    """vLLM's dummy weights are so small that every output would round to the same few values."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for name, weight in worker.get_model().named_parameters():
        drawn = torch.randn(weight.shape, generator=generator)
        if name.endswith(".A"):
            drawn = -drawn.exp() / 8
        elif name.endswith("A_log"):
            drawn -= 2
        elif "norm" in name:
            drawn = 1 + drawn / 8
        elif weight.dim() > 1:
            drawn /= weight.shape[-1] ** 0.5
        weight.data.copy_(drawn)
    for layer in worker.get_model().modules():  # K3's loader makes these copies
        if getattr(layer, "decode_conv1d_weight", None) is not None:
            layer.decode_conv1d_weight.copy_(layer.conv1d.weight.data.view(3, -1, 4).mT)
            layer.decode_norm_weight.copy_(layer.o_norm.weight.data)


@contextlib.contextmanager
def hybrid_engine(rule, folder, **options):
    model = folder / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps({**_COMMON, **CONFIGS[rule]}))
    write_tokenizer(model, _COMMON["vocab_size"])
    options |= {"load_format": "dummy", "max_num_seqs": 4}
    with traced_engine(model, folder, **options) as traced:
        traced.engine.on_workers(_draw_weights)
        yield traced


def spoil_state(llm, prompts, layer, part):
    """Serves the prompts. After two steps, a stray write spoils the first's state."""
    import torch
    from vllm import SamplingParams

    engine, batch = llm.llm_engine, [{"prompt_token_ids": prompt} for prompt in prompts]
    llm.enqueue(batch, SamplingParams(max_tokens=4, ignore_eos=True), use_tqdm=False)
    engine.step()
    engine.step()
    scheduler = engine.engine_core.engine_core.scheduler
    request = scheduler.running[0].request_id
    modules = engine.vllm_config.compilation_config.static_forward_context
    [name] = [name for name in modules if f"layers.{layer}." in name]
    blocks = scheduler.kv_cache_manager.get_block_ids(request)
    groups = zip(scheduler.kv_cache_config.kv_cache_groups, blocks, strict=True)
    [slot] = [ids[-1] for group, ids in groups if name in group.layer_names]
    with torch.inference_mode():
        modules[name].kv_cache[("convolution", "state").index(part)][slot, 1, 0] = torch.nan
    while engine.has_unfinished_requests():
        engine.step()
    return request
