"""Kimi-K3's MLA layer, which is no `MLAAttention`, under the breakable graphs that it gets."""

import pytest

from rig import Fault, checkpoint
from rig.mla_models import as_kimi_k3
from tests.engines.vllm.support import healthy
from tests.engines.vllm.support.harness import CHUNKED, LONG, SHORT, traced_engine
from tests.helpers import affected, blame


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("k3")
    model = as_kimi_k3(checkpoint("moe", folder / "model"))
    with traced_engine(model, folder, mode="breakable") as traced:
        yield traced


def replays(traced):
    return traced.engine.stats()[0]["replays"]


def test_healthy_traffic_leaves_nothing(traced):
    assert traced.run([SHORT, LONG, CHUNKED])[1] == []
    traced.engine.dummy_step()
    assert traced.incidents() == []
    assert "self_attn" not in "".join(
        line for line in traced.engine.log.splitlines() if "not watching" in line
    )


@pytest.mark.parametrize(
    ("fault", "site", "kind"),
    [
        (Fault("prefill", layer=1, part="new_tokens", min_kv_len=39), "prefill", "prefill"),
        (Fault("prefill", layer=2, part="context"), "prefill_context", "prefill"),
        (Fault("merge", layer=0), "merge", "merge"),
        (Fault("decode", layer=1, min_kv_len=101, times=1), "decode", "decode"),
    ],
)
def test_each_kernel_is_named(traced, fault, site, kind):
    """The long prompt's second step and the decodes run in graphs, and have padding."""
    replies, incidents = traced.run([SHORT, CHUNKED], fault, max_tokens=2)
    [incident] = incidents
    assert blame(incident) == (f"attention.{kind}", fault.layer, "computed")
    assert incident["origin"]["site"] == f"model.layers.{fault.layer}.self_attn.{site}"
    assert affected(incident) == [replies[1].id]


def test_a_prefill_between_the_pieces_of_a_graph_is_named(traced):
    before = replays(traced)
    _, [incident] = traced.run([LONG], Fault("prefill", layer=1), max_tokens=1)
    assert blame(incident) == ("attention.prefill", 1, "computed")
    assert replays(traced) > before


@pytest.mark.parametrize(("min_kv_len", "phase"), [(0, "prefill"), (22, "decode")])
def test_a_bad_write_is_not_blamed_on_attention(traced, min_kv_len, phase):
    fault = Fault("cache_write", layer=1, min_kv_len=min_kv_len, times=1, row=0)
    _, [incident] = traced.run([LONG, SHORT], fault)
    assert blame(incident) == ("kv_write", 1, "computed")
    assert "fused cache insert" in incident["summary"]
    first, second = incident["batch"]["requests"]
    assert (first["phase"], first["affected"], second["affected"]) == (phase, True, False)


def test_healthy_calls_agree_with_their_references(traced):
    sites = "prefill", "prefill_context", "merge", "decode", "kv_write"
    healthy.check(traced, dict.fromkeys(sites, "bf16"))
