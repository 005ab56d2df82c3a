"""Two ranks with four experts each, compiled, so the residual path is traced as well."""

import pytest

from rig import Fault
from tests.engines.vllm.support import healthy
from tests.engines.vllm.support.experts import SINGLES, kept_experts, parameter, spoil, warnings
from tests.engines.vllm.support.harness import SHORT, snapshot_of, traced_engine
from tests.helpers import blame, evidence
from tests.replay import offline


@pytest.fixture(scope="module")
def traced(model, tmp_path_factory):
    options = {"mode": "compiled", "tensor_parallel_size": 2, "enable_expert_parallel": True}
    folder = tmp_path_factory.mktemp("expert_parallel")
    with traced_engine(model("modelopt"), folder, enable_sleep_mode=True, **options) as traced:
        yield traced


def test_a_rank_keeps_only_the_experts_that_it_holds(traced):
    assert warnings(traced) == []
    _, [incident] = traced.run(SINGLES, Fault("moe", layer=1, rank=1, rows="all"), max_tokens=1)
    assert (blame(incident), incident["origin"]["rank"]) == (("moe", 1, "computed"), 1)
    assert set() < kept_experts(snapshot_of(incident)) <= {4, 5, 6, 7}
    assert "Other ranks hold expert" in evidence(incident)
    assert offline.kernel_agrees(incident["path"])


def test_healthy_calls_agree_with_their_references_on_each_rank(traced):
    healthy.check(
        traced,
        {"layers.1.mlp.experts": "NVFP4", "layers.0.mlp": "NVFP4 after a norm", "logits": "bf16"},
    )


@pytest.mark.parametrize("name", ["w2_weight_scale_2", "w2_weight_scale"])
def test_an_expert_goes_by_its_number_in_the_whole_layer(traced, name):
    def spoil_on_rank_1(weight):
        from vllm.distributed import get_tp_group

        if get_tp_group().rank_in_group == 1:
            edit(weight)

    edit, since = spoil(2), len(traced.engine.log)
    with traced.edited_weight(parameter(1, name), spoil_on_rank_1):
        traced.engine.on_llm(lambda llm: (llm.sleep(level=1), llm.wake_up()))
        _, [incident] = traced.run([list(range(3, 40))], max_tokens=1)
    assert (blame(incident), incident["origin"]["rank"]) == (("moe", 1, "bad_weight"), 1)
    [line] = [line for line in incident["evidence"] if line.startswith("The parameter")]
    assert "expert 6" in line
    [warning] = warnings(traced, since)
    assert warning.endswith(f"{name} is non-finite for expert 6.")


def test_a_quantised_dense_mlp_is_watched_inside_compiled_code(traced):
    with traced.edited_weight("model.layers.0.mlp.down_proj.alpha", spoil(...)):
        _, incidents = traced.run([SHORT], max_tokens=1)
    assert {blame(each) for each in incidents} == {("module", 0, "bad_weight")}
    assert snapshot_of(incidents[0]).tensors["input"].tensor.isfinite().all()
