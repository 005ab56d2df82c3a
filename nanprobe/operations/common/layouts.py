"""Decodes a kernel's weights from the layouts of docs/reference/operations.md."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nanprobe.errors import UnavailableError
from nanprobe.numerics import fp8, humming, marlin, mxfp4, nvfp4, trtllm
from nanprobe.numerics.formats import FLOATS

ALIGNMENT = 128  # no layout moves an output out of its run of this many


@dataclass(frozen=True)
class Weights:
    """One matrix as a kernel holds it."""

    layout: str
    weight: Tensor
    working_dtype: torch.dtype
    scale: Tensor | None = None
    zero_points: Tensor | None = None
    block_shape: tuple[int, int] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """Count the outputs and the inputs, with the kernel's padding."""
        return LAYOUTS[self.layout].shape(*self.weight.shape)

    def decode(self, outputs: slice) -> Tensor:
        """Decode these rows of the `[outputs, inputs]` matrix, without any global scale."""
        return LAYOUTS[self.layout].decode(self, outputs)


@dataclass(frozen=True)
class Layout:
    decode: Callable[[Weights, slice], Tensor]
    shape: Callable[..., tuple[int, int]]  # from the sizes of the stored tensor
    # Undoes the order of a bias, or of another value for each output. None if it is not known.
    by_output: Callable[[Tensor], Tensor] | None = lambda values: values
    halves: str | None = None  # the order of the gate's and the up rows, if the kernel fixes it
    takes_16_bits: bool = False  # with quantised activations, the weights would lie otherwise


def checked_layout(layout: object, kernel: object) -> str:
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise UnavailableError(f"the layout of the weights of {kernel} is not known")
    return layout


def needed(scale: Tensor | None) -> Tensor:
    if scale is None:
        raise UnavailableError("the snapshot lacks a scale that the kernel reads")
    return scale


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    """Multiply each group of a row's values by its scale."""
    groups = torch.unflatten(values, 1, (scales.shape[1], -1))
    return groups.mul_(scales.float()[..., None]).flatten(1)


def _plain(stored: Weights, outputs: slice) -> Tensor:
    if stored.weight.dtype not in FLOATS or fp8.is_fp8(stored.weight):
        raise UnavailableError("the weights are quantised, in a layout that is not known")
    return stored.weight[outputs]


