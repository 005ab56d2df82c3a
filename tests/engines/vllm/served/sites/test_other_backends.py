"""TRT-LLM ragged prefill and Triton decode, with prefix caching and input embeddings."""

import re

import pytest

from rig import Fault, checkpoint
from tests.engines.vllm.support import healthy
from tests.engines.vllm.support.harness import (
    BAD_TOKEN,
    CHUNKED,
    LONG,
    SHORT,
    spoil_one_embedding,
    traced_engine,
)
from tests.helpers import affected, blame, cli_json, evidence
from tests.replay import offline


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backends")
    model = checkpoint("moe", folder / "model", edit=spoil_one_embedding)
    backends = {"mla_prefill_backend": "TRTLLM_RAGGED", "backend": "TRITON_MLA"}
    env = {"VLLM_ENABLE_STARTUP_PLAN": "1"}
    with traced_engine(
        model, folder, env=env, attention_config=backends, enable_prompt_embeds=True
    ) as traced:
        yield traced


@pytest.fixture(autouse=True)
def _empty_cache(traced):
    traced.fill_cache(0)


def test_healthy_traffic_with_a_shared_prefix(traced):
    assert traced.run([CHUNKED, SHORT])[1] == []
    traced.engine.generate([CHUNKED, SHORT])
    assert traced.incidents() == []
    assert " 0 unwatched" in traced.engine.log


def test_healthy_calls_agree_with_their_references(traced):
    healthy.check(traced, dict.fromkeys(("prefill", "prefill_context", "merge", "decode"), "bf16"))


@pytest.mark.parametrize(
    ("part", "site"), [("new_tokens", "prefill"), ("context", "prefill_context")]
)
def test_ragged_prefill(traced, part, site):
    _, [incident] = traced.run([CHUNKED], Fault("prefill", layer=1, part=part))
    assert blame(incident) == ("attention.prefill", 1, "computed")
    assert incident["origin"]["backend"] == "TRTLLM_RAGGED"
    assert incident["origin"]["site"].endswith(site)
    assert cli_json("replay", incident["path"])["reference_details"]["relative_error"] < 0.01
    assert offline.kernel_agrees(incident["path"])


def test_triton_decode(traced):
    replies, [incident] = traced.run([SHORT, LONG], Fault("decode", layer=0, min_kv_len=21))
    assert blame(incident) == ("attention.decode", 0, "computed")
    assert (incident["origin"]["backend"], affected(incident)) == ("TRITON_MLA", [replies[1].id])
    assert incident["mitigation"][0].startswith("Serve with --attention-backend FLASHINFER_MLA")
    assert incident["environment"]["mla_prefill_backend"] == "TRTLLM_RAGGED"
    assert offline.kernel_agrees(incident["path"])


@pytest.mark.parametrize("extra", [[7] * 9, [7]], ids=["read-by-prefill", "read-by-decode"])
def test_kind_e_a_later_request_inherits_a_poisoned_prefix(traced, extra):
    prefix = CHUNKED[:64]
    [first], _ = traced.run([prefix], Fault("moe", layer=1, row=5, times=1))
    traced.engine.plant()
    later, unrelated = traced.engine.generate([prefix + extra, SHORT])
    traced.engine.generate([prefix + [8] * len(extra)])

    origin, reader = traced.incidents()
    assert (blame(origin), affected(origin)) == (("moe", 1, "computed"), [first.id])
    assert (blame(reader)[1:], affected(reader)) == ((2, "cache"), [later.id])
    assert reader["links"] == [{"relation": "written_by", "incident": origin["id"]}]
    assert reader["repeats"]["count"] == 1
    for advice in ("/reset_prefix_cache?", "VLLM_SERVER_DEV_MODE", "KV connector"):
        assert advice in evidence(reader)
    assert "!" not in unrelated.text
    assert cli_json("show", traced.folder)["id"] == origin["id"]

    options = re.findall(r"[?&](\w+)=true", evidence(reader))
    assert traced.engine.on_llm(reset_under_load, options) == [False, True]
    assert "!" not in traced.engine.generate([prefix + extra])[0].text


def reset_under_load(llm, options):
    """Whether vLLM's own route clears the cache while a request runs: bare, and as advised."""
    import asyncio
    import json
    from unittest import mock

    from vllm import SamplingParams
    from vllm.entrypoints.serve.dev.cache import api_router

    async def reset(*arguments):
        return llm.reset_prefix_cache(*arguments)

    request = mock.Mock(**{"app.state.engine_client.reset_prefix_cache": reset})
    llm.enqueue([{"prompt_token_ids": LONG}], SamplingParams(max_tokens=8), use_tqdm=False)
    llm.llm_engine.step()
    answers = [
        asyncio.run(api_router.reset_prefix_cache(request, **dict.fromkeys(options, is_given)))
        for is_given in (False, True)
    ]
    llm.wait_for_completion(use_tqdm=False)
    return [json.loads(answer.body)["success"] for answer in answers]


def test_an_untraced_starts_memory_plan_is_not_taken(traced):
    """Its KV cache leaves no room for the arena."""

    def taken(worker):
        from unittest import mock

        from vllm.v1.worker import startup_plan

        untraced = startup_plan.compute_plan_fingerprint.__wrapped__
        startup_plan.maybe_save_startup_plan(worker, 111)
        with mock.patch.object(startup_plan, "compute_plan_fingerprint", untraced):
            startup_plan.maybe_save_startup_plan(worker, 999)
        with mock.patch.object(worker.cache_config, "kv_cache_memory_bytes", None):
            startup_plan.maybe_apply_startup_plan(worker)
            return worker.cache_config.kv_cache_memory_bytes

    assert traced.engine.on_workers(taken) == [111]


def test_a_bad_input_embedding_is_caught_before_the_first_layer(traced):
    replies, [incident] = traced.run([SHORT, [5, BAD_TOKEN, 6]])
    assert (incident["origin"]["site"], incident["cause"]) == ("input_embeddings", "bad_input")
    # A client could have sent the bad embedding, so one bad row of the table is only a hint.
    assert "embed_tokens.weight has bad rows" in " ".join(incident["evidence"])
    assert affected(incident) == [replies[1].id]
