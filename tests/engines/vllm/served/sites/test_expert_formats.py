"""One engine, with graphs and so with padding, whose every layer has another format."""

import pytest
import torch

from nanprobe import reference
from rig import Fault
from tests.engines.vllm.support import healthy
from tests.engines.vllm.support.experts import (
    SINGLES,
    Checkpoint,
    kept_experts,
    look_at,
    parameter,
    spoil,
    warnings,
)
from tests.engines.vllm.support.harness import (
    CHUNKED,
    LONG,
    MEDIUM,
    SHORT,
    snapshot_of,
    traced_engine,
)
from tests.helpers import affected, blame, evidence
from tests.operations.cases import compared
from tests.replay import offline

NVFP4, INT4, FP8_BY_ROW, FP8_STATIC, PLAIN = range(1, 6)
# The kernel, the layout, the activation scale, and the error that rounding activations explains.
FORMATS = {
    NVFP4: ("TrtLlmNvFp4ExpertsMonolithic, NVFP4 FLASHINFER_TRTLLM", "nvfp4.trtllm", "static", 0.2),
    INT4: ("MarlinExperts, INT4 MARLIN", "int4.marlin", "none", 0.01),
    FP8_BY_ROW: ("TritonExperts, FP8 TRITON", "fp8.plain", "row", 0.06),
    FP8_STATIC: ("TritonExperts, FP8 TRITON", "fp8.plain", "static", 0.06),
    PLAIN: ("TritonExperts, unquantised TRITON", "plain", "none", 0.01),
}
THREE = [SHORT, MEDIUM, LONG]  # padded to four when they decode


@pytest.fixture(scope="module")
def traced(model, tmp_path_factory):
    options = {"mode": "full", "enable_sleep_mode": True, "max_model_len": 1024}
    with traced_engine(model("mixed"), tmp_path_factory.mktemp("formats"), **options) as traced:
        yield traced


def dirty_padding(layer):
    return Fault("decode", layer=layer, rows="padding")


def test_a_healthy_start_logs_one_line(traced):
    [line] = [line for line in traced.engine.log.splitlines() if "nanprobe:" in line]
    assert " 0 unwatched" in line
    # Marlin is only asked about for these layers, and would warn that it ignores their scales.
    assert "activations as unquantized" not in traced.engine.log


def test_healthy_calls_agree_with_their_references(traced):
    formats = dict(zip(FORMATS, ("NVFP4", "INT4", "FP8", "FP8", "bf16"), strict=True))
    sites = {f"layers.{layer}.mlp.experts": each for layer, each in formats.items()}
    sites |= {"layers.0.mlp": "NVFP4 after a norm", "attention.decode": "bf16", "logits": "bf16"}
    for snapshot in healthy.check(traced, sites):
        if snapshot.operation == "moe":
            stages = reference.evaluate(snapshot, torch.tensor([0]))
            assert "shared_output" in stages


