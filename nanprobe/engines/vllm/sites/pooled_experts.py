"""This rank's experts under data parallelism, between the dispatch and the combine.

They compute on the tokens of every replica, so after the combine a fault shows on the rank that
owns the token, and not on the one that made it. Which of these rows are live is not known here.
So a first probe drops the rows that arrive bad or as padding, and a second scans what is left.
"""

from __future__ import annotations

import functools
import threading
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nanprobe.device import layout
from nanprobe.device.operands import OperandTable
from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm import tactics
from nanprobe.engines.vllm.plan import Plan
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics import nvfp4
from nanprobe.operations.moe import DISPATCH, MOE
from nanprobe.operations.spec import Scan
from nanprobe.tracer.site import Site

# The first probe has scanned the inputs.
_OPERANDS = OperandTable(
    [each if each.name == "output" else replace(each, scan=Scan.UNSCANNED) for each in MOE.operands]
)
_UNQUANTIZED = (torch.bfloat16, torch.float16, torch.float32)


class _Running(threading.local):
    experts: PooledExperts | None = None


_running = _Running()


class PooledExperts:
    def __init__(self, plan: Plan, layer: Site) -> None:
        """Add the sites, and hook the collectives. `layer` is the site after the combine."""
        from vllm.distributed import get_ep_group

        self.has_run = False  # other all-to-all backends use neither collective
        self._layer, self._kernel = layer, 0
        self._arrived: dict[str, Tensor] = {}
        name = f"{layer.name}.local"
        self._arrivals = plan.add(
            Site(
                f"{layer.name}.dispatch",
                DISPATCH,
                "all-gather",
                space=layout.POOLED,
                expects_poison=True,
                scans_output=False,
            )
        )
        self._experts = plan.add(
            Site(
                name,
                MOE,
                layer.backend,
                operands=_OPERANDS,
                space=layout.POOLED,
                step_scalars=self._scalars,
                value_names=layer.value_names,
                weights=layer.weights,
                refine=layer.refine,
                finish=_with_plain_input,
                group=name,
                feeds=layer,
            )
        )
        _watch_group(get_ep_group())

    def enter(self, kernel: int) -> None:
        _running.experts, self._kernel = self, kernel

    def leave(self) -> None:
        _running.experts, self._arrived = None, {}

    def dispatched(self, names: tuple[str, ...], result: tuple[Any, ...]) -> None:
        extras = result[len(names)] if len(result) > len(names) else []
        arrived = dict(zip(names, result, strict=False))
        if extras and arrived["input"].dtype not in _UNQUANTIZED:
            arrived["input_scales"] = extras[0]
        self._arrived = arrived
        if (ids := arrived.get("topk_ids")) is not None:
            # Padding is routed to the expert -1, whose bits are those of a NaN.
            arrived = arrived | {"topk_ids": ids.view(torch.float32)}
        self._arrivals.probe(arrived)

    def combining(self, output: Tensor) -> None:
        if self._arrived and len(output) == len(self._arrived["input"]):
            values = [self._kernel, tactics.so_far()]
            self._experts.probe({"output": output, **self._arrived}, values=values)
            self.has_run = True

    def _scalars(self, _: object) -> dict[str, Any]:
        scalars = self._layer.scalars | {"combines_ranks": False, "experts_watched": False}
        if scalars.get("weights_on_input"):
            scalars["unmodelled"] = ["routing weights that were applied before the dispatch"]
        return scalars


@functools.cache
def _watch_group(group: Any) -> None:
    def dispatched(names: tuple[str, ...], result: tuple[Any, ...], *_: Any, **__: Any) -> None:
        if _running.experts:
            _running.experts.dispatched(names, result)

    def combining(hidden_states: Tensor, *_: Any, **__: Any) -> None:
        if _running.experts:
            _running.experts.combining(hidden_states)

    for method, names in (
        ("dispatch", ("input", "topk_weights", "topk_ids")),
        ("dispatch_router_logits", ("input", "router_logits")),
    ):
        observe(group, method, after=functools.partial(dispatched, names))
    observe(group, "combine", before=combining)
    if hasattr(group, "combine_into_output"):  # which earlier releases lack
        observe(group, "combine_into_output", before=combining)


def _with_plain_input(snapshot: Snapshot) -> Snapshot:
    """Decode an input that was sent as NVFP4. Quantising it again gives the kernel's own values."""
    given = snapshot.tensors.get("input")
    if given is None or given.tensor.dtype in _UNQUANTIZED:
        return snapshot
    tensors = dict(snapshot.tensors)
    scale = tensors.get(f"experts.{snapshot.scalars.get('arguments', {}).get('a1_gscale')}")
    is_nvfp4 = str(snapshot.scalars.get("layout")).startswith("nvfp4")
    if scale and is_nvfp4 and {"input_scales", "output"} <= tensors.keys():
        values = nvfp4.decode(given.tensor.contiguous(), tensors["input_scales"].tensor)
        values = (values / scale.tensor.flatten()[0]).to(tensors["output"].tensor.dtype)
        source = given.source and replace(
            given.source,
            shape=[given.source.shape[0], values.shape[1]],
            strides=[values.shape[1], 1],
        )
        tensors["input"] = replace(given, tensor=values, source=source)
        del tensors["input_scales"]
    else:
        tensors["quantized_input"] = tensors.pop("input")
    return replace(snapshot, tensors=tensors)
