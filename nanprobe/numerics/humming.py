"""Where Humming's order for 4-bit weights differs from Marlin's.

With 16-bit activations, the weights, scales and biases lie exactly as Marlin's do.
"""

import torch
from torch import Tensor

FP8_TILE = 64  # inputs in one row of words, with FP8 activations


def signed_values(codes: Tensor) -> Tensor:
    """Read codes as a sign and a magnitude. Humming stores INT4 so if no weight is -8."""
    return (codes & 7).float() * (1 - (codes >> 3).float() * 2)


def nibbles(words: Tensor) -> Tensor:
    """Unpack each row's words, low bits first. Zero points are then in the scales' order."""
    stored = words.contiguous().view(torch.uint8)
    return torch.stack([stored & 15, stored >> 4], 2).flatten(1)


def codes_for_fp8(words: Tensor) -> Tensor:
    """Unpack int32 `[inputs / 64, 8 * outputs]` into E2M1 codes as `[outputs, inputs]`."""
    by_word = nibbles(words).view(len(words), -1, 8)
    # A word's magnitudes are in order, and its signs alternate between its two halves.
    signs = (by_word & 8).view(len(words), -1, 4, 2).transpose(2, 3).flatten(2)
    # Input tile, run of 16 outputs, output thread, input thread, input half, output half,
    # input quarter, and 4 inputs.
    stored = (by_word & 7 | signs).view(len(words), -1, 8, 4, 2, 2, 2, 4)
    return stored.permute(1, 5, 2, 0, 4, 6, 3, 7).reshape(-1, len(words) * FP8_TILE)
