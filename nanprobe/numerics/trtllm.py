"""The orders in which TRT-LLM's kernels keep a matrix."""

from torch import Tensor

from nanprobe.numerics.formats import as_integers


def unshuffle(matrix: Tensor, run: int = 32) -> Tensor:
    """Undo the order of the rows, which stores each `run` of them as 8 by `run / 8`, transposed."""
    return matrix.reshape(-1, run // 8, 8, *matrix.shape[1:]).transpose(1, 2).reshape(matrix.shape)


def unblock(blocks: Tensor) -> Tensor:
    """Join `[blocks, outputs, bytes]` into a matrix whose rows are whole."""
    return as_integers(blocks).transpose(0, 1).flatten(1).view(blocks.dtype)
