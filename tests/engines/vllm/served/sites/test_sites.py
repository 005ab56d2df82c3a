"""Each site and each cause, and the worker's life, on one eager engine in fp16."""

import math

import pytest

import nanprobe
from rig import Engine, Fault, RigError
from tests.engines.vllm.support import healthy
from tests.engines.vllm.support.harness import (
    BAD_TOKEN,
    CHUNKED,
    LONG,
    SHORT,
    STEP_TOKENS,
    snapshot_of,
    timeline_of,
)
from tests.helpers import affected, blame, cli_json, evidence


@pytest.fixture
def traced(eager_fp16):
    eager_fp16.fill_cache(0)
    return eager_fp16


def test_healthy_traffic_leaves_nothing(traced):
    assert traced.run([SHORT, LONG, CHUNKED], logprobs=1, prompt_logprobs=1)[1] == []


def test_healthy_calls_agree_with_their_references(traced):
    attention = "prefill", "prefill_context", "merge", "decode", "kv_write"
    others = "layers.0.mlp", "moe", "logits", "sampler.processors", "sampler.top_k_top_p"
    sampling = {"temperature": 0.7, "top_p": 0.9, "min_p": 0.01, "seed": 1}
    healthy.check(traced, dict.fromkeys((*attention, *others), "fp16"), **sampling)


def test_a_prefill_beside_decodes_has_the_whole_batch(traced):
    """The second step holds a decode and then the rest of the long prompt."""
    replies, [incident] = traced.run([SHORT, CHUNKED], Fault("prefill", layer=2, part="context"))
    assert blame(incident) == ("attention.prefill", 2, "computed")
    assert incident["origin"]["site"].endswith(".prefill_context")
    assert [tuple(each.values()) for each in incident["batch"]["requests"]] == [
        (replies[0].id, "decode", 1, 4, False),
        (replies[1].id, "prefill", 39, 100, True),
    ]
    assert incident["last_clean_site"].endswith("layers.2.self_attn.mla_attn.mla_attn.prefill")
    assert snapshot_of(incident).tensors["cu_seqlens_k"].tensor.tolist() == [0, 61]
    replay = cli_json("replay", incident["path"])
    assert replay["reference"] == "finite"
    assert replay["reference_details"]["relative_error"] < 2e-3

    timeline = timeline_of(incident)
    assert (timeline.steps["step"][-1], timeline.steps["longest_kv"][-1]) == (incident["step"], 100)
    peaks = dict(zip(timeline.sites["name"], timeline.activity["peak"][-1], strict=True))
    assert math.isnan(peaks[incident["origin"]["site"]])
    assert 0 < peaks[incident["last_clean_site"]] < 100


def test_the_set_up_is_recorded_and_the_api_knows_the_callers_ids(traced):
    def generate(llm):
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": each} for each in (SHORT, LONG)]
        outputs = llm.generate(prompts, SamplingParams(max_tokens=2, n=2), use_tqdm=False)
        return [each.request_id for each in outputs]

    traced.clear()
    traced.engine.plant(Fault("prefill", layer=1, min_kv_len=len(LONG)))
    short, long = traced.engine.on_llm(generate)
    environment = traced.incidents()[0]["environment"]
    hit = nanprobe.hit_requests(traced.folder)
    assert (short in hit.ids, long in hit.ids, hit.is_complete) == (False, True, True)
    [block_size] = traced.engine.on_workers(lambda worker: worker.cache_config.block_size)
    keys = "prefix_caching", "block_size", "max_num_batched_tokens", "speculative_method"
    assert [environment[key] for key in keys] == [True, block_size, STEP_TOKENS, None]


def test_the_merge(traced):
    replies, [incident] = traced.run([SHORT, CHUNKED], Fault("merge", layer=0))
    assert (blame(incident), affected(incident)) == (
        ("attention.merge", 0, "computed"),
        [replies[1].id],
    )
    assert cli_json("replay", incident["path"])["reference_details"]["relative_error"] < 2e-3


