"""One engine with a draft model, prefix caching and the alternative MLA backends."""

import pytest

from rig import MTP, Engine, Fault, add_draft, checkpoint
from tests.rig.transformers_check import assert_logprobs_match

pytestmark = pytest.mark.engine

LONG = [3 + i * i % 499 for i in range(100)]
SHORT = [5, 6, 7]
BACKENDS = {
    "default": {},
    "other": {"backend": "TRITON_MLA", "mla_prefill_backend": "TRTLLM_RAGGED"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return add_draft(checkpoint("moe", tmp_path_factory.mktemp("moe")))


@pytest.fixture(scope="module", params=BACKENDS)
def backends(request):
    return request.param


@pytest.fixture(scope="module")
def running(model, backends, tmp_path_factory):
    with Engine(
        model,
        tmp_path_factory.mktemp("engine"),
        faults=[Fault("cache_write", layer=1, rows="padding", during="warm_up")],
        dtype="float16",
        speculative_config=MTP,
        attention_config=BACKENDS[backends],
    ) as engine:
        yield engine, engine.on_workers(layers_with_a_bad_null_block)


@pytest.fixture
def engine(running):
    engine, _ = running
    engine.plant()
    engine.on_llm(lambda llm: llm.reset_prefix_cache())
    engine.on_workers(lambda worker: [cache.zero_() is None for cache in caches(worker)])
    return engine


def caches(worker):
    return [layer.self_attn.mla_attn.mla_attn.kv_cache for layer in worker.get_model().model.layers]


def layers_with_a_bad_null_block(worker):
    return [index for index, cache in enumerate(caches(worker)) if cache[0].isnan().any()]


def test_logprobs_match_transformers_with_a_cached_prefix(engine, model):
    engine.generate([LONG[:70]], max_tokens=1)
    (before,) = engine.stats()
    replies = engine.generate([LONG, SHORT], logprobs=0)
    assert (engine.stats()[0]["calls"] - before["calls"])["merge"] > 0

    assert_logprobs_match(model, [LONG, SHORT], replies, tokens=4)


def test_the_target_verifies_three_rows_in_the_chosen_kernels(engine, backends):
    leaves = ("prefill", "decode")
    engine.plant(*(Fault(leaf, draft=False, value=0, times=1, witness=True) for leaf in leaves))
    engine.generate([LONG])
    prefill, decode = engine.witnesses()
    assert ("cum_seq_lens_kv" in prefill) == ("b_seq_len" in decode) == (backends == "other")
    assert (decode["layer"], decode["output"].shape) == (0, (3, 4, 512))


@pytest.mark.parametrize("leaf", ["prefill", "decode", "moe"])
def test_a_fault_in_the_draft_leaves_the_reply_as_it_was(engine, leaf):
    (healthy,) = engine.generate([LONG[:9]], max_tokens=3)
    engine.plant(Fault(leaf, draft=True, times=1, witness=True))
    (reply,) = engine.generate([LONG[:9]], max_tokens=3)
    assert [each["layer"] for each in engine.witnesses()] == [3]
    assert reply.token_ids == healthy.token_ids


def test_an_unguarded_merge_spoils_the_request_without_a_prefix(engine):
    engine.generate([LONG[:70]], max_tokens=1)
    engine.plant(Fault("merge", layer=1, defect="unguarded"))
    cached, fresh = engine.generate([LONG, LONG[:20:-1]], max_tokens=1)
    assert (cached.text == "!", fresh.text == "!") == (False, True)


def test_warm_up_can_poison_the_null_block(running):
    assert running[1] == [[1]]


def test_a_dummy_step_poisons_the_null_block_and_a_defective_kernel_reads_it(engine):
    engine.plant(
        Fault("cache_write", layer=2, rows="padding", during="dummy"),
        Fault("decode", defect="reads_null_block"),
    )
    assert "!" not in engine.generate([SHORT], max_tokens=2)[0].text
    engine.dummy_step()
    assert engine.on_workers(layers_with_a_bad_null_block) == [[2]]
    assert engine.generate([SHORT], max_tokens=2)[0].text.endswith("!")
