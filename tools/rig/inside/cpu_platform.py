"""What a vLLM platform must override to compute on the CPU, whichever GPU it describes."""

import importlib
from importlib.util import find_spec
from typing import Any

import torch
from vllm.platforms.interface import DeviceCapability

from rig import environment, graphs
from rig.inside import loopback

DEVICE_MEMORY = 8 << 30
# No release has all four.
_EXTENSIONS = ("vllm._C", "vllm._C_stable_libtorch", "vllm._moe_C", "vllm._moe_C_stable_libtorch")


class OnTheCpu:
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    device_control_env_var = "RIG_VISIBLE_DEVICES"
    # Keeps the C++ compiler away from the small helpers that vLLM compiles in every mode.
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls) -> None:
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
        compilation.pass_config.fuse_allreduce_rms = False
        if hasattr(vllm_config.kernel_config, "enable_jit_warmup"):
            vllm_config.kernel_config.enable_jit_warmup = False
        # Norms, RoPE and activations use vLLM's PyTorch forms, as they do under Inductor.
        compilation.custom_ops = ["none"]

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "rig.inside.communicator.RigCommunicator"

    @classmethod
    def get_compile_backend(cls) -> str:
        return "inductor"

    @classmethod
    def is_current_stream_capturing(cls) -> bool:
        return graphs.is_capturing()

    @classmethod
    def graph_pool_handle(cls) -> tuple[int, int]:
        return (0, 0)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "CPU rig"

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
        return DeviceCapability(*environment.gpu().capability)

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return 0

    @classmethod
    def current_device(cls) -> torch.device:
        return torch.device("cpu")

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is only one device."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """vLLM seeds the CPU's generator itself."""
