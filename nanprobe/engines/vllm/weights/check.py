"""Decides when the weights are checked: at load, and after each wake-up and reload.

None of these is a step, and vLLM itself waits for the device in each of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from nanprobe.engines.common.patching import observe
from nanprobe.engines.common.weight_scan import Scanner
from nanprobe.engines.vllm.older import fused_moe_layer
from nanprobe.engines.vllm.weights import expert_format, linears
from nanprobe.errors import log, log_failure
from nanprobe.tracer.writer.weights import Weight

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

_LISTED = 8
# One of these scales a whole tensor, so no healthy one is zero.
_WHOLE_SCALES = (*linears.DIVISORS, "weight_scale", "weight_global_scale", "alpha")
_CACHE_SCALES = ("_q_scale", "_k_scale", "_v_scale")


def follow(worker: Worker, note: Callable[[str, str], None]) -> None:
    """Check the weights now and after each change. `note` adds an event to the timeline."""
    schedule = _Schedule(worker, note)
    for method, before in (
        ("sleep", schedule.sleeping),
        ("discard", schedule.discarding),
        ("reset_weights", schedule.emptied),
        ("start_weight_update", schedule.emptied),
    ):
        if hasattr(worker, method):
            observe(worker, method, before=before)
    for method, after in (
        ("wake_up", schedule.woken),
        ("reload_weights", schedule.reloaded),
        ("finish_weight_update", schedule.reloaded),
    ):
        if hasattr(worker, method):
            observe(worker, method, after=after)
    try:
        if worker.vllm_config.load_config.load_format == "dummy":
            schedule.emptied()
        schedule.check("loading")
    except Exception:
        log_failure("the check of the weights")


class _Schedule:
    def __init__(self, worker: Worker, note: Callable[[str, str], None]) -> None:
        self._worker, self._note = worker, note
        self._scanner = Scanner()
        self._is_asleep = False  # unmapped, so that a read would crash the worker
        self._awaits_reload = False  # zero or half written, and rightly so

    def sleeping(self, level: int = 1) -> None:
        self._is_asleep = True
        self._awaits_reload |= level == 2

    def discarding(self, tags: Sequence[str]) -> None:
        if "weights" in tags:
            self._is_asleep = self._awaits_reload = True

    def emptied(self, *_: Any, **__: Any) -> None:
        self._awaits_reload = True

    def woken(self, _: Any, tags: Sequence[str] | None = None) -> None:
        if tags is None or "weights" in tags:
            self._is_asleep = False
        self.check("waking up")

    def reloaded(self, *_: Any, **__: Any) -> None:
        self._awaits_reload = False
        self.check("a reload")

    def check(self, occasion: str) -> None:
        if self._is_asleep or self._awaits_reload:
            return
        report = self._scanner.run(weights_of(self._worker.get_model()))
        if report.unread:
            self._note(
                "weight_check_cut_short", f"after {occasion}: {report.unread} tensors not read"
            )
        if report.faults:
            text = "; ".join(report.faults[:_LISTED])
            if len(report.faults) > _LISTED:
                text += f"; and {len(report.faults) - _LISTED:,} more"
            self._note("bad_weight", f"after {occasion}: {text}")
            log.warning("nanprobe: bad weights after %s: %s.", occasion, text)


def weights_of(model: nn.Module) -> Iterator[Weight]:
    for path, module in model.named_modules():
        if fused_moe_layer.is_layer(module):
            module = fused_moe_layer.LayerAsExperts(module)
        has_experts = hasattr(module, "local_num_experts") and hasattr(module, "expert_map_manager")
        try:
            yield from (_expert_weights if has_experts else dense_weights)(path, module)
        except Exception:  # a module of an unknown make must not cost the others their check
            log_failure("the check of a module")


def dense_weights(path: str, module: Any) -> Iterator[Weight]:
    is_quantized = getattr(module, "quant_method", None) is not None
    kernel = linears.kernel_name(module) if is_quantized else ""
    for name, tensor in linears.own_parameters(module).items():
        # Kernels read the buffer. Its parameter stays zero after a reload that does not hold it.
        if f"_{name}" in _CACHE_SCALES and hasattr(module, f"_{name}"):
            continue
        never_zero = is_quantized and name in _WHOLE_SCALES and tensor.numel() == 1
        view = linears.readable(name, tensor, kernel)
        yield Weight(f"{path}.{name}".lstrip("."), view, never_zero)
    for name, tensor in module.named_buffers(recurse=False):
        if name in _CACHE_SCALES:
            yield Weight(f"{path}.{name}", tensor, never_zero=True)


def _expert_weights(path: str, experts: Any) -> Iterator[Weight]:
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
        yield Weight(f"{path}.{name}", tensor, never_zero, owners, source_of)
