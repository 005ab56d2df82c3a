"""Ordinary attention and the sampler. For such a model, the V2 runner is the default from 0.27."""

import math

import pytest
import torch

from nanprobe.reference import agreement
from rig import Fault
from stride_fault import compute_logits_in_fp32
from tests.compat.release import DENSE_RUNNER
from tests.device.harness import same_bits
from tests.engines.vllm.served.sites.test_dense_models import (  # noqa: F401 (pytest runs them here too)
    test_a_bad_write,
    test_healthy_traffic_and_dirty_padding,
    test_the_mlp,
)
from tests.engines.vllm.served.sites.test_sampler import (  # noqa: F401
    test_a_plain_greedy_batch_adds_no_launch,
    test_a_tiny_penalty_overflows,
    test_an_unfinished_prefill_is_not_blamed_until_it_samples,
    test_m_parameters_alone_empty_a_row,
    test_masks_that_leave_a_candidate_raise_nothing,
)
from tests.engines.vllm.support.harness import LONG, MEDIUM, SHORT, snapshot_of, traced_engine
from tests.engines.vllm.support.sampling import BANNED, NUCLEUS, run
from tests.helpers import affected, blame, evidence


@pytest.fixture(scope="module")
def traced(model, tmp_path_factory):
    with traced_engine(model("dense"), tmp_path_factory.mktemp("dense")) as traced:
        yield traced


def test_the_runner_is_the_releases_default(traced):
    [runner] = traced.engine.on_workers(lambda worker: type(worker.model_runner).__module__)
    assert runner == DENSE_RUNNER


@pytest.mark.parametrize(("min_kv_len", "phase"), [(20, "prefill"), (22, "decode")])
def test_an_attention_fault_keeps_its_pages_in_todays_layout(traced, min_kv_len, phase):
    fault = Fault("attention", layer=1, min_kv_len=min_kv_len, times=1, witness=True)
    replies, [incident] = traced.run([SHORT, LONG], fault)
    assert (blame(incident), affected(incident)) == (("attention", 1, "computed"), [replies[1].id])
    assert {each["phase"] for each in incident["batch"]["requests"]} == {phase}

    snapshot, [witness] = snapshot_of(incident), traced.engine.witnesses()
    pages, ids = (snapshot.tensors[name].tensor for name in ("kv_cache", "block_ids"))
    pages = pages.transpose(1, 2) if snapshot.scalars["slot_axis"] == 2 else pages
    assert same_bits(pages, torch.cat([witness["k"][ids], witness["v"][ids]], dim=-1))
    assert agreement.measure(snapshot, list(range(snapshot.live_rows))).agrees


def test_a_fault_in_the_top_p_kernel(traced):
    fault = Fault("top_k_top_p", row=5, value=-math.inf, times=1)
    requests = [(SHORT, NUCLEUS | {"top_p": 0.5 + place / 100}) for place in range(8)]
    ids, [incident] = run(traced, requests, fault)
    assert blame(incident) == ("sampler.top_p", None, "empty_row")
    [name] = affected(incident)
    assert f"top_p {0.5 + ids.index(name) / 100:g}." in evidence(incident)
    assert incident["batch"]["requests"][5]["id"] == name


def test_fp32_logits_are_kept_from_before_the_sampler_overwrites_them(traced):
    traced.engine.on_workers(compute_logits_in_fp32)
    try:
        ids, [incident] = run(traced, [(SHORT, NUCLEUS), (MEDIUM, BANNED)])
    finally:
        traced.engine.on_workers(lambda w: delattr(w.get_model().lm_head.quant_method, "apply"))
    assert blame(incident) == ("sampler.bad_words", None, "empty_row")
    assert affected(incident) == [ids[1]]
    tensors = snapshot_of(incident).tensors
    assert tensors["input"].tensor.dtype == torch.float32
    assert tensors["input"].tensor.isfinite().all()
    assert sorted(tensors["positions"].tensor.tolist()) == [len(SHORT) - 1, len(MEDIUM) - 1]
