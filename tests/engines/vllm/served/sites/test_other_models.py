"""A hybrid model, served; and the gaps in other models, which its worker builds without weights."""

import math

import pytest

from rig import Fault
from tests.engines.vllm.support.harness import SHORT, snapshot_of, traced_engine
from tests.engines.vllm.support.other_models import write_config
from tests.helpers import blame, cli_json, evidence
from tests.operations.cases import compared

PROMPT = [3 + place * place % 499 for place in range(200)]  # more than one block


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    model = write_config("NemotronHForCausalLM", folder / "model")
    with traced_engine(model, folder, load_format="dummy", max_num_seqs=4) as traced:
        yield traced


def test_only_the_null_block_is_listed(traced):
    with traced.bad_weight("model.layers.1.mixer.down_proj.weight"):
        _, [incident] = traced.run([SHORT], max_tokens=1)
    # Its dense MLP is named as its attention is.
    assert (incident["origin"]["site"], incident["cause"]) == ("model.layers.1.mixer", "bad_weight")
    assert [each["site"] for each in incident["unwatched"]] == ["the null block"]
    assert "not watching the null block" in traced.engine.log


def test_a_block_that_the_kernel_reads_as_several_pages_is_kept(traced):
    [block_size] = traced.engine.on_workers(lambda worker: worker.cache_config.block_size)
    _, [incident] = traced.run([PROMPT], Fault("attention", min_kv_len=len(PROMPT) + 1, times=1))
    assert (blame(incident), incident["snapshot"]["state"]) == (
        ("attention", 2, "computed"),
        "complete",
    )
    snapshot = snapshot_of(incident)
    assert snapshot.scalars["page_size"] < block_size < len(PROMPT)
    assert snapshot.scalars["bad_block_ids"] == 0
    assert compared(snapshot).agreement.error < 0.005


@pytest.mark.parametrize("has_image", [False, True])
def test_an_images_mask_makes_only_the_steps_that_have_one_unmodelled(traced, has_image):
    def two_way(worker, spans):
        """As a multimodal Gemma has it. This backend's own mask stays causal."""
        from nanprobe.engines.vllm.sites import attention

        layer = worker.get_model().model.layers[2].mixer.attn
        [site] = [each for each in worker.nanprobe_tracer.sites if each.kind == "attention"]
        layer.use_mm_prefix = spans is not None
        site.step_scalars = attention._scalars_by_step(worker.vllm_config, layer)
        table = type("Spans", (dict,), {"__setitem__": lambda own, id, _: own.update({id: spans})})
        worker.model_runner.model_state.mm_prefix_ranges = None if spans is None else table()

    traced.engine.on_workers(two_way, [(1, 2)] if has_image else [])
    try:
        _, [incident] = traced.run([SHORT], Fault("attention"), max_tokens=1)
    finally:
        traced.engine.on_workers(two_way, None)
    assert bool(snapshot_of(incident).scalars["unmodelled"]) == has_image
    details = cli_json("replay", incident["path"])["reference_details"]
    assert (details["agreement"] is None) == has_image
    assert any("the mask of an image's tokens" in note for note in details["notes"]) == has_image


def plan_of(worker, folder, **options):
    """The plan for a model that vLLM has built, and has not loaded."""
    from types import SimpleNamespace

    import torch
    from vllm import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    from nanprobe.engines.vllm import startup
    from nanprobe.engines.vllm.plan import Plan
    from nanprobe.settings import Settings

    config = EngineArgs(str(folder), **options).create_engine_config()
    with set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
        model = initialize_model(config)
    built = {"vllm_config": config, "get_model": lambda: model}
    plan = Plan(SimpleNamespace(model_runner=worker.model_runner, **built), Settings())
    startup._watch_layers(plan)
    return plan


def sites_and_gaps(worker, folder):
    # No kernel runs here, so a backend needs no stand-in.
    backend = "FLASHINFER_MLA_SPARSE" if "V32" in (folder / "config.json").read_text() else None
    plan = plan_of(worker, folder, enforce_eager=True, attention_backend=backend)
    return {site.group for site in plan.sites if site.group}, {gap.site for gap in plan.gaps}


@pytest.mark.parametrize(
    ("architecture", "watched"),
    [
        (
            "Qwen3NextForCausalLM",
            {"0.linear_attn", "0.mlp.experts", "1.self_attn.attn", "1.mlp.experts"},
        ),
        (
            "DeepseekV32ForCausalLM",
            {"0.self_attn", "0.mlp", "1.self_attn", "1.mlp.experts"},
        ),
    ],
)
def test_every_layer_of_another_model_has_a_site(traced, tmp_path, architecture, watched):
    [found] = traced.engine.on_workers(
        sites_and_gaps, write_config(architecture, tmp_path / "model")
    )
    assert [{name.rpartition("layers.")[2] for name in each} for each in found] == [watched, set()]


def test_deepseek_v4_has_coarse_attention_and_lists_its_indexer(traced, tmp_path):
    def kinds_and_gaps(worker, folder):
        plan = plan_of(worker, folder, enforce_eager=True, kv_cache_dtype="fp8")
        kinds = {site.name: site.kind for site in plan.sites if ".attn" in site.name}
        return kinds, [gap.site for gap in plan.gaps]

    folder = write_config("DeepseekV4ForCausalLM", tmp_path / "model")
    [(kinds, gaps)] = traced.engine.on_workers(kinds_and_gaps, folder)
    assert kinds == {"model.layers.0.attn": "mixer", "model.layers.1.attn": "mixer"}
    assert {gap.partition(".indexer.")[0] for gap in gaps} == {"model.layers.1.attn"}


def test_a_cache_write_that_may_be_fused_with_rope_names_both_kernels(traced, model):
    def writers(worker, folder, is_fused):
        passes = {"fuse_rope_kvcache_cat_mla": is_fused}
        compilation = {"pass_config": passes, "use_inductor_graph_partition": True}
        plan = plan_of(worker, folder, compilation_config=compilation)
        return {site.backend for site in plan.sites if site.kind == "kv_write"}

    plain = "FlashInferMLAImpl.do_kv_cache_update"
    found = [traced.engine.on_workers(writers, model("moe"), each)[0] for each in (False, True)]
    assert found == [{plain}, {f"concat_and_cache_mla_rope_fused or {plain}"}]


def test_attention_that_writes_packed_fp4_is_a_suspect_and_never_clean(traced):
    def fuse(worker):
        """As the pass that fuses attention with the next quantiser leaves it, with a fault."""
        import torch
        from vllm.v1.attention.backends import flashinfer

        flashinfer.trtllm_batch_context_with_kv_cache = flashinfer.FP4Tensor = lambda **_: None
        impl = worker.get_model().model.layers[2].mixer.attn.impl
        kernel, impl.o_sf_scale = impl.forward, 1.0

        def fused(layer, query, key, value, kv_cache, attn_metadata, output, **_):
            packed = torch.empty(output.shape, dtype=torch.uint8)
            kernel(layer, query, key, value, kv_cache, attn_metadata, packed)
            return output.fill_(math.nan)

        impl.forward = fused

    traced.engine.on_workers(fuse)
    _, [incident] = traced.run([SHORT], max_tokens=1)
    assert blame(incident) == ("module", 3, "bad_input")
    assert incident["last_clean_site"] == "model.layers.1.mixer"
    assert "The output of model.layers.2.mixer.attn was not scanned" in evidence(incident)
    assert incident["unwatched"][-1]["site"] == "the output of attention"
