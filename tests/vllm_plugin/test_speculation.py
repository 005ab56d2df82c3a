"""Speculative decoding, under graphs and with an FP8 cache."""

import pytest
import torch
from rig import MTP, Fault, add_draft, checkpoint

from tests.helpers import affected, blame
from tests.vllm_plugin.harness import LONG, SHORT, snapshot_of, traced_engine


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speculation")
    model = add_draft(checkpoint("moe", folder / "model"))
    options = {"mode": "breakable", "speculative_config": MTP, "kv_cache_dtype": "fp8"}
    with traced_engine(model, folder, **options) as traced:
        yield traced


def test_healthy_traffic_and_dirty_padding(traced):
    faults = [Fault(leaf, rows="padding") for leaf in ("decode", "moe")]
    assert traced.run([SHORT, LONG], *faults, max_tokens=8)[1] == []
    assert "not watching" not in traced.engine.log


def test_the_target_is_covered_with_several_rows_a_request(traced):
    fault = Fault("decode", layer=1, min_kv_len=26, draft=False, witness=True, times=1)
    replies, [incident] = traced.run([SHORT, LONG], fault, max_tokens=8)
    assert (blame(incident), incident["origin"]["model"]) == (
        ("attention.decode", 1, "computed"),
        "target",
    )
    assert affected(incident) == [replies[1].id]
    [witness], requests = traced.engine.witnesses(), incident["batch"]["requests"]
    assert [each["query_len"] for each in requests] == [3, 3]
    # Not the host's count, which includes rejected drafts.
    assert [each["kv_len"] for each in requests] == witness["seq_lens"][:2].tolist()
    assert snapshot_of(incident).tensors["kv_cache"].tensor.dtype == torch.float8_e4m3fn


def test_a_drafts_fault_is_the_drafts_and_hides_no_other(traced):
    [healthy], _ = traced.run([LONG], max_tokens=8)
    [reply], [incident] = traced.run(
        [LONG], Fault("moe", draft=True, row=0, rows="all"), max_tokens=8
    )
    assert (incident["origin"]["model"], affected(incident)) == ("draft", [reply.id])
    assert reply.token_ids == healthy.token_ids
    [line] = [each for each in traced.engine.log.splitlines() if "nanprobe: The draft" in each]
    assert "WARNING" in line

    faults = (
        Fault("moe", draft=True, rows="all"),
        Fault("decode", layer=0, min_kv_len=27, draft=False),
    )
    _, incidents = traced.run([LONG], *faults, max_tokens=8)
    found = [(each["origin"]["model"], each["origin"]["kind"]) for each in incidents]
    assert found == [("draft", "logits"), ("target", "attention.decode")]
