"""The formats for which an H200 and a B200 choose different kernels, on each, with graphs."""

import math

import pytest
import torch

from nanprobe.reference.agreement import measure
from rig import Fault
from tests.engines.vllm.support import healthy
from tests.engines.vllm.support.experts import SINGLES, Checkpoint, kept_experts, look_at, parameter
from tests.engines.vllm.support.harness import LONG, MEDIUM, SHORT, snapshot_of, traced_engine
from tests.engines.vllm.support.loaded_experts import EXPERTS, Layer
from tests.helpers import affected, blame, evidence
from tests.operations import cases
from tests.replay import offline

INT4, INT4_TO_MINUS_8, MXFP4, BLOCK_FP8, NVFP4 = LAYERS = range(1, 6)
# The kernel, the layout, and the format whose rounding the activations take.
KERNELS = {
    "H200": {
        INT4: ("HummingIndexedExperts, INT4 HUMMING", "int4.humming_signed", "INT4"),
        INT4_TO_MINUS_8: ("HummingIndexedExperts, INT4 HUMMING", "int4.humming", "INT4"),
        MXFP4: ("HummingIndexedExperts, MXFP4 HUMMING", "mxfp4.humming_fp8", "FP8"),
        BLOCK_FP8: ("TritonExperts, FP8 TRITON", "fp8.plain", "FP8"),
        NVFP4: ("HummingIndexedExperts, NVFP4 HUMMING", "nvfp4.humming", "INT4"),
    },
    "B200": {
        INT4: ("TrtLlmMxint4ExpertsMonolithic, INT4 FLASHINFER_TRTLLM", "int4.trtllm", "INT4"),
        INT4_TO_MINUS_8: (
            "TrtLlmMxint4ExpertsMonolithic, INT4 FLASHINFER_TRTLLM",
            "int4.trtllm",
            "INT4",
        ),
        MXFP4: (
            "TrtLlmMxfp4ExpertsMonolithic, MXFP4 FLASHINFER_TRTLLM_MXFP4_MXFP8",
            "mxfp4.trtllm",
            "FP8",
        ),
        BLOCK_FP8: ("TrtLlmFp8ExpertsMonolithic, FP8 FLASHINFER_TRTLLM", "fp8.trtllm", "FP8"),
        NVFP4: ("TrtLlmNvFp4ExpertsMonolithic, NVFP4 FLASHINFER_TRTLLM", "nvfp4.trtllm", "NVFP4"),
    },
}
# From the checkpoint's files, which are multiplied with no rounding at all.
ERRORS = {"INT4": 0.01, "FP8": 0.06, "NVFP4": 0.2}
SITU = {"activation": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
ASYMMETRIC = {
    "type": "int",
    "num_bits": 4,
    "strategy": "group",
    "group_size": 32,
    "symmetric": False,
}
WITH_ZERO_POINTS = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
WITH_ZERO_POINTS["config_groups"] = {"all": {"targets": ["Linear"], "weights": ASYMMETRIC}}
GPT_OSS = {"has_bias": True, "activation": "swigluoai"}
# Each layer, and the layout in which each GPU loads it. The odd sizes make the loaders pad.
LOADED = {
    "gpt-oss": (
        Layer({"quant_method": "gpt_oss_mxfp4"}, 320, 192, options=GPT_OSS),
        {"H200": "mxfp4.triton", "B200": "mxfp4.trtllm"},
    ),
    "Kimi-K3": (
        Layer({"quant_method": "mxfp4"}, 384, 192, options=SITU),
        {"H200": "mxfp4.humming", "B200": "mxfp4.trtllm"},
    ),
    "MXFP4 with biases": (
        Layer({"quant_method": "mxfp4"}, options={"has_bias": True, "swiglu_limit": 10.0}),
        {"H200": "mxfp4.humming", "B200": "mxfp4.trtllm"},
    ),
    "INT4 with zero points": (Layer(WITH_ZERO_POINTS), {"H200": "int4.humming"}),
    "FP8 on CUTLASS": (Layer(BLOCKS, backend="flashinfer_cutlass"), {"H200": "fp8.up_first"}),
    "FP8 on DeepGEMM": (
        Layer(BLOCKS, 640, backend="deep_gemm"),
        {"H200": "fp8.plain", "B200": "fp8.plain"},
    ),
    "MXFP4 on DeepGEMM": (
        Layer({"quant_method": "mxfp4"}, backend="deep_gemm"),
        {"B200": "mxfp4.deepgemm"},
    ),
}
THREE = [SHORT, MEDIUM, LONG]  # padded to four when they decode


@pytest.fixture(scope="module", params=KERNELS)
def gpu(request):
    return request.param


@pytest.fixture(scope="module")
def traced(gpu, model, tmp_path_factory):
    options = {"gpu": gpu, "mode": "breakable", "max_model_len": 1024}
    options["env"] = {"VLLM_USE_FLASHINFER_MOE_INT4": "1"}  # without it, a B200 takes Marlin
    if gpu == "B200":
        options["worker_extension_cls"] = "tests.engines.vllm.support.deferred_moe.Extension"
    with traced_engine(model("experts"), tmp_path_factory.mktemp(gpu), **options) as traced:
        yield traced


def test_healthy_weights_and_dirty_padding_raise_nothing(traced):
    [line] = [line for line in traced.engine.log.splitlines() if "nanprobe:" in line]
    assert " 0 unwatched" in line
    _, incidents = traced.run(THREE, Fault("moe", rows="padding", witness=True), max_tokens=2)
    assert incidents == []
    assert {each["layer"] for each in traced.engine.witnesses()} == {*LAYERS}


def test_healthy_calls_agree_with_their_references(traced, gpu):
    formats = {f"layers.{layer}.mlp.experts": each[2] for layer, each in KERNELS[gpu].items()}
    healthy.check(traced, formats, max_tokens=2)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_kernels_fault_is_named_judged_and_replayed(traced, gpu, model, layer, tmp_path):
    kernel, layout, rounding = KERNELS[gpu][layer]
    incident, snapshot = look_at(traced, layer)
    assert blame(incident) == ("moe", layer, "computed")
    assert (incident["origin"]["backend"], snapshot.scalars["layout"]) == (kernel, layout)
    assert incident["snapshot"]["state"] == "complete"
    files = Checkpoint(model("experts"), layer)
    assert kept_experts(snapshot) == files.choices(snapshot)[-1]
    assert files.error(snapshot) < ERRORS[rounding]
    assert "The reference gives finite values" in evidence(incident)
    if "Triton" not in kernel:
        assert offline.kernel_agrees(incident["path"])
        assert offline.script_status(incident["path"], tmp_path) == 0
        offline.assert_one_file_test(incident["path"], tmp_path, Fault("moe", rows="all"))


@pytest.mark.parametrize("layer", LAYERS)
def test_a_bad_scale_is_named_with_its_expert(traced, gpu, model, layer):
    choices = Checkpoint(model("experts"), layer).choices(look_at(traced, layer)[1])
    expert = min(choices[0])
    # Humming's scales for FP8 activations are small integers, beside one float for each expert.
    name = "w2_weight_scale" + "_2" * (KERNELS[gpu][layer][1] == "mxfp4.humming_fp8")

    def spoil(scale):
        is_byte = scale.element_size() == 1  # in which all ones are NaN, whatever the dtype says
        scale.view(torch.uint8)[expert].fill_(255) if is_byte else scale[expert].fill_(math.nan)

    with traced.edited_weight(parameter(layer, name), spoil):
        replies, [incident] = traced.run(SINGLES, max_tokens=1)
    assert blame(incident) == ("moe", layer, "bad_weight")
    [line] = [line for line in incident["evidence"] if line.startswith("The parameter")]
    assert name in line
    assert f"expert {expert}" in line
    victims = [reply.id for reply, used in zip(replies, choices, strict=True) if expert in used]
    assert affected(incident) == victims
    assert len(victims) < len(replies)


@pytest.mark.parametrize("gpu", ["B200"], indirect=True)
@pytest.mark.parametrize("layer", [MXFP4, NVFP4])
def test_a_deferred_output_is_scanned_through_its_map(traced, gpu, layer, tmp_path):
    """The stand-in leaves NaN in every slot that the map does not name."""
    fault = Fault("moe", layer=layer, min_kv_len=len(LONG) + 1)  # in the first decode
    _, [incident] = traced.run(THREE, fault, max_tokens=2)
    assert blame(incident) == ("moe", layer, "computed")
    snapshot = snapshot_of(incident)
    assert snapshot.tensors["output"].tensor.shape == (4, 2, 256)
    assert (snapshot.bad_rows, len(affected(incident))) == ([2], 1)
    assert "The reference gives finite values" in evidence(incident)
    assert offline.replay(incident["path"], Fault("moe", rows="all"))["native"] == "reproduced"
    offline.assert_one_file_test(incident["path"], tmp_path, Fault("moe", rows="all"))

    [captured] = healthy.captures(traced, [f"layers.{layer}.mlp.experts"], prompts=[SHORT])
    snapshot = snapshot_of(captured)
    assert snapshot.tensors["output"].tensor.dim() == 3
    assert measure(snapshot, range(snapshot.live_rows)).agrees
    assert offline.kernel_agrees(captured["path"])


@pytest.mark.parametrize("gpu", ["B200"], indirect=True)
def test_the_routing_weights_of_a_deferred_output_are_scanned_too(traced, gpu):
    bias = f"model.layers.{MXFP4}.mlp.gate.e_score_correction_bias"
    with traced.edited_weight(bias, lambda bias: bias.fill_(2**26)):  # which swallows any score
        fault = Fault("moe", layer=MXFP4, defect="subtracted_bias")
        _, [incident] = traced.run([SHORT], fault, max_tokens=1)
    assert blame(incident) == ("moe", MXFP4, "computed")
    assert incident["evidence"][0].startswith("The site's output_weights has")
    assert "vanish" in evidence(incident)


def test_the_reference_reads_what_vllms_loader_made(traced, gpu, subtests):
    torch.manual_seed(0)
    for name, (layer, layouts) in LOADED.items():
        if gpu in layouts:
            with subtests.test(name):
                _check_loaded(traced, layer, layouts[gpu])


def _check_loaded(traced, layer, layout):
    given, scalars, weights = layer.load(traced.engine)
    assert scalars["layout"] == layout
    x, logits = torch.randn(6, layer.hidden), torch.randn(6, EXPERTS)
    weights = {f"experts.{name}": each for name, each in weights.items()}
    tensors = {"output": x.bfloat16(), "input": x, "router_logits": logits}
    snapshot, expected = (
        cases.snapshot_of("moe", scalars, weights, **tensors),
        layer.expected(given, x, logits),
    )
    unrounded = cases.computed(cases.edited(snapshot, {"activation_scale": "none"}))
    assert (unrounded - expected).norm() < 1e-4 * expected.norm()
    error = (cases.computed(snapshot) - expected).norm() / expected.norm()
    assert (error > 1e-3) == (scalars["activation_scale"] != "none")
    assert error < 0.1
