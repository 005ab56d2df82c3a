"""Launches the Triton kernels. Each has one variant, so nothing compiles while serving."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import triton

from nanprobe.device import layout
from nanprobe.device.kernels.entry import GATHERED_SHARE, PACKED_SHARE, begin_kernel, probe_kernel
from nanprobe.device.kernels.words import TAG
from nanprobe.device.launch import Launch, has_packed_rows

INTERPRETED = not isinstance(probe_kernel, triton.JITFunction)
# Enough to fill the largest GPU, and few enough that one atomic each costs nothing.
_MAX_PROGRAMS = 4 if INTERPRETED else 1024
# Left alone, ptxas gives the cold path 255 registers, and the scan loses half its occupancy. At
# this cap only the cold path spills. Triton's AMD backend has no such option.
NVIDIA_OPTIONS = {"maxnreg": 128}
_OPTIONS = {} if torch.version.hip else NVIDIA_OPTIONS


def begin(ledger: torch.Tensor, words: Sequence[int]) -> None:
    with torch.cuda.device_of(ledger):  # Triton launches on the current device
        begin_kernel[(1,)](*begin_arguments(ledger, words))


def probe(ledger: torch.Tensor, arena: torch.Tensor, launch: Launch, call: Sequence[int]) -> None:
    programs = min(_MAX_PROGRAMS, max(map(_shares, launch.tensors[: launch.scans]), default=0))
    grid = (programs + 1, max(launch.scans, 1))  # the extra program notes that the site ran
    with torch.cuda.device_of(ledger):
        probe_kernel[grid](*probe_arguments(ledger, arena, launch, call), **_OPTIONS)


def begin_arguments(ledger: torch.Tensor, words: Sequence[int]) -> tuple[Any, ...]:
    return ledger, _tagged(words), layout.FINGERPRINT


def probe_arguments(
    ledger: torch.Tensor, arena: torch.Tensor, launch: Launch, call: Sequence[int]
) -> tuple[Any, ...]:
    words = _tagged(launch.call_words(call, arena.nbytes))
    return ledger, arena, words, _tagged(launch.operand_words()), layout.FINGERPRINT


def _shares(tensor: torch.Tensor) -> int:
    is_packed = has_packed_rows(tensor.shape, tensor.stride(), tensor.itemsize)
    return -(-tensor.numel() // int((PACKED_SHARE if is_packed else GATHERED_SHARE).value))


def _tagged(words: Iterable[int]) -> tuple[int, ...]:
    tag = TAG.value
    return tuple([word << 1 | tag for word in words])
