"""MLA's prefills outside a graph, on a server that hides NaN logits from its clients."""

import pytest

from rig import Fault
from tests.engines.sglang.served.harness import (
    CHUNKED,
    DECODE_GRAPHS,
    LONG,
    NO_PREFILL_GRAPHS,
    PROMPTS,
    SHORT,
    assert_replays,
    bad_request,
    id_of,
    traced_server,
)
from tests.helpers import blame

VARIABLES = {
    "SGLANG_SANITIZE_NAN_LOGITS": "1",
    "SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD": "1",
    "SGLANG_MAX_KV_CHUNK_CAPACITY": "48",  # a shorter request takes its prefix in the one call
}


@pytest.fixture(scope="module")
def traced(model, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("expanded"), [*DECODE_GRAPHS, *NO_PREFILL_GRAPHS]
    with traced_server(model("moe"), folder, flags, VARIABLES) as traced:
        yield traced


def test_healthy_calls_agree_with_their_references(traced):
    sites = "prefill_expanded", "prefill_context", "merge", "kv_write"
    found = traced.check_references(*(f"1.self_attn.{name}" for name in sites), "2.mlp.experts")
    assert all("was captured on request" in each["summary"] for each in found)


def test_a_fault_over_the_new_tokens(traced):
    fault = Fault("prefill", layer=1, min_kv_len=20)
    replies, [incident] = traced.run(PROMPTS, fault)
    assert (incident["origin"]["site"], incident["cause"]) == (
        "model.layers.1.self_attn.prefill_expanded",
        "computed",
    )
    assert bad_request(incident) == (id_of(replies[1]), "prefill", 20)
    assert None not in [each[0] for each in replies[1]["meta_info"]["output_token_logprobs"]]
    assert_replays(traced, incident, fault)


def test_a_fault_in_a_chunk_of_the_prefix(traced):
    fault = Fault("prefill", layer=2, part="context")
    replies, [incident] = traced.run([CHUNKED], fault)
    assert blame(incident) == ("attention.prefill", 2, "computed")
    assert bad_request(incident) == (id_of(replies[0]), "prefill", 100)
    assert_replays(traced, incident, fault)


@pytest.mark.parametrize(
    ("leaf", "kind"), [("merge", "attention.merge"), ("cache_write", "kv_write")]
)
def test_the_other_sites(traced, leaf, kind):
    _, [incident] = traced.run([CHUNKED], Fault(leaf, layer=1, min_kv_len=100, times=1))
    assert blame(incident) == (kind, 1, "computed")


@pytest.mark.parametrize("prompt", [LONG, CHUNKED], ids=["in-one-call", "in-chunks"])
def test_a_poisoned_prefix(traced, prompt):
    fault = Fault("prefill", layer=0, times=1)
    _, [writer] = traced.run([prompt[:60]], fault, max_new_tokens=1)
    found = traced.run([[*prompt[:60], 8, 9]], flush=False, max_new_tokens=1)[1]
    [reader] = [each for each in found if each["id"] != writer["id"]]
    assert blame(reader) == ("attention.prefill", 1, "cache")
    assert [link["incident"] for link in reader["links"]] == [writer["id"]]


def test_the_samplers_own_nan_is_seen_before_it_is_hidden(traced):
    [reply], [incident] = traced.run([SHORT], repetition_penalty=1e-44, max_new_tokens=3)
    assert (incident["origin"]["site"], incident["last_clean_site"]) == (
        "sampler.processors",
        "logits",
    )
    assert (bad_request(incident)[0], incident["by_request"]) == (id_of(reply), True)


def test_bad_keys_of_this_step_are_not_blamed_on_the_cache(traced):
    def spoil(value):
        def edit(scheduler):
            attention = scheduler.tp_worker.model_runner.model.model.layers[1].self_attn
            attention.kv_b_proj.weight.data[0, 0] = value

        traced.server.on_ranks(edit)

    assert traced.run([LONG], max_new_tokens=1)[1] == []
    spoil(float("nan"))
    try:
        _, [incident] = traced.run([[*LONG, 8, 9]], flush=False, max_new_tokens=1)
    finally:
        spoil(0)
    assert incident["origin"]["site"] == "model.layers.1.self_attn.prefill_context"
    assert incident["bad_weights"] == ["model.layers.1.self_attn.kv_b_proj.weight"]