@pytest.mark.parametrize("layer", FORMATS)
def test_a_snapshot_names_its_format_and_keeps_only_the_bad_rows_experts(traced, model, layer):
    kernel, layout, activation_scale, tolerance = FORMATS[layer]
    incident, snapshot = look_at(traced, layer)
    assert blame(incident) == ("moe", layer, "computed")
    assert (incident["origin"]["backend"], incident["snapshot"]["state"]) == (kernel, "complete")
    scalars = snapshot.scalars
    assert (scalars["layout"], scalars["activation_scale"]) == (layout, activation_scale)

    files = Checkpoint(model("mixed"), layer)
    used = files.choices(snapshot)[-1]
    assert kept_experts(snapshot) == used
    assert "row 6 went to experts {}, {}".format(*sorted(used)) in evidence(incident)
    assert files.error(snapshot) < tolerance
    for name in scalars["arguments"].values():
        assert {f"experts.{name}", f"experts.{min(used)}.{name}"} & snapshot.tensors.keys()
    kept = {"gate.weight", "gate.e_score_correction_bias", "shared_experts.down_proj.weight"}
    assert kept <= snapshot.tensors.keys()
    assert "The reference gives finite values" in evidence(incident)
    # It is the only value that every one of these formats accepts.
    others = incident["environment"]["alternatives"]["moe"]
    assert others == {"FLASHINFER_TRTLLM": ["marlin"], "MARLIN": [], "TRITON": []}
    assert layer != NVFP4 or offline.kernel_agrees(incident["path"])


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (NVFP4, "w2_weight_scale"),
        (INT4, "w13_weight_scale"),
        (FP8_BY_ROW, "w2_weight_scale"),
        (FP8_STATIC, "w13_weight_scale"),
        (PLAIN, "w2_weight"),
    ],
)
def test_a_bad_expert_is_named_and_only_its_rows_are_blamed(traced, model, layer, name):
    choices = Checkpoint(model("mixed"), layer).choices(look_at(traced, layer)[1])
    expert = min(choices[0])
    with traced.edited_weight(parameter(layer, name), spoil(expert)):
        replies, [incident] = traced.run(SINGLES, max_tokens=1)
    assert blame(incident) == ("moe", layer, "bad_weight")
    [line] = [line for line in incident["evidence"] if line.startswith("The parameter")]
    assert name in line
    assert f"expert {expert}" in line
    victims = [reply.id for reply, used in zip(replies, choices, strict=True) if expert in used]
    assert affected(incident) == victims
    assert len(victims) < len(replies)


def test_a_bad_expert_that_no_bad_row_used_is_not_blamed(traced):
    _, [first] = traced.run([[5]], Fault("moe", layer=NVFP4), max_tokens=1)
    unused = min(set(range(8)) - kept_experts(snapshot_of(first)))
    with traced.edited_weight(parameter(NVFP4, "w2_weight_scale_2"), spoil(unused)):
        _, [incident] = traced.run([[5]], Fault("moe", layer=NVFP4), max_tokens=1)
    assert blame(incident) == ("moe", NVFP4, "computed")


@pytest.mark.parametrize(("layer", "name"), [(NVFP4, "alpha"), (PLAIN, "weight")])
def test_the_shared_experts(traced, layer, name):
    name = f"shared_experts.down_proj.{name}"
    with traced.edited_weight(f"model.layers.{layer}.mlp.{name}", spoil(...)):
        _, [incident] = traced.run([SHORT], max_tokens=1)
    assert blame(incident) == ("moe", layer, "bad_weight")
    assert incident["evidence"][0].startswith("The site's shared_output has")
    assert not any(line.startswith("The site's output has") for line in incident["evidence"])
    assert f"The parameter {name} " in evidence(incident)


def test_kind_a_a_scale_over_the_whole_batch_lets_padding_in(traced):
    faults = dirty_padding(NVFP4), Fault("moe", layer=NVFP4, defect="batch_scale")
    replies, [incident] = traced.run(THREE, *faults, max_tokens=2)
    assert blame(incident) == ("moe", NVFP4, "padding_leak")
    assert (incident["batch"]["tokens"], incident["batch"]["padded_tokens"]) == (3, 4)
    assert sorted(affected(incident)) == sorted(reply.id for reply in replies)
    assert "suspected" in evidence(incident)
    assert "in row 3" in evidence(incident)
    assert offline.cures(offline.replay(incident["path"], faults[1])) == ["zero_padding"]


def test_kind_a_with_scales_by_row_dirty_padding_is_no_incident(traced):
    fault = Fault("decode", layer=0, rows="padding", witness=True)
    _, incidents = traced.run(THREE, fault, max_tokens=2)
    assert (incidents, len(traced.engine.witnesses())) == ([], 1)


def test_a_kernel_fault_in_one_row_is_not_put_down_to_dirty_padding(traced):
    fault = Fault("moe", layer=NVFP4, min_kv_len=len(LONG) + 1)
    _, [incident] = traced.run(THREE, dirty_padding(NVFP4), fault, max_tokens=2)
    assert blame(incident) == ("moe", NVFP4, "computed")
    assert snapshot_of(incident).tensors["input"].tensor[3].isnan().all()


