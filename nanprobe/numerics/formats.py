"""Finds non-finite values by their bits.

With the sign masked off, a float's bits order as its magnitude does, and Inf and NaN lie above
every finite value. One integer maximum therefore gives both the peak and the verdict. It also
works for FP8, where `isfinite` raises, and unlike a sum it cannot overflow.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class FloatFormat:
    """How one dtype spells a non-finite value. For float64, only the top 32 bits are read."""

    width: int  # bytes
    limit: int  # the smallest sign-masked pattern that is not finite
    has_inf: bool = True
    unsigned: bool = False
    negative_zero_is_nan: bool = False

    @property
    def sign(self) -> int:
        return 1 << (8 * min(self.width, 4) - 1)


FLOATS = {
    torch.float32: FloatFormat(4, 0x7F80_0000),
    torch.float16: FloatFormat(2, 0x7C00),
    torch.bfloat16: FloatFormat(2, 0x7F80),
    torch.float64: FloatFormat(8, 0x7FF0_0000),
    torch.float8_e4m3fn: FloatFormat(1, 0x7F, has_inf=False),
    torch.float8_e5m2: FloatFormat(1, 0x7C),
    torch.float8_e4m3fnuz: FloatFormat(1, 0x80, has_inf=False, negative_zero_is_nan=True),
    torch.float8_e5m2fnuz: FloatFormat(1, 0x80, has_inf=False, negative_zero_is_nan=True),
    torch.float8_e8m0fnu: FloatFormat(1, 0xFF, has_inf=False, unsigned=True),
}
_OTHERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (*FLOATS, *_OTHERS)
_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as integers, which can be copied and indexed whatever the float format."""
    return tensor.view(_INTEGER_OF_WIDTH[tensor.element_size()])


def magnitudes(tensor: torch.Tensor, *, allow_mask: bool = False) -> torch.Tensor:
    """Mask off the sign bits. Non-finite values are then the largest; an allowed -inf is -1."""
    form = FLOATS[tensor.dtype]
    bits = as_integers(tensor)
    if form.width == 8:
        bits = (bits >> 32).int()
    if form.unsigned:
        return bits
    result = bits & (form.sign - 1)
    if form.negative_zero_is_nan:
        return result.masked_fill_(bits == form.sign, form.limit)
    if allow_mask and form.has_inf:
        result, bits = (
            (result.short(), bits.view(torch.int8)) if form.width == 1 else (result, bits)
        )
        return result.masked_fill_(bits == form.limit - form.sign, -1)
    return result


def non_finite(tensor: torch.Tensor, *, allow_mask: bool = False) -> torch.Tensor:
    """Flag the values that are NaN or Inf. Integers never are."""
    if tensor.dtype not in FLOATS:
        return torch.zeros(tensor.shape, dtype=torch.bool)
    return magnitudes(tensor, allow_mask=allow_mask) >= FLOATS[tensor.dtype].limit


def values_of(bits: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Turn the results of `magnitudes` back into float32 values."""
    width = FLOATS[dtype].width
    bits = bits << 32 if width == 8 else bits.to(_INTEGER_OF_WIDTH[width])
    return bits.view(dtype).float()
