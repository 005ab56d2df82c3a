"""Answers torch's questions about a GPU, so that vLLM's own CUDA platform can decide unchanged."""

import ctypes
import os
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rig import environment
from rig.gpus import GPUS_IN_A_HOST


def install() -> None:
    """Must precede the import of vLLM."""
    gpu = environment.gpu()
    ctypes.CDLL(os.environ[environment.LIBCUDA])
    os.environ.update(gpu.flashinfer_variables())
    environment.platform_plugin = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"
    properties = SimpleNamespace(
        name=gpu.name,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        multi_processor_count=gpu.multiprocessors,
        total_memory=gpu.memory,
        is_integrated=False,
    )
    cuda: Any = torch.cuda
    cuda.get_device_properties = lambda device=None: properties
    cuda.current_device = lambda: 0
    cuda._device_count_nvml = lambda: GPUS_IN_A_HOST


class WithoutMemory(TorchFunctionMode):
    """Puts on the meta device whatever is asked for on a GPU."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "meta"
        return func(*args, **kwargs)
