"""MXFP4: E2M1 values as in NVFP4, and a power of two for every 32 of them."""

import functools

import torch
from torch import Tensor

BLOCK = 32
# In OpenAI's Triton kernels on Hopper, 16 bits hold four codes. These are each one's bits.
_HOPPER_BITS = ((15, 8, 7, 6), (12, 5, 4, 3), (9, 2, 1, 0), (14, 11, 10, 13))


def scales(stored: Tensor) -> Tensor:
    """Read bytes as E8M0, whatever their dtype says."""
    return stored.view(torch.float8_e8m0fnu).float()


def packed_scales(words: Tensor, groups: int) -> Tensor:
    """Read DeepGEMM's scales. Each int32 holds four of a row's, and the last may have padding."""
    return scales(words.flatten().view(torch.uint8).view(len(words), -1)[:, :groups])


def hopper_codes(stored: Tensor) -> Tensor:
    """Unpack Triton's bytes `[2 * inputs, outputs / 4]` into codes as `[outputs, inputs]`."""
    halves = stored.T.contiguous().view(torch.int16).int() & 0xFFFF
    codes = _hopper_table().index_select(0, halves.flatten())
    # Output tile, output thread, input tile, output pair, input thread, 16 inputs, which of two
    # neighbouring inputs, input half, output half.
    tiled = codes.view(len(halves) // 4, 4, -1, 2, 4, 4, 2, 2, 2)
    return tiled.permute(0, 8, 1, 3, 2, 5, 7, 4, 6).reshape(len(halves) * 4, -1)


def hopper_scales(stored: Tensor) -> Tensor:
    """Reorder Triton's scales from `[inputs, outputs / 32]` to `[outputs, inputs / 32]`."""
    by_warp = stored.T.view(torch.uint8)
    tiled = by_warp.reshape(len(by_warp) // 8, 8, -1, 2, 8, 2, 2)
    return tiled.permute(0, 3, 1, 6, 4, 2, 5).reshape(len(by_warp) * BLOCK, -1)


@functools.cache
def _hopper_table() -> Tensor:
    """List the four codes in each pattern of 16 bits."""
    patterns = torch.arange(1 << 16, device="cpu")[:, None, None]
    bits = patterns >> torch.tensor(_HOPPER_BITS, device="cpu") & 1
    return (bits * torch.tensor([8, 4, 2, 1], device="cpu")).sum(2).to(torch.uint8)
