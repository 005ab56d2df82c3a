"""Each of the scheduler's decisions, in an engine whose steps the test takes one by one."""

import math

import pytest

from bench.sync_guard import SyncGuard
from nanprobe.engines.vllm.contain.scheduler import RETRIED_STEPS
from rig import Fault, checkpoint
from tests.engines.vllm.support.contained import (
    GREEDY,
    RETRY,
    abort_in_flight,
    decisive,
    enqueue,
    fresh,
    healthy,
    prompt,
    run,
    scheduler_of,
)
from tests.engines.vllm.support.harness import LONG, SHORT, snapshot_of, traced_engine
from tests.engines.vllm.support.sampling import BANNED, NUCLEUS
from tests.helpers import blame, cli_json, evidence, run_cli, wait_until

BLOCK = 32


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retry")
    model = checkpoint("moe", folder / "model", edit=decisive)
    with traced_engine(
        model, folder, env=RETRY, block_size=BLOCK, enable_sleep_mode=True
    ) as traced:
        yield traced


@pytest.fixture
def traced(engine):
    fresh(engine)
    return engine


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_the_incident_has_its_snapshot_and_says_what_was_done(traced, value, tmp_path):
    expected = healthy(traced, [SHORT, LONG], max_tokens=6)
    fault = Fault("decode", layer=1, min_kv_len=23, times=1, value=value)
    served = run(traced, [SHORT, LONG], fault, max_tokens=6)
    assert (served.answers, served.outcomes) == (expected, {"retried": 1})
    [incident] = served.incidents
    assert blame(incident) == ("attention.decode", 1, "computed")
    assert (incident["snapshot"]["state"], incident["repeats"]["count"]) == ("complete", 0)
    assert incident["contained"] == {"requests": {"retried": 1}, "blocks": 1}
    done = "1 request retried, 1 KV block evicted and zeroed"
    assert done in run_cli("show", incident["path"]).stdout
    run_cli("report", incident["path"], "-o", tmp_path / "report.md")
    assert done in (tmp_path / "report.md").read_text()
    assert f"retried {served.replies[1].id}; evicted 1 KV block." in traced.engine.log
    assert "poisoned" not in traced.engine.log


def test_a_wrong_context_would_fail_these_tests(traced):
    [(tokens, logprobs)] = healthy(traced, [[*prompt(BLOCK), 9]])
    [(same, other)] = run(traced, [[*prompt(BLOCK, seed=3), 9]]).answers
    assert (same == tokens, other == logprobs) == (True, False)


def test_a_healthy_step_has_no_host_sync_and_no_call_to_the_workers(traced):
    def serve(llm):
        warden, calls = scheduler_of(llm).nanprobe_warden, []
        ask, warden._ask_workers = warden._ask_workers, lambda *call, **_: calls.append(call)
        enqueue(llm, [SHORT, LONG], max_tokens=4)
        with SyncGuard() as guard:
            llm.wait_for_completion(use_tqdm=False)
        warden._ask_workers = ask
        return bool(guard.calls), guard.syncs, calls

    assert traced.engine.on_llm(serve) == (True, [], [])


def test_a_second_hit_fails_it_and_is_counted_in_the_incident(traced):
    expected = healthy(traced, [SHORT], max_tokens=6) + healthy(traced, [LONG], max_tokens=3)
    faults = [Fault(leaf, layer=1, min_kv_len=23) for leaf in ("decode", "prefill")]
    served = run(traced, [SHORT, LONG], *faults, max_tokens=6)
    assert (served.answers, served.endings) == (expected, ["length", "error"])
    assert served.outcomes == {"retried": 1, "failed": 1}
    assert [each["contained"]["requests"] for each in served.incidents] == [
        {"retried": 1},
        {"failed": 1},
    ]


