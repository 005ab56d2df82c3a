"""Runs requests on an engine that contains faults, and looks at what they leave behind."""

from collections import Counter
from types import SimpleNamespace

import pytest

from rig.engine import Reply

RETRY, FAIL = ({"NANPROBE_CONTAIN": mode} for mode in ("retry", "fail"))

GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": 0}
ROUNDING = 0.25  # of a logprob. With an FP8 cache, a cached prefix alone can move one by half this


def decisive(weights):
    """Makes each token favour one successor, by far more than rounding can change.

    A retry computes in one prefill what decodes did, and a random head has near ties. The context
    still moves the logprobs, so `like` notices a wrong KV cache.
    """
    [embedding] = [value for name, value in weights.items() if name.endswith("embed_tokens.weight")]
    [head] = [value for name, value in weights.items() if name.endswith("lm_head.weight")]
    head.copy_(embedding.roll(7, 0) / embedding.norm(dim=1).mean() / 4)


def like(tokens, logprobs):
    return tokens, pytest.approx(logprobs, abs=ROUNDING)


def prompt(length, seed=0):
    """Prompts with different seeds share no prefix."""
    return [3 + (seed + place * place) % 499 for place in range(length)]


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def block_size(traced):
    return traced.engine.on_llm(lambda llm: scheduler_of(llm).block_size)


def fresh(traced):
    """Forgets incidents and cached prefixes, and refills the budget that other tests have used."""

    def refill(llm):
        scheduler_of(llm).nanprobe_warden._retries._paid_until = float("-inf")

    traced.engine.plant()
    traced.incidents()
    traced.clear()
    traced.engine.on_llm(refill)


def healthy(traced, prompts, **sampling):
    fresh(traced)
    replies = traced.engine.generate(prompts, **GREEDY | sampling)
    fresh(traced)
    return [like(reply.token_ids, reply.logprobs) for reply in replies]


def outcomes(traced):
    def counted(worker):
        return Counter(worker.nanprobe_tracer.background.containment.outcomes)

    return traced.engine.on_workers(counted)[0]


def run(traced, prompts, *faults, script=None, **sampling):
    """Serves the prompts with these faults, and checks that no block leaked and no NaN is left.

    `script(llm, step, ids)` is called before each step. It may enqueue more, and add their ids.
    """
    before = outcomes(traced)
    traced.engine.plant(*faults)
    replies = traced.engine.on_llm(_serve, prompts, sampling, script)
    traced.engine.plant()
    assert_clean(traced)
    return SimpleNamespace(
        replies=replies,
        answers=[each and (each.token_ids, each.logprobs) for each in replies],
        endings=[each and each.finish_reason for each in replies],
        outcomes=dict(outcomes(traced) - before),
        incidents=traced.incidents(),
    )


def assert_clean(traced):
    def held(llm):
        scheduler = scheduler_of(llm)
        blocks = scheduler.kv_cache_manager.block_pool.blocks
        return [x.block_id for x in blocks if x.ref_cnt], scheduler.nanprobe_warden.quarantine.held

    assert traced.engine.on_llm(held) == ([], set())
    assert not any(traced.engine.on_workers(lambda worker: worker.rig_bad_blocks()))
    assert "The model runs on" not in traced.engine.log


def abort_in_flight(llm, step, ids):
    """A script: the first client leaves after two steps are scheduled, and before any is taken."""
    scheduler = scheduler_of(llm)
    update = scheduler.update_from_output

    def abort_first(*arguments):  # as the engine core does with the aborts that came meanwhile
        scheduler.update_from_output = update
        llm.llm_engine.abort_request(ids[:1], internal=True)
        return update(*arguments)

    if step == 0:
        scheduler.update_from_output = abort_first


def enqueue(llm, prompts, **sampling):
    from vllm import SamplingParams

    batch = [{"prompt_token_ids": each} for each in prompts]
    return llm.enqueue(batch, SamplingParams(**GREEDY | sampling), use_tqdm=False)


def _serve(llm, prompts, sampling, script):
    engine, core = llm.llm_engine, llm.llm_engine.engine_core.engine_core
    ids, results = enqueue(llm, prompts, **sampling), {}
    for step in range(1000):
        if script:
            script(llm, step, ids)
        # As a server does, go on until the workers have heard of the last request's end.
        if not (core.scheduler.has_requests() or core.batch_queue):
            ended = {name: results.get(name.partition("-")[0]) for name in ids}  # None if aborted
            return [result and Reply.of(name, result) for name, result in ended.items()]
        results |= {each.request_id: each for each in engine.step() if each.finished}
    raise AssertionError("a request hangs")
