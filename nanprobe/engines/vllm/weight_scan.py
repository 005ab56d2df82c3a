"""Reads a model's weights and scales on the device, within a time limit."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from nanprobe.diagnosis.damage import numbered
from nanprobe.engines.vllm import expert_format, linears
from nanprobe.engines.vllm.older import fused_moe_layer
from nanprobe.errors import log_failure
from nanprobe.numerics.formats import FLOATS, magnitudes

SECONDS = 2.0
_PIECE = 1 << 24  # elements at a time: the masked copy is the check's only allocation of any size
# One of these scales a whole tensor, so no healthy one is zero.
_WHOLE_SCALES = (*linears.DIVISORS, "weight_scale", "weight_global_scale", "alpha")
_CACHE_SCALES = ("_q_scale", "_k_scale", "_v_scale")
_MAY_MASK = ("sink", "mask", "e_score_correction_bias")  # -inf switches something off


@dataclass(frozen=True)
class _Entry:
    name: str
    tensor: Tensor
    never_zero: bool = False
    experts: list[int] | None = None  # the expert at each index of axis 0
    source_of: str | None = None  # for a scale that no kernel reads, its layer's path


@dataclass
class Report:
    faults: list[str] = field(default_factory=list)
    unread: int = 0  # tensors for which no time was left


class Scanner:
    """Remembers which tensors held something: one that turns to zeros has been lost."""

    def __init__(self, seconds: float = SECONDS) -> None:
        self._seconds = seconds
        self._were_filled: set[str] = set()

    @torch.inference_mode()
    def run(self, model: nn.Module) -> Report:
        entries = [each for each in _entries(model) if _can_be_read(each.tensor)]
        entries.sort(key=lambda each: each.tensor.nbytes)  # so scales are never crowded out
        deadline = time.monotonic() + self._seconds
        report, found = Report(), []
        for index, entry in enumerate(entries):
            if time.monotonic() > deadline:
                report.unread = len(entries) - index
                break
            found += [(entry, fault) for fault in self._faults(entry)]
        # The checkpoint's own name for a bad scale helps, but alone it may be unused memory.
        layers = {entry.name.rpartition(".")[0] for entry, _ in found if not entry.source_of}
        report.faults = [fault for entry, fault in found if entry.source_of in {None, *layers}]
        return report

    def _faults(self, entry: _Entry) -> Iterator[str]:
        peaks = _peaks(entry)
        if (bad := peaks >= FLOATS[entry.tensor.dtype].limit).any():
            yield f"{entry.name} is non-finite{_whose(entry, bad)}"
        elif entry.never_zero and (peaks == 0).any():
            yield f"{entry.name} is zero{_whose(entry, peaks == 0)}"
        elif peaks.any():
            self._were_filled.add(entry.name)
        elif entry.name in self._were_filled and not entry.source_of:
            yield f"{entry.name} has turned to zeros"


def _peaks(entry: _Entry) -> Tensor:
    """On the host, the largest sign-masked bits at each index of axis 0."""
    tensor = torch.atleast_1d(entry.tensor)
    allow_mask = any(word in entry.name.rpartition(".")[2] for word in _MAY_MASK)
    pieces = tensor.unsqueeze(-1).split(max(1, _PIECE // tensor[0].numel()))
    axes = tuple(range(1, tensor.dim() + 1))
    peaks = [magnitudes(piece, allow_mask=allow_mask).amax(axes) for piece in pieces]
    return torch.cat(peaks).cpu().long()


def _whose(entry: _Entry, wrong: Tensor) -> str:
    if entry.experts is None:
        return ""
    return f" for {numbered('expert', [entry.experts[at] for at in wrong.nonzero()[:, 0]])}"


def _can_be_read(tensor: Tensor) -> bool:
    """Packed integers have no bad value. Their scales carry it."""
    return tensor.dtype in FLOATS and tensor.numel() > 0 and not tensor.is_meta


def _entries(model: nn.Module) -> Iterator[_Entry]:
    for path, module in model.named_modules():
        if fused_moe_layer.is_layer(module):
            module = fused_moe_layer.LayerAsExperts(module)
        has_experts = hasattr(module, "local_num_experts") and hasattr(module, "expert_map_manager")
        try:
            yield from (_expert_entries if has_experts else _dense_entries)(path, module)
        except Exception:  # a module of an unknown make must not cost the others their check
            log_failure("the check of a module")


def _dense_entries(path: str, module: Any) -> Iterator[_Entry]:
    is_quantized = getattr(module, "quant_method", None) is not None
    kernel = linears.kernel_name(module) if is_quantized else ""
    for name, tensor in linears.own_parameters(module).items():
        # Kernels read the buffer. Its parameter stays zero after a reload that does not hold it.
        if f"_{name}" in _CACHE_SCALES and hasattr(module, f"_{name}"):
            continue
        never_zero = is_quantized and name in _WHOLE_SCALES and tensor.numel() == 1
        view = linears.readable(name, tensor, kernel)
        yield _Entry(f"{path}.{name}".lstrip("."), view, never_zero)
    for name, tensor in module.named_buffers(recurse=False):
        if name in _CACHE_SCALES:
            yield _Entry(f"{path}.{name}", tensor, never_zero=True)


def _expert_entries(path: str, experts: Any) -> Iterator[_Entry]:
    everyone = local = list(range(experts.global_num_experts))
    if (mapping := experts.expert_map_manager.expert_map) is not None:
        places = mapping.tolist()
        local = sorted(
            (at for at, place in enumerate(places) if place >= 0), key=places.__getitem__
        )
    found = expert_format.tensors_of(experts)
    for name, tensor in found.tensors.items():
        owners = {len(everyone): everyone, len(local): local}.get(len(torch.atleast_1d(tensor)))
        is_scale = "scale" in name or "alphas" in name
        source_of = path if name in found.unread else None
        never_zero = is_scale and expert_format.is_small(tensor)
        yield _Entry(f"{path}.{name}", tensor, never_zero, owners, source_of)
