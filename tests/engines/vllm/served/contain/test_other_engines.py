"""The mode `fail`, a draft model, recurrent state, replicas, and where it only records."""

import pytest

from rig import MTP, Fault, add_draft, checkpoint
from tests.engines.vllm.support.contained import (
    FAIL,
    GREEDY,
    RETRY,
    abort_in_flight,
    block_size,
    decisive,
    healthy,
    like,
    prompt,
    run,
    scheduler_of,
)
from tests.engines.vllm.support.harness import LONG, MEDIUM, SHORT, traced_engine
from tests.engines.vllm.support.hybrids import hybrid_engine
from tests.engines.vllm.support.serving import metrics, serve
from tests.helpers import blame, cli_json, run_cli, wait_until


def test_fail_at_the_level_light_with_ordinary_attention_and_no_async_steps(tmp_path):
    model = checkpoint("dense", tmp_path / "model", edit=decisive)
    with traced_engine(model, tmp_path, "light", FAIL, async_scheduling=False) as traced:
        long = prompt(2 * block_size(traced) + 3)
        short, whole = healthy(traced, [SHORT, long])
        [start] = healthy(traced, [long], max_tokens=2)
        fault = Fault("attention", layer=0, min_kv_len=len(long) + 2, times=1)
        served = run(traced, [SHORT, long], fault)
        assert (served.answers, served.endings) == ([short, start], ["length", "error"])
        assert served.outcomes == served.incidents[0]["contained"]["requests"] == {"failed": 1}

        again = run(traced, [long])
        assert (again.answers, again.replies[0].cached_tokens) == ([whole], len(long) - 3)


def test_a_draft_model(tmp_path):
    model = add_draft(checkpoint("moe", tmp_path / "model", edit=decisive))
    options = {"mode": "breakable", "speculative_config": MTP, "kv_cache_dtype": "fp8"}
    prompts = [SHORT, prompt(29)]  # which crosses into its second block
    with traced_engine(model, tmp_path, env=RETRY, block_size=32, **options) as traced:
        expected = healthy(traced, prompts, max_tokens=6)
        for fault in (
            Fault("prefill", layer=1, min_kv_len=29, draft=False, times=1),
            Fault("decode", layer=1, min_kv_len=34, draft=False, times=1),
        ):
            served = run(traced, prompts, fault, max_tokens=6)
            assert (served.answers, served.outcomes) == (expected, {"retried": 1})
            traced.clear()

        # The draft's own fault spoils no reply, so no request is touched. Its blocks are cleaned.
        fault = Fault("cache_write", draft=True, row=10, times=1)
        served = run(traced, prompts, fault, max_tokens=6)
        assert (served.answers, served.outcomes) == (expected, {})
        assert served.incidents[0]["origin"]["model"] == "draft"


def _make_decisive(worker):
    weights = {name: weight.data for name, weight in worker.get_model().named_parameters()}
    # These layers would drown the token's own embedding, and leave near ties.
    next(each for name, each in weights.items() if name.endswith("embed_tokens.weight")).mul_(4)
    decisive(weights)


def test_recurrent_state(tmp_path):
    options = {"mode": "breakable", "enable_prefix_caching": True, "num_gpu_blocks_override": 24}
    with hybrid_engine("GDN", tmp_path, env=RETRY, **options) as traced:
        traced.engine.on_workers(_make_decisive)
        expected = healthy(traced, [SHORT, MEDIUM])
        # The second spoils only the stored state, which shows a step later.
        for target in ("output", "state"):
            fault = Fault("recurrent", layer=0, min_kv_len=len(MEDIUM) + 1, times=1, target=target)
            served = run(traced, [SHORT, MEDIUM], fault)
            assert (served.answers, served.outcomes) == (expected, {"retried": 1})
            traced.clear()

        size = block_size(traced)
        prefix = prompt(size)
        [expected] = healthy(traced, [prefix + SHORT])
        fault = Fault("recurrent", layer=2, min_kv_len=size, target="state", times=1)
        served = run(traced, [prefix + MEDIUM], fault)
        assert (blame(served.incidents[0]), served.endings) == (
            ("recurrent", 2, "computed"),
            ["length"],
        )
        reader = run(traced, [prefix + SHORT])
        assert (reader.answers, reader.outcomes) == ([expected], {})
        assert reader.replies[0].cached_tokens == size


