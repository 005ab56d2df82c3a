"""The sampler's sites."""

import json
import math
import re
from pathlib import Path

import pytest

from nanprobe.operations.sampler.diagnosis import examine
from nanprobe.operations.sampler.replay import shuffle_vocabulary
from rig import Fault
from tests.engines.vllm.support.harness import CHUNKED, MEDIUM, SHORT, snapshot_of, traced_engine
from tests.engines.vllm.support.sampling import BANNED, NUCLEUS, ONLY, TOKEN, WORD, run
from tests.helpers import affected, blame, cli_json, evidence
from tests.replay import offline


@pytest.fixture(scope="module")
def traced(model, tmp_path_factory):
    with traced_engine(model("dense"), tmp_path_factory.mktemp("sampler"), "light") as traced:
        yield traced


def sampler_launches(traced):
    """In the last step."""

    def launched(worker):
        from nanprobe.device import layout
        from nanprobe.device.ledger import site_words

        tracer = worker.nanprobe_tracer
        words = site_words(tracer.buffers.ledger.numpy(), len(tracer.sites))
        return [site.name for site in tracer.sites if words[site.index, layout.SITE_ORDER]]

    return [name for name in traced.engine.on_workers(launched)[0] if name.startswith("sampler")]


@pytest.mark.parametrize(
    ("stage", "given"),
    [
        ("bad_words", BANNED),
        ("bad_words", BANNED | NUCLEUS),
        ("logit_bias", {**ONLY, "logit_bias": {TOKEN: -math.inf}}),
        ("min_tokens", {**ONLY, "min_tokens": 1, "stop_token_ids": [TOKEN]}),
        ("penalties", {**ONLY, "logit_bias": {TOKEN: -100}, "repetition_penalty": 1e38}),
        ("temperature", {**ONLY, "logit_bias": {TOKEN: -3e38}, "temperature": 0.5}),
    ],
)
def test_m_parameters_alone_empty_a_row(traced, stage, given):
    ids, [incident] = run(traced, [(SHORT, {}), ([5, 6, 7, TOKEN], given), (MEDIUM, NUCLEUS)])
    assert blame(incident) == (f"sampler.{stage}", None, "empty_row")
    assert affected(incident) == [ids[1]]
    assert incident["last_clean_site"] == "logits"
    assert "shape [3, 512] and strides [512, 1]" in evidence(incident)
    assert f"0 after {stage}." in evidence(incident)
    replay = cli_json("replay", incident["path"])
    assert replay["reference_details"]["first_bad_stage"] == stage


def test_m_two_masks_share_no_token(traced):
    _, [incident] = run(traced, [(SHORT, {**ONLY, "choice": ["b", "c"]})])
    assert blame(incident) == ("sampler.allowed_token_ids", None, "empty_row")
    assert "2 at first, 0 after allowed_token_ids" in evidence(incident)


def test_m_the_record_counts_tokens_and_names_none(traced):
    given = {"allowed_token_ids": [377], "logit_bias": {377: math.nan}, "logprobs": 1}
    _, [incident] = run(traced, [([377, 378], given)])
    assert blame(incident) == ("sampler.logit_bias", None, "empty_row")
    record = json.loads((Path(incident["path"]) / "incident.json").read_text())
    assert "1 allowed token, 1 biased token" in evidence(incident)
    assert "has no finite logit" in evidence(incident)
    assert not re.search(r"\b37[78]\b", " ".join(record["evidence"]))


def test_a_tiny_penalty_overflows(traced):
    given = {"logit_bias": {5: 100}, "repetition_penalty": 1e-37}
    _, [incident] = run(traced, [(SHORT, given)])
    assert blame(incident) == ("sampler.penalties", None, "overflow")


def pad_rows(worker, wanted):
    """vLLM's own copy of the logits is packed. A custom processor may return any layout."""
    import torch

    class Padding:
        def add_request(self, req_idx, sampling_params):
            return False

        def apply_staged_writes(self):
            pass

        def apply(self, logits, ctx):
            return torch.nn.functional.pad(logits, (0, 8), value=100)[:, :-8]

    processors = worker.model_runner.sampler.logits_processors
    processors.append(Padding()) if wanted else processors.pop()


def test_j_top_p_takes_strided_rows_for_packed(traced, tmp_path):
    requests = [(prompt, NUCLEUS) for prompt in (SHORT, [1, 2, 3, 4], MEDIUM)]
    defect = Fault("top_k_top_p", defect="packed_rows")
    assert run(traced, requests, defect)[1] == []
    traced.engine.on_workers(pad_rows, True)
    try:
        assert run(traced, requests)[1] == []
        ids, [incident] = run(traced, requests, defect)
    finally:
        traced.engine.on_workers(pad_rows, False)
    assert blame(incident) == ("sampler.top_p", None, "empty_row")
    assert affected(incident) == [ids[1]]
    assert incident["last_clean_site"] == "sampler.processors"
    assert "shape [3, 512] and strides [520, 1]" in evidence(incident)
    assert "temperature 0.8, top_k 0, top_p 0.5" in evidence(incident)
    assert snapshot_of(incident).tensors["output"].tensor.stride() == (520, 1)

    replayed = offline.replay(incident["path"], defect, options=["--backend", "PYTORCH"])
    assert (replayed["reference"], replayed["native"]) == ("finite", "reproduced")
    assert offline.cures(replayed) == ["contiguous"]
    assert replayed["backend"]["verdict"] == "not_reproduced"
    assert offline.replay(incident["path"])["native"] == "not_reproduced"
    assert [
        offline.script_status(incident["path"], tmp_path, *each) for each in ([defect], [])
    ] == [1, 0]
    offline.assert_one_file_test(incident["path"], tmp_path, Fault("top_k_top_p", rows="all"))


