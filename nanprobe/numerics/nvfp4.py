"""NVFP4: two E2M1 values in a byte, low nibble first, and an e4m3 scale for every 16 values."""

import torch
from torch import Tensor

from nanprobe.numerics import fp8
from nanprobe.numerics.formats import as_integers

BLOCK = 16
LARGEST = 6.0
_E2M1 = torch.tensor(
    [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, LARGEST)],
    dtype=torch.float32,
    device="cpu",
)
# Both values of each byte as one word, since looking up words is far faster than looking up rows.
_BYTES = torch.cartesian_prod(_E2M1, _E2M1).flip(1).contiguous().view(torch.int64).flatten()


def values(codes: Tensor) -> Tensor:
    """Look up the float32 value of each 4-bit code."""
    return _E2M1.index_select(0, codes.flatten().int()).view(codes.shape)


def unpack(packed: Tensor) -> Tensor:
    """Look up both float32 values of each byte of a matrix."""
    pairs = _BYTES.index_select(0, packed.view(torch.uint8).flatten().int())
    return pairs.view(torch.float32).view(len(packed), -1)


def decode(packed: Tensor, scales: Tensor) -> Tensor:
    """Decode a matrix to float32, without its global scale. `scales` may have padding."""
    blocks = unpack(packed).view(len(packed), -1, BLOCK)
    factors = scales.view(torch.float8_e4m3fn)[: len(blocks), : blocks.shape[1], None]
    if factors.shape[:2] != blocks.shape[:2]:
        raise ValueError("the block scales do not cover the weights")
    return blocks.mul_(factors.float()).flatten(1)


def unswizzle(scales: Tensor) -> Tensor:
    """Undoes the tiles of 128 rows by 4 columns in which Blackwell's GEMMs read scales."""
    rows, columns = scales.shape
    tiles = as_integers(scales).reshape(rows // 128, columns // 4, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(rows, columns).view(scales.dtype)


def rounded(scaled: Tensor) -> Tensor:
    """Round values, already multiplied by their global scale, as the quantiser does.

    It saturates, so it erases an Inf. A NaN spoils its block, through the block's scale.
    """
    blocks = torch.unflatten(scaled, -1, (-1, BLOCK))
    scales = fp8.rounded(blocks.abs().amax(-1, keepdim=True) / LARGEST)
    units = (blocks / scales).masked_fill_(scales == 0, 0).clamp_(-LARGEST, LARGEST)
    spacing = torch.where(units.abs() < 2, 0.5, torch.where(units.abs() < 4, 1.0, 2.0))
    return ((units / spacing).round_() * spacing * scales).flatten(-2)
