"""Two ranks with sequence-parallel dense layers, FP8 prefill, and the level deep."""

import contextlib
import math

import pytest

from tests.engines.vllm.support.harness import LONG, MEDIUM, SHORT, snapshot_of, traced_engine
from tests.helpers import affected, blame, cli_json, evidence


@pytest.fixture(scope="module")
def traced(model, tmp_path_factory):
    attention = {"mla_prefill_backend": "TRTLLM_RAGGED", "use_prefill_query_quantization": True}
    with traced_engine(
        model("nvfp4"),
        tmp_path_factory.mktemp("sharded"),
        "deep",
        mode="breakable",
        tensor_parallel_size=2,
        worker_extension_cls="tests.engines.vllm.support.sharded_mlp.Extension",
        kv_cache_dtype="fp8",
        attention_config=attention,
    ) as traced:
        yield traced


@contextlib.contextmanager
def bad_rows(traced, rows):
    def fill(worker, value):
        worker.get_model().model.layers[0].mlp.fault[rows] = value

    traced.engine.on_workers(fill, math.nan)
    try:
        yield
    finally:
        traced.engine.on_workers(fill, 0)


def test_the_second_rank_blames_the_request_that_owns_its_row(traced):
    # The 46 tokens are padded to 48, so rank 1 has those from 24 on.
    with bad_rows(traced, slice(44, 45)):
        replies, [incident] = traced.run([MEDIUM, LONG, LONG[::-1]], max_tokens=1)
    assert (blame(incident), incident["origin"]["rank"]) == (("module", 0, "computed"), 1)
    assert affected(incident) == [replies[2].id]
    assert (snapshot_of(incident).row_base, snapshot_of(incident).bad_rows) == (24, [20])


def test_the_second_ranks_padding_is_not_taken_for_live_rows(traced):
    with bad_rows(traced, slice(len(LONG), None)):
        assert traced.run([LONG], max_tokens=1)[1] == []


def test_deep_watches_the_mlp_whole_and_says_what_it_leaves(traced):
    with bad_rows(traced, slice(0, 1)):
        _, [incident] = traced.run([SHORT], max_tokens=1)
    assert incident["origin"]["site"] == "model.layers.0.mlp"
    assert [each["site"] for each in incident["unwatched"]] == ["the submodules"]


def test_an_inf_that_the_cast_to_fp8_would_erase_is_traced_to_its_weight(traced):
    def overflow(weight):
        weight[0].zero_()[0] = math.inf

    with traced.edited_weight("model.layers.1.self_attn.q_b_proj.weight", overflow):
        _, [incident] = traced.run([LONG], max_tokens=1)
    assert blame(incident) == ("attention.prefill", 1, "bad_weight")
    assert "q_before_cast" in evidence(incident)
    assert snapshot_of(incident).tensors["q"].tensor.float().isfinite().all()
    assert cli_json("replay", incident["path"])["reference"] == "finite"
