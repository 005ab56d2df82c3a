"""Seams that the rig does not run, checked against the classes of the installed vLLM."""

import importlib
from types import SimpleNamespace

import pytest
import torch

from nanprobe.engines.vllm import other_backends
from nanprobe.engines.vllm.weights import expert_format, linears
from nanprobe.operations.moe.kernels import trtllm
from tests.engines.vllm.support.moe_layer import Names, Runner

pytestmark = pytest.mark.slow
pytest.importorskip("vllm")


def fused_moe(name):
    return importlib.import_module(f"vllm.model_executor.layers.fused_moe.{name}")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "batch"),
        ({"per_act_token_quant": True}, "row"),
        ({"block_shape": [128, 128]}, "row"),
        ({"a1_scale": torch.ones(()), "a2_scale": torch.ones(())}, "static"),
    ],
)
def test_which_fp8_configurations_share_a_scale_over_the_batch(options, expected):
    runner, scale = Runner(None, backend=Names.TRITON), torch.ones(16)
    config = fused_moe("config").fp8_w8a8_moe_quant_config(scale, scale, **options)
    runner.routed_experts.quant_method.moe_quant_config = config
    assert expert_format.describe(runner)["activation_scale"] == expected
    assert config.act_scale_is_tensor_wide(config.a1_scale) == (expected == "batch")


@pytest.mark.parametrize(
    ("key", "expected"), [("kFp8DynamicTensorSym", "batch"), ("kFp8DynamicTokenSym", "row")]
)
def test_the_same_for_a_dense_layer(key, expected):
    from vllm.model_executor.layers.quantization.utils import quant_utils

    config = SimpleNamespace(activation_quant_key=getattr(quant_utils, key))
    layer = torch.nn.Module()
    layer.quant_method = SimpleNamespace(fp8_linear=SimpleNamespace(config=config))
    assert linears.activation_scale(layer) == expected


def test_every_backend_with_a_named_layout_exists():
    backends = {
        "unquantised": fused_moe("oracle.unquantized").UnquantizedMoeBackend,
        "FP8": fused_moe("oracle.fp8").Fp8MoeBackend,
        "NVFP4": fused_moe("oracle.nvfp4").NvFp4MoeBackend,
        "INT4": fused_moe("oracle.int_wna16").WNA16MoEBackend,
        "MXFP4": fused_moe("oracle.mxfp4").Mxfp4MoeBackend,
    }
    assert all(name in backends[form].__members__ for form, name in expert_format._LAYOUTS)
    kernels = importlib.import_module("vllm.model_executor.kernels.linear")
    assert linears._LAYOUTS.keys() <= vars(kernels).keys()


def test_the_name_of_a_fallback():
    assert hasattr(fused_moe("experts.fallback").FallbackExperts, "_select_experts_impl")


def test_replay_has_flashinfers_codes_for_activations_and_routing():
    from vllm.model_executor.layers.quantization.utils import flashinfer_utils

    activations, methods = (
        fused_moe("activation").MoEActivation,
        fused_moe("config").RoutingMethodType,
    )
    code_of = flashinfer_utils.activation_to_flashinfer_int
    assert {x: code_of(activations[x.upper()]) for x in trtllm._ACTIVATIONS} == trtllm._ACTIVATIONS
    assert {name: methods[name] for name in trtllm._ROUTING} == trtllm._ROUTING


def test_asking_about_backends_uses_up_no_warning_and_asks_no_server(monkeypatch):
    from vllm.logger import init_logger
    from vllm.utils import flashinfer

    asked, lines = [], []
    monkeypatch.setattr(flashinfer.requests, "get", lambda *args, **_: asked.append(args))
    monkeypatch.setattr(flashinfer, "has_flashinfer_cubin", lambda: False)
    logger = init_logger("vllm.asked")
    monkeypatch.setattr(logger, "handle", lambda record: lines.append(record.getMessage()))
    flashinfer.has_nvidia_artifactory.cache_clear()
    flashinfer.supports_trtllm_attention.cache_clear()
    with other_backends._without_a_trace():
        logger.warning("false")
        logger.warning_once("true later", scope="process")
        with pytest.raises(OSError):  # noqa: PT011
            flashinfer.supports_trtllm_attention()
    assert (asked, lines, flashinfer.supports_trtllm_attention.cache_info().currsize) == ([], [], 0)
    logger.warning_once("true later", scope="process")
    assert lines == ["true later"]
