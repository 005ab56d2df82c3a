"""Families whose names nanprobe has never heard, each from a random checkpoint, under graphs."""

import math

import pytest

from rig import Fault
from tests.engines.vllm.support.harness import LONG, MEDIUM, SHORT, snapshot_of, traced_engine
from tests.engines.vllm.support.other_models import write_checkpoint
from tests.helpers import affected, blame, cli_json, evidence

NARROW = {"intermediate_size": 128, "num_key_value_heads": 2}
LFM2 = {"block_dim": 128, "conv_dim": 128}  # which only vLLM reads
FAMILIES = {
    "lfm2": {**NARROW, "layer_types": ["full_attention", "conv", "conv"], **LFM2},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 128},  # whose MLP is no module
    "gpt2": {},
    "falcon": {"multi_query": False},
    "gpt_neox": {"intermediate_size": 128},  # on the Transformers backend
    "mixtral": {**NARROW, "num_local_experts": 4},
}
# These run the mixer beside the MLP, so its last projection first shows in the next layer.
SEEN_A_LAYER_LATER = ("self_attention.dense.weight", "attention.dense.weight")


@pytest.fixture(scope="module", params=FAMILIES)
def traced(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = write_checkpoint(request.param, folder / "model", **FAMILIES[request.param])
    mode = "full" if request.param == "lfm2" else "breakable"
    with traced_engine(model, folder, mode=mode, dtype="float16", max_model_len=1024) as traced:
        yield traced


def test_healthy_traffic_raises_nothing_and_every_layer_is_watched(traced):
    traced.engine.dummy_step()
    assert traced.incidents() == []
    padding = Fault("attention", rows="padding")
    assert traced.run([SHORT, MEDIUM, LONG], padding, max_tokens=3)[1] == []
    assert traced.engine.stats()[0]["replays"] > 0

    def coverage(worker):
        tracer = worker.nanprobe_tracer
        grouped = [site.name for site in tracer.sites if site.group]
        return [each.site for each in tracer.coverage.unwatched()], grouped

    [(gaps, sites)] = traced.engine.on_workers(coverage)
    assert set(gaps) <= {"the null block"}
    assert [sum(f".{layer}." in name for name in sites) for layer in range(3)] == [2, 2, 2]


def test_a_decode_step_launches_twice_a_layer(traced):
    assert 2 * 3 < traced.launches_in_a_decode() <= 2 * 3 + 6


def test_each_matrix_of_a_layer_is_named_when_it_is_bad(traced):
    def matrices(worker):
        found = worker.get_model().named_parameters()
        return [name for name, each in found if ".1." in name and each.dim() == 2]

    [names] = traced.engine.on_workers(matrices)
    assert len(names) >= 3
    for name in names:
        with traced.edited_weight(name, lambda weight: weight[:, 0].fill_(math.nan)):
            _, [incident] = traced.run([SHORT], max_tokens=1)
        layer = 2 if name.endswith(SEEN_A_LAYER_LATER) else 1
        assert blame(incident)[1:] == (layer, "bad_weight"), (name, evidence(incident))
        assert ".".join(name.split(".")[-2:]) in evidence(incident), name


@pytest.mark.parametrize("traced", ["lfm2"], indirect=True)
def test_a_layer_that_two_lists_hold_is_watched_once(traced, tmp_path):
    """Gemma 4 keeps slices of its list of layers. The worker builds it without weights."""
    from transformers import AutoConfig

    def sites_and_gaps(worker, folder):
        from tests.engines.vllm.served.sites.test_other_models import plan_of

        plan = plan_of(
            worker, folder, enforce_eager=True, skip_tokenizer_init=True, dtype="bfloat16"
        )
        return sorted(site.name for site in plan.sites if site.kind == "module"), plan.gaps

    config = {"num_hidden_layers": 6, "architectures": ["Gemma4ForCausalLM"]}
    AutoConfig.for_model("gemma4_text", **config).save_pretrained(tmp_path)
    mlps = [f"model.layers.{layer}.mlp" for layer in range(6)]
    assert traced.engine.on_workers(sites_and_gaps, tmp_path) == [(mlps, [])]


@pytest.mark.parametrize("traced", ["lfm2"], indirect=True)
def test_a_state_that_the_site_cannot_see_leaves_the_cause_open(traced):
    def serve(llm, prompts):
        import torch
        from vllm import SamplingParams

        def spoil(worker):
            worker.get_model().model.layers[2].short_conv.kv_cache[0][own(worker)] = math.nan

        def own(worker):
            """The layers of other groups keep their blocks in the same memory."""
            runner = worker.model_runner
            groups = enumerate(runner.kv_cache_config.kv_cache_groups)
            [at] = [at for at, each in groups if any(".2." in x for x in each.layer_names)]
            return runner.block_tables.input_block_tables[at][0, 0]

        ids = llm.enqueue([{"prompt_token_ids": x} for x in prompts], SamplingParams(max_tokens=5))
        llm.llm_engine.step()
        with torch.inference_mode():
            spoil(llm.llm_engine.model_executor.driver_worker)
        llm.wait_for_completion(use_tqdm=False)
        return ids

    traced.clear()
    ids = traced.engine.on_llm(serve, [SHORT])
    incident = traced.incidents()[0]
    assert (blame(incident), affected(incident)) == (("mixer", 2, "unknown"), ids)
    assert incident["batch"]["graph_mode"] == "full"
    assert "the cache or state that earlier steps left" in evidence(incident)
    assert snapshot_of(incident).tensors["input"].tensor[0].isfinite().all()
    assert cli_json("replay", incident["path"])["reference"] == "unavailable"
