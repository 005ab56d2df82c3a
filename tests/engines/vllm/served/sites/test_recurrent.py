"""GDN, KDA and Mamba2 layers, on the kernels and under the graphs that a default server picks."""

import inspect
import json
import math
from pathlib import Path

import pytest

from bench.sync_guard import SyncGuard
from rig import Fault
from rig.draft import MTP
from tests.engines.vllm.support.audited import AUDIT, serve
from tests.engines.vllm.support.harness import CHUNKED, MEDIUM, SHORT, snapshot_of
from tests.engines.vllm.support.hybrids import hybrid_engine, spoil_state
from tests.engines.vllm.support.replayed import assert_same_call
from tests.helpers import affected, blame, cli_json, evidence, launches_in
from tests.replay import offline

KERNELS = {
    "GDN": ("GDN flashinfer prefill", "GDN triton decode"),
    "KDA": ("KDA flashkda prefill", "KDA native decode"),
    "Mamba2": ("Mamba2 triton prefill", "Mamba2 triton decode"),
}
OPTIONS = {
    "GDN": {"mode": "breakable", "fake_requests": True},
    "KDA": {"mode": "breakable"},
    "Mamba2": {"mode": "full", "mamba_ssm_cache_dtype": "float16"},
}
only_gdn = pytest.mark.parametrize("rule", ["GDN"], indirect=True)
only_float16 = pytest.mark.parametrize("rule", ["Mamba2"], indirect=True)


@pytest.fixture(scope="module", params=KERNELS)
def rule(request):
    return request.param


@pytest.fixture(scope="module")
def traced(rule, tmp_path_factory):
    folder = tmp_path_factory.mktemp(rule)
    options = {"enable_prefix_caching": True, "async_scheduling": False}
    with hybrid_engine(rule, folder, env=AUDIT, **options, **OPTIONS[rule]) as traced:
        traced.engine.on_workers(set_audit, False)
        yield traced


def set_audit(worker, is_on):
    """An audit has a state copied, so a test of a lost state would depend on its turn."""
    healthy = worker.nanprobe_tracer.background.healthy
    vars(healthy.auditor.schedule).update(_due=0 if is_on else math.inf, _wanted=frozenset())
    healthy.tickets.refresh()


def serve_audited(traced, prompts, tokens):
    traced.engine.on_workers(set_audit, True)
    figures = traced.engine.on_llm(serve, prompts, tokens)
    traced.engine.on_workers(set_audit, False)
    return figures


def assert_replays(incident, fault):
    """The faulty kernel fails again. A sound one agrees with the reference, as Triton's does."""
    rule, _, phase = incident["origin"]["backend"].upper().split()
    result = offline.replay(incident["path"], fault)
    assert (result["reference"], result["native"]) == ("finite", "reproduced"), result
    assert result["reference_details"]["relative_error"] < 0.02
    assert offline.kernel_agrees(incident["path"], "--backend", f"{rule}_TRITON_{phase}")


def test_healthy_traffic_raises_nothing(traced):
    traced.clear()
    traced.engine.plant(Fault("recurrent", rows="padding"))
    figures = serve_audited(traced, [SHORT, CHUNKED], 3)
    traced.engine.dummy_step()
    assert (figures.audits > 0, traced.incidents()) == (True, [])
    assert "not watching model" not in traced.engine.log


def test_a_decodes_lost_state_is_kept_from_then_on(traced, rule):
    fault = Fault("recurrent", layer=2, min_kv_len=7)
    replies, [first] = traced.run([SHORT, MEDIUM], fault, max_tokens=2)
    assert blame(first) == ("recurrent", 2, "computed")
    assert first["origin"]["backend"] == KERNELS[rule][1]
    assert first["batch"]["graph_mode"] == "full"
    assert affected(first) == [replies[1].id]
    assert "state was finite before the call" in evidence(first)
    assert first["snapshot"]["state"] == "partial"
    assert "the call overwrote it" in str(first["snapshot"])
    assert "overwrote the state" in cli_json("replay", first["path"])["conclusion"]

    traced.engine.generate([SHORT, MEDIUM], max_tokens=2)
    _, second = traced.incidents()
    assert (blame(second), second["snapshot"]["state"]) == (blame(first), "complete")
    assert_replays(second, Fault("recurrent"))


