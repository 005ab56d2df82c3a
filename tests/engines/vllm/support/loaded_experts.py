"""Has a running worker load one more layer of experts, which is described but never run.

So a format needs neither a checkpoint nor a stand-in for its kernel. vLLM chooses the kernel and
transforms the weights, and the expected output comes from the weights as they were before.
"""

import contextlib
import functools
import io
import math
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.nn.functional as F

from rig import marlin, nvfp4

EXPERTS, TOP_K = 4, 2
_QUANTIZATION = "vllm.model_executor.layers.quantization"


@dataclass(frozen=True)
class Layer:
    quantization: dict  # as in config.json
    hidden: int = 256
    width: int = 128
    backend: str = "auto"
    options: dict = field(default_factory=dict)  # for vLLM's factory

    def load(self, engine):
        """Returns the parameters as a checkpoint has them, a snapshot's scalars and its weights."""
        [saved] = engine.on_workers(self._load)
        return torch.load(saved)

    def _load(self, worker):
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.fused_moe import FusedMoEFactory
        from vllm.model_executor.layers.quantization import get_quantization_config
        from vllm.utils.torch_utils import set_default_torch_dtype

        from nanprobe.engines.vllm.sites import moe
        from nanprobe.engines.vllm.weights import expert_format

        config, name = worker.vllm_config, f"extra{id(self)}.experts"
        kind = get_quantization_config(self.quantization["quant_method"])
        with (
            set_current_vllm_config(config),
            set_default_torch_dtype(torch.bfloat16),
            mock.patch.object(config.kernel_config, "moe_backend", self.backend),
            mock.patch.dict(config.compilation_config.static_forward_context),
            _deep_gemm() if self.backend == "deep_gemm" else _triton_on_hopper(),
        ):
            options = self.options | {"quant_config": kind.from_config(dict(self.quantization))}
            runner = FusedMoEFactory(
                EXPERTS, TOP_K, self.hidden, self.width, prefix=name, **options
            )
            experts = runner.routed_experts
            given = {name: self._fill(name, each.data) for name, each in experts.named_parameters()}
            experts.quant_method.process_weights_after_loading(experts)
            scalars = expert_format.describe(runner) | moe._weight_scalars(runner)
            weights = expert_format.tensors_of(experts).tensors
        torch.save((given, scalars, weights), saved := io.BytesIO())  # pickle refuses FP8
        return io.BytesIO(saved.getvalue())

    def expected(self, given, x, logits):
        scores = logits.softmax(1)
        shares = scores * (scores >= scores.topk(TOP_K).values[:, -1:])
        shares /= shares.sum(1, keepdim=True)
        total = 0
        for expert in range(EXPERTS):
            hidden = self._activate(_linear(given, "w13", expert, x))
            total += shares[:, [expert]] * _linear(given, "w2", expert, hidden)
        return total[:, : self.hidden]

    def _activate(self, both):
        from vllm.model_executor.layers import activation

        options = self.options
        if options.get("activation") == "swigluoai":
            constants = mock.Mock(alpha=1.702, limit=7.0)
            return activation.SwigluOAIAndMul.forward_native(constants, both)
        if options.get("activation") == "situ":
            beta, linear_beta = (options[f"activation_situ_{x}"] for x in ("beta", "linear_beta"))
            constants = mock.Mock(beta=beta, linear_beta=linear_beta)
            return activation.SituAndMul.forward_native(constants, both)
        (gate, up), limit = both.chunk(2, 1), options.get("swiglu_limit", math.inf)
        return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)

    def _fill(self, name, tensor):
        """Padding too: a decoder that mistakes where it lies must not find zeros there."""
        uniform = torch.rand(tensor.shape, dtype=torch.float32)
        if "scale" in name:  # powers of two, which DeepGEMM's loader leaves as they are
            exponents = (4 * uniform).floor() - 7
            tensor.copy_(exponents + 127 if tensor.dtype == torch.uint8 else exponents.exp2())
        elif tensor.is_floating_point():
            tensor.copy_(4 * torch.randn(tensor.shape))
        elif "shape" not in name:
            tensor.view(torch.uint8).random_(256)
        return tensor.clone()


def _linear(given, matrix, expert, x):
    own = {k.removeprefix(f"{matrix}_"): v[expert] for k, v in given.items() if matrix in k}
    scales = own.get("weight_scale_inv", own.get("weight_scale"))
    values = own.get("weight", own.get("weight_packed"))
    if values.dtype == torch.uint8:
        values, scales = nvfp4.unpack(values), (scales - 127.0).exp2()
    elif values.dtype == torch.int32:
        zero = marlin.unpack(own["weight_zero_point"].T).T
        values = marlin.unpack(values)
        values = values - zero.repeat_interleave(values.shape[1] // zero.shape[1], 1)
    for axis in (0, 1):
        scales = scales.repeat_interleave(values.shape[axis] // scales.shape[axis], axis)
    x = F.pad(x, (0, values.shape[1] - x.shape[1]))
    return x @ (values.float() * scales.float()).T + own.get("bias", torch.zeros(())).float()


def _triton_on_hopper():
    """OpenAI's kernels ask Triton's driver for the GPU."""
    from triton.backends.compiler import GPUTarget
    from triton.language import target_info

    return mock.patch.object(target_info, "current_target", return_value=GPUTarget("cuda", 90, 32))


@contextlib.contextmanager
def _deep_gemm():
    """DeepGEMM as it is where there is a CUDA compiler."""
    experts = "vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe"
    with contextlib.ExitStack() as patches:
        for name, replacement in {
            f"{experts}.is_deep_gemm_supported": lambda: True,
            f"{experts}.get_mk_alignment_for_contiguous_layout": lambda: [128, 128],
            "vllm.utils.deep_gemm.is_deep_gemm_e8m0_used": lambda: True,
            f"{_QUANTIZATION}.utils.fp8_utils.is_deep_gemm_e8m0_used": lambda: True,
            f"{_QUANTIZATION}.utils.fp8_utils.transform_sf_into_required_layout": functools.partial(
                deep_gemm_scales, is_packed=_is_blackwell()
            ),
        }.items():
            patches.enter_context(mock.patch(name, replacement))
        yield


def _is_blackwell():
    from vllm.platforms import current_platform

    return current_platform.is_device_capability_family(100)


def deep_gemm_scales(sf, mn, recipe, is_packed, **_):
    """Stands for DeepGEMM's CUDA transform, with its own packing. Hopper's changes nothing."""
    from vllm.third_party.deep_gemm.utils.math import pack_ue8m0_to_int

    if not is_packed:
        return sf
    by_row = F.pad(sf.repeat_interleave(recipe[1], 1)[:, :mn], (0, -sf.shape[2] % 4))
    return pack_ue8m0_to_int(by_row).mT.contiguous().mT
