"""Finding the sampler's stage from a snapshot, with no engine."""

import math
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch

from nanprobe.diagnosis import Sighting, diagnose
from nanprobe.engines.vllm.sites.sampler import SamplingHistory
from nanprobe.incident.snapshot import Saved, Snapshot, Source
from nanprobe.operations.sampler.diagnosis import examine
from nanprobe.operations.sampler.reference import History, Parameters, keep_top, process
from nanprobe.replay.compare import compare

INF = math.inf
LOGITS = [2.0, -8.0, 1.0, 0.0]
EMPTY = [-INF] * 4
ONLY = {"allowed_token_ids": [1]}


def snapshot(output=EMPTY, logits=LOGITS, extra=(), scalars=(), **given):
    """Row 1 is bad. Row 0 belongs to a request with default parameters."""
    source = Source([2, 4], [6, 1])
    tensors = {
        "output": Saved(torch.tensor([LOGITS, output]), "output", source=source, masked=True),
        "input": Saved(torch.tensor([LOGITS, logits]).bfloat16(), "input"),
    }
    for name, values in {"slots": [7, 3], "positions": [9, 9], **dict(extra)}.items():
        role = "output" if name == "logprobs" else "index"
        tensors[name] = Saved(torch.tensor(values), role)
    by_slot = {"7": asdict(Parameters()), "3": asdict(Parameters(**given))}
    return Snapshot("sampler", tensors, {"parameters": by_slot, **dict(scalars)}, 2, [1])


def replayed(case):
    return compare(case, lambda *_: None)


@pytest.mark.parametrize(
    ("stage", "given"),
    [
        ("grammar", {"logits": EMPTY, "grammar": True}),
        ("token_mask", {"logits": EMPTY}),
        ("allowed_token_ids", {**ONLY, "logits": [0, -INF, 0, 0], "grammar": True}),
        ("logit_bias", {**ONLY, "biased_token_ids": [1], "biases": ["-inf"]}),
        ("min_tokens", {**ONLY, "min_tokens": 2, "prompt_len": 9, "stop_token_ids": [1]}),
        ("penalties", {**ONLY, "repetition_penalty": 1e38}),
        ("bad_words", {**ONLY, "bad_words": [[1]], "repetition_penalty": 1.1}),
        ("bad_words", {**ONLY, "bad_words": [[0, 1]], "repetition_penalty": 1.1}),
        ("temperature", {**ONLY, "repetition_penalty": 1e37, "temperature": 0.01, "min_p": 0.1}),
    ],
)
def test_the_stage_that_emptied_the_row_is_found_and_replays(stage, given):
    verdict = examine(case := snapshot(**given))
    assert (verdict.stage, verdict.cause) == (stage, "empty_row")
    result = replayed(case)
    assert (result.verdict, result.first_bad_stage) == ("non_finite", stage)


@pytest.mark.parametrize(("word", "assumes"), [([1], False), ([0, 1], True)])
def test_an_assumption_about_earlier_tokens_is_stated(word, assumes):
    evidence = " ".join(examine(snapshot(**ONLY, bad_words=[word])).evidence)
    assert "4 at first, 1 after allowed_token_ids, 0 after bad_words" in evidence
    assert ("this assumes" in evidence) == assumes


@pytest.mark.parametrize(
    "given", [{"min_tokens": 1}, {"min_tokens": 2, "grammar": True}], ids=["reached", "grammar"]
)
def test_min_tokens_is_not_blamed_where_it_masks_nothing(given):
    assert examine(snapshot(**ONLY, **given, prompt_len=9, stop_token_ids=[1])).stage is None


@pytest.mark.parametrize(
    ("stage", "cause", "given"),
    [
        ("penalties", "overflow", {"repetition_penalty": 1e-39}),
        ("logit_bias", "computed", {"biased_token_ids": [0], "biases": ["inf"]}),
        (None, "computed", {}),
        (None, "unknown", {"scalars": {"custom_processors": 1}}),
        (None, "unknown", {"thinking_budget": True}),
    ],
)
def test_a_row_with_inf_beside_finite_values(stage, cause, given):
    verdict = examine(snapshot([INF, 0, 0, 0], **given))
    assert (verdict.stage, verdict.cause) == (stage, cause)


@pytest.mark.parametrize(
    ("stage", "given"),
    [
        ("top_p", {"top_p": 0.9}),
        ("top_k", {"top_k": 2}),
        ("top_k_top_p", {"top_k": 2, "top_p": 0.9}),
    ],
)
def test_a_row_emptied_after_a_clean_scan_blames_the_filter(stage, given):
    verdict = examine(case := snapshot(scalars={"filtered": True}, **given))
    assert (verdict.stage, verdict.cause) == (stage, "empty_row")
    assert "the stride is 6 and the width 4" in verdict.evidence[-1]
    assert (replayed(case).verdict, replayed(case).relative_error) == ("finite", 0)


def test_bad_logprobs_of_a_sound_row_with_rank_0_and_a_token_out_of_range():
    extra = {"logprobs": [[0.0], [math.nan]], "sampled": [[0], [4]], "ranks": [1, 0]}
    verdict = examine(snapshot(LOGITS, extra=extra))
    assert (verdict.stage, verdict.cause) == ("logprobs", "computed")
    assert "outside the vocabulary" in " ".join(verdict.evidence)
    assert "rank 0" in " ".join(verdict.evidence)


@pytest.mark.parametrize("parameters", [{}, [], {"3": {"top_k": "many"}}])
def test_without_parameters_the_cause_stands_and_the_stage_is_open(parameters):
    verdict = examine(case := replace(snapshot(), scalars={"parameters": parameters}))
    assert (verdict.stage, verdict.cause) == (None, "empty_row")
    assert replayed(case).verdict == "unavailable"


def test_logits_that_did_not_fit_are_not_taken_for_sound():
    case = snapshot(extra={"logprobs": [[0.0], [0.0]]})
    del case.tensors["output"]
    verdict = examine(replace(case, omitted=["output"]))
    assert (verdict.stage, verdict.cause) == (None, "unknown")


def test_an_empty_row_wins_even_without_a_snapshot():
    assert diagnose(Sighting(True, "logits", empty_row=True), None).cause == "empty_row"


@pytest.mark.parametrize(
    ("given", "kept"),
    [({"top_k": 2}, [0, 2]), ({"top_p": 1e-9}, [0]), ({"top_p": 0.95}, [0, 2, 3])],
)
def test_the_filter_keeps_the_best_candidates(given, kept):
    filtered = keep_top(torch.tensor(LOGITS), Parameters(**given))
    assert filtered.isfinite().nonzero().flatten().tolist() == kept


def test_min_p_is_relative_to_the_best_candidate_after_temperature():
    given = Parameters(temperature=0.5, min_p=0.1)
    stages = dict(process(torch.tensor(LOGITS), given, 0, History()))
    assert stages["min_p"].tolist() == [4, -INF, 2, -INF]


def test_parameters_are_those_of_the_request_that_held_the_slot_at_the_time():
    def request(top_k):
        unset = dict.fromkeys(["logit_bias", "bad_words_token_ids", "structured_outputs"])
        return SimpleNamespace(**asdict(Parameters(top_k=top_k)), **unset)

    arrivals = SamplingHistory()
    for top_k in range(1, 31):
        arrivals.add(0, request(top_k), prompt_len=5)
    assert arrivals.parameters([0, 1], count=25)["0"]["top_k"] == 25
    assert arrivals.parameters([0], count=2) == {}