def test_a_prefill_that_goes_on_from_a_state(traced, rule, tmp_path):
    fault = Fault("recurrent", layer=2, min_kv_len=len(CHUNKED))
    for _ in range(2):  # unless an earlier hit has had this layer's state kept
        _, [incident] = traced.run([CHUNKED], fault, max_tokens=1)
        if incident["snapshot"]["state"] == "complete":
            break
    assert blame(incident) == ("recurrent", 2, "computed")
    assert incident["origin"]["backend"] == KERNELS[rule][0]
    assert snapshot_of(incident).operand("state").tensor.any()
    assert_replays(incident, Fault("recurrent"))
    statuses = [offline.script_status(incident["path"], tmp_path, *x) for x in ([], [fault])]
    assert statuses == [0, 1]
    if rule == "GDN":  # whose kernel runs without vLLM. The interpreter makes the others slow
        offline.assert_one_file_test(incident["path"], tmp_path, fault, rounding=0.01)


@pytest.mark.parametrize("part", ["state", "convolution"])
def test_a_state_that_was_already_bad(traced, part):
    traced.clear()
    traced.engine.plant()
    request = traced.engine.on_llm(spoil_state, [SHORT, MEDIUM], 2, part)
    [incident] = traced.incidents()
    assert (blame(incident), affected(incident)) == (("recurrent", 2, "cache"), [request])
    damage = {"state": "the state of head 1", "convolution": "the convolution's state"}
    assert f"{damage[part]} held NaN" in evidence(incident)


@only_gdn
def test_a_prefill_that_spoils_only_its_state_is_blamed_and_not_its_readers(traced):
    [size] = traced.engine.on_workers(lambda worker: worker.cache_config.block_size)
    prefix = [3 + place * 7 % 499 for place in range(size)]
    fault = Fault("recurrent", layer=2, min_kv_len=size, target="state", times=1)
    _, [writer] = traced.run([prefix], fault, max_tokens=1)
    assert blame(writer) == ("recurrent", 2, "computed")
    assert snapshot_of(writer).operand("output").tensor.isfinite().all()

    traced.engine.plant()
    traced.engine.generate([prefix + SHORT], max_tokens=1)
    _, reader = traced.incidents()
    assert blame(reader) == ("recurrent", 2, "cache")
    assert f"after {size} tokens" in evidence(reader)
    links = json.loads(Path(reader["path"], "incident.json").read_text())["links"]
    assert links == [{"relation": "written_by", "incident": writer["id"]}]


@only_gdn
def test_a_state_that_was_passed_over_clears_nobody_and_is_scanned_from_then_on(traced):
    def scan_one_decode(worker):  # as with the states of a full-size model
        site = next(each for each in worker.nanprobe_tracer.sites if each.kind == "recurrent")
        states = inspect.getclosurevars(site.refine).nonlocals["states"]
        states._scanned_decodes, states._kept_layer = 1, None

    traced.engine.plant()
    traced.engine.on_workers(scan_one_decode)
    for cause in ("unknown", "cache"):
        traced.clear()
        traced.engine.on_llm(spoil_state, [SHORT, MEDIUM], 2, "state")
        assert [blame(each) for each in traced.incidents()] == [("recurrent", 2, cause)]


@only_float16
def test_a_float16_state_that_overflows(traced):
    with traced.edited_weight("model.layers.2.mixer.in_proj.weight", lambda x: x.mul_(300)):
        _, [incident] = traced.run([SHORT], max_tokens=1)
    assert blame(incident) == ("recurrent", 2, "overflow")
    assert "The output is finite. The state is stored as float16" in evidence(incident)

    fault = Fault("recurrent", layer=2, min_kv_len=4, target="state", value=math.inf, times=1)
    _, [incident] = traced.run([SHORT], fault, max_tokens=3)
    assert blame(incident) == ("recurrent", 2, "overflow")
    assert "inferred that the step before overflowed" in evidence(incident)