@pytest.mark.parametrize("leaf", ["prefill", "decode", "moe"])
def test_a_stray_inf_is_no_overflow(traced, leaf):
    _, [incident] = traced.run([LONG], Fault(leaf, layer=1, value=math.inf, times=1))
    assert (incident["origin"]["layer"], incident["cause"]) == (1, "computed")
    # test_other_backends.py starts an engine with the first two.
    flag = {
        "prefill": "--attention-config.mla_prefill_backend TRTLLM_RAGGED",
        "decode": "--attention-backend TRITON_MLA",
        "moe": "--moe-backend",
    }
    assert flag[leaf] in incident["mitigation"][0]
    assert "NANPROBE_CONTAIN=retry" in incident["mitigation"][1]


def test_a_true_overflow(traced):
    name = "model.layers.0.mlp.gate_up_proj.weight"
    with traced.edited_weight(name, lambda weight: weight.mul_(300)):
        _, [incident] = traced.run([LONG])
    assert blame(incident) == ("module", 0, "overflow")
    assert "activation reaches" in evidence(incident)
    assert incident["mitigation"][0].startswith("Serve with --dtype bfloat16")


def test_a_nan_from_an_unwatched_op_is_bracketed(traced):
    name = "model.layers.1.post_attention_layernorm.weight"
    with traced.edited_weight(name, lambda weight: weight.fill_(60_000)):  # finite, and too large
        _, [incident] = traced.run([SHORT])
    assert blame(incident) == ("moe", 1, "bad_input")
    assert incident["last_clean_site"].startswith("model.layers.1.self_attn")
    assert incident["last_clean_site"] in incident["summary"]


def test_a_bad_embedding_blames_no_kernel(traced):
    replies, [incident] = traced.run([SHORT, [5, BAD_TOKEN, 6]])
    assert (incident["cause"], affected(incident)) == ("bad_weight", [replies[1].id])
    assert incident["bad_weights"] == ["model.embed_tokens.weight"]
    assert str(BAD_TOKEN) not in evidence(incident)


def test_sleep_wake_and_reload_keep_the_probes_and_are_in_the_timeline(traced):
    before, _ = traced.run([SHORT])
    traced.engine.on_llm(lambda llm: (llm.sleep(level=2), llm.wake_up()))
    traced.engine.on_llm(lambda llm: llm.collective_rpc("reload_weights"))
    after, incidents = traced.run([SHORT])
    assert (after[0].token_ids, incidents) == (before[0].token_ids, [])

    for leaf, kind in (("decode", "attention.decode"), ("moe", "moe")):
        _, [incident] = traced.run([SHORT], Fault(leaf, layer=2, times=1))
        assert (blame(incident), incident["unwatched"]) == ((kind, 2, "computed"), [])
    events = timeline_of(incident).events["name"].tolist()
    lifecycle = ["start", "warm_up", "sleep", "wake_up", "weight_reload"]
    assert [each for each in events if each in lifecycle] == lifecycle


def test_a_probe_lost_while_serving_is_reported(traced):
    """As when another plugin replaces the method."""

    def lose_probe(worker):
        impl = worker.get_model().model.layers[1].self_attn.mla_attn.mla_attn.impl
        worker.lost = impl, vars(impl).pop("forward_mqa")

    def restore(worker):
        """A silent site stays listed for good, and other tests share this engine."""
        impl, wrapper = worker.lost
        impl.forward_mqa = wrapper
        worker.nanprobe_tracer.coverage._silent = {}

    traced.engine.on_workers(lose_probe)
    try:
        _, [incident] = traced.run([SHORT], Fault("decode", layer=1, times=1))
    finally:
        traced.engine.on_workers(restore)
    lost = "model.layers.1.self_attn.mla_attn.mla_attn"
    assert [each["site"] for each in incident["unwatched"]] == [lost]
    assert blame(incident) == ("moe", 1, "bad_input")
    assert traced.engine.log.count(f"not watching {lost}") == 1


def test_a_wrong_setting_stops_start_up(model, tmp_path):
    engine = Engine(model("moe"), tmp_path, env={"NANPROBE": "1", "NANPROBE_LEVEL": "loud"})
    with pytest.raises(RigError, match=r"level cannot be 'loud'.*light, standard, deep"), engine:
        pass
