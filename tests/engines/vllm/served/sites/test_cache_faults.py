"""The KV cache: who wrote the NaN, and who only read it."""

import math

import pytest

from rig import Fault
from tests.engines.vllm.support.harness import CHUNKED, LONG, SHORT, snapshot_of
from tests.helpers import affected, blame, cli_json, evidence
from tests.replay import offline


@pytest.fixture
def traced(eager_fp16):
    eager_fp16.fill_cache(0)
    return eager_fp16


def test_nan_in_free_blocks_and_tails_that_reaches_no_output_is_no_incident(traced):
    traced.fill_cache(math.nan, first_block=1)
    assert traced.run([SHORT, LONG])[1] == []


def test_kind_b_a_stale_tail(traced):
    traced.fill_cache(math.nan, first_block=1)
    fault = Fault("decode", layer=1, defect="reads_tail")
    _, [incident] = traced.run([SHORT, LONG], fault)
    assert blame(incident) == ("attention.decode", 1, "cache_tail")
    snapshot = snapshot_of(incident)
    block, size = snapshot.tensors["block_table"].tensor[0, 0], snapshot.scalars["page_size"]
    assert f"block {block}, offsets 4-{size - 1}" in evidence(incident)
    assert "suspected" in incident["summary"]

    replayed = offline.replay(incident["path"], fault)
    assert offline.cures(replayed) == ["zero_cache_tail"]
    assert {"wider_dtype", "request_alone"} <= {each["name"] for each in replayed["what_if"]}
    assert "reads KV slots past a request's length" in replayed["conclusion"]


def test_a_dirty_tail_does_not_excuse_a_kernel_that_spoils_one_head(traced):
    traced.fill_cache(math.nan, first_block=1)
    _, [incident] = traced.run([SHORT], Fault("decode", layer=1))
    assert blame(incident) == ("attention.decode", 1, "computed")


def test_kind_c_a_dummy_step_poisons_the_null_block(traced):
    assert traced.run([SHORT])[1] == []
    traced.engine.plant(Fault("cache_write", layer=1, rows="padding", during="dummy"))
    traced.engine.dummy_step()
    traced.engine.plant(Fault("decode", defect="reads_null_block"))
    [reply] = traced.engine.generate([SHORT])

    writer, reader = traced.incidents()
    assert (writer["origin"]["kind"], writer["origin"]["layer"]) == ("kv_write", 1)
    assert (writer["batch"]["purpose"], writer["batch"]["requests"]) == ("dummy", [])
    assert "in a dummy step" in writer["summary"]
    assert writer["repeats"]["count"] == 0
    assert (blame(reader), affected(reader)) == (("attention.decode", 1, "cache_tail"), [reply.id])
    assert reader["links"] == [{"relation": "written_by", "incident": writer["id"]}]
    assert "the null block, offset 0" in evidence(reader)
    replayed = offline.replay(reader["path"], Fault("decode", defect="reads_null_block"))
    assert offline.cures(replayed) == ["zero_cache_tail"]


@pytest.mark.parametrize(("min_kv_len", "phase"), [(0, "prefill"), (22, "decode")])
def test_a_bad_write_is_not_blamed_on_attention(traced, min_kv_len, phase):
    fault = Fault("cache_write", layer=1, min_kv_len=min_kv_len, times=1, row=0)
    _, [incident] = traced.run([LONG, SHORT], fault)
    assert blame(incident) == ("kv_write", 1, "computed")
    first, second = incident["batch"]["requests"]
    assert (first["phase"], first["affected"], second["affected"]) == (phase, True, False)
    assert "points to the KV cache write" in cli_json("replay", incident["path"])["conclusion"]


def test_kind_d_the_merge_mishandles_an_empty_context(traced):
    """The long prompt's second step has context. The short one, prefilled beside it, has none."""
    fault = Fault("merge", layer=0, defect="unguarded")
    replies, [incident] = traced.run([CHUNKED, SHORT], fault)
    assert blame(incident) == ("attention.merge", 0, "computed")
    assert affected(incident) == [replies[1].id]
    assert incident["batch"]["context_chunks"] == [{replies[0].id: 64}]
    assert "The prefix has no keys for rows" in evidence(incident)
    assert offline.cures(offline.replay(incident["path"], fault)) == []
    assert offline.kernel_agrees(incident["path"])


@pytest.mark.parametrize("value", [math.inf, -math.inf])
def test_kind_d_a_chunk_that_has_keys_claims_to_be_empty(traced, value):
    fault = Fault("prefill", layer=2, part="context", target="lse", value=value)
    _, [incident] = traced.run([CHUNKED], fault)
    assert blame(incident) == ("attention.prefill", 2, "computed")
    assert evidence(incident).startswith("The site's lse has 1 ")


def test_an_infinite_lse_for_a_request_with_no_context_is_no_incident(traced):
    before = traced.engine.stats()[0]["calls"].get("merge", 0)
    assert traced.run([CHUNKED, SHORT])[1] == []
    assert traced.engine.stats()[0]["calls"]["merge"] > before


def test_kind_f_the_residual_grows_until_fp16_overflows(traced, tmp_path):
    def scaled(name, factor):
        return traced.edited_weight(
            f"model.layers.{name}.weight", lambda weight: weight.mul_(factor)
        )

    with (
        scaled("0.mlp.down_proj", 3000),
        scaled("1.mlp.shared_experts.down_proj", 12_000),
        scaled("2.mlp.shared_experts.down_proj", 48_000),
    ):
        _, [incident] = traced.run([LONG, SHORT])
    assert (incident["origin"]["layer"], incident["cause"]) == (2, "overflow")
    assert "at model.layers.1.mlp" in evidence(incident)

    # No kernel is needed: the reference passes the limit too.
    replayed = cli_json("replay", incident["path"])
    assert offline.cures(replayed) == ["wider_dtype"]
    assert [each["ran_on"] for each in replayed["what_if"]] == ["reference", "reference"]
    small = cli_json("minimize", incident["path"], "-o", tmp_path / "small.safetensors")
    assert (small["requests"], small["query_len"], small["ran_on"]) == (1, 1, "reference")
    assert offline.cures(cli_json("replay", small["output"])) == ["wider_dtype"]


def test_kind_k_a_fault_that_fires_once(traced):
    replies, [incident] = traced.run([LONG], Fault("decode", layer=2, times=1))
    assert (blame(incident), incident["repeats"]["count"]) == (
        ("attention.decode", 2, "computed"),
        0,
    )
    assert replies[0].text.count("!") == 1

    replayed = offline.replay(incident["path"], options=["--repeat", 3])
    assert (replayed["reference"], replayed["native"]) == ("finite", "not_reproduced")
    assert "not reproduced from these operands in 3 runs" in replayed["conclusion"]
    assert "a race or hidden state is possible" in replayed["conclusion"]
    assert {each["cures"] for each in replayed["what_if"]} == {None}
