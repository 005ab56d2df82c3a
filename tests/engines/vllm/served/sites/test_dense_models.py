"""Ordinary attention: a published model on the Transformers backend, and vLLM's own Qwen3."""

import math

import pytest
from huggingface_hub import snapshot_download

from rig import Fault, as_qwen3, checkpoint
from tests.device.harness import same_bits
from tests.engines.vllm.support import healthy
from tests.engines.vllm.support.harness import LONG, SHORT, snapshot_of, traced_engine
from tests.engines.vllm.support.replayed import assert_same_call
from tests.helpers import affected, blame, evidence
from tests.operations.cases import compared
from tests.replay import offline


# The first two are the defaults of an H200 and of a B200.
@pytest.fixture(scope="module", params=["FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"])
def traced(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "FLASH_ATTN":
        files = ["*.json", "model.safetensors"]
        model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
        options = {"gpu": "H200"}
    else:
        model = as_qwen3(checkpoint("dense", folder / "model"))
        fault = Fault("cache_write", layer=2, rows="padding", during="warm_up")
        options = {"mode": "breakable", "faults": [fault]}
    if request.param == "TRITON_ATTN":
        options["attention_config"] = {"backend": "TRITON_ATTN"}
    with traced_engine(model, folder, **options) as traced:
        traced.backend, traced.at_start = request.param, traced.incidents()
        yield traced


@pytest.fixture(autouse=True)
def _empty_cache(traced):
    traced.fill_cache(0)


def test_the_null_block_is_checked_after_warm_up(traced):
    found = [(blame(each)[:2], each["batch"]["purpose"]) for each in traced.at_start]
    assert found == ([] if traced.backend == "FLASH_ATTN" else [(("kv_write", 2), "warm_up")])


def test_healthy_traffic_and_dirty_padding(traced):
    assert traced.run([SHORT, LONG], Fault("attention", rows="padding"))[1] == []
    assert " 0 unwatched" in traced.engine.log
    assert "not watching" not in traced.engine.log


def test_healthy_calls_agree_with_their_references(traced):
    sites = dict.fromkeys(("layers.2.mlp", "attention", "logits"), "bf16")
    healthy.check(traced, sites, max_tokens=2)


@pytest.mark.parametrize(("min_kv_len", "phase"), [(20, "prefill"), (22, "decode")])
def test_an_attention_fault(traced, min_kv_len, phase):
    fault = Fault("attention", layer=1, min_kv_len=min_kv_len, times=1, witness=True)
    replies, [incident] = traced.run([SHORT, LONG], fault)
    assert (blame(incident), incident["origin"]["backend"]) == (
        ("attention", 1, "computed"),
        traced.backend,
    )
    assert affected(incident) == [replies[1].id]
    assert {each["phase"] for each in incident["batch"]["requests"]} == {phase}

    snapshot, [witness] = snapshot_of(incident), traced.engine.witnesses()
    pages, ids = (snapshot.tensors[name].tensor for name in ("kv_cache", "block_ids"))
    pages = pages.transpose(1, 2) if snapshot.scalars["slot_axis"] == 2 else pages
    keys, values = pages.split(snapshot.scalars["head_size"], -1)
    assert same_bits(keys, witness["k"][ids])
    assert same_bits(values, witness["v"][ids])
    query = witness["query" if traced.backend == "FLASHINFER" else "q"]
    assert same_bits(snapshot.tensors["q"].tensor[: len(query)], query)
    assert compared(snapshot).agreement.error < 0.005
    served = assert_same_call(traced, incident, fault)
    assert ("scheduler_metadata" in served) == (traced.backend == "FLASH_ATTN")
    assert offline.kernel_agrees(incident["path"])


def test_a_bad_write(traced):
    _, [incident] = traced.run([LONG], Fault("cache_write", layer=1, times=1))
    assert blame(incident) == ("kv_write", 1, "computed")


def test_a_stale_tail(traced):
    traced.fill_cache(math.nan, first_block=1)
    _, [incident] = traced.run([SHORT], Fault("attention", layer=2, defect="reads_tail"))
    assert blame(incident) == ("attention", 2, "cache_tail")
    assert f"offsets 3-{snapshot_of(incident).scalars['page_size'] - 1}" in evidence(incident)


def test_the_mlp(traced):
    with traced.bad_weight("model.layers.1.mlp.down_proj.weight"):
        _, [incident] = traced.run([SHORT])
    assert blame(incident) == ("module", 1, "bad_weight")
