"""Sliding windows, sinks and a scaled FP8 cache, on the backends of an H200 and of a B200."""

import math

import pytest

from rig import Fault, checkpoint
from rig.granite import WINDOW, as_windowed
from tests.engines.vllm.support import healthy, sampling
from tests.engines.vllm.support.harness import (
    CHUNKED,
    LONG,
    SHORT,
    snapshot_of,
    traced_engine,
)
from tests.engines.vllm.support.replayed import assert_same_call
from tests.helpers import affected, blame, evidence
from tests.operations.cases import compared
from tests.replay import offline

WINDOWED, FULL = 1, 2  # layers
FP8_NAN = 0xFF


@pytest.fixture(scope="module", params=["FLASH_ATTN", "FLASHINFER"])
def traced(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = as_windowed(checkpoint("dense", folder / "model"))
    # FlashInfer reads each of these blocks as three pages.
    options = {"gpu": "H200"} if request.param == "FLASH_ATTN" else {"block_size": 48}
    with traced_engine(model, folder, mode="breakable", kv_cache_dtype="fp8", **options) as traced:
        traced.backend = request.param
        yield traced


@pytest.fixture(autouse=True)
def _empty_cache(traced):
    traced.fill_cache(0)


def test_healthy_traffic_dirty_padding_and_a_dummy_step(traced):
    requests = [(each, {"max_tokens": 4}) for each in (SHORT, LONG, CHUNKED)]
    sampling.run(traced, requests, Fault("attention", rows="padding"))  # which forbids a sync
    traced.engine.dummy_step()
    assert traced.incidents() == []
    assert " 0 unwatched" in traced.engine.log


def test_the_sites_of_a_decode_graph_share_one_scan(traced):
    assert traced.launches_in_a_graph() == ["scan_held"]


def test_healthy_calls_agree_with_their_references(traced):
    sites = {f"layers.{layer}.self_attn.attn": "FP8" for layer in (WINDOWED, FULL)}
    snapshots = healthy.check(traced, sites, max_tokens=2)
    assert {each.scalars["sliding_window"] for each in snapshots} == {WINDOW, None}
    for each in snapshots:
        assert "sinks" in each.tensors
        assert 1 != each.scalars["k_scale"] != each.scalars["v_scale"] != 1


@pytest.mark.parametrize(
    ("layer", "min_kv_len", "graph"),
    [(WINDOWED, 100, "piecewise"), (WINDOWED, 102, "full"), (FULL, 102, "full")],
    ids=["prefill-beside-a-decode", "padded-decodes", "no-window"],
)
def test_a_kernel_fault(traced, tmp_path, layer, min_kv_len, graph):
    fault = Fault("attention", layer=layer, min_kv_len=min_kv_len, times=1, witness=True)
    replies, [incident] = traced.run([SHORT, CHUNKED], fault, max_tokens=5)
    assert blame(incident) == ("attention", layer, "computed")
    assert (incident["origin"]["backend"], incident["batch"]["graph_mode"]) == (
        traced.backend,
        graph,
    )
    assert affected(incident) == [replies[1].id]
    assert compared(snapshot_of(incident)).agreement.error < 0.005

    served = assert_same_call(traced, incident, fault)
    if traced.backend == "FLASH_ATTN":
        assert (served["fa_version"], served["num_splits"]) == (3, 32)
    other = "FLASHINFER" if traced.backend == "FLASH_ATTN" else "FLASH_ATTN"
    assert offline.kernel_agrees(incident["path"], "--backend", other)
    assert offline.script_status(incident["path"], tmp_path, fault) == 1


def test_a_call_is_cut_down_to_its_threshold(traced, tmp_path):
    fault = Fault("attention", layer=WINDOWED, min_kv_len=77)
    _, [incident] = traced.run([SHORT, CHUNKED], fault, max_tokens=2)
    output = tmp_path / "small.safetensors"
    small = offline.command_json("minimize", incident["path"], "-o", output, faults=[fault])
    assert (small["requests"], small["kv_len"], small["query_len"]) == (1, 77, 1)
    assert offline.kernel_agrees(output)


def test_a_bad_write(traced):
    _, [incident] = traced.run([LONG], Fault("cache_write", layer=WINDOWED, times=1))
    assert blame(incident) == ("kv_write", WINDOWED, "computed")
    scalars = snapshot_of(incident).scalars
    assert scalars["page_size"] * scalars["pages_per_block"] > len(LONG)
    assert f"offset {len(LONG) - 1}." in evidence(incident)  # in the block, and not in the page


def test_a_stale_tail(traced):
    traced.fill_cache(FP8_NAN, first_block=1)
    _, [incident] = traced.run([SHORT], Fault("attention", layer=WINDOWED, defect="reads_tail"))
    assert blame(incident) == ("attention", WINDOWED, "cache_tail")


def test_a_bad_sink_is_named_and_an_absent_one_is_not(traced):
    def set_sink(worker, value):
        sinks = worker.get_model().model.layers[FULL].self_attn.attn.impl.sinks.data
        old, sinks[0] = float(sinks[0]), value
        return old

    [healthy_sink] = traced.engine.on_workers(set_sink, math.nan)
    try:
        _, [incident] = traced.run([SHORT], max_tokens=1)
        assert blame(incident) == ("attention", FULL, "bad_weight")
        assert "sinks has 1 NaN" in evidence(incident)
        traced.engine.on_workers(set_sink, -math.inf)
        _, [incident] = traced.run([SHORT], Fault("attention", layer=FULL), max_tokens=1)
        assert blame(incident) == ("attention", FULL, "computed")
    finally:
        traced.engine.on_workers(set_sink, healthy_sink)
