"""In fp16, since bf16 is coarse enough to change which experts a token goes to."""

import pytest

from rig import Engine, Fault, checkpoint
from tests.rig.transformers_check import assert_logprobs_match

pytestmark = pytest.mark.engine

LONG = [3 + i * i % 499 for i in range(150)]
SHORT = [5, 6, 7]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoint("moe", tmp_path_factory.mktemp("moe"))


@pytest.fixture(scope="module")
def running(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    with Engine(model, folder, dtype="float16", max_num_batched_tokens=64) as engine:
        yield engine


@pytest.fixture
def engine(running):
    running.plant()
    assert running.on_llm(lambda llm: llm.reset_prefix_cache())
    return running


def test_logprobs_match_with_chunked_prefill(engine, model):
    (before,) = engine.stats()
    replies = engine.generate([LONG, SHORT], max_tokens=6, logprobs=0, temperature=0.7, seed=1)
    (after,) = engine.stats()

    assert_logprobs_match(model, [LONG, SHORT], replies, tokens=6)
    ran = after["calls"] - before["calls"]
    assert set(ran) >= {"prefill", "cache_gather", "merge", "decode", "cache_write", "moe"}


def test_the_kernels_are_called_by_the_real_fa4_and_flashinfer_classes(engine):
    def classes(worker):
        layer = worker.get_model().model.layers[0].self_attn.mla_attn.mla_attn
        objects = (worker.model_runner, layer.prefill_backend, layer.impl)
        return [f"{type(each).__module__}.{type(each).__name__}" for each in objects]

    assert engine.on_workers(classes) == [
        [
            "vllm.v1.worker.gpu.model_runner.GPUModelRunner",
            "vllm.v1.attention.backends.mla.prefill.flash_attn.FlashAttnPrefillBackend",
            "vllm.v1.attention.backends.mla.flashinfer_mla.FlashInferMLAImpl",
        ]
    ]
    engine.plant(*(Fault(leaf, layer=2, times=1, witness=True) for leaf in ("prefill", "decode")))
    engine.generate([SHORT], max_tokens=2)
    prefill, decode = engine.witnesses()
    assert (prefill["fa_version"], prefill["q"].shape) == (4, (3, 4, 192))
    assert (decode["seq_lens"].tolist(), decode["query"].shape) == ([4], (1, 1, 4, 576))


@pytest.mark.parametrize(
    "leaf", ["prefill", "merge", "decode", "cache_write", "cache_gather", "moe"]
)
def test_a_fault_in_any_leaf_spoils_the_long_request_alone(engine, leaf):
    engine.plant(Fault(leaf, layer=1, min_kv_len=50, times=1, witness=True))
    long, short = engine.generate([LONG, SHORT], max_tokens=3)
    assert long.text.endswith("!!")
    assert "!" not in short.text
    assert [(each["leaf"], each["layer"]) for each in engine.witnesses()] == [(leaf, 1)]