def test_a_bad_write_in_an_unfinished_prefill_costs_only_the_blocks_from_there_on(traced):
    """The request is aborted before anything reads the write, while that step is in flight."""
    long = prompt(5 * BLOCK)
    expected = healthy(traced, [long])

    def abort(llm, step, ids):
        if step == 1:
            llm.llm_engine.abort_request(ids, internal=True)

    fault = Fault("cache_write", layer=2, row=BLOCK + 1, times=1)
    served = run(traced, [long], fault, script=abort)
    assert (served.replies, blame(served.incidents[0])) == ([None], ("kv_write", 2, "computed"))
    again = run(traced, [long])
    assert (again.answers, again.outcomes, again.replies[0].cached_tokens) == (expected, {}, BLOCK)


def test_a_stray_write_is_found_in_the_snapshot_and_then_cleaned(traced):
    long = prompt(3 * BLOCK + 5)
    expected = healthy(traced, [long])

    def stray_write(llm, step, ids):
        import torch

        if step == 3:
            [blocks] = scheduler_of(llm).kv_cache_manager.get_block_ids(ids[0])
            with torch.inference_mode():
                llm.collective_rpc(
                    lambda worker: (
                        worker.model_runner.kv_caches[1][blocks[1]].view(-1)[:1].fill_(math.nan)
                    )
                )

    served = run(traced, [long], script=stray_write)
    assert (served.answers, served.outcomes) == (expected, {"retried": 1})
    [incident] = served.incidents
    assert (incident["cause"], incident["contained"]["blocks"]) == ("cache", 3)
    assert snapshot_of(incident).tensors["kv_cache"].tensor.isnan().sum() == 1
    assert "restart the server" not in evidence(incident)
    assert run(traced, [long]).replies[0].cached_tokens == 3 * BLOCK
    wait_until(lambda: run_cli("status", traced.folder, "--check").exit_code == 0, seconds=5)


@pytest.mark.parametrize("joins", [0, 1])
def test_one_that_shares_a_bad_block_outlives_the_steady_fault_of_its_writer(traced, joins):
    """It takes the block in the bad step itself, or in the next one, which is in flight."""
    writer, sharer = prompt(BLOCK + 20), prompt(BLOCK) + SHORT
    [expected] = healthy(traced, [sharer])

    def join(llm, step, ids):
        if step == joins:
            ids += enqueue(llm, [sharer])

    fault = Fault("cache_write", layer=1, row=10, min_kv_len=len(writer))
    served = run(traced, [writer], fault, script=join)
    assert (served.endings, served.answers[1]) == (["error", "length"], expected)
    assert served.outcomes.get("moved", 0) == joins


def test_a_sharer_keeps_its_own_retry_if_the_writer_has_left(traced):
    writer, sharer = prompt(BLOCK + 20), prompt(BLOCK) + SHORT
    [expected] = healthy(traced, [sharer])

    def script(llm, step, ids):
        abort_in_flight(llm, step, ids)
        if step == 1:
            ids += enqueue(llm, [sharer])

    faults = Fault("cache_write", layer=1, row=10, times=1), Fault("decode", layer=2, times=2)
    served = run(traced, [writer], *faults, script=script)
    assert (served.answers, served.outcomes) == ([None, expected], {"retried": 2})


def test_nothing_is_zeroed_while_the_cache_sleeps(traced):
    """Its memory is unmapped then, and a client that leaves still causes an empty step."""

    def serve(llm):
        from vllm.v1.core.sched.interface import PauseState

        engine, core = llm.llm_engine, llm.llm_engine.engine_core.engine_core
        quarantine = core.scheduler.nanprobe_warden.quarantine

        def drain():
            while core.scheduler.has_requests() or core.batch_queue:
                engine.step()

        ids = enqueue(llm, [LONG], max_tokens=8)
        for _ in range(3):  # the third is bad, and still in flight
            engine.step()
        core.scheduler.set_pause_state(PauseState.PAUSED_ALL)
        drain()
        core.sleep(1, "keep")
        engine.abort_request(ids, internal=True)
        drain()
        waiting = len(quarantine.to_zero)
        core.wake_up()
        return waiting

    expected = healthy(traced, [LONG])
    traced.engine.plant(Fault("decode", layer=1, min_kv_len=22, times=1))
    assert traced.engine.on_llm(serve) == 1
    traced.fill_cache(0)  # the rig's sleep leaves garbage there
    assert run(traced, [LONG]).answers == expected


