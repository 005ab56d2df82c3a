"""The same faults, and the same silence, in every way that vLLM can run a model."""

import pytest

from bench.sync_guard import SyncGuard
from rig import MODES, Fault
from tests.device.harness import same_bits
from tests.engines.vllm.support.harness import CHUNKED, LONG, MEDIUM, SHORT, snapshot_of
from tests.helpers import affected, blame, evidence

DECODE_GRAPH = {"piecewise": "piecewise", "full": "full", "breakable": "full"}


@pytest.fixture(scope="module", params=MODES)
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def traced(engines, mode):
    engines.served(mode, "0")  # so this engine finds a plain run's compile cache
    # Every row of every step is bad until the engine has started.
    faults = [Fault(leaf, rows="all") for leaf in ("prefill", "decode", "moe")]
    with engines.start(mode, "1", faults=faults, fake_requests=True) as traced:
        traced.at_start = traced.incidents()
        yield traced


def test_start_up_spends_no_incident_and_says_that_tracing_is_on(traced):
    assert traced.at_start == []
    [line] = [line for line in traced.engine.log.splitlines() if "nanprobe:" in line]
    assert "tracing is on at level standard" in line
    assert " 0 unwatched" in line


def test_vllm_really_runs_in_that_mode(traced, mode):
    def seen(worker):
        config = worker.vllm_config.compilation_config
        return config.mode.name != "NONE", config.use_breakable_cudagraph

    is_compiled = mode in ("compiled", "piecewise", "full")
    assert traced.engine.on_workers(seen) == [(is_compiled, mode == "breakable")]


def test_the_defaults_of_a_cuda_server_are_on(traced):
    def seen(worker):
        from vllm.platforms import current_platform

        config, cache = worker.vllm_config, worker.model_runner.extensible_kv_cache
        return {
            "cuda": current_platform.is_cuda(),
            "extensible cache": 0 < cache.num_committed_blocks < cache.capacity_blocks,
            "prefix caching": config.cache_config.enable_prefix_caching,
            "async scheduling": config.scheduler_config.async_scheduling,
        }

    [found] = traced.engine.on_workers(seen)
    assert found == dict.fromkeys(found, True)


def test_tokens_and_logprobs_are_those_of_an_untraced_engine(traced, engines, mode):
    assert engines.served(mode, "1") == engines.served(mode, "0")


def test_nan_in_every_padding_row_raises_nothing(traced, mode):
    faults = [Fault(leaf, rows="padding", witness=True) for leaf in ("decode", "moe")]
    _, incidents = traced.run([SHORT, MEDIUM, LONG], *faults)
    assert incidents == []
    assert bool(traced.engine.witnesses()) == (mode in DECODE_GRAPH)  # only graphs are padded


def test_a_decode_fault_is_kept_bit_for_bit(traced, mode):
    """The fault fires once. Later steps reuse its buffers, and later requests its blocks."""
    engine = traced.engine
    traced.clear()
    engine.plant(Fault("decode", layer=1, min_kv_len=22, times=1, witness=True))
    # The arena cannot be read until the device is done with all that.
    engine.on_workers(lambda worker: worker.nanprobe_tracer._link._epoch_lock.acquire())
    try:
        replies = engine.generate([SHORT, LONG, MEDIUM], max_tokens=6)
        traced.fill_cache(0.5)
        engine.generate([CHUNKED, MEDIUM])
    finally:
        engine.on_workers(lambda worker: worker.nanprobe_tracer._link._epoch_lock.release())

    [incident], [witness] = traced.incidents(), engine.witnesses()
    assert blame(incident) == ("attention.decode", 1, "computed")
    assert incident["origin"]["backend"] == "FLASHINFER_MLA"
    assert affected(incident) == [replies[1].id]
    batch = incident["batch"]
    assert sorted(each["kv_len"] for each in batch["requests"]) == [5, 8, 22]
    assert (batch["tokens"], batch["padded_tokens"]) == (3, 4 if mode in DECODE_GRAPH else 3)
    assert batch["graph_mode"] == DECODE_GRAPH.get(mode, "none")

    kept = {name: saved.tensor for name, saved in snapshot_of(incident).tensors.items()}
    assert same_bits(kept["output"], witness["output"].flatten(0, -3))
    assert same_bits(kept["block_table"], witness["block_tables"])
    assert same_bits(kept["seq_lens"], witness["seq_lens"])
    assert same_bits(kept["kv_cache"], witness["kv_cache"][kept["block_ids"], 0])
    assert len(kept["block_ids"]) == 4  # one for each request, and the null block
    query = witness["query"].flatten(0, -3)
    assert same_bits(kept["query_nope"], query[..., :512])
    assert same_bits(kept["query_rope"], query[..., 512:])


