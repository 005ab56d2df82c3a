"""A vLLM platform that describes a Blackwell GPU and computes on the CPU."""

import ctypes
import importlib
import os
from importlib.util import find_spec
from typing import Any

import torch
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

from rig import environment, graphs
from rig.inside import loopback

DEVICE_MEMORY = 8 << 30
# No release has all four.
_EXTENSIONS = ("vllm._C", "vllm._C_stable_libtorch", "vllm._moe_C", "vllm._moe_C_stable_libtorch")


class RigPlatform(Platform):  # type: ignore[misc]
    # The CPU and out-of-tree values would each steer vLLM away from its GPU code.
    _enum = PlatformEnum.UNSPECIFIED
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    device_control_env_var = "RIG_VISIBLE_DEVICES"
    # Keeps the C++ compiler away from the small helpers that vLLM compiles in every mode.
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls) -> None:
        ctypes.CDLL(os.environ[environment.LIBCUDA])
        for name in filter(find_spec, _EXTENSIONS):
            importlib.import_module(name)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        # The first of the platform's hooks to run in the API server, which opens the first store.
        loopback.install()
        parallel, compilation = vllm_config.parallel_config, vllm_config.compilation_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "rig.inside.worker.RigWorker"
        parallel.disable_custom_all_reduce = True
        if hasattr(vllm_config.kernel_config, "enable_jit_warmup"):
            vllm_config.kernel_config.enable_jit_warmup = False
        # Norms, RoPE and activations use vLLM's PyTorch forms, as they do under Inductor.
        compilation.custom_ops = ["none"]
        if compilation.compile_sizes is None:
            compilation.compile_sizes = []
        # vLLM imports these passes on CUDA and ROCm only.
        passes = compilation.pass_config
        passes.fuse_act_quant = passes.fuse_norm_quant = passes.fuse_allreduce_rms = False

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        default = "FLASHINFER_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"
        return str((selected_backend or AttentionBackendEnum[default]).get_path())

    @classmethod
    def get_mla_prefill_backend_cls(cls, *_: Any, **__: Any) -> Any:
        from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

        return MLAPrefillBackendEnum.FLASH_ATTN.get_class()

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "rig.inside.communicator.RigCommunicator"

    @classmethod
    def get_static_graph_wrapper_cls(cls) -> str:
        return "vllm.compilation.cuda_graph.CUDAGraphWrapper"

    @classmethod
    def get_compile_backend(cls) -> str:
        return "inductor"

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return True

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        return True

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    @classmethod
    def is_current_stream_capturing(cls) -> bool:
        return graphs.is_capturing()

    @classmethod
    def supports_fp8(cls) -> bool:
        return True

    @classmethod
    def graph_pool_handle(cls) -> tuple[int, int]:
        return (0, 0)

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "CPU rig"

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        return DeviceCapability(10, 0)

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return DEVICE_MEMORY

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return 0

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        # Persistent Triton kernels launch this many programs, which the interpreter runs in turn.
        return 2

    @classmethod
    def current_device(cls) -> torch.device:
        return torch.device("cpu")

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is only one device."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """vLLM seeds the CPU's generator itself."""