def test_a_pause_shows_that_nothing_is_contained(traced):
    run_cli("pause", traced.folder)
    [paused] = cli_json("status", traced.folder)["workers"]
    run_cli("resume", traced.folder)
    [resumed] = cli_json("status", traced.folder)["workers"]
    assert (paused["contain"], paused["contain_refusal"]) == ("off", "tracing is paused")
    assert (resumed["contain"], resumed["contain_refusal"]) == ("retry", "")
    assert "sees and contains nothing" in traced.engine.log


def test_a_request_that_vllm_preempted_with_its_bad_token_in_flight(traced):
    expected = healthy(traced, [LONG], max_tokens=6)

    def preempt(llm, step, ids):
        if step == 3:  # the third step has run, and its output has not been taken
            scheduler = scheduler_of(llm)
            scheduler._preempt_request(scheduler.running.pop(), 0.0)

    fault = Fault("decode", layer=1, min_kv_len=22, times=1)
    served = run(traced, [LONG], fault, script=preempt, max_tokens=6)
    assert (served.answers, served.outcomes) == (expected, {"retried": 1})


def test_a_fault_of_the_sampler_costs_no_block(traced):
    expected = healthy(traced, [LONG], **NUCLEUS)
    served = run(traced, [LONG], Fault("top_k_top_p", min_kv_len=22, times=1), **NUCLEUS)
    assert served.answers == expected
    assert served.incidents[0]["contained"] == {"requests": {"retried": 1}, "blocks": 0}


def test_a_row_that_the_request_emptied_is_rejected_at_once(traced):
    served = run(traced, [SHORT], **BANNED)
    assert (served.answers, served.endings, served.outcomes) == (
        [([], [])],
        ["error"],
        {"rejected": 1},
    )
    assert served.incidents[0]["by_request"]


def test_a_bad_null_block_is_zeroed_before_anything_reads_it(traced):
    expected = healthy(traced, [SHORT])
    traced.engine.plant(Fault("cache_write", layer=1, rows="padding", during="dummy"))
    traced.engine.dummy_step()
    [incident] = traced.incidents()
    assert "Containment zeroes it." in evidence(incident)
    served = run(traced, [SHORT], Fault("decode", defect="reads_null_block"))
    assert (served.answers, served.outcomes) == (expected, {})


def test_stale_nan_that_a_kernel_reads_past_the_length_is_zeroed(traced):
    expected = healthy(traced, [SHORT])
    traced.fill_cache(math.nan)
    faults = [Fault("decode", defect=name) for name in ("reads_tail", "reads_null_block")]
    traced.engine.plant(*faults)
    [reply] = traced.engine.generate([SHORT], **GREEDY)
    traced.fill_cache(0)
    assert [(reply.token_ids, reply.logprobs)] == expected


def test_a_bad_weight_spends_the_budget_and_then_fails_requests_at_once(traced):
    count = RETRIED_STEPS + 12

    def one_after_another(llm, step, ids):
        if len(ids) < count and not scheduler_of(llm).requests:
            ids += enqueue(llm, [SHORT], max_tokens=4)

    with traced.bad_weight("model.layers.0.mlp.down_proj.weight"):
        served = run(traced, [SHORT], script=one_after_another)
    assert (served.answers, served.endings) == ([([], [])] * count, ["error"] * count)
    assert served.outcomes["failed"] == count > served.outcomes["retried"] >= RETRIED_STEPS
    assert "the retry budget is spent" in traced.engine.log
    assert served.incidents[0]["contained"]["requests"] == served.outcomes


def test_status_shows_the_mode_and_the_counts(traced):
    run(traced, [LONG], Fault("decode", times=1))
    [worker] = wait_until(
        lambda: [x for x in cli_json("status", traced.folder)["workers"] if x["contained"]]
    )
    assert (worker["contain"], worker["contain_refusal"]) == ("retry", "")
    assert "retry; requests so far: " in run_cli("status", traced.folder).stdout