def test_kind_g_routing_weights_that_vanish(traced):
    # A gate that gives the first row -20 for every expert, and the other rows about 0.
    rows = look_at(traced, NVFP4)[1].tensors["input"].tensor[: len(SINGLES)].float()
    direction = -20 * torch.linalg.pinv(rows)[:, 0]
    gate = f"model.layers.{NVFP4}.mlp.gate"
    with (
        traced.edited_weight(f"{gate}.weight", lambda weight: weight.copy_(direction)),
        traced.edited_weight(f"{gate}.e_score_correction_bias", lambda bias: bias.add_(12)),
    ):
        assert traced.run(SINGLES, max_tokens=1)[1] == []
        fault = Fault("moe", layer=NVFP4, defect="subtracted_bias")
        replies, [incident] = traced.run(SINGLES, fault, max_tokens=1)
    assert blame(incident) == ("moe", NVFP4, "computed")
    assert affected(incident) == [replies[0].id]
    assert "The routing weights of row 0 vanish" in evidence(incident)
    assert compared(snapshot_of(incident)).verdict == "finite"


@pytest.mark.parametrize(
    "name",
    ["mlp.gate_up_proj.weight_scale", "post_attention_layernorm.weight", "self_attn.o_proj.weight"],
)
def test_a_quantised_dense_mlp_is_bracketed_by_the_residual(traced, name):
    with traced.edited_weight(f"model.layers.0.{name}", spoil(...)):
        _, [incident] = traced.run([SHORT], max_tokens=1)
    assert blame(incident) == ("module", 0, "bad_weight")
    assert incident["origin"]["backend"] == "CutlassNvFp4LinearKernel"
    assert name.removeprefix("mlp.") in evidence(incident)
    assert bool(incident["bad_weights"]) == ("o_proj" in name)  # the others are the site's own


def test_a_quantised_dense_mlp_keeps_its_input_when_a_fused_kernel_replaces_the_norm(traced):
    def bypass(worker, is_on):
        """As the all-reduce's kernel does. The compiled model is run as it is written."""
        model = worker.get_model().model
        norm = model.layers[0].post_attention_layernorm
        model.do_not_compile = is_on
        worker.hook, norm.forward = (
            (norm.forward, norm.forward_native) if is_on else (0, worker.hook)
        )

    traced.engine.on_workers(bypass, True)
    try:
        with traced.edited_weight("model.layers.0.self_attn.o_proj.weight", spoil(...)):
            _, [incident] = traced.run([CHUNKED[:60]], max_tokens=1)  # longer than any graph
    finally:
        traced.engine.on_workers(bypass, False)
    assert blame(incident) == ("module", 0, "bad_weight")
    assert "The operand input has" in evidence(incident)
    assert "input_is" not in snapshot_of(incident).scalars


def test_kind_h_a_scale_that_comes_back_as_zero(traced):
    since, scale = len(traced.engine.log), parameter(FP8_STATIC, "w2_input_scale")
    with traced.edited_weight(scale, torch.Tensor.zero_):
        traced.engine.on_llm(lambda llm: (llm.sleep(level=1), llm.wake_up()))
        # Saturation hides x/0, so it takes a zero activation to give 0/0.
        with traced.edited_weight(parameter(FP8_STATIC, "w13_weight"), torch.Tensor.zero_):
            _, [incident] = traced.run([SHORT], max_tokens=1)
    [line] = warnings(traced, since)
    assert line.endswith(f"after waking up: {scale} is zero.")
    assert blame(incident) == ("moe", FP8_STATIC, "bad_weight")
    assert "w2_input_scale divides, and is zero for all experts" in evidence(incident)
    assert compared(snapshot_of(incident)).first_bad_stage == "quantised input of down_proj"
