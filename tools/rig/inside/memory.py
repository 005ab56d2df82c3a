"""Gives vLLM a device's memory to measure, and to map its extensible KV cache into.

Only the cache counts as used. Weights and activations are in the CPU's ordinary memory.
"""

from typing import Any
from unittest import mock

import torch
from vllm.utils import vmm_driver
from vllm.utils.extensible_tensor import ExtensibleTensor
from vllm.v1.worker import extensible_kv_cache, gpu_worker

from rig.inside.modules import patchable
from rig.virtual_memory import VirtualMemory

# vLLM reserves addresses for all of the memory and keeps its margin free, so most stay unmapped.
_KV_CACHE_BYTES = 128 << 20


def install() -> None:
    memory = VirtualMemory(extensible_kv_cache.KV_CACHE_MARGIN_FLOOR_BYTES + _KV_CACHE_BYTES)
    patchable(vmm_driver.__name__).CudaVmmDriver = lambda: memory
    patchable(extensible_kv_cache.__name__).ExtensibleTensor = _extensible_tensor
    patchable(gpu_worker.__name__).vmm_unavailable_reason = _try_mapping

    accelerator = patchable("torch.accelerator")
    accelerator.get_memory_info = lambda *_: (memory.free_bytes, memory.capacity)
    accelerator.memory_stats = lambda *_: {}
    accelerator.reset_peak_memory_stats = lambda *_: None
    for name in ("memory_allocated", "memory_reserved", "max_memory_allocated"):
        setattr(accelerator, name, lambda *_: 0)
    patchable("torch.cuda").set_per_process_memory_fraction = lambda *_: None


def _extensible_tensor(size: int, device: torch.device, **options: Any) -> ExtensibleTensor:
    """The class insists on a CUDA device. The driver decides which device its views are on."""
    return ExtensibleTensor(size, torch.device("cuda", 0), **options)


def _try_mapping(export_handle_types: int) -> str | None:
    """vLLM's own trial, which begins by asking torch for a GPU."""
    with mock.patch.object(torch.accelerator, "is_available", return_value=True):
        return vmm_driver.vmm_unavailable_reason(export_handle_types)
