"""Each decoder, on weights that vLLM's and FlashInfer's own loading code transformed.

The expected values come from the checkpoint's form of the weights, through vLLM's CPU functions.
Two steps of loading are CUDA kernels, and vLLM's Python versions of them stand in: FlashInfer's
scale interleave, and the repack into Marlin's tiles.
"""

import functools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from nanprobe.engines.vllm.weights import linears
from nanprobe.numerics import nvfp4
from nanprobe.operations.common import gemm
from nanprobe.reference.agreement import measure
from tests.engines.vllm.support.loaded_experts import deep_gemm_scales
from tests.operations import cases
from tests.operations.cases import FP8, compared, computed, edited, snapshot_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
# Of outputs. Inputs are float32: short values often tie in a quantiser, and the last bit decides.
HALF = torch.bfloat16
INPUT_SCALES = 0.01, 0.03  # ModelOpt's, which divide


@pytest.fixture(autouse=True)
def vllm(monkeypatch):
    import flashinfer
    from flashinfer.quantization import fp4_quantization
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import (
        marlin_utils_test,
        nvfp4_emulation_utils,
        nvfp4_utils,
        quant_utils,
    )

    def interleave(scales):
        return nvfp4_utils.swizzle_blockscale(scales.view(FP8)).view(torch.uint8).flatten()

    def repack(b_q_weight, size_k, size_n, num_bits):
        codes = quant_utils.unpack_cols(b_q_weight.T.contiguous(), 4, size_n, size_k).T
        order = marlin_utils_test.get_weight_perm(4)
        return marlin_utils_test.marlin_weights(codes, size_k, size_n, 4, order)

    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setattr(flashinfer, "nvfp4_block_scale_interleave", interleave)
    monkeypatch.setattr(fp4_quantization, "block_scale_interleave", interleave)
    monkeypatch.setattr(_custom_ops, "gptq_marlin_repack", repack)
    monkeypatch.setattr(gemm, "_ELEMENTS", 1)  # so that even these are decoded in pieces
    return SimpleNamespace(fp4=nvfp4_emulation_utils, quant=quant_utils, marlin=marlin_utils_test)


