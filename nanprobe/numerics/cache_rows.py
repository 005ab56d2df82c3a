"""KV cache rows that mix formats. Read as plain FP8, many healthy ones would look bad."""

import torch

from nanprobe.numerics.formats import FLOATS, non_finite

# Each part's dtype and its number of values.
_MIXED = {"fp8_ds_mla": ((torch.float8_e4m3fn, 512), (torch.float32, 4), (torch.bfloat16, 64))}


def bad_rows(rows: torch.Tensor, cache_dtype: object) -> torch.Tensor | None:
    """Reduces the last axis. None if the bytes are in a format that is not known."""
    if rows.dtype in FLOATS:
        return non_finite(rows).any(-1)
    parts = _MIXED.get(str(cache_dtype), ())
    sizes = [dtype.itemsize * count for dtype, count in parts]
    if rows.dtype != torch.uint8 or sum(sizes) != rows.shape[-1]:
        return None
    pieces = zip(rows.split(sizes, -1), parts, strict=True)
    found = [non_finite(piece.contiguous().view(dtype)).any(-1) for piece, (dtype, _) in pieces]
    return torch.stack(found).any(0)
