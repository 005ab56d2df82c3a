"""One matrix product, as a kernel computes it on quantised operands."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nanprobe.numerics import fp8, marlin, nvfp4
from nanprobe.operations.common.layouts import ALIGNMENT, LAYOUTS, Weights, needed
from nanprobe.operations.common.reference import Stages, marker, require_room

_ELEMENTS = 1 << 20  # decoded at a time
_MOST_PADDING = 512


@dataclass(frozen=True, kw_only=True)
class Gemm(Weights):
    """A kernel's operands, other than its input."""

    bias: Tensor | None = None
    alpha: Tensor | None = None  # a global scale. NVFP4's is in most layouts times the input's
    # FP8 divides its input by this, and NVFP4 multiplies. None if it depends on the input.
    input_scale: Tensor | None = None
    batch_peak: Tensor | None = None  # if the scale is that of the whole batch
    quantizes_input: bool = False
    scales_are_powers_of_two: bool = False  # those that depend on the input

    def run(self, values: Tensor, name: str) -> Stages:
        """Multiply `values` by the weights. The last stage is called `name`."""
        outputs, inputs = self.shape
        if not 0 <= inputs - values.shape[-1] <= (_MOST_PADDING if self.layout != "plain" else 0):
            raise ValueError(f"{name} takes {inputs} inputs, not {values.shape[-1]}")
        require_room(*values.shape[:-1], outputs)
        values, stages = F.pad(values, (0, inputs - values.shape[-1])), {}
        factor = self._global_scale()
        if self.quantizes_input:
            values, factor = self._quantized(values, factor)
            stages[f"quantised input of {name}".removesuffix(" of output")] = marker(values)
        step = max(1, _ELEMENTS // (inputs * ALIGNMENT)) * ALIGNMENT
        pieces = (self.decode(slice(start, start + step)) for start in range(0, outputs, step))
        result = torch.cat([F.linear(values, piece.to(values.dtype)) for piece in pieces], -1)
        result = result * factor
        if self.bias is not None:
            bias = self._in_order(self.bias)
            result = result + F.pad(bias.to(result.dtype), (0, outputs - len(bias)))
        return stages | {name: result}

    def _in_order(self, values: Tensor) -> Tensor:
        """Reorder what has a value for each output. A dense layer adds its bias after the GEMM."""
        by_output = LAYOUTS[self.layout].by_output
        return values if by_output is None else by_output(values)

    def _global_scale(self) -> Tensor:
        if "humming" in self.layout and self.alpha is not None:
            # It has one for each output where the gate's and the up projection's differ.
            return _one(self.alpha) if self.alpha.numel() == 1 else self._in_order(self.alpha)
        if not self.layout.startswith("nvfp4"):
            return torch.tensor(1.0)
        alpha = _one(self.alpha)
        is_marlin = self.layout == "nvfp4.marlin"
        return alpha / marlin.nvfp4_excess(self.working_dtype) if is_marlin else alpha

    def _quantized(self, values: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
        """Quantise the input as the kernel does. Also return the factor for the product."""
        if self.layout.startswith("nvfp4"):
            scale = _one(self.input_scale)
            is_folded = self.layout != "nvfp4.plain"
            return nvfp4.rounded(values * scale), factor if is_folded else factor / scale
        dtype = self.weight.dtype if fp8.is_fp8(self.weight) else torch.float8_e4m3fn
        if self.input_scale is not None:
            scale = _one(self.input_scale)
        elif self.batch_peak is not None:
            scale = fp8.dynamic_scale(self.batch_peak, dtype)
        else:
            width = self.block_shape[1] if self.block_shape else values.shape[-1]
            groups = values.unflatten(-1, (-1, width))
            scale = fp8.dynamic_scale(groups.abs().amax(-1, keepdim=True), dtype)
            scale = scale.log2().ceil().exp2() if self.scales_are_powers_of_two else scale
            scale = scale.expand_as(groups).flatten(-2)
        return fp8.rounded(values / scale, dtype) * scale, factor


def _one(scale: Tensor | None) -> Tensor:
    """Take the one value that kernels read. A layer may keep a copy for each of its parts."""
    return needed(scale).flatten()[0].float()
