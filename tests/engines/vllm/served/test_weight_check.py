"""A checkpoint with one zero scale, through load, sleep and reload."""

import pytest

from rig import checkpoint
from tests.engines.vllm.support.experts import SINGLES, Checkpoint, parameter, warnings
from tests.engines.vllm.support.harness import snapshot_of, timeline_of, traced_engine
from tests.helpers import affected, blame, evidence

ZERO = "w2_weight_global_scale is zero for expert 2"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    name = "model.layers.1.mlp.experts.2.down_proj.weight_global_scale"
    folder = tmp_path_factory.mktemp("zero_scale")
    return checkpoint("nvfp4", folder, edit=lambda weights: weights[name].zero_())


@pytest.fixture(scope="module")
def traced(folder, tmp_path_factory):
    with traced_engine(
        folder, tmp_path_factory.mktemp("weights"), enable_sleep_mode=True
    ) as traced:
        yield traced


def test_kind_h_is_announced_at_load_and_blames_only_the_rows_of_that_expert(traced, folder):
    [line] = warnings(traced)
    assert "after loading" in line
    assert parameter(1, ZERO) in line

    replies, [incident] = traced.run(SINGLES, max_tokens=1)
    assert blame(incident) == ("moe", 1, "bad_weight")
    assert "The parameter w2_weight_scale_2 is non-finite for expert 2." in evidence(incident)
    assert f"As loaded from the checkpoint, {ZERO}." in evidence(incident)
    choices = Checkpoint(folder, 1).choices(snapshot_of(incident))
    victims = [reply.id for reply, used in zip(replies, choices, strict=True) if 2 in used]
    assert affected(incident) == victims
    assert len(victims) < len(replies)
    events = timeline_of(incident).events
    assert ZERO in events["detail"][events["name"].tolist().index("bad_weight")]


@pytest.mark.parametrize(("level", "occasion"), [(1, "waking up"), (2, "a reload")])
def test_the_check_waits_until_the_weights_are_back(traced, level, occasion):
    """On the rig, sleeping weights read as NaN and discarded ones as zero."""
    engine, since = traced.engine, len(traced.engine.log)
    engine.on_llm(lambda llm: (llm.sleep(level=level), llm.wake_up(["kv_cache"])))
    assert warnings(traced, since) == []
    engine.on_llm(lambda llm: llm.wake_up(["weights"]))
    if level == 2:
        assert warnings(traced, since) == []
        engine.on_llm(lambda llm: llm.collective_rpc("reload_weights"))
    [line] = warnings(traced, since)
    findings = line.partition(f"after {occasion}: ")[2].removesuffix(".").split("; ")
    assert parameter(1, ZERO) in findings
    assert all(each.endswith("for expert 2") for each in findings)

    _, [incident] = traced.run(SINGLES, max_tokens=1)
    assert blame(incident) == ("moe", 1, "bad_weight")
    assert "The parameter w2_weight_scale_2 is non-finite for expert 2." in evidence(incident)


def test_a_reload_of_healthy_weights_is_silent(traced, model):
    since, arguments = len(traced.engine.log), {"weights_path": str(model("nvfp4"))}
    traced.engine.on_llm(lambda llm: llm.collective_rpc("reload_weights", kwargs=arguments))
    assert (warnings(traced, since), traced.run(SINGLES, max_tokens=1)[1]) == ([], [])