def _fp8(stored: Weights, outputs: slice) -> Tensor:
    if stored.layout == "fp8.trtllm":
        codes = trtllm.unshuffle(trtllm.unblock(stored.weight[:, outputs]), run=16)
    else:
        codes = (stored.weight.T if stored.layout == "fp8.transposed" else stored.weight)[outputs]
    scale, block, shape = needed(stored.scale), stored.block_shape, stored.shape
    if block is not None and scale.dtype == torch.int32:  # DeepGEMM's, on Blackwell
        scale, block = mxfp4.packed_scales(scale, -(-shape[1] // block[1])), (1, block[1])
    if not fp8.is_fp8(codes) or scale.dtype not in FLOATS:
        raise UnavailableError("the FP8 weights or their scales are packed in an unknown way")
    if block is None:
        scale, block = scale.reshape(-1, 1).expand(shape[0], 1), (1, shape[1])
    if scale.shape != tuple(-(-size // step) for size, step in zip(shape, block, strict=True)):
        raise ValueError("the scales do not cover the weights")
    return fp8.decode(codes, scale.float()[torch.arange(shape[0])[outputs] // block[0]], block[1])


def _nvfp4(stored: Weights, outputs: slice) -> Tensor:
    scales = needed(stored.scale)[outputs]
    scales = scales if stored.layout == "nvfp4.plain" else nvfp4.unswizzle(scales)
    matrix = nvfp4.decode(stored.weight[outputs], scales)
    return trtllm.unshuffle(matrix) if stored.layout == "nvfp4.trtllm" else matrix


def _int4(stored: Weights, outputs: slice) -> Tensor:
    pairs = stored.weight[outputs].contiguous().view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)
    return _scaled(_offset_values(codes, None), needed(stored.scale)[outputs])


def _int4_trtllm(stored: Weights, outputs: slice) -> Tensor:
    pairs = trtllm.unblock(stored.weight[:, outputs]).view(torch.int8)
    values = torch.stack([pairs << 4 >> 4, pairs >> 4], 2).flatten(1).float()
    scales = needed(stored.scale).reshape(stored.shape[0], -1)[outputs]
    return trtllm.unshuffle(_scaled(values, nvfp4.unswizzle(scales)))


def _mxfp4_trtllm(stored: Weights, outputs: slice) -> Tensor:
    scales = mxfp4.scales(nvfp4.unswizzle(needed(stored.scale)[outputs]))
    return trtllm.unshuffle(_scaled(nvfp4.unpack(stored.weight[outputs]), scales))


def _mxfp4_deepgemm(stored: Weights, outputs: slice) -> Tensor:
    scales = mxfp4.packed_scales(needed(stored.scale)[outputs], stored.shape[1] // mxfp4.BLOCK)
    return _scaled(nvfp4.unpack(stored.weight[outputs]), scales)


def _mxfp4_triton(stored: Weights, outputs: slice) -> Tensor:
    codes = mxfp4.hopper_codes(stored.weight[:, outputs.start // 4 : outputs.stop // 4])
    scales = mxfp4.hopper_scales(needed(stored.scale))[outputs]
    scales = scales[: len(codes), : codes.shape[1] // mxfp4.BLOCK]  # which have more padding
    return _scaled(nvfp4.values(codes), mxfp4.scales(scales))


def _tiled_codes(stored: Weights, outputs: slice) -> Tensor:
    return marlin.codes(stored.weight[:, 2 * outputs.start : 2 * outputs.stop])


def _tiled_zero_points(stored: Weights, outputs: slice) -> Tensor | None:
    words = stored.zero_points
    return None if words is None else words[:, outputs.start // 8 : outputs.stop // 8]


def _offset_values(codes: Tensor, zero_points: Tensor | None) -> Tensor:
    if zero_points is None:
        return codes.float().sub_(marlin.SYMMETRIC_ZERO)
    groups = torch.unflatten(codes.float(), 1, (zero_points.shape[1], -1))
    return groups.sub_(zero_points[..., None]).flatten(1)


def _marlin(stored: Weights, outputs: slice) -> Tensor:
    codes, scales = _tiled_codes(stored, outputs), needed(stored.scale)[:, outputs]
    if stored.layout == "nvfp4.marlin":
        return _scaled(nvfp4.values(codes), marlin.nvfp4_scales(scales))
    words = _tiled_zero_points(stored, outputs)
    values = _offset_values(codes, None if words is None else marlin.zero_points(words))
    return _scaled(values, marlin.group_scales(scales))


def _humming(stored: Weights, outputs: slice) -> Tensor:
    codes = _tiled_codes(stored, outputs)
    scales = marlin.by_group(needed(stored.scale)[:, outputs].float())
    if stored.layout == "int4.humming_signed":
        return _scaled(humming.signed_values(codes), scales)
    if stored.layout != "int4.humming":
        return _scaled(nvfp4.values(codes), scales)
    words = _tiled_zero_points(stored, outputs)
    zero_points = None if words is None else marlin.by_group(humming.nibbles(words))
    return _scaled(_offset_values(codes, zero_points), scales)


def _humming_for_fp8(stored: Weights, outputs: slice) -> Tensor:
    codes = humming.codes_for_fp8(stored.weight[:, 8 * outputs.start : 8 * outputs.stop])
    exponents = marlin.by_group(needed(stored.scale)[:, outputs].view(torch.uint8))
    return _scaled(nvfp4.values(codes), exponents.float().exp2())


def _in_rows(outputs: int, inputs: int) -> tuple[int, int]:
    return outputs, inputs


def _in_pairs(outputs: int, pairs: int) -> tuple[int, int]:
    return outputs, 2 * pairs


def _in_tiles(tiles: int, words: int) -> tuple[int, int]:
    return words // 2, tiles * marlin.TILE


_MARLIN = Layout(_marlin, _in_tiles, marlin.by_output, takes_16_bits=True)
_HUMMING = Layout(_humming, _in_tiles, marlin.by_output, takes_16_bits=True)
LAYOUTS = {
    "plain": Layout(_plain, _in_rows, takes_16_bits=True),
    "fp8.plain": Layout(_fp8, _in_rows),
    "fp8.up_first": Layout(_fp8, _in_rows, None, "up_first"),
    "fp8.transposed": Layout(_fp8, lambda inputs, outputs: (outputs, inputs)),
    "fp8.trtllm": Layout(_fp8, lambda blocks, rows, size: (rows, blocks * size), None, "up_first"),
    "nvfp4.plain": Layout(_nvfp4, _in_pairs),
    "nvfp4.cutlass": Layout(_nvfp4, _in_pairs),
    "nvfp4.cutlass_up_first": Layout(_nvfp4, _in_pairs, None, "up_first"),
    "nvfp4.trtllm": Layout(_nvfp4, _in_pairs, None, "up_even"),
    "nvfp4.marlin": _MARLIN,
    "nvfp4.humming": _HUMMING,
    "int4.plain": Layout(_int4, lambda outputs, words: (outputs, 8 * words), takes_16_bits=True),
    "int4.marlin": _MARLIN,
    "int4.humming": _HUMMING,
    "int4.humming_signed": _HUMMING,
    "int4.trtllm": Layout(
        _int4_trtllm,
        lambda blocks, rows, size: (rows, 2 * blocks * size),
        None,
        "up_even",
        takes_16_bits=True,
    ),
    "mxfp4.trtllm": Layout(_mxfp4_trtllm, _in_pairs, trtllm.unshuffle, "up_even"),
    "mxfp4.deepgemm": Layout(_mxfp4_deepgemm, _in_pairs),
    "mxfp4.triton": Layout(
        _mxfp4_triton, lambda rows, columns: (4 * columns, rows // 2), takes_16_bits=True
    ),
    "mxfp4.humming": _HUMMING,
    "mxfp4.humming_fp8": Layout(
        _humming_for_fp8,
        lambda tiles, words: (words // 8, tiles * humming.FP8_TILE),
        marlin.by_output,
    ),
}
