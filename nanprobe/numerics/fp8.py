"""FP8 weights and activations, with one scale for a tensor, a row or a block."""

import torch
from torch import Tensor

from nanprobe.numerics.formats import FLOATS

_E4M3 = torch.float8_e4m3fn
_SMALLEST = 1 / 512  # vLLM takes no peak to be smaller, so that a row of zeros has a scale


def is_fp8(tensor: Tensor) -> bool:
    return tensor.dtype in FLOATS and tensor.element_size() == 1


def decode(matrix: Tensor, scales: Tensor, width: int) -> Tensor:
    """Decode a matrix to float32. `scales` has the same rows, and each covers `width` columns."""
    if scales.shape[1] > 1:
        scales = scales[:, torch.arange(matrix.shape[1]) // width]
    return matrix.float().mul_(scales)


def rounded(values: Tensor, dtype: torch.dtype = _E4M3) -> Tensor:
    """Round values as a saturating cast does, which erases an Inf and keeps a NaN."""
    limit = torch.finfo(dtype).max
    return values.clamp(-limit, limit).to(dtype).to(values.dtype)


def dynamic_scale(peak: Tensor, dtype: torch.dtype) -> Tensor:
    return peak.clamp(min=_SMALLEST) / torch.finfo(dtype).max
