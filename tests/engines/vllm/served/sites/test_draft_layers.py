"""An EAGLE3 draft, compiled and under graphs. `test_speculation.py` has an MTP draft."""

import contextlib
import math

import pytest

from rig import Fault, as_qwen3, checkpoint, eagle3
from tests.engines.vllm.support.harness import LONG, MEDIUM, SHORT, snapshot_of, traced_engine
from tests.helpers import affected, blame, evidence
from tests.operations.cases import compared


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eagle3")
    model = as_qwen3(checkpoint("dense", folder / "model"))
    draft = eagle3(model, folder / "draft")
    with traced_engine(model, folder, mode="full", speculative_config=draft) as traced:
        yield traced


@contextlib.contextmanager
def bad_weight(traced, name):
    def swap(worker, value):
        weight = worker.model_runner.get_draft_model().get_parameter(name).data
        healthy, weight[0, 0] = float(weight[0, 0]), value
        return healthy

    [healthy] = traced.engine.on_workers(swap, math.nan)
    try:
        yield
    finally:
        traced.engine.on_workers(swap, healthy)


def test_healthy_traffic_and_dirty_padding_in_every_pass(traced):
    padding = Fault("attention", rows="padding")
    assert traced.run([SHORT, MEDIUM, LONG], padding, max_tokens=4)[1] == []
    traced.engine.dummy_step()
    assert traced.incidents() == []
    assert "not watching" not in traced.engine.log


def test_each_drafted_token_adds_one_launch_and_two_for_its_layer(traced):
    assert 2 * 3 + 2 * 3 < traced.launches_in_a_decode() <= 2 * 3 + 6 + 2 * 3


@pytest.mark.parametrize(("keys", "rows"), [(len(LONG), 23), (len(LONG) + 1, 2)])
def test_each_pass_blames_the_request_that_owns_the_row(traced, keys, rows):
    """The first pass has a row for each token, and the second one for each request."""
    fault = Fault("attention", draft=True, min_kv_len=keys, times=1)
    replies, [incident] = traced.run([SHORT, LONG], fault, max_tokens=2)
    assert (blame(incident), incident["origin"]["model"]) == (("attention", 3, "computed"), "draft")
    assert affected(incident) == [replies[1].id]
    assert "in the draft model's layer 3" in incident["summary"]
    snapshot = snapshot_of(incident)
    assert (snapshot.live_rows, snapshot.bad_rows) == (rows, [rows - 1])
    assert snapshot.tensors["seq_lens"].tensor[1] == keys
    assert compared(snapshot).agreement.error < 0.01


@pytest.mark.parametrize(
    ("name", "kind"),
    [("model.layers.0.mlp.down_proj.weight", "module"), ("model.fc.weight", "attention")],
)
def test_a_drafts_bad_weight_is_named_and_spoils_no_reply(traced, name, kind):
    [healthy], _ = traced.run([MEDIUM], max_tokens=3)
    with bad_weight(traced, name):
        [reply], incidents = traced.run([MEDIUM], max_tokens=3)
    assert blame(incidents[0]) == (kind, 3, "bad_weight")
    assert name.removeprefix("model.layers.0.mlp.") in evidence(incidents[0])
    assert {each["origin"]["model"] for each in incidents} == {"draft"}
    assert reply.token_ids == healthy.token_ids


def test_a_targets_fault_is_not_blamed_on_the_draft_that_it_spoils(traced):
    _, [incident] = traced.run([SHORT, LONG], Fault("attention", layer=0, times=1), max_tokens=4)
    assert (blame(incident), incident["origin"]["model"]) == (
        ("attention", 0, "computed"),
        "target",
    )
