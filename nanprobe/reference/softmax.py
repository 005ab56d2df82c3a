"""Attention for one request, in pieces small enough for a laptop."""

import torch

_SCORES = 1 << 24  # at a time


def attend(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    visible: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """Each is [rows, heads, width]. Query `i` sees the first `visible[i]` keys, or gives zeros."""
    rows, heads, _ = queries.shape
    output = queries.new_zeros(rows, heads, values.shape[-1])
    group = heads // keys.shape[1]
    block = max(1, min(256, _SCORES // max(1, len(keys) * group)))
    for key_head in range(keys.shape[1]):
        head_keys = keys[:, key_head].to(queries.dtype)
        head_values = values[:, key_head].to(queries.dtype)
        sharing = slice(key_head * group, (key_head + 1) * group)
        for start in range(0, rows, block):
            piece = slice(start, start + block)
            limits = visible[piece, None, None]
            count = max(0, min(int(limits.max()), len(keys)))
            scores = queries[piece, sharing] @ head_keys[:count].T * scale
            scores.masked_fill_(torch.arange(count) >= limits, -torch.inf)
            result = scores.softmax(-1) @ head_values[:count]
            output[piece, sharing] = result.masked_fill_(limits <= 0, 0)
    return output
