"""Native replay of what real vLLM wrote: the call is vLLM's own, and thresholds are found."""

import json
import math

import pytest

from rig import Fault
from tests.engines.vllm.support.harness import CHUNKED, LONG, SHORT, snapshot_of
from tests.engines.vllm.support.replayed import assert_same_call
from tests.helpers import cli_json
from tests.replay import offline


@pytest.fixture
def traced(eager_fp16):
    eager_fp16.fill_cache(0)
    return eager_fp16


@pytest.mark.parametrize(
    ("leaf", "options", "prompts"),
    [
        ("prefill", {"part": "new_tokens"}, [SHORT, LONG]),
        ("prefill", {"part": "context"}, [CHUNKED]),
        ("merge", {}, [CHUNKED]),
        ("decode", {}, [SHORT, LONG]),
    ],
)
def test_the_kernel_gets_the_arguments_that_vllm_gave_it(traced, leaf, options, prompts):
    fault = Fault(leaf, layer=1, times=1, witness=True, **options)
    _, [incident] = traced.run(prompts, fault)
    assert_same_call(traced, incident, fault)


def test_a_fault_is_reproduced_without_a_healthy_requests_older_pages(traced):
    fault = Fault("decode", layer=1, min_kv_len=102, times=1)
    _, [incident] = traced.run([CHUNKED[::-1][:70], CHUNKED], fault, max_tokens=6)
    assert sorted(each["affected"] for each in incident["batch"]["requests"]) == [False, True]
    kept = snapshot_of(incident)
    pages = -(-kept.tensors["seq_lens"].tensor // kept.scalars["page_size"])
    assert pages.min() > 1
    assert len(kept.tensors["block_ids"].tensor) == pages.max() + 2  # with the null block
    replayed = offline.command_json("replay", incident["path"], faults=[fault])
    assert (replayed["reference"], replayed["native"]) == ("finite", "reproduced")
    assert "KV pages that were not kept" in " ".join(replayed["native_details"]["notes"])


def test_a_decode_is_replayed_on_the_kernel_that_the_servers_tuner_chose(traced):
    def tune(worker, is_tuned):
        """As if the second kernel had been the faster at start-up."""
        from flashinfer.autotuner import AutoTuner

        if is_tuned:
            AutoTuner.get().search_cache = lambda *_, **__: (True, 1, 7, None)
        else:
            del AutoTuner.get().search_cache

    fault = Fault("decode", layer=1, times=1, witness=True)
    traced.engine.on_workers(tune, True)
    try:
        _, [incident] = traced.run([SHORT], fault)
    finally:
        traced.engine.on_workers(tune, False)
    choice = ["_BatchMLAPagedAttentionCuteDslMonolithicBackend", 7]
    assert snapshot_of(incident).scalars["tactics"] == {"trtllm_batch_decode_mla": choice}
    assert assert_same_call(traced, incident, fault)["backend"] == "cute-dsl"


@pytest.mark.parametrize(
    ("fault", "threshold"),
    [
        (Fault("decode", layer=2, min_kv_len=77), 77),
        (
            Fault("prefill", layer=1, part="context", target="lse", value=math.inf, min_kv_len=37),
            37,
        ),
    ],
    ids=["decode", "context-chunk"],
)
def test_a_threshold_is_found_and_a_script_reproduces_it(traced, tmp_path, fault, threshold):
    _, [incident] = traced.run([CHUNKED, SHORT], fault)
    output = tmp_path / "small.safetensors"
    small = offline.command_json("minimize", incident["path"], "-o", output, faults=[fault])
    assert (small["requests"], small["kv_len"], small["query_len"]) == (1, threshold, 1)
    assert small["boundaries"] == {"kv_len": {"length": threshold - 1, "verdict": "passes"}}
    assert f"at KV length {threshold}." in cli_json("show", output)["summary"]
    assert offline.kernel_agrees(output)
    for path in (incident["path"], output):
        assert offline.script_status(path, tmp_path, fault) == 1
        assert offline.script_status(path, tmp_path) == 0


@pytest.mark.parametrize("leaf", ["prefill", "decode"])
def test_from_a_bad_reply_to_a_test_that_the_kernels_maintainer_can_run(traced, tmp_path, leaf):
    fault = Fault(leaf, layer=1, min_kv_len=17 if leaf == "prefill" else 22)
    (_, reply), _ = traced.run([SHORT, LONG], fault, max_tokens=12)
    body = {"id": reply.id, "choices": [{"text": reply.text, "finish_reason": "length"}]}
    (tmp_path / "reply.json").write_text(json.dumps(body))
    verdict = cli_json("check", tmp_path / "reply.json", "--incidents", traced.folder)
    assert verdict["numerical"] == "yes"

    [incident], case = verdict["incidents"], tmp_path / "random.safetensors"
    small = offline.command_json(
        "minimize", incident["path"], "--random", "-o", case, faults=[fault]
    )
    assert small["kv_len"] == fault.min_kv_len
    cli_json("report", case, "-o", tmp_path / "issue.md")
    (elsewhere := tmp_path / "maintainer").mkdir()
    test = offline.test_in((tmp_path / "issue.md").read_text(), elsewhere)
    offline.assert_made_from_seeds(test)

    def run(*faults):
        done = offline.run_alone("pytest", test, faults=faults, upstream=True)
        return done.returncode, done.stdout

    zeros = Fault(leaf, rows="all", value=0)
    for faults, status, words in (
        ([fault], 1, "AssertionError: output has bad rows"),
        ([zeros], 1, "AssertionError: output is finite, but is not the reference's"),
        ([], 0, "1 passed"),
    ):
        code, printed = run(*faults)
        assert (code, words in printed) == (status, True), printed
