"""The real kernels that a snapshot can be run on. vLLM is imported only when one is launched."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from nanprobe.errors import NanprobeError
from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference.base import UnavailableError
from nanprobe.replay.native import attention, decode, moe, prefill, sampler, standalone
from nanprobe.replay.native.call import Call
from nanprobe.replay.native.release import Release


@dataclass(frozen=True)
class Kernel:
    name: str  # for --backend
    prepare: Callable[[Snapshot, Release], Call]
    recorded_as: str | None = None  # a pattern for the record's backend
    flag: str | None = None  # makes vLLM use it
    packages: tuple[str, ...] = ("vllm",)
    find_device: Callable[[], torch.device | None] = standalone.find_device


def _flash_attn(version: int) -> Kernel:
    flag = f"{_PREFILL_FLAG} FLASH_ATTN --attention-config.flash_attn_version {version}"
    return Kernel(
        f"FA{version}", partial(prefill.flash_attn_call, version), rf".*\bFA{version}\b", flag
    )


def _backend(name: str, prepare: Callable[[Snapshot, Release], Call], package: str) -> Kernel:
    return Kernel(name, prepare, f"{name}$", f"--attention-backend {name}", (package,))


_PREFILL_FLAG = "--attention-config.mla_prefill_backend"
# A snapshot is a stranger's file: it picks from this table, and never names a function itself.
KERNELS: dict[str, list[Kernel]] = {
    "mla_prefill": [
        *map(_flash_attn, (4, 3, 2)),
        Kernel(
            "TRTLLM_RAGGED",
            prefill.trtllm_ragged_call,
            "TRTLLM_RAGGED$",
            f"{_PREFILL_FLAG} TRTLLM_RAGGED",
            ("flashinfer",),
        ),
    ],
    "merge": [Kernel("MERGE_ATTN_STATES", prefill.merge_call, "merge_attn_states")],
    "mla_decode": [
        _backend("FLASHINFER_MLA", decode.flashinfer_mla_call, "flashinfer"),
        _backend("TRITON_MLA", decode.triton_mla_call, "vllm"),
    ],
    "attention": [
        _backend("TRITON_ATTN", partial(attention.attention_call, attention.triton_attn), "vllm"),
        _backend(
            "FLASH_ATTN", partial(attention.attention_call, attention.flash_attn_paged), "vllm"
        ),
    ],
    "moe": [
        Kernel(
            "FLASHINFER_TRTLLM",
            moe.trtllm_nvfp4_call,
            ".*NVFP4 FLASHINFER_TRTLLM$",
            packages=("vllm", "flashinfer"),
        )
    ],
    "sampler": [
        Kernel(
            "TRITON",
            partial(sampler.top_k_top_p_call, sampler.triton_top_k_top_p),
            ".*",
            find_device=standalone.find_device_for_triton,
        ),
        Kernel(
            "PYTORCH",
            partial(sampler.top_k_top_p_call, sampler.pytorch_top_k_top_p),
            find_device=standalone.find_device_for_triton,
        ),
    ],
}


def recorded_kernel(record: Record, operation: str) -> Kernel:
    for kernel in KERNELS.get(operation, []):
        if kernel.recorded_as and re.match(kernel.recorded_as, record.origin.backend[:200]):
            return kernel
    raise UnavailableError(f"replay cannot call {record.origin.backend}")


def named_kernel(name: str, operation: str) -> Kernel:
    kernels = {kernel.name: kernel for kernel in KERNELS.get(operation, [])}
    # vLLM's name for MLA prefill's FlashAttention, which is FA4 where that runs.
    wanted = "FA4" if name.upper() == "FLASH_ATTN" and "FA4" in kernels else name.upper()
    if wanted not in kernels:
        fix = f"Choose from {', '.join(kernels)}" if kernels else "It has none: leave --backend out"
        raise NanprobeError(f"{name} is not a backend for the operation {operation}. {fix}.")
    return kernels[wanted]
