"""Marlin's order for 4-bit weights and their scales. Matrices are [inputs, outputs] here."""

import functools

import torch
from torch import Tensor

_TILE = 16
_SHIFTS = torch.arange(0, 32, 4, dtype=torch.int32)


def pack(codes: Tensor) -> Tensor:
    """Eight 4-bit codes of the last axis to an int32, the first in the low bits."""
    return torch.sum(codes.int().unflatten(-1, (-1, 8)) << _SHIFTS, dim=-1, dtype=torch.int32)


def unpack(words: Tensor) -> Tensor:
    return (words.unsqueeze(-1) >> _SHIFTS & 15).flatten(-2)


def to_tiles(codes: Tensor) -> Tensor:
    inputs, outputs = codes.shape
    tiled = codes.flatten()[_sources(inputs, outputs)]
    return pack(tiled.view(inputs // _TILE, -1))


def from_tiles(words: Tensor) -> Tensor:
    inputs, outputs = len(words) * _TILE, words.shape[1] // 2
    codes = torch.empty(inputs * outputs, dtype=torch.int32)
    codes[_sources(inputs, outputs)] = unpack(words).flatten()
    return codes.view(inputs, outputs)


def plain_scales(scales: Tensor) -> Tensor:
    """Group scales are stored with each run of 64 transposed as an 8 by 8 square."""
    return scales.reshape(-1, 8, 8).transpose(1, 2).reshape(scales.shape)


@functools.cache
def _sources(inputs: int, outputs: int) -> Tensor:
    """For each stored code, its place in the matrix.

    A thread of a warp holds two pairs of rows and two columns of each of four 16 by 16 tiles.
    """
    places = torch.arange(inputs * outputs)
    # Rows split into (tile, half, thread, pair), and columns into (run, tile, half, thread).
    split = places.view(-1, 2, 4, 2, outputs // 64, 4, 2, 8)
    return split.permute(0, 4, 7, 2, 5, 3, 6, 1).flatten()
