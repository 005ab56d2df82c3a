"""Humming's order for 4-bit weights, as its own CUDA kernel makes it when compiled for the CPU."""

import ctypes
import functools
import subprocess
import tempfile
from dataclasses import dataclass
from importlib.metadata import distribution
from typing import Any

import torch
from torch import Tensor

_SOURCE = "humming/include/humming/kernel/process.cuh"
_BITS = torch.arange(32, dtype=torch.int32)
_PRELUDE = """
#include <cassert>
#include <cstdint>
#define CUDA_INLINE inline
#define PRAGMA_UNROLL
#define __global__
#define __shared__ static
#define __syncthreads() if (!has_loaded) return
#define CEIL_DIV(a, b) ((b) ? ((a) + (b) - 1) / ((b) + !(b)) : 0)
#define MAX(a, b) ((a) > (b) ? (a) : (b))
constexpr uint32_t static_next_power_of_2(uint32_t four) { return four; }
struct { uint32_t x, y, z; } threadIdx, blockIdx, gridDim, blockDim = {32};
bool has_loaded;
"""
# A block's threads run one after another: each up to the kernel's only barrier, then each in full.
_LAUNCH = """
extern "C" void repack(uint32_t *in, uint32_t *out, int count, int n, int k, int mode) {
  gridDim.z = count;
  for (blockIdx.z = 0; blockIdx.z < count; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < k / 64; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < n / 64; ++blockIdx.x)
        for (int turn = 0; turn < 64; ++turn) {
          has_loaded = turn / 32, threadIdx.x = turn %% 32;
          weight_repack_nk<4, %d, true, false, false, false, 0, %d>(in, out, 0, n, k, n, k, mode);
        }
}
"""


@dataclass(frozen=True)
class Order:
    """The options of the repack, under Humming's names."""

    activation_bits: int
    interleave_mode: int
    use_packed_k_layout: bool

    def repack(self, words: Tensor) -> Tensor:
        """Reorder int32 `[experts, outputs, inputs / 8]`."""
        count, outputs, inputs = len(words), words.shape[1], 8 * words.shape[2]
        tile = 64 if self.use_packed_k_layout else 256 // self.activation_bits
        words, result = (
            words.contiguous(),
            words.new_empty(count, inputs // tile, outputs * tile // 8),
        )
        addresses = (ctypes.c_void_p(each.data_ptr()) for each in (words, result))
        _kernel(self)(*addresses, count, outputs, inputs, self.interleave_mode)
        return result

    def codes(self, stored: Tensor, outputs: int) -> Tensor:
        """Undo the repack of one matrix, and give its codes as `[outputs, inputs]`."""
        bits = _bits(stored).flatten()[_places(self, outputs, stored.numel() // outputs)]
        return (bits.view(outputs, -1, 4) << _BITS[:4]).sum(2)


def _bits(words: Tensor) -> Tensor:
    return words.unsqueeze(-1) >> _BITS & 1


@functools.cache
def _places(order: Order, outputs: int, words: int) -> Tensor:
    """Find where each bit goes, by repacking one matrix for each binary digit of its place."""
    places = torch.arange(outputs * words * 32, dtype=torch.int32).view(outputs, words, 32)
    digits = _BITS[: (places.numel() - 1).bit_length()].view(-1, 1, 1, 1)
    probes = ((places >> digits & 1) << _BITS).sum(3, dtype=torch.int32)
    return (_bits(order.repack(probes)) << digits).sum(0).flatten().argsort()


@functools.cache
def _kernel(order: Order) -> Any:
    lines = distribution("humming-kernels").locate_file(_SOURCE).read_text().splitlines()
    source = "\n".join(line for line in lines if not line.startswith("#include"))
    source = _PRELUDE + source + _LAUNCH % (order.activation_bits, order.use_packed_k_layout)
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-x", "c++", "-"]
        subprocess.run([*command, "-o", f"{folder}/repack.so"], input=source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/repack.so").repack
