"""KV cache rows that mix formats. Read as plain FP8, many healthy ones would look bad."""

import torch

from nanprobe.numerics.formats import FLOATS, non_finite

# The latent, a scale for each quarter of it, and the rotary part.
_DS_MLA = ((torch.float8_e4m3fn, 512), (torch.float32, 4), (torch.bfloat16, 64))


def bad_rows(rows: torch.Tensor, cache_dtype: object) -> torch.Tensor | None:
    """Reduces the last axis. None if the bytes are in a format that is not known."""
    parts = [rows] if rows.dtype in FLOATS else _parts(rows, cache_dtype)
    return torch.stack([non_finite(part).any(-1) for part in parts]).any(0) if parts else None


def values(rows: torch.Tensor, cache_dtype: object, dtype: torch.dtype) -> torch.Tensor | None:
    """With the rows' own scales applied, if they have any. None as for `bad_rows`."""
    if rows.dtype in FLOATS:
        return rows.to(dtype)
    if not (parts := _parts(rows, cache_dtype)):
        return None
    latent, scales, rotary = (part.to(dtype) for part in parts)
    scaled = latent.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]
    return torch.cat([scaled.flatten(-2), rotary], -1)


def _parts(rows: torch.Tensor, cache_dtype: object) -> list[torch.Tensor]:
    sizes = [dtype.itemsize * count for dtype, count in _DS_MLA]
    if (cache_dtype, rows.dtype, rows.shape[-1]) != ("fp8_ds_mla", torch.uint8, sum(sizes)):
        return []
    pieces = zip(rows.split(sizes, -1), _DS_MLA, strict=True)
    return [piece.contiguous().view(dtype) for piece, (dtype, _) in pieces]
