"""One matrix product, on weights in the layouts of docs/reference/operations.md."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nanprobe.errors import UnavailableError
from nanprobe.numerics import fp8, marlin, nvfp4
from nanprobe.numerics.formats import FLOATS
from nanprobe.operations.common.reference import Stages, marker, require_room

_ELEMENTS = 1 << 20  # decoded at a time
_ALIGNMENT = 128  # no layout moves an output out of its run of this many
_MOST_PADDING = 512


@dataclass(frozen=True)
class Gemm:
    """A kernel's operands, other than its input."""

    layout: str
    weight: Tensor
    working_dtype: torch.dtype
    scale: Tensor | None = None
    zero_points: Tensor | None = None
    bias: Tensor | None = None
    alpha: Tensor | None = None  # NVFP4's global scale, in most layouts times the input's
    # FP8 divides its input by this, and NVFP4 multiplies. None if it depends on the input.
    input_scale: Tensor | None = None
    batch_peak: Tensor | None = None  # if the scale is that of the whole batch
    block_shape: tuple[int, int] | None = None
    quantizes_input: bool = False

    def run(self, values: Tensor, name: str) -> Stages:
        """Multiply `values` by the weights. The last stage is called `name`."""
        outputs, inputs = self._shape
        if not 0 <= inputs - values.shape[-1] <= (_MOST_PADDING if self.layout != "plain" else 0):
            raise ValueError(f"{name} takes {inputs} inputs, not {values.shape[-1]}")
        require_room(*values.shape[:-1], outputs)
        values, stages = F.pad(values, (0, inputs - values.shape[-1])), {}
        factor = self._global_scale()
        if self.quantizes_input:
            values, factor = self._quantized(values, factor)
            stages[f"quantised input of {name}".removesuffix(" of output")] = marker(values)
        step = max(1, _ELEMENTS // (inputs * _ALIGNMENT)) * _ALIGNMENT
        pieces = (self.decode(slice(start, start + step)) for start in range(0, outputs, step))
        result = torch.cat([F.linear(values, piece.to(values.dtype)) for piece in pieces], -1)
        result = result * factor
        if self.bias is not None:
            bias = marlin.by_output(self.bias) if self._is_marlin else self.bias
            result = result + F.pad(bias.to(result.dtype), (0, outputs - len(bias)))
        return stages | {name: result}

    def decode(self, outputs: slice) -> Tensor:
        """Decode these rows of the `[outputs, inputs]` matrix, without NVFP4's global scale."""
        return _DECODERS[self.layout](self, outputs)

    @property
    def _is_marlin(self) -> bool:
        return self.layout.endswith(".marlin")

    @property
    def _shape(self) -> tuple[int, int]:
        rows, columns = self.weight.shape
        if self._is_marlin:
            return columns // 2, rows * marlin.TILE
        if self.layout == "fp8.transposed":
            return columns, rows
        return rows, columns * 2 if self.layout.startswith("nvfp4") else columns

    def _global_scale(self) -> Tensor:
        if not self.layout.startswith("nvfp4"):
            return torch.tensor(1.0)
        alpha = _one(self.alpha)
        return alpha / marlin.nvfp4_excess(self.working_dtype) if self._is_marlin else alpha

    def _quantized(self, values: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
        """Quantise the input as the kernel does. Also return the factor for the product."""
        if self.layout.startswith("nvfp4"):
            scale = _one(self.input_scale)
            is_folded = self.layout != "nvfp4.plain"
            return nvfp4.rounded(values * scale), factor if is_folded else factor / scale
        dtype, width = self.weight.dtype, values.shape[-1]
        if self.input_scale is not None:
            scale = _one(self.input_scale)
        elif self.batch_peak is not None:
            scale = fp8.dynamic_scale(self.batch_peak, dtype)
        else:
            groups = values.unflatten(-1, (-1, self.block_shape[1] if self.block_shape else width))
            scale = fp8.dynamic_scale(groups.abs().amax(-1, keepdim=True), dtype)
            scale = scale.expand_as(groups).flatten(-2)
        return fp8.rounded(values / scale, dtype) * scale, factor


def checked_layout(layout: object, kernel: object) -> str:
    if not isinstance(layout, str) or layout not in _DECODERS:
        raise UnavailableError(f"the layout of the weights of {kernel} is not known")
    return layout


def _one(scale: Tensor | None) -> Tensor:
    """Take the one value that kernels read. A layer may keep a copy for each of its parts."""
    return _needed(scale).flatten()[0].float()


def _needed(scale: Tensor | None) -> Tensor:
    if scale is None:
        raise UnavailableError("the snapshot lacks a scale that the kernel reads")
    return scale


def _plain(gemm: Gemm, outputs: slice) -> Tensor:
    if gemm.weight.dtype not in FLOATS or fp8.is_fp8(gemm.weight):
        raise UnavailableError("the weights are quantised, in a layout that is not known")
    return gemm.weight[outputs]


def _fp8(gemm: Gemm, outputs: slice) -> Tensor:
    weight = gemm.weight.T if gemm.layout == "fp8.transposed" else gemm.weight
    scale, block = _needed(gemm.scale), gemm.block_shape
    if not fp8.is_fp8(weight) or scale.dtype not in FLOATS:
        raise UnavailableError("the FP8 weights or their scales are packed in an unknown way")
    if block is None:
        scale, block = scale.reshape(-1, 1).expand(len(weight), 1), (1, weight.shape[1])
    if scale.shape != tuple(
        -(-size // step) for size, step in zip(weight.shape, block, strict=True)
    ):
        raise ValueError("the scales do not cover the weights")
    by_row = scale.float()[torch.arange(len(weight))[outputs] // block[0]]
    return fp8.decode(weight[outputs], by_row, block[1])


def _nvfp4(gemm: Gemm, outputs: slice) -> Tensor:
    scales = _needed(gemm.scale)[outputs]
    scales = scales if gemm.layout == "nvfp4.plain" else nvfp4.unswizzle(scales)
    matrix = nvfp4.decode(gemm.weight[outputs], scales)
    return nvfp4.unshuffle(matrix) if gemm.layout == "nvfp4.trtllm" else matrix


def _marlin(gemm: Gemm, outputs: slice) -> Tensor:
    codes = marlin.codes(gemm.weight[:, 2 * outputs.start : 2 * outputs.stop])
    scales = _needed(gemm.scale)[:, outputs]
    groups = torch.unflatten(codes, 1, (len(scales), -1))
    if gemm.layout == "nvfp4.marlin":
        return nvfp4.values(groups).mul_(marlin.nvfp4_scales(scales)[..., None]).flatten(1)
    zero: Tensor | int = marlin.SYMMETRIC_ZERO
    if gemm.zero_points is not None:
        words = gemm.zero_points[:, outputs.start // 8 : outputs.stop // 8]
        zero = marlin.zero_points(words)[..., None].float()
    return groups.float().sub_(zero).mul_(marlin.group_scales(scales).float()[..., None]).flatten(1)


_DECODERS: dict[str, Callable[[Gemm, slice], Tensor]] = {
    "plain": _plain,
    "fp8.plain": _fp8,
    "fp8.transposed": _fp8,
    "nvfp4.plain": _nvfp4,
    "nvfp4.cutlass": _nvfp4,
    "nvfp4.cutlass_up_first": _nvfp4,
    "nvfp4.trtllm": _nvfp4,
    "nvfp4.marlin": _marlin,
    "int4.marlin": _marlin,
}