@pytest.mark.parametrize("given", [{}, NUCLEUS])
def test_a_logprobs_kernel_fault(traced, given):
    requests = [(SHORT, given | {"logprobs": 1}), (MEDIUM, {})]
    ids, [incident] = run(traced, requests, Fault("logprobs", row=0))
    assert blame(incident) == ("sampler.logprobs", None, "computed")
    assert affected(incident) == [ids[0]]


def test_m_a_nan_row_keeps_its_upstream_origin(traced):
    given = {**NUCLEUS, "logprobs": 1, "max_tokens": 3}
    fault = Fault("attention", layer=1, min_kv_len=6, times=1)
    ids, [incident] = run(traced, [([5], given), (MEDIUM, given)], fault)
    assert incident["origin"]["site"] == "final_hidden_states"
    assert affected(incident) == [ids[1]]


def test_masks_that_leave_a_candidate_raise_nothing(traced):
    masks = [
        {**NUCLEUS, "top_k": 1, "logprobs": 3},
        {"temperature": 0.7, "top_p": 1e-6, "min_p": 1.0},
        {"allowed_token_ids": [TOKEN, 70], "bad_words": [WORD], "logprobs": 3},
        {"allowed_token_ids": [TOKEN, 70], "min_tokens": 1, "stop_token_ids": [TOKEN]},
    ]
    assert run(traced, [(SHORT, given) for given in masks])[1] == []
    assert sampler_launches(traced) == ["sampler.processors", "sampler.top_k_top_p"]


def test_a_grammar_with_one_choice_is_scanned_and_raises_nothing(traced):
    assert run(traced, [(SHORT, {"choice": ["b"], "logprobs": 3})])[1] == []
    assert sampler_launches(traced) == ["sampler.processors"]


def test_a_plain_greedy_batch_adds_no_launch(traced):
    assert run(traced, [(SHORT, {})])[1] == []
    assert sampler_launches(traced) == []


@pytest.mark.parametrize("before", [SHORT, CHUNKED[:50]], ids=["last", "first"])
def test_an_unfinished_prefill_is_not_blamed_until_it_samples(traced, before):
    _, [incident] = run(traced, [(before, {}), (CHUNKED, BANNED)])
    [request] = [each for each in incident["batch"]["requests"] if each["affected"]]
    assert (request["kv_len"], incident["repeats"]["count"]) == (len(CHUNKED), 0)


FUSED = {"temperature": 0.8, "top_p": 0.5}  # with no seed


def misdraw(worker, row, token):
    """The fused sampler's kernel gives this token for this row, once."""
    from flashinfer import sampling

    sound = sampling.top_p_sampling_from_probs

    def draw(*arguments, **keywords):
        sampling.top_p_sampling_from_probs = sound
        drawn = sound(*arguments, **keywords)
        drawn[row] = token
        return drawn

    sampling.top_p_sampling_from_probs = draw


def test_a_sound_fused_draw_raises_nothing(traced):
    requests = [(SHORT, FUSED | {"logprobs": 1}), (MEDIUM, FUSED | ONLY)]
    assert run(traced, requests)[1] == []
    assert sampler_launches(traced) == ["sampler.processors", "sampler.draw"]


def test_an_empty_row_is_not_blamed_on_the_fused_sampler(traced):
    _, [incident] = run(traced, [(SHORT, BANNED | FUSED)])
    assert blame(incident) == ("sampler.bad_words", None, "empty_row")


@pytest.mark.parametrize(
    ("token", "said"), [(0, "has no finite logit"), (512, "is outside the vocabulary")]
)
def test_the_fused_sampler_draws_what_is_no_candidate(traced, token, said):
    given = FUSED | {"detokenize": False}
    traced.engine.on_workers(misdraw, 1, token)
    ids, [incident] = run(traced, [(SHORT, given), (MEDIUM, given | ONLY)])
    assert blame(incident) == ("sampler.draw", None, "computed")
    assert affected(incident) == [ids[1]]
    assert incident["last_clean_site"] == "sampler.processors"
    assert said in evidence(incident)
    assert "top_p 0.5, 1 allowed token" in evidence(incident)


def test_a_bad_draw_still_shows_once_its_token_ids_are_hidden(traced):
    traced.engine.on_workers(misdraw, 0, 0)
    _, [incident] = run(traced, [(SHORT, FUSED | ONLY)])
    assert "drew a token that was masked" in incident["summary"]
    shared = shuffle_vocabulary(snapshot_of(incident))
    assert shared.tensors["unfiltered"].tensor[0].argmax() != TOKEN
    assert (examine(shared).stage, examine(shared).evidence) == ("draw", incident["evidence"][:4])


def test_a_lost_wrapper_is_reported(traced):
    """It stays lost, so this runs last."""
    assert "not watching" not in traced.engine.log
    traced.engine.on_workers(lambda worker: delattr(worker.model_runner, "sample"))
    assert run(traced, [(SHORT, BANNED)])[1] == []
    assert traced.engine.log.count("not watching sampler") == 1
