"""Tiny random Transformers models of many makes, each with an input."""

import torch
import transformers

_SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
_ENCODER = _SMALL | {"intermediate_size": 48}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "head_dim": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
_JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}
_WHISPER = {
    **{"vocab_size": 64, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 8},
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
    **{f"{kind}_token_id": 1 for kind in ("pad", "bos", "eos", "decoder_start")},
}
_SWIN = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 2}
CONFIGS = {
    "llama": ("CausalLM", _DECODER),
    "qwen2": ("CausalLM", _DECODER),
    "gemma2": ("CausalLM", _DECODER),
    "gpt2": ("CausalLM", _SMALL),
    "qwen3_moe": ("CausalLM", _DECODER | _EXPERTS),
    "mamba": ("CausalLM", _SMALL | {"state_size": 4}),
    "jamba": ("CausalLM", _DECODER | _JAMBA | {"num_experts": 2, "mamba_d_state": 4}),
    "qwen3_5_text": ("CausalLM", _DECODER | _LINEAR_ATTENTION),
    "t5": (
        "Seq2SeqLM",
        _SMALL | {"d_ff": 48, "num_decoder_layers": 3, "decoder_start_token_id": 0},
    ),
    "whisper": ("SpeechSeq2Seq", _WHISPER),
    "bert": ("MaskedLM", _ENCODER),
    "deberta-v2": ("MaskedLM", _ENCODER | {"relative_attention": True}),
    "vit": ("ImageClassification", _ENCODER | {"image_size": 16, "patch_size": 4}),
    "swin": ("ImageClassification", _SWIN | {"depths": [2, 1], "num_heads": [1, 2]}),
    "resnet": (
        "ImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1]},
    ),
}
TOKENS = torch.tensor([[0, 0, 0, 5, 6], [7, 8, 9, 10, 11]])
PADDED = {"input_ids": TOKENS, "attention_mask": (TOKENS > 0).long()}


def build(kind="llama", **options):
    torch.manual_seed(0)
    task, sizes = CONFIGS[kind]
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config, **options).eval()


def inputs_for(model):
    noise = torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 16, 16, generator=noise).to(model.dtype)}
    given = PADDED
    if model.main_input_name == "input_features":
        given = {"input_features": torch.randn(2, 8, 16, generator=noise).to(model.dtype)}
    return given | ({"decoder_input_ids": TOKENS[:, 3:]} if model.config.is_encoder_decoder else {})
