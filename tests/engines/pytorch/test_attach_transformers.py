"""`nanprobe.attach` on Transformers models."""

import math
import re

import pytest
import torch
import transformers

import nanprobe
from nanprobe.engines.pytorch.values import floats_in
from tests.engines.pytorch.architectures import PADDED, build
from tests.helpers import affected, cli_json, evidence, launches_in


def verdict(incident):
    return incident["origin"]["site"], incident["cause"]


def generate(model, tmp_path, level=None):
    with nanprobe.attach(model, tmp_path, level):
        tokens = model.generate(**PADDED, max_new_tokens=4, min_new_tokens=4, pad_token_id=0)
    return tokens, cli_json("list", tmp_path)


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


def test_an_encoder_that_generate_calls_is_watched_and_the_decoder_is_its_victim(tmp_path):
    model = build("t5")
    model.encoder.final_layer_norm.weight.data[0] = math.nan
    with nanprobe.attach(model, tmp_path):
        model.generate(**PADDED, max_new_tokens=4, min_new_tokens=4, num_beams=2)
    [incident] = cli_json("list", tmp_path)
    assert verdict(incident) == ("encoder.final_layer_norm", "bad_weight")


def test_a_healthy_eager_forward_leaves_the_ledger_alone(tmp_path):
    model = build()
    with nanprobe.attach(model, tmp_path):
        model(**PADDED)
        with torch.profiler.profile() as profile:
            model(**PADDED)
    assert launches_in(profile) == 0


def half_with_biases(layer, query, key):
    model = build("qwen2", attn_implementation="eager")
    attention = model.model.layers[layer].self_attn
    attention.q_proj.bias.data[[7, 15]], attention.k_proj.bias.data[[7, 15]] = query, key
    return model.half()


@pytest.mark.parametrize("level", ["standard", "deep"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_scores_that_overflow_inside_attention(tmp_path, level, mode):
    model = half_with_biases(1, 150, 400)
    with mode(), nanprobe.attach(model, tmp_path, level):
        cache = model(**PADDED, use_cache=True).past_key_values
    assert [each.keys.shape[2] for each in cache.layers] == [5, 5, 5]  # none was filled twice
    [incident] = cli_json("list", tmp_path)
    assert verdict(incident) == ("model.layers.1.self_attn", "overflow")
    assert re.search(r"aten.(bmm|matmul), at transformers/\S+qwen2.py:\d+", evidence(incident))
    replayed = cli_json("replay", tmp_path)
    assert replayed["native"] == "reproduced"
    assert [each["name"] for each in replayed["what_if"] if each["cures"]] == ["wider_dtype"]


@pytest.mark.parametrize("level", ["standard", "deep"])
def test_a_row_of_left_padding_that_is_fully_masked(tmp_path, level):
    [incident] = generate(half_with_biases(0, 16, -16), tmp_path, level)[1]
    assert verdict(incident) == ("model.layers.0.self_attn", "masked_row")
    assert affected(incident) == ["0"]
    assert "masked" in cli_json("replay", tmp_path)["conclusion"]


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("value", [4e4, -4e4])
def test_a_residual_stream_that_overflows_is_laid_to_its_layer(tmp_path, kind, value):
    model = build(kind, dtype=torch.float16)
    for layer in model.model.layers[:2]:
        layer.self_attn.o_proj.bias = torch.nn.Parameter(torch.zeros(32).half())
        layer.self_attn.o_proj.bias.data[3] = value
    [incident] = generate(model, tmp_path)[1]
    assert verdict(incident) == ("model.layers.1", "overflow")
    assert "aten.add" in evidence(incident)


def spoil_state(cache, layer, value):
    """Put one bad value into the last float tensor of a layer's cache, whatever that is called."""
    *_, found = floats_in(cache.layers[layer])
    found.value[1].flatten()[5] = value


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize(
    ("kind", "level", "site"),
    [
        ("llama", "standard", "model.layers.1.self_attn"),
        ("llama", "deep", "model.layers.1.self_attn"),
        ("llama", "light", "model"),
        ("mamba", "standard", "backbone.layers.1.mixer"),
    ],
)
def test_a_bad_value_in_the_cache_or_state_that_was_passed_in(tmp_path, kind, level, site, value):
    model, token = build(kind), torch.tensor([[3], [4]])
    with torch.no_grad(), nanprobe.attach(model, tmp_path, level):
        cache = transformers.DynamicCache(config=model.config)
        for ids in (PADDED["input_ids"], token):
            model(ids, cache=cache, use_cache=True)
        spoil_state(cache, 1, value)
        model(token, cache=cache, use_cache=True)
    [incident] = cli_json("list", tmp_path)
    assert (verdict(incident), incident["step"]) == ((site, "cache"), 3)
    assert (affected(incident), "cache.layers[1]." in evidence(incident)) == (["1"], True)


def test_a_static_caches_length_is_counted(tmp_path):
    model = build()
    cache = transformers.StaticCache(config=model.config, max_cache_len=16)
    with torch.no_grad(), nanprobe.attach(model, tmp_path):
        model(PADDED["input_ids"], cache=cache)
        model.model.norm.weight.data[0] = math.nan
        model(torch.tensor([[3], [4]]), cache=cache)
    assert cli_json("show", tmp_path)["batch"]["requests"][0]["kv_len"] == 6


def test_a_bad_buffer_that_no_checkpoint_holds(tmp_path):
    model = build()
    model.model.rotary_emb.inv_freq[2] = math.nan
    [incident] = generate(model, tmp_path)[1]
    assert verdict(incident) == ("model.rotary_emb", "bad_weight")
    assert "The buffer model.rotary_emb.inv_freq has 1 NaN" in evidence(incident)


def test_a_loss_over_no_labels_is_seen(tmp_path):
    model = build()
    with nanprobe.attach(model, tmp_path):
        model(**PADDED, labels=torch.full((2, 5), -100))
    [incident] = cli_json("list", tmp_path)
    assert verdict(incident) == ("LlamaForCausalLM", "computed")
    assert "aten.nll_loss" in evidence(incident)


def test_weights_that_an_optimiser_spoilt_are_counted_and_the_embedding_is_not_blamed(tmp_path):
    model = build().train()
    model.gradient_checkpointing_enable()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    with nanprobe.attach(model, tmp_path):
        for scale in (1, math.nan, 1, 1):
            (model(**PADDED, labels=PADDED["input_ids"]).loss * scale).backward()
            optimiser.step()
    [incident] = cli_json("list", tmp_path)
    assert (verdict(incident), incident["step"]) == (("LlamaForCausalLM", "bad_weight"), 3)
    assert "went bad between two forwards" in incident["summary"]
    assert "30 of the model's 30 parameters" in evidence(incident)
    assert "torch.autograd.detect_anomaly" in evidence(incident)
    assert incident["unwatched"] == []


def test_multinomials_error_gets_a_note_that_names_the_incident(tmp_path):
    model = build()
    model.model.layers[1].mlp.up_proj.weight.data[0] = math.nan
    with (
        pytest.raises(RuntimeError, match="probability") as raised,
        nanprobe.attach(model, tmp_path),
    ):
        model.generate(**PADDED, do_sample=True, max_new_tokens=2, pad_token_id=0)
    [note], [incident] = raised.value.__notes__, cli_json("list", tmp_path)
    assert incident["summary"] in note
    assert incident["path"] in note
    assert not re.search("prefill|KV length|request", note)
