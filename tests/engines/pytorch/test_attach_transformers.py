"""`nanprobe.attach` on Transformers models."""

import math

import pytest
import torch
import transformers

import nanprobe
from tests.helpers import affected, cli_json, launches_in

SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
DECODER = SMALL | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
CONFIGS = {
    "llama": DECODER,
    "qwen3_moe": DECODER
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt2": SMALL,
    "t5": SMALL | {"d_ff": 48, "num_decoder_layers": 3, "decoder_start_token_id": 0},
}
TOKENS = torch.tensor([[0, 0, 0, 5, 6], [7, 8, 9, 10, 11]])
PADDED = {"input_ids": TOKENS, "attention_mask": (TOKENS > 0).long()}


def build(kind="llama", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    return auto.from_config(config, **options).eval()


def generate(model, tmp_path, level=None):
    with nanprobe.attach(model, tmp_path, level):
        tokens = model.generate(**PADDED, max_new_tokens=4, min_new_tokens=4, pad_token_id=0)
    return tokens, cli_json("list", tmp_path)


@pytest.mark.parametrize("level", ["light", "standard", "deep"])
@pytest.mark.parametrize("kind", list(CONFIGS))
def test_a_padded_batch_is_quiet_and_unchanged(tmp_path, kind, level, caplog):
    model = build(kind, attn_implementation="eager")
    expected = model.generate(**PADDED, max_new_tokens=4, min_new_tokens=4, pad_token_id=0)
    tokens, incidents = generate(model, tmp_path, level)
    assert torch.equal(tokens, expected)
    assert (incidents, "nanprobe" in caplog.text) == ([], False)


@pytest.mark.parametrize("level", ["standard", "deep"])
@pytest.mark.parametrize(
    "site", ["mlp.up_proj", "mlp.down_proj", "self_attn.k_proj", "post_attention_layernorm"]
)
def test_the_innermost_module_is_named_at_either_level(tmp_path, level, site):
    model = build()
    model.get_submodule(f"model.layers.1.{site}").weight.data[3] = math.nan
    [incident] = generate(model, tmp_path, level)[1]
    assert incident["origin"]["site"] == f"model.layers.1.{site}"
    assert (incident["origin"]["layer"], incident["cause"], incident["step"]) == (
        1,
        "bad_weight",
        1,
    )


def test_a_fault_in_attentions_own_code_is_attentions(tmp_path):
    model = build()
    model.model.layers[2].self_attn.scaling = math.inf
    model.set_attn_implementation("eager")
    origin = generate(model, tmp_path)[1][0]["origin"]
    assert (origin["site"], origin["kind"]) == ("model.layers.2.self_attn", "attention")


@pytest.mark.parametrize("level", ["light", "standard", "deep"])
def test_reading_a_cache_that_the_fault_poisoned_is_no_second_incident(tmp_path, level):
    def fail_in_prefill(module, args, output):
        if output.shape[1] > 1:
            output[1] = math.nan

    model = build()
    model.model.layers[0].mlp.act_fn.register_forward_hook(fail_in_prefill)
    [incident] = generate(model, tmp_path, level)[1]
    assert (incident["step"], incident["repeats"]["count"]) == (1, 0)


def test_a_decode_step_has_its_kv_length_and_its_request(tmp_path):
    def fail_in_decode(module, args, output):
        if output.shape[1] == 1:
            output[1] = math.nan

    model = build()
    model.model.layers[2].mlp.act_fn.register_forward_hook(fail_in_decode)
    [incident] = generate(model, tmp_path)[1]
    assert (incident["origin"]["site"], incident["step"]) == ("model.layers.2.mlp.act_fn", 2)
    request = incident["batch"]["requests"][1]
    assert (request["phase"], request["query_len"], request["kv_len"]) == ("decode", 1, 6)
    assert (affected(incident), incident["cause"]) == (["1"], "computed")


@pytest.mark.parametrize("factors", [(400, 400, 400), (2000, 2000, 1)], ids=["gemm", "product"])
def test_weights_scaled_until_fp16_overflows(tmp_path, factors):
    model = build(dtype=torch.float16)
    mlp = model.model.layers[1].mlp
    for linear, factor in zip((mlp.gate_proj, mlp.up_proj, mlp.down_proj), factors, strict=True):
        linear.weight.data *= factor
    incident = generate(model, tmp_path)[1][0]
    assert (incident["origin"]["layer"], incident["cause"]) == (1, "overflow")


def test_an_encoder_that_generate_calls_directly_is_watched(tmp_path):
    model = build("t5")
    model.encoder.final_layer_norm.weight.data[0] = math.nan
    assert generate(model, tmp_path)[1][0]["origin"]["site"] == "encoder.final_layer_norm"


def test_standard_scans_twice_a_layer(tmp_path):
    model = build()
    with nanprobe.attach(model, tmp_path), torch.profiler.profile() as profile:
        model(**PADDED)
    assert 2 * 3 < launches_in(profile) <= 2 * 3 + 6


def test_attention_is_not_said_to_have_finite_operands_if_its_cache_was_not_read(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=128, num_hidden_layers=2, **sizes)).eval()
    with torch.no_grad(), nanprobe.attach(model, directory=tmp_path):
        cache = model(torch.tensor([[5, 6, 7]]), use_cache=True).past_key_values
        cache.layers[1].keys[0, 0, 2] = torch.nan
        model(torch.tensor([[8]]), past_key_values=cache)
    shown = cli_json("show", tmp_path)
    assert (shown["origin"]["site"], shown["cause"]) == ("model.layers.1.self_attn", "unknown")
    assert "could not be examined: the KV cache" in " ".join(shown["evidence"])
