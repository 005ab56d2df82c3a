"""NVFP4 DeepSeek: the scenarios of today's release, and those of earlier ones alone."""

import math
import shutil
import textwrap

import pytest
import torch

from bench.sync_guard import SyncGuard
from nanprobe.reference import agreement
from rig import Fault
from tests.compat.release import (
    DEFAULT_PREFILL,
    HAS_WHOLE_CHUNKS,
    MINOR,
    MOE_RUNNER,
    V1,
    VERSION,
    on_todays_release,
    recorded_release,
)
from tests.device.harness import same_bits
from tests.engines.vllm.served.test_modes import (  # noqa: F401 (pytest runs them here too)
    test_a_decode_step_launches_at_most_twice_a_layer,
    test_a_moe_fault,
    test_a_prefill_fault_blames_its_request_alone,
    test_nan_in_every_padding_row_raises_nothing,
    test_the_dense_mlp_is_watched_inside_compiled_code,
    test_the_logits,
    test_the_other_attention_sites,
)
from tests.engines.vllm.support.harness import CHUNKED, LONG, MEDIUM, SHORT, snapshot_of
from tests.helpers import affected, blame, cli_json, evidence


@pytest.fixture(scope="module", params=["eager", "full"])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def traced(engines, mode):
    if mode == "full":
        engines.served(mode, "0")  # so this engine finds a plain run's compile cache
    # Every row of every step is bad until the engine has started.
    faults = [Fault(leaf, rows="all") for leaf in ("prefill", "decode", "moe")]
    with engines.start(mode, "1", faults=faults) as traced:
        traced.at_start = traced.incidents()
        yield traced


def test_start_up_blames_no_kernel_and_leaves_nothing_unwatched(traced, mode):
    # The runs that 0.18 captures its graphs with store their rows in the null block.
    stored = [("kv_write", "warm_up")] if (MINOR, mode) == (18, "full") else []
    found = [(each["origin"]["kind"], each["batch"]["purpose"]) for each in traced.at_start]
    assert found == stored
    assert "tracing is on at level standard on rank 0: 24 sites, 0 unwatched" in traced.engine.log
    [runner] = traced.engine.on_workers(lambda worker: type(worker.model_runner).__module__)
    assert runner == MOE_RUNNER


@pytest.mark.parametrize("mode", ["full"], indirect=True)
def test_tokens_and_logprobs_are_those_of_an_untraced_engine(traced, engines, mode):
    assert engines.served(mode, "1") == engines.served(mode, "0")


def test_healthy_traffic_and_dummy_steps_are_quiet(traced):
    assert traced.run([SHORT, LONG, CHUNKED, MEDIUM], max_tokens=6, prompt_logprobs=1)[1] == []
    traced.engine.plant(*(Fault(leaf, rows="all", during="dummy") for leaf in ("decode", "moe")))
    traced.engine.dummy_step()
    assert traced.incidents() == []
    assert "not watching" not in traced.engine.log
    assert "Traceback" not in traced.engine.log


def test_a_prefill_fault_is_kept_bit_for_bit(traced):
    fault = Fault("prefill", layer=1, min_kv_len=20, witness=True)
    _, [incident] = traced.run([SHORT, LONG], fault)
    assert incident["origin"]["backend"] == DEFAULT_PREFILL
    snapshot, [witness] = snapshot_of(incident), traced.engine.witnesses()
    for name, other in (("q", "query"), ("k", "key"), ("v", "value"), ("output", "output")):
        assert same_bits(snapshot.tensors[name].tensor, witness.get(name, witness.get(other)))
    assert cli_json("replay", incident["path"])["reference"] == "finite"


