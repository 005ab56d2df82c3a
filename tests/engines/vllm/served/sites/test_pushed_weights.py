"""Weights that go bad without a reload, as when a trainer pushes them, and lie in no site."""

import math

import pytest

from rig import Fault
from tests.engines.vllm.support.harness import SHORT
from tests.helpers import blame, evidence


@pytest.fixture
def traced(eager_fp16):
    eager_fp16.fill_cache(0)
    return eager_fp16


@pytest.mark.parametrize(
    ("name", "kind", "layer"),
    [
        ("model.layers.1.input_layernorm.weight", "attention.prefill", 1),
        ("model.layers.1.self_attn.q_b_proj.weight", "attention.prefill", 1),
        ("model.layers.1.self_attn.o_proj.weight", "moe", 1),
        ("model.layers.2.post_attention_layernorm.weight", "moe", 2),
        ("model.norm.weight", "module", None),
    ],
)
def test_it_is_named(traced, name, kind, layer):
    with traced.edited_weight(name, lambda weight: weight.view(-1)[-1:].fill_(math.nan)):
        _, [incident] = traced.run([SHORT], max_tokens=1)
    assert (blame(incident), incident["bad_weights"]) == ((kind, layer, "bad_weight"), [name])
    assert f"The parameter {name} is non-finite." in evidence(incident)
    assert name in incident["summary"]


def test_two_at_one_site_are_two_incidents(traced):
    names = [f"model.layers.2.self_attn.{part}.weight" for part in ("q_b_proj", "kv_a_layernorm")]
    traced.clear()
    traced.engine.plant()
    for name in (*names, names[0]):
        with traced.edited_weight(name, lambda weight: weight.fill_(math.nan)):
            traced.engine.generate([SHORT], max_tokens=1)
            incidents = traced.incidents()
    assert [each["bad_weights"] for each in incidents] == [[name] for name in names]
    assert [each["repeats"]["count"] for each in incidents] == [1, 0]


def test_one_that_is_used_after_the_site_is_not_blamed(traced):
    layer = "model.layers.2"
    with (
        traced.bad_weight(f"{layer}.self_attn.o_proj.weight"),
        traced.edited_weight(
            f"{layer}.post_attention_layernorm.weight", lambda w: w.fill_(math.nan)
        ),
        traced.edited_weight(f"{layer}.self_attn.q_b_proj.weight", lambda w: w.fill_(60_000)),
    ):
        _, [incident] = traced.run([SHORT], max_tokens=1)
    assert (blame(incident), incident["bad_weights"]) == (("attention.prefill", 2, "bad_input"), [])
    assert "No bad value is in the" in evidence(incident)


def test_a_kernels_own_fault_is_not_blamed_on_the_embeddings_bad_row(traced):
    _, [incident] = traced.run([SHORT], Fault("prefill", layer=0))
    assert (incident["cause"], incident["bad_weights"]) == ("computed", [])


def test_a_buffer_is_named_too(traced):
    def spoil(worker, value):
        table = worker.get_model().model.layers[0].self_attn.rotary_emb.cos_sin_cache
        table[1, 0], before = value, table[1, 0].item()
        return before

    [healthy] = traced.engine.on_workers(spoil, math.nan)
    try:
        _, [incident] = traced.run([SHORT], max_tokens=1)
    finally:
        traced.engine.on_workers(spoil, healthy)
    assert incident["cause"] == "bad_weight"
    assert "model.layers.0.self_attn.rotary_emb.cos_sin_cache" in incident["bad_weights"]
