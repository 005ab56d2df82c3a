"""The NVFP4 format: pairs of E2M1 values in bytes, with one FP8 scale for every 16 values."""

import torch
from torch import Tensor

BLOCK = 16
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
E2M1_MAX = 6.0

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, E2M1_MAX])
_MIDPOINTS = (_MAGNITUDES[1:] + _MAGNITUDES[:-1]) / 2
VALUES = torch.cat([_MAGNITUDES, -_MAGNITUDES])
# The two values in each byte; the low nibble comes first.
_PAIRS = torch.stack([VALUES.repeat(16), VALUES.repeat_interleave(16)], dim=1)


def quantize(values: Tensor, global_scale: float) -> tuple[Tensor, Tensor]:
    """Packed values and block scales, whose product is about `values * global_scale`.

    E2M1 has no NaN, so a NaN in a block survives as that block's scale.
    """
    blocks = values.float().unflatten(-1, (-1, BLOCK)) * global_scale
    scales = (blocks.abs().amax(dim=-1) / E2M1_MAX).clamp(max=FP8_MAX).to(FP8)
    divisors = scales.float().unsqueeze(-1)
    scaled = (blocks / divisors).masked_fill(divisors == 0, 0).flatten(-2)
    return pack(scaled), scales


def pack(scaled: Tensor) -> Tensor:
    """Rounds values to E2M1, and puts two in each byte."""
    below = torch.bucketize(scaled.abs(), _MIDPOINTS)
    above = torch.bucketize(scaled.abs(), _MIDPOINTS, right=True)
    # The two differ only at a midpoint, where the even code wins.
    codes = (torch.where(below % 2 == 0, below, above) + 8 * (scaled < 0)).to(torch.uint8)
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack(packed: Tensor) -> Tensor:
    return _PAIRS[packed.long()].flatten(-2)


def dequantize(packed: Tensor, scales: Tensor) -> Tensor:
    """The fp32 values, still multiplied by the global scale."""
    values = unpack(packed).unflatten(-1, (-1, BLOCK))
    return torch.mul(values, scales.view(FP8).float().unsqueeze(-1)).flatten(-2)


def swizzle(scales: Tensor) -> Tensor:
    """Flattens a matrix of scales into the 128 by 4 tiles that Blackwell's GEMMs read."""
    rows, columns = scales.shape
    padded = torch.nn.functional.pad(_bits(scales), (0, -columns % 4, 0, -rows % 128))
    return padded.reshape(-1, 4, 32, padded.shape[1] // 4, 4).transpose(1, 3).flatten()


def unswizzle(tiles: Tensor, rows: int, columns: int) -> Tensor:
    column_tiles = -(-columns // 4)
    matrix = _bits(tiles).reshape(-1, column_tiles, 32, 4, 4).transpose(1, 3)
    return matrix.reshape(-1, column_tiles * 4)[:rows, :columns]


def _bits(scales: Tensor) -> Tensor:
    """INT4's scales are swizzled too, and stay in bfloat16."""
    return scales if scales.dtype == torch.bfloat16 else scales.view(torch.uint8)