def test_a_decode_fault_is_kept_bit_for_bit(traced, mode):
    fault = Fault("decode", layer=1, min_kv_len=22, times=1, witness=True)
    replies, [incident] = traced.run([SHORT, LONG, MEDIUM], fault, max_tokens=6)
    assert blame(incident) == ("attention.decode", 1, "computed")
    assert incident["origin"]["backend"] == "FLASHINFER_MLA"
    assert affected(incident) == [replies[1].id]
    batch, [witness] = incident["batch"], traced.engine.witnesses()
    assert sorted(each["kv_len"] for each in batch["requests"]) == [5, 8, 22]
    assert {each["phase"] for each in batch["requests"]} == {"decode"}
    expected = (4, "full") if mode == "full" else (3, "none")
    assert (batch["padded_tokens"], batch["graph_mode"]) == expected

    kept = {name: saved.tensor for name, saved in snapshot_of(incident).tensors.items()}
    assert same_bits(kept["output"], witness["output"].flatten(0, -3))
    assert same_bits(kept["seq_lens"], witness["seq_lens"])
    assert same_bits(kept["kv_cache"], witness["kv_cache"][kept["block_ids"], 0])
    assert cli_json("replay", incident["path"])["reference"] == "finite"


@pytest.mark.skipif(MOE_RUNNER != V1, reason="only the V1 runner compacts its batch")
def test_a_request_is_still_known_after_the_batch_is_compacted(traced):
    """The first request ends, and V1 moves the last one into its place."""

    def generate(llm):
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": prompt} for prompt in (SHORT, MEDIUM, LONG)]
        params = [SamplingParams(temperature=0, max_tokens=count) for count in (1, 6, 6)]
        ids = llm.enqueue(prompts, params, use_tqdm=False)
        llm.wait_for_completion(use_tqdm=False)
        return ids

    traced.clear()
    traced.engine.plant(Fault("decode", layer=2, min_kv_len=24, times=1))
    ids, [incident] = traced.engine.on_llm(generate), traced.incidents()
    rows = [
        (each["id"], each["kv_len"], each["affected"]) for each in incident["batch"]["requests"]
    ]
    assert rows == [(ids[2], 24, True), (ids[1], 10, False)]


def test_a_context_chunk_beside_a_request_that_has_no_context(traced):
    fault = Fault("prefill", layer=1, part="context")
    replies, [incident] = traced.run([CHUNKED, LONG], fault)
    assert (blame(incident), affected(incident)) == (
        ("attention.prefill", 1, "computed"),
        [replies[0].id],
    )
    assert len(incident["batch"]["requests"]) == 2
    assert incident["batch"]["context_chunks"] == [{replies[0].id: 64}]
    assert snapshot_of(incident).tensors["cu_seqlens_q"].tensor.tolist() == [0, 36]
    assert cli_json("replay", incident["path"])["reference"] == "finite"


@pytest.mark.skipif(not HAS_WHOLE_CHUNKS, reason="a chunk has no such rows")
def test_rows_with_no_keys_are_blamed_only_where_the_merge_reads_them(traced):
    fault = Fault("prefill", layer=1, part="context", rows="padding", witness=True)
    replies, incidents = traced.run([CHUNKED, LONG], fault)
    assert traced.engine.witnesses()
    assert (replies[1].text == "!!!!") == (MINOR == 18)
    expected = [("attention.merge", [replies[1].id])] if MINOR == 18 else []
    assert [(each["origin"]["kind"], affected(each)) for each in incidents] == expected
    assert all("The prefix has no keys" in evidence(each) for each in incidents)


def test_several_context_chunks(traced):
    def set_chunk_size(worker, size):
        builder = worker.model_runner.attn_groups[0][0].get_metadata_builder()
        usual, builder.chunked_prefill_workspace_size = builder.chunked_prefill_workspace_size, size
        return usual

    [usual] = traced.engine.on_workers(set_chunk_size, 32)
    try:
        # Between the chunks, the second request has no keys on either side of the merge.
        assert traced.run([CHUNKED, LONG])[1] == []
        replies, [incident] = traced.run([CHUNKED, LONG], Fault("merge", layer=1, row=3, times=1))
    finally:
        traced.engine.on_workers(set_chunk_size, usual)
    # From 0.28 that merge writes over its own input, which can then prove nothing.
    cause = "computed" if HAS_WHOLE_CHUNKS else "unknown"
    assert (blame(incident), affected(incident)) == (("attention.merge", 1, cause), [replies[0].id])
    assert ("ran in place" in " ".join(incident["evidence"])) != HAS_WHOLE_CHUNKS
    assert "lse" in snapshot_of(incident).tensors  # so it was that merge, and not the last
    assert incident["batch"]["context_chunks"] == [{replies[0].id: 32}] * 2


