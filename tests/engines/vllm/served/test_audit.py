"""Kind N: finite garbage, under graphs. Prefill and the dense layer are bf16, the cache is FP8,
and the experts are NVFP4."""

import random

import pytest

from rig import Fault
from tests.engines.vllm.support.audited import AUDIT, serve
from tests.engines.vllm.support.harness import CHUNKED, SHORT, snapshot_of, traced_engine
from tests.helpers import blame, evidence
from tests.replay import offline


@pytest.fixture(scope="module")
def audited(model, tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("audit"), {"kv_cache_dtype": "fp8"}
    with traced_engine(model("nvfp4"), folder, env=AUDIT, mode="breakable", **options) as traced:
        yield traced


def prompts(seed, count=3):
    draw = random.Random(seed)
    return [[draw.randrange(1, 500) for _ in range(draw.randrange(3, 20))] for _ in range(count)]


def test_500_audits_of_healthy_traffic_raise_nothing(audited):
    audited.run([CHUNKED])
    for seed in range(40):
        # On the rig a step's time grows with its requests, so most batches have one.
        batch, tokens = ([*prompts(seed), CHUNKED], 4) if seed % 4 == 0 else (prompts(seed, 1), 40)
        figures = audited.engine.on_llm(serve, batch, tokens)
        if figures.audits >= 500:
            break
    assert (figures.audits >= 500, audited.incidents()) == (True, [])
    assert figures.skipped < 10
    assert figures.sites > 3 * 3 + 3  # each layer's prefill, decode and MoE or MLP, and more
    assert 0 < figures.worst_error < figures.worst_tolerance
    assert "early warning" not in audited.engine.log


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (Fault("decode", layer=1, defect="neighbours_page"), "attention.decode"),
        (Fault("moe", layer=2, defect="dropped_scale"), "moe"),
    ],
    ids=["decode", "moe"],
)
def test_finite_garbage_is_named_by_layer(audited, fault, kind):
    audited.clear()
    audited.engine.plant(fault)
    for seed in range(10):
        audited.engine.on_llm(serve, prompts(seed, 2), 12)
        if incidents := audited.incidents():
            break
    audited.engine.plant()
    [incident] = incidents
    assert blame(incident) == (kind, fault.layer, "mismatch")
    assert "far from the reference" in incident["summary"]
    assert "The scan found no NaN or Inf" in evidence(incident)
    output = snapshot_of(incident).tensors["output"]
    assert output.tensor[: incident["batch"]["tokens"]].isfinite().all()
    replayed = offline.replay(incident["path"])  # on a kernel that has no defect
    assert "but disagrees with the reference" in replayed["conclusion"]
    assert replayed["native"] == "not_reproduced"
    if kind == "moe":  # the other defect needs the neighbour, which an audit does not copy
        assert offline.replay(incident["path"], fault)["native"] == "reproduced"


def test_a_nan_is_still_caught_whole(audited):
    _, [incident] = audited.run([SHORT], Fault("moe", layer=2, min_kv_len=6), max_tokens=6)
    assert (blame(incident), incident["snapshot"]["state"]) == (("moe", 2, "computed"), "complete")