def test_a_hybrid_model_with_a_draft_that_caches_partly_filled_blocks(tmp_path):
    options = {"enable_prefix_caching": True, "num_gpu_blocks_override": 40}
    options |= {"gpu": "H200", "prefix_match_unit": 16, "speculative_config": MTP}
    long = prompt(37)

    def stray_write(llm):
        """Into every cached block, of which a request holds only copies."""
        import torch

        cached = [x for x in scheduler_of(llm).kv_cache_manager.block_pool.blocks if x.block_hash]
        [runner] = llm.collective_rpc(lambda worker: worker.model_runner)
        with torch.inference_mode():
            for pages in runner.kv_caches:
                blocks = pages.view(torch.uint8).unflatten(0, (40, -1))
                blocks[[each.block_id for each in cached]] = 0xFF

    with hybrid_engine("GDN", tmp_path, env=RETRY, **options) as traced:
        traced.engine.on_workers(_make_decisive)
        expected = healthy(traced, [long])
        run(traced, [long], Fault("recurrent", layer=0, times=1), script=abort_in_flight)
        later = run(traced, [long])
        assert (later.answers, later.outcomes) == (expected, {})

        served = run(traced, [long], Fault("recurrent", layer=0, min_kv_len=39, times=1))
        assert (served.answers, served.outcomes) == (expected, {"retried": 1})
        assert served.replies[0].cached_tokens == 32

        traced.clear()
        run(traced, [long])  # so that all that is cached is what the next request reads
        traced.engine.on_llm(stray_write)
        served = run(traced, [long])
        assert (served.answers, served.outcomes) == (expected, {"retried": 1})


def test_replicas_that_share_their_experts(tmp_path):
    model = checkpoint("nvfp4", tmp_path / "model", edit=decisive)
    with serve(model, tmp_path, RETRY, data_parallel_size=2, enable_expert_parallel=True) as server:

        def answer():
            status, reply = server.complete(prompt(70), dp_rank=1, **GREEDY)
            assert status == 200
            [choice] = reply["choices"]
            return choice["text"], choice["logprobs"]["token_logprobs"]

        expected = like(*answer())
        server.plant(Fault("decode", layer=1, dp_rank=1, min_kv_len=72, times=1))
        assert answer() == expected
        wait_until(
            lambda: metrics(server).get(("nanprobe_contained_requests_total", "retried", "1"))
        )
        assert server.complete(SHORT, dp_rank=0, **GREEDY)[0] == 200


def only_records(traced, reason):
    [reply], [incident] = traced.run([LONG], Fault("attention", layer=0, times=1))
    assert (reply.text, incident["contained"]) == ("!!!!", None)
    assert traced.engine.log.count("containment is off, and faults are only recorded") == 1
    assert reason in traced.engine.log
    assert traced.engine.on_llm(lambda llm: "schedule" not in vars(scheduler_of(llm)))
    wait_until(lambda: reason in " ".join(run_cli("status", traced.folder).stdout.split()))
    assert cli_json("status", traced.folder)["workers"][0]["contain"] == "off"
    assert 'nanprobe_containing{rank="0"' in run_cli("status", traced.folder, "--prometheus").stdout


def test_with_a_kv_connector_it_only_records_and_says_what_may_be_saved(model, tmp_path):
    connector = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "store")},
    }
    with traced_engine(model("dense"), tmp_path, env=RETRY, kv_transfer_config=connector) as traced:
        only_records(traced, "it was not tested with a KV connector")
        assert "The KV connector may already have saved the bad blocks" in traced.engine.log


@pytest.mark.parametrize(
    ("release", "reason"),
    [
        ("NoPreemption", "this vLLM's AsyncScheduler has no _preempt_request"),
        ("OtherStart", "did not let nanprobe reach its scheduler"),
    ],
)
def test_without_a_private_method_it_only_records(model, tmp_path, release, reason):
    extension = f"tests.engines.vllm.support.other_scheduler.{release}"
    with traced_engine(
        model("dense"), tmp_path, env=RETRY, worker_extension_cls=extension
    ) as traced:
        only_records(traced, reason)