def test_the_experts_are_described_as_in_todays_release(traced):
    _, [incident] = traced.run([SHORT, SHORT], Fault("moe", layer=1), max_tokens=1)
    snapshot = snapshot_of(incident)
    scalars = snapshot.scalars
    assert incident["snapshot"]["state"] == "complete"
    assert (scalars["layout"], scalars["activation_scale"]) == ("nvfp4.trtllm", "static")
    assert scalars.get("bias_dtype") == (None if MINOR >= 27 else "bfloat16")
    named = {name: scalars["arguments"][name] for name in ("w1", "g1_alphas", "g1_scale_c")}
    assert list(named.values()) == ["w13_weight", "w13_weight_scale_2", "g1_scale_c"]
    assert "shared_experts.down_proj.weight" in snapshot.tensors
    # The bad row's healthy twin, against the reference for the recorded layout.
    assert agreement.measure(snapshot, [len(SHORT) - 1]).agrees
    assert cli_json("replay", incident["path"])["reference"] == "finite"


@pytest.mark.parametrize("mode", ["full"], indirect=True)
def test_todays_release_replays_these_snapshots_by_their_own_layout(traced, tmp_path):
    faults = Fault("prefill", part="context"), Fault("decode", min_kv_len=102), Fault("moe")
    for fault in faults:
        _, [incident] = traced.run([CHUNKED], fault)
        shutil.copytree(incident["path"], tmp_path / fault.leaf)
    code = """
        import json, sys
        from tests.replay import offline
        print(json.dumps([(offline.replay(x), offline.kernel_agrees(x)) for x in sys.argv[1:]]))
    """
    results = on_todays_release("-c", textwrap.dedent(code), *tmp_path.iterdir())
    assert [(each["native"], agrees) for each, agrees in results] == [("not_reproduced", True)] * 3
    assert all(recorded_release(each) == VERSION for each, _ in results)


def test_a_bad_scale_names_its_expert(traced):
    def swap(worker, value):
        experts = worker.get_model().model.layers[2].mlp.experts
        with torch.inference_mode():
            scales = getattr(experts, "routed_experts", experts).w2_weight_scale_2
            healthy, scales[3] = float(scales[3]), value
        return healthy

    [healthy] = traced.engine.on_workers(swap, math.nan)
    try:
        _, [incident] = traced.run([LONG], max_tokens=1)
    finally:
        traced.engine.on_workers(swap, healthy)
    assert blame(incident) == ("moe", 2, "bad_weight")
    assert "w2_weight_scale_2" in evidence(incident)
    assert "expert 3" in evidence(incident)


def test_the_serving_thread_never_reads_a_device_value(traced):
    def guarded(llm):
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": prompt} for prompt in (SHORT, LONG, CHUNKED)]
        with SyncGuard() as guard:
            llm.generate(prompts, SamplingParams(max_tokens=4, top_p=0.9), use_tqdm=False)
        return guard.syncs, guard.calls

    traced.clear()
    traced.engine.plant(Fault("decode", layer=0, min_kv_len=22))
    syncs, calls = traced.engine.on_llm(guarded)
    # The chunks' lengths are a tensor on the host. On a device, `numpy` would raise, not wait.
    assert [each for each in syncs if not ("numpy at" in each and "whole_chunks" in each)] == []
    assert calls > 0
    assert traced.incidents()