def random_nvfp4(vllm, *shape):
    """Packed values, block scales, global scales, and the matrices that they stand for."""
    packed = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    scales = torch.rand(*shape[:-1], shape[-1] // 16).mul(200).add(8).to(FP8)
    overall = torch.rand(shape[:-2]).add(1) / 5000
    values = vllm.fp4.dequantize_to_dtype(packed, scales, overall, torch.float32, swizzle=False)
    return packed, scales, overall, values


def to_nvfp4(vllm, values, divisor):
    return vllm.fp4.ref_nvfp4_quant_dequant(values, torch.tensor(1 / divisor), 16)


def dense(x, outputs, weights, **scalars):
    weights = {name: torch.atleast_1d(each.detach()) for name, each in weights.items()}
    tensors = {"output": torch.zeros(len(x), outputs, dtype=HALF), "input": x}
    return snapshot_of("quantized_linear", scalars | {"outputs": outputs}, weights, **tensors)


def loaded(kernel, layer_settings=(), **weights):
    """A layer's parameters after a kernel class's `process_weights_after_loading`."""
    from vllm.model_executor.kernels import linear

    layer = torch.nn.Module()
    vars(layer).update(layer_settings)
    for name, each in weights.items():
        layer.register_parameter(name, torch.nn.Parameter(each.clone(), requires_grad=False))
    this = object.__new__(getattr(linear, kernel))
    this.layer_param_names = ["weight", "weight_scale", "input_scale", "input_scale_ub"]
    this.process_weights_after_loading(layer)
    return {name: linears.readable(name, each, kernel) for name, each in layer.named_parameters()}


def test_quantising_activations_matches_vllm_at_ties_and_in_saturation(vllm):
    x = torch.randn(64, 32) * torch.logspace(-5, 3, 64)[:, None]
    x[0, :9] = torch.tensor([0.25, 0.75, -1.25, 1.75, 2.5, -3.5, 5, 6, 0])
    close(nvfp4.rounded(x * 64) / 64, to_nvfp4(vllm, x, 1 / 64), atol=0)


@pytest.mark.parametrize(
    ("kernel", "outputs", "inputs"),
    [
        ("EmulationNvFp4LinearKernel", 200, 80),
        ("CutlassNvFp4LinearKernel", 200, 80),  # which it pads, in both
        ("FlashInferCutlassNvFp4LinearKernel", 200, 80),
        ("FlashInferCudnnNvFp4LinearKernel", 200, 80),
        ("FlashInferCuteDslNvFp4LinearKernel", 200, 80),
        ("FlashInferTrtllmNvFp4LinearKernel", 256, 128),
        ("MarlinNvFp4LinearKernel", 200, 80),
    ],
)
def test_a_dense_nvfp4_layer(vllm, kernel, outputs, inputs):
    packed, scales, overall, matrix = random_nvfp4(vllm, outputs, inputs)
    x, bias, divisor = torch.randn(5, inputs), torch.randn(outputs), INPUT_SCALES[0]
    sizes = {"output_size_per_partition": outputs, "input_size_per_partition": inputs}
    weights = {"weight": packed, "weight_scale": scales, "weight_global_scale": overall}
    weights |= {"alpha": overall * divisor, "input_global_scale_inv": torch.tensor(1 / divisor)}
    weights = loaded(kernel, sizes | {"params_dtype": HALF}, **weights, bias=bias)
    given = x if "Marlin" in kernel else to_nvfp4(vllm, x, divisor)
    snapshot = dense(x, outputs, weights, layout=linears._LAYOUTS[kernel])
    close(computed(snapshot), given @ matrix.T + bias)


@pytest.mark.parametrize(
    "backend", ["EMULATION", "VLLM_CUTLASS", "FLASHINFER_CUTLASS", "FLASHINFER_TRTLLM", "MARLIN"]
)
def test_nvfp4_experts(vllm, backend):
    from vllm.model_executor.layers.fused_moe.oracle import nvfp4 as oracle

    from nanprobe.engines.vllm.weights.expert_format import _LAYOUTS

    count, hidden, width = 4, 384, 128  # TRT-LLM pads this hidden size
    *first, w13 = random_nvfp4(vllm, count, 2 * width, hidden)
    *second, w2 = random_nvfp4(vllm, count, hidden, width)
    x, logits = torch.randn(6, hidden), torch.randn(6, count)
    rounded = (lambda x, _: x) if backend == "MARLIN" else functools.partial(to_nvfp4, vllm)
    expected = 0
    for expert, share in enumerate(cases.shares(logits).T):
        gate, up = (rounded(x, INPUT_SCALES[0]) @ w13[expert].T).chunk(2, 1)
        expected += share[:, None] * rounded(F.silu(gate) * up, INPUT_SCALES[1]) @ w2[expert].T

    config = SimpleNamespace(moe_parallel_config=SimpleNamespace(enable_eplb=False))
    config.hidden_dim = config.hidden_dim_unpadded = hidden
    layer = SimpleNamespace(moe_config=config, activation=SimpleNamespace(is_gated=True))
    layer.num_experts, layer.hidden_size, layer.params_dtype = count, hidden, HALF
    layer.intermediate_size_per_partition = width
    a13, a2 = torch.full((count, 2), INPUT_SCALES[0]), torch.full((count,), INPUT_SCALES[1])
    kind = oracle.NvFp4MoeBackend[backend]
    w1, s1, g1, a1, w2, s2, g2, a2 = oracle.convert_to_nvfp4_moe_kernel_format(
        kind, layer, *first, a13, *second, a2, is_act_and_mul=True
    )
    given = oracle.make_nvfp4_moe_quant_config(kind, s1, s2, g1, g2, a1, a2)
    if "CUTLASS" in backend or "TRTLLM" in backend:
        from vllm.model_executor.layers.fused_moe.experts.cutlass_moe import CutlassExpertsFp4

        folded = {"w13_weight_scale_2": g1, "w2_weight_scale_2": g2}
        folded |= {"w13_input_scale": a1, "w2_input_scale": a2}
        CutlassExpertsFp4.process_weights_after_loading(None, SimpleNamespace(**folded))

    small = {name: getattr(given, name) for name in ("g1_alphas", "g2_alphas")}
    if backend != "MARLIN":
        small |= {name: getattr(given, name).reshape(-1) for name in ("a1_gscale", "a2_gscale")}
    large = {"w1": w1, "w2": w2, "w1_scale": s1, "w2_scale": s2}
    weights = cases.by_expert(**large) | {f"experts.{name}": each for name, each in small.items()}
    scalars = cases.MOE | {"layout": _LAYOUTS["NVFP4", backend], "local_experts": count}
    scalars["arguments"] = {name: name for name in small | large}
    scalars["activation_scale"] = "none" if backend == "MARLIN" else "static"
    snapshot = snapshot_of(
        "moe", scalars, weights, output=x.to(HALF), input=x, router_logits=logits
    )
    close(computed(snapshot), expected)


@pytest.mark.parametrize("outlier", [1, 30])
def test_the_nvfp4_tolerance_allows_for_a_kernel_that_rounds_in_its_own_way(vllm, outlier):
    """It breaks ties as vLLM's quantiser does, and stores each intermediate in bfloat16."""
    x = torch.randn(512, 1024)
    x[:, :4] *= outlier
    x = values = x.to(HALF)
    weights, scalars = {}, {"layers": ["up", "down"], "function": {"name": "silu_and_mul"}}
    for name, shape in (("up", (512, 1024)), ("down", (1024, 256))):
        packed, scales, overall, matrix = random_nvfp4(vllm, *shape)
        divisor = 2.0 ** int((values.abs().max() / 1000).log2())  # which gives the most ties
        values = (to_nvfp4(vllm, values.float(), divisor) @ matrix.T).to(HALF)
        values = F.silu(values[:, :256]) * values[:, 256:] if name == "up" else values
        stored = {"weight": packed, "weight_scale": scales, "weight_global_scale": overall[None]}
        stored["input_global_scale_inv"] = torch.tensor([1 / divisor])
        weights |= {f"{name}.{key}": each for key, each in stored.items()}
        scalars[f"{name}.layout"] = "nvfp4.plain"
    result = measure(snapshot_of("mlp", scalars, weights, output=values, input=x), range(512))
    print(result)  # for the table in docs/reference/references.md
    assert (result.format, result.agrees) == ("NVFP4", True)
    assert result.error > 0.05


@pytest.mark.parametrize("group", [32, 128, -1])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_int4_in_marlins_tiles(vllm, group, has_zero_points):
    from vllm.scalar_type import scalar_types

    if has_zero_points:
        made = vllm.marlin.awq_marlin_quantize(torch.randn(256, 192), scalar_types.uint4, group)
    else:
        made = vllm.marlin.marlin_quantize(torch.randn(256, 192), scalar_types.uint4b8, group)
    matrix, *stored = made
    weights = dict(
        zip(("weight_packed", "weight_scale", "weight_zero_point"), stored, strict=False)
    )
    close(computed(dense(torch.eye(256), 192, weights, layout="int4.marlin")), matrix)


@pytest.mark.parametrize(
    ("weight_group", "input_group"),
    [((-1, -1), None), ((-1, -1), (-1, -1)), ((1, -1), (1, -1)), ((128, 128), (1, 128))],
    ids=["static", "by batch", "by row", "by block"],
)
def test_a_dense_fp8_layer(vllm, weight_group, input_group):
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    def quantised(values, group):
        sizes = zip(group, values.shape, strict=True)
        group = vllm.quant.GroupShape(*(size if step < 0 else step for step, size in sizes))
        stored = vllm.quant.scaled_quantize(values, group, FP8)
        return *stored, vllm.quant.scaled_dequantize(*stored, group)

    is_block = weight_group[0] > 1
    outputs, x = 256 if is_block else 200, torch.randn(5, 384) * torch.arange(1, 6)[:, None]
    weight, scale, matrix = quantised(torch.randn(outputs, 384) / 20, weight_group)
    if is_block:
        stored = fp8_utils.process_fp8_weight_block_strategy(weight, scale)
        weights = dict(zip(("weight", "weight_scale_inv"), stored, strict=True))
        scalars = {"layout": "fp8.plain", "block_shape": list(weight_group)}
    else:
        weight, scale, _ = fp8_utils.process_fp8_weight_channel_strategy(weight, scale)
        weights = loaded("CutlassFP8ScaledMMLinearKernel", weight=weight, weight_scale=scale)
        scalars = {"layout": "fp8.transposed"}
    _, input_scale, given = quantised(x, input_group or (-1, -1))
    weights |= {} if input_group else {"input_scale": input_scale}
    scalars["activation_scale"] = "batch" if input_group == (-1, -1) else "row"
    snapshot = dense(x, outputs, weights, **scalars)
    close(computed(snapshot), given @ matrix.T)
    assert compared(edited(snapshot, {"layout": "unknown"})).verdict == "unavailable"


@pytest.mark.parametrize(
    ("kernel", "rows", "is_rounded_up"),
    [
        ("DeepGemmFp8BlockScaledMMKernel", 5, True),  # Blackwell's default
        ("FlashInferFp8DeepGEMMDynamicBlockScaledKernel", 31, False),  # and Hopper's
        ("FlashInferFp8DeepGEMMDynamicBlockScaledKernel", 32, True),
    ],
)
def test_a_dense_fp8_layer_on_deepgemm(monkeypatch, kernel, rows, is_rounded_up):
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.third_party.deep_gemm.utils import math as casts

    is_blackwell = kernel.startswith("DeepGemm")
    transform = functools.partial(deep_gemm_scales, is_packed=is_blackwell)
    monkeypatch.setattr(fp8_utils, "transform_sf_into_required_layout", transform)
    spread = torch.rand(2, 5).mul(8).exp2().repeat_interleave(128, 0).repeat_interleave(128, 1)
    codes, scales = casts.per_block_cast_to_fp8(torch.randn(256, 640) * spread, use_ue8m0=True)
    matrix = codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    stored = fp8_utils.deepgemm_post_process_fp8_weight_block(codes, scales, (128, 128), True)
    assert (stored[1].dtype == torch.int32) == is_blackwell

    own = SimpleNamespace(use_deep_gemm_e8m0=True)
    threshold = linears._power_of_two_from_rows(
        own if is_blackwell else SimpleNamespace(fallback=own)
    )
    scalars = {"layout": linears._LAYOUTS[kernel], "block_shape": [128, 128]}
    x, weights = (
        torch.randn(rows, 640),
        dict(zip(("weight", "weight_scale_inv"), stored, strict=True)),
    )
    snapshot = dense(x, 256, weights, power_of_two_from_rows=threshold, **scalars)
    values, steps = casts.per_token_cast_to_fp8(x, use_ue8m0=is_rounded_up)
    expected = (values.float() * steps.repeat_interleave(128, 1)) @ matrix.T
    assert (computed(snapshot) - expected).norm() < 2e-3 * expected.norm()