@only_gdn
def test_the_convolution_is_part_of_the_site(traced):
    _, [incident] = traced.run([SHORT], Fault("convolution", layer=0), max_tokens=1)
    assert blame(incident) == ("recurrent", 0, "computed")


@only_gdn
@pytest.mark.parametrize("weight", ["conv1d.weight", "in_proj_qkvz.weight"])
def test_a_bad_weight_is_named(traced, weight):
    with traced.bad_weight(f"model.layers.2.linear_attn.{weight}"):
        _, [incident] = traced.run([SHORT], max_tokens=1)
    assert blame(incident) == ("recurrent", 2, "bad_weight")
    assert weight in evidence(incident)


@only_gdn
def test_attention_replays_on_the_pages_that_its_blocks_are_split_into(traced):
    def clean_null_block(worker):  # earlier faults' states lie there, and would be suspected
        worker.get_model().model.layers[1].self_attn.attn.kv_cache.data[0].zero_()

    traced.engine.on_workers(clean_null_block)
    fault = Fault("attention", layer=1, min_kv_len=len(CHUNKED) + 1, times=1, witness=True)
    _, [incident] = traced.run([CHUNKED], fault, max_tokens=2)
    assert blame(incident) == ("attention", 1, "computed")
    assert incident["batch"]["graph_mode"] == "full"
    assert snapshot_of(incident).scalars["pages_per_block"] == 3
    assert_same_call(traced, incident, fault)
    assert offline.kernel_agrees(incident["path"])


def test_the_audit_names_finite_garbage(traced):
    traced.clear()
    traced.engine.plant(Fault("recurrent", layer=2, value=3.0, rows="all"))
    for _ in range(10):
        serve_audited(traced, [SHORT], 4)
        if incidents := traced.incidents():
            break
    assert [blame(each) for each in incidents] == [("recurrent", 2, "mismatch")]


@only_gdn
def test_a_step_never_waits_and_stays_within_the_launch_bound(traced):
    def count(llm, steps):
        from unittest import mock

        import torch
        from vllm import SamplingParams

        from nanprobe.device import cpu

        sampling = SamplingParams(max_tokens=steps, top_p=0.9, top_k=20, logprobs=1, seed=0)
        scans = mock.patch.object(cpu, "scan_states_before")  # on a CPU, it reads every value
        with scans as scan, torch.profiler.profile() as profile, SyncGuard() as guard:
            llm.generate([{"prompt_token_ids": SHORT}], sampling, use_tqdm=False)
        return launches_in(profile) + scan.call_count, [
            x for x in guard.syncs if "device/cpu" not in x
        ]

    traced.clear()
    traced.engine.plant()
    (more, syncs), (fewer, _) = (traced.engine.on_llm(count, steps) for steps in (3, 2))
    assert 2 * 3 < more - fewer <= 2 * 3 + 6
    assert syncs == []


def test_speculation_on_hopper(tmp_path):
    """Each draft token leaves a state of its own, and the kernel has the gated norm in it."""
    options = {"gpu": "H200", "mode": "breakable", "speculative_config": MTP}
    with hybrid_engine("GDN", tmp_path, env=AUDIT, **options) as traced:
        figures = serve_audited(traced, [SHORT, MEDIUM], 12)
        assert (figures.audits > 8, traced.incidents()) == (True, [])

        fault = Fault("recurrent", layer=2, min_kv_len=12)
        traced.run([SHORT, MEDIUM], fault, max_tokens=6)
        replies = traced.engine.generate([SHORT, MEDIUM], max_tokens=6)
        first, second = traced.incidents()[:2]
    assert blame(first) == blame(second) == ("recurrent", 2, "computed")
    assert second["origin"]["backend"].endswith("speculative decode")
    assert affected(second) == [replies[1].id]
    result = offline.replay(second["path"])
    assert (result["reference"], result["native"]) == ("finite", "unavailable")
    assert result["reference_details"]["relative_error"] < 0.02
