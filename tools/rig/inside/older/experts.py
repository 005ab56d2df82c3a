"""Where 0.18 and 0.20 keep the MoE's parts, and which formats run up to 0.27."""

from importlib.util import find_spec
from typing import Any

from rig.inside.modules import patchable

_MOE = "vllm.model_executor.layers.fused_moe"


def runner_module() -> Any:
    name = f"{_MOE}.runner.default_moe_runner"
    return patchable(name) if find_spec(name) else None


def has_other_formats() -> bool:
    """Whether the stand-ins for Marlin, FP8 and dense NVFP4 fit. They follow 0.35 alone."""
    return find_spec("vllm.v1.worker.gpu_model_runner") is None


def triton_module() -> Any:
    """The module of `TritonExperts`, if it has none of its own yet."""
    if find_spec(f"{_MOE}.experts.triton_moe"):
        return None
    # 0.18 chooses and builds the kernel on the platforms that it knows, and on no other.
    patchable(f"{_MOE}.oracle.unquantized", as_cuda=True)
    patchable(f"{_MOE}.unquantized_fused_moe_method", as_cuda=True)
    return patchable(f"{_MOE}.fused_moe")


def choose_trtllm_nvfp4() -> None:
    """The earlier releases run on a platform that vLLM does not know, and has no kernel for."""
    module = patchable(f"{_MOE}.experts.trtllm_nvfp4_moe", as_cuda=True)
    module.TrtLlmNvFp4ExpertsBase._supports_current_device = staticmethod(lambda: True)
    # 0.18 asks for a hidden size that is a multiple of 512, and cannot yet pad the rig's.
    if runner_module():
        module.TrtLlmNvFp4ExpertsBase._supports_shape = staticmethod(lambda hidden_dim: True)