def test_a_table_entry_that_points_at_unmapped_memory_is_not_followed(traced, mode):
    """Only a full graph holds a view of the cache's unmapped end. Reading it kills the worker."""
    faults = Fault("decode", layer=2), Fault("decode", layer=2, defect="overwrites_table")
    _, [incident] = traced.run([SHORT], *faults, max_tokens=2)
    assert blame(incident)[:2] == ("attention.decode", 2)

    kept = snapshot_of(incident).tensors
    block = int(kept["block_table"].tensor[0, 0])
    [mapped] = traced.engine.on_workers(
        lambda worker: worker.model_runner.extensible_kv_cache.num_committed_blocks
    )
    is_unmapped = DECODE_GRAPH.get(mode) == "full"
    assert (block > 2 * mapped) if is_unmapped else (block == mapped - 1)
    assert (block in kept["block_ids"].tensor) != is_unmapped
    assert ("outside the mapped cache" in evidence(incident)) == is_unmapped


def test_a_prefill_fault_blames_its_request_alone(traced):
    replies, [incident] = traced.run([SHORT, LONG], Fault("prefill", layer=0, min_kv_len=20))
    assert blame(incident) == ("attention.prefill", 0, "computed")
    assert affected(incident) == [replies[1].id]
    assert (replies[1].text, "!" in replies[0].text) == ("!!!!", False)


def test_a_moe_fault(traced, mode):
    fault = Fault("moe", layer=2, min_kv_len=22, times=1, row=0)
    _, [incident] = traced.run([LONG, SHORT], fault, Fault("moe", layer=1, rows="padding"))
    assert blame(incident) == ("moe", 2, "computed")
    assert "TrtLlmNvFp4ExpertsMonolithic" in incident["origin"]["backend"]
    assert [each["affected"] for each in incident["batch"]["requests"]] == [True, False]
    assert ("as it often is: rows 2-3" in evidence(incident)) == (mode in DECODE_GRAPH)


def test_the_dense_mlp_is_watched_inside_compiled_code(traced):
    with traced.bad_weight("model.layers.0.mlp.down_proj.weight"):
        _, [incident] = traced.run([SHORT], max_tokens=1)
    assert blame(incident) == ("module", 0, "bad_weight")
    assert incident["last_clean_site"].startswith("model.layers.0.self_attn")
    assert incident["unwatched"] == []


def test_the_serving_thread_never_reads_a_device_value(traced):
    def guarded(llm):
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": prompt} for prompt in (SHORT, LONG, CHUNKED)]
        with SyncGuard() as guard:
            llm.generate(prompts, SamplingParams(max_tokens=8, ignore_eos=True), use_tqdm=False)
        return guard.syncs, guard.calls

    traced.clear()
    traced.engine.plant(Fault("decode", layer=0, min_kv_len=22))
    syncs, calls = traced.engine.on_llm(guarded)
    assert syncs == []
    assert calls > 0
    assert traced.incidents()


def test_a_decode_step_launches_at_most_twice_a_layer(traced):
    assert 5 < traced.launches_in_a_decode() <= 2 * 3 + 6


def test_the_layers_share_three_launches_in_a_full_graph_only(traced, mode):
    is_full = DECODE_GRAPH.get(mode) == "full"
    assert traced.launches_in_a_decode() == 5 + (3 if is_full else 2 * 3)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (Fault("prefill", layer=1, part="context"), "attention.prefill"),
        (Fault("merge", layer=1), "attention.merge"),
        (Fault("cache_write", layer=1, min_kv_len=102, times=1), "kv_write"),
    ],
    ids=["context", "merge", "write"],
)
def test_the_other_attention_sites(traced, fault, kind):
    assert [blame(each) for each in traced.run([CHUNKED], fault)[1]] == [(kind, 1, "computed")]


def test_the_logits(traced):
    with traced.bad_weight("lm_head.weight", row=9):
        _, [incident] = traced.run([SHORT])
    assert blame(incident) == ("logits", None, "bad_weight")
    assert incident["last_clean_site"] == "final_hidden_states"
