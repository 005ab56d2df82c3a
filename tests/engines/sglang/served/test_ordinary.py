"""A Llama with pages of 16 tokens, whose keys and values lie apart, and with the audit on."""

import pytest

from rig import Fault
from tests.engines.sglang.served.harness import (
    CHUNKED,
    DECODE_GRAPHS,
    LONG,
    PROMPTS,
    assert_replays,
    bad_request,
    id_of,
    traced_server,
)
from tests.helpers import blame, cli_json, wait_until

VARIABLES = {"NANPROBE_AUDIT": "1", "NANPROBE_AUDIT_INTERVAL": "1", "NANPROBE_CONTAIN": "retry"}


@pytest.fixture(scope="module")
def traced(model, tmp_path_factory):
    # A prompt of up to 16 tokens runs in a graph and reads the cache. A longer one is ragged.
    flags = [*DECODE_GRAPHS, "--cuda-graph-bs-prefill", "16", "--page-size", "16"]
    with traced_server(
        model("dense"), tmp_path_factory.mktemp("dense"), flags, VARIABLES
    ) as traced:
        yield traced


@pytest.mark.parametrize(
    ("fault", "prompts", "found"),
    [
        (Fault("decode", layer=1, min_kv_len=22), PROMPTS, ("decode", 22)),
        (Fault("prefill", layer=1, min_kv_len=6), PROMPTS[::2], ("prefill", 6)),
        (Fault("prefill", layer=1, min_kv_len=20), PROMPTS, ("prefill", 20)),
        (Fault("prefill", layer=1, part="context"), [CHUNKED], ("prefill", 100)),
    ],
    ids=["decode", "graphed-prefill", "ragged-prefill", "over-the-prefix"],
)
def test_a_fault_is_named_and_replays(traced, fault, prompts, found):
    replies, [incident] = traced.run(prompts, fault)
    [spoilt] = [id_of(reply) for reply in replies if "!" in reply["text"]]
    assert blame(incident) == (f"attention.{found[0]}", 1, "computed")
    assert bad_request(incident) == (spoilt, *found)
    assert incident["mitigation"] == [
        "Serve with --attention-backend triton, to use another kernel there."
    ]
    keys = "page_size", "disable_radix_cache", "speculative_algorithm", "has_draft_model"
    assert [incident["environment"][key] for key in keys] == [16, False, None, False]
    assert_replays(traced, incident, fault)


@pytest.mark.parametrize("length", [20, 22], ids=["after-a-ragged-prefill", "before-a-decode"])
def test_a_bad_write(traced, length):
    _, [incident] = traced.run([LONG], Fault("cache_write", layer=2, min_kv_len=length, times=1))
    assert blame(incident) == ("kv_write", 2, "computed")
    assert bad_request(incident)[2] == length


def test_healthy_calls_agree_with_their_references(traced):
    sites = "0.self_attn.attn.prefill", "1.self_attn.attn.decode", "2.self_attn.attn.kv_write"
    traced.check_references(*sites, "layers.1.mlp")


def test_the_audit_passes_sound_kernels_and_finds_finite_garbage(traced):
    def audited():
        assert traced.run(PROMPTS, Fault("decode", rows="padding"), max_new_tokens=8)[1] == []
        [worker] = cli_json("status", traced.folder)["workers"]
        return worker["audit"]["audits"]

    wait_until(audited, 120)
    garbage = [Fault(leaf, value=50.0) for leaf in ("decode", "prefill")]
    found = wait_until(lambda: traced.run([LONG], *garbage, max_new_tokens=8)[1], 240)
    assert {each["cause"] for each in found} == {"mismatch"}
    assert all(each["origin"]["kind"].startswith("attention") for each in found)


def test_containment_says_that_it_is_off(traced):
    assert "contain is ignored" in traced.server.log
    [worker] = cli_json("status", traced.folder)["workers"]
    assert (worker["contain"], worker["contain_refusal"]) == ("off", "only vLLM has it")
