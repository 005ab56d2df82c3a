"""Marlin's order for 4-bit weights, and for their scales, zero points and biases."""

import torch
from torch import Tensor

TILE = 16  # inputs in one row of words
SYMMETRIC_ZERO = 8


def codes(words: Tensor) -> Tensor:
    """Unpack int32 `[inputs / 16, 2 * outputs]` into 4-bit codes as `[outputs, inputs]`.

    A word is one thread's share of a 16 by 16 tile, and a warp's words cover four such tiles.
    """
    # Input tile, run of 64 outputs, output thread, input thread, tile, input pair, output half.
    stored = words.contiguous().view(torch.uint8).view(len(words), -1, 8, 4, 4, 2, 2)
    ordered = stored.permute(1, 4, 6, 2, 0, 3, 5).reshape(-1, len(words), TILE // 2)
    return torch.cat([ordered & 15, ordered >> 4], 2).flatten(1)


def group_scales(scales: Tensor) -> Tensor:
    """Reorder scales from Marlin's `[groups, outputs]` to plain `[outputs, groups]`."""
    return by_output(scales).T if len(scales) == 1 else by_group(scales)


def by_group(values: Tensor) -> Tensor:
    """Like `group_scales`, for values that are in the order of groups even if there is one."""
    return _transposed(values, 8, 8).T


def by_output(values: Tensor) -> Tensor:
    """Undo Marlin's order for a bias, or for scales with one value for each output."""
    return values.reshape(-1, 4, 4, 2).transpose(1, 2).reshape(values.shape)


def zero_points(words: Tensor) -> Tensor:
    """Unpack zero points from int32 `[groups, outputs / 8]` to `[outputs, groups]`."""
    stored = words.contiguous().view(torch.uint8)
    nibbles = torch.stack([stored & 15, stored >> 4], 2).flatten(1)
    return _transposed(_transposed(nibbles, 2, 4), 8, 8).T


def nvfp4_scales(scales: Tensor) -> Tensor:
    """Like `group_scales`, for bytes that hold bits 7 to 14 of a float16."""
    halves = (scales.view(torch.uint8).to(torch.int16) << 7).view(torch.float16)
    return _transposed(_transposed(halves, 2, 2), 8, 8).T.float()


def nvfp4_excess(dtype: torch.dtype) -> float:
    """Give the extra factor in Marlin's scales, which reads E2M1's bits as the working dtype's."""
    if dtype not in (torch.float16, torch.bfloat16):
        raise ValueError("Marlin works in float16 or bfloat16")
    return 1 / torch.finfo(dtype).smallest_normal


def _transposed(values: Tensor, rows: int, columns: int) -> Tensor:
    """Read each run of values as a small matrix, and transpose it."""
    return values.reshape(-1, rows, columns).transpose(1, 2).reshape(values.shape)
