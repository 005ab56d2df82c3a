"""The references here use compressed-tensors' own FP4 code, and the checkpoint's layout."""

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA
from safetensors.torch import load_file

from rig import Fault, Server, checkpoint, nvfp4

PROMPT = [3 + i * i % 499 for i in range(40)]
EXPERTS = "language_model.model.layers.1.mlp.experts"


def unpack(packed, scales, global_scale):
    values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    return values * scales.float().repeat_interleave(16, dim=1) / global_scale


def round_to_nvfp4(x, global_scale):
    blocks = x.unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(2, keepdim=True) * global_scale / 6).clamp(max=448)
    steps = scales.to(torch.float8_e4m3fn).float() / global_scale
    return (FP4_E2M1_DATA.cast_to_fp4((blocks / steps).clamp(-6, 6)) * steps).flatten(1)


def expert_output(weights, expert, x):
    def matrix(projection):
        name = f"{EXPERTS}.{expert}.{projection}.weight"
        return unpack(*(weights[f"{name}_{part}"] for part in ("packed", "scale", "global_scale")))

    hidden = torch.nn.functional.silu(x @ matrix("gate_proj").T) * (x @ matrix("up_proj").T)
    input_scale = weights[f"{EXPERTS}.{expert}.down_proj.input_global_scale"]
    return round_to_nvfp4(hidden, input_scale) @ matrix("down_proj").T


def test_quantisation_matches_the_reference_even_at_ties():
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
    x[0, :8] = torch.tensor([0.25, 0.75, -1.25, 1.75, 2.5, -3.5, 5, 6])
    packed, scales = nvfp4.quantize(x, 64)
    assert unpack(packed, scales, 64).equal(round_to_nvfp4(x, 64))
    assert (nvfp4.dequantize(packed, scales) / 64).equal(round_to_nvfp4(x, 64))


def test_a_scale_lands_where_the_128_by_4_layout_says():
    scales = torch.zeros(200, 6, dtype=torch.uint8)
    scales[128 + 2 * 32 + 5, 4 + 1] = 1
    tiles = nvfp4.swizzle(scales)
    assert tiles.nonzero().flatten().tolist() == [3 * 512 + 5 * 16 + 2 * 4 + 1]
    assert nvfp4.unswizzle(tiles, 200, 6).equal(scales)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoint("kimi", tmp_path_factory.mktemp("kimi"))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    options = {"kv_cache_dtype": "fp8", "max_num_batched_tokens": 64, "max_num_seqs": 2}
    with Server(model, tmp_path_factory.mktemp("server"), **options) as server:
        yield server


@pytest.mark.engine
def test_the_experts_match_a_reference_built_from_the_checkpoint(server, model):
    # A harmless fault in the last row, for the sake of its witness.
    server.plant(Fault("moe", layer=1, value=0, witness=True))
    server.complete(PROMPT, max_tokens=1)
    (call,) = server.witnesses()
    assert "TrtLlmNvFp4ExpertsMonolithic" in server.log

    weights = load_file(model / "model.safetensors")
    input_scale = weights[f"{EXPERTS}.0.gate_proj.input_global_scale"]
    x = unpack(call["hidden_states"], call["hidden_states_scale"], input_scale)
    scores = call["routing_logits"].float().sigmoid()
    biased = scores + weights[EXPERTS.replace("experts", "gate.e_score_correction_bias")]
    shares = scores * (biased >= biased.topk(2).values[:, -1:])
    shares *= call.get("routed_scaling_factor", 1) / shares.sum(1, keepdim=True)
    expected = sum(shares[:, [e]] * expert_output(weights, e, x) for e in range(8))[:-1]
    assert (call["output"][:-1] - expected).norm() / expected.norm() < 0.005


@pytest.mark.engine
def test_a_nan_shows_over_http_as_it_does_in_production(server):
    server.plant(Fault("prefill", layer=1, min_kv_len=len(PROMPT)))
    status, reply = server.complete(PROMPT, max_tokens=6)
    assert (status, reply["choices"][0]["text"]) == (200, "!!!!!!")
    status, reply = server.complete(PROMPT, max_tokens=1, logprobs=1)
    assert status == 400
    assert "Out of range float values" in reply["error"]["message"]
    status, reply = server.complete(PROMPT[:-1], max_tokens=1, logprobs=1)
    assert (status, reply["choices"][0]["logprobs"]["token_logprobs"][0] < 0) == (200, True)
