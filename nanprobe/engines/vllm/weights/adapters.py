"""LoRA adapters: checks each one as it is loaded, and names it when its request goes bad.

vLLM loads an adapter into host memory, so the check never waits for the device. Its result also
serves the diagnosis, by which time the adapter's slot on the device may hold another.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from nanprobe.diagnosis import WeightSearch
from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.weights.between import modules_between
from nanprobe.errors import log
from nanprobe.text import listed
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Hit

if TYPE_CHECKING:
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.request import LoRARequest
    from vllm.v1.core.sched.output import SchedulerOutput

_LISTED = 4
_LONGEST_NAME = 100
_FINISHED_KEPT = 4096  # a request may end before its hit is looked into


class _BadWeight(NamedTuple):
    name: str  # as in the adapter's file
    module: str  # the path of the layer that holds it, into which vLLM may pack several


class Adapters:
    """Knows each request's adapter, and that adapter's bad weights."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._of_request: dict[str, tuple[int, str]] = {}  # the adapter's id and name
        self._finished: deque[str] = deque()
        self._bad: dict[int, list[_BadWeight]] = {}
        self.note: Callable[[str, str], None] = lambda *_: None  # adds an event to the timeline

    def watch(self) -> None:
        if self._plan.config.lora_config:
            observe(self._plan.runner.lora_manager, "_load_adapter", after=self._check)
            observe(self._plan.runner, "execute_model", before=self._follow_requests)

    def search(self, hit: Hit, is_upstream: bool) -> WeightSearch:
        """Find the adapters' bad weights before the hit's site, or in it."""
        requests = (hit.step.batch.request_ids[place] for place in hit.affected)
        adapters = dict(filter(None, map(self._of_request.get, requests)))
        if not adapters or hit.site.model != "target":  # a draft takes no adapter
            return WeightSearch([], [])
        before = {path for path, _ in modules_between(self._plan, hit.last_clean_site, hit.site)}
        bad = [
            f"{weight.name} of the LoRA adapter {name}"
            for number, name in adapters.items()
            for weight in self._bad.get(number, ())
            if (weight.module in before if is_upstream else _is_run_by(hit.site, weight.module))
        ]
        if bad:
            return WeightSearch(bad, [f"The parameter {each} is non-finite." for each in bad])
        lines = [
            f"A request that was hit uses the LoRA adapter {name}, which had no bad weight "
            f"{'before' if is_upstream else 'in'} this site when it was loaded."
            for name in adapters.values()
        ]
        return WeightSearch([], lines)

    def _follow_requests(self, scheduler_output: SchedulerOutput, *_: Any, **__: Any) -> None:
        self._finished.extend(self._of_request.keys() & scheduler_output.finished_req_ids)
        while len(self._finished) > _FINISHED_KEPT:
            self._of_request.pop(self._finished.popleft(), None)
        for request in scheduler_output.scheduled_new_reqs:
            if adapter := request.lora_request:
                self._of_request[request.req_id] = adapter.lora_int_id, _name(adapter)
            else:
                self._of_request.pop(request.req_id, None)

    def _check(self, adapter: LoRAModel, lora_request: LoRARequest) -> None:
        self._bad.pop(adapter.id, None)
        names = [name for name, each, factor in _weights(adapter) if not _is_finite(each, factor)]
        if not names:
            return
        packed = self._plan.runner.lora_manager._adapter_manager.packed_modules
        holders = {part: whole for whole, parts in packed.items() for part in parts}
        modules = (name.rpartition(".")[0] for name in names)
        self._bad[adapter.id] = [
            _BadWeight(name, holders.get(module, module))
            for name, module in zip(names, modules, strict=True)
        ]
        text = f"the LoRA adapter {_name(lora_request)} is non-finite in {listed(names, _LISTED)}"
        self.note("bad_weight", text)
        log.warning("nanprobe: %s. Requests that use it may go bad.", text)


def _weights(adapter: LoRAModel) -> Iterator[tuple[str, Tensor, float]]:
    """List the adapter's matrices, each with the factor that vLLM is about to multiply it by."""
    for path, pair in adapter.loras.items():
        yield f"{path}.lora_A", pair.lora_a, 1.0
        yield f"{path}.lora_B", pair.lora_b, pair.scaling


def _is_finite(matrix: Tensor | None, factor: float) -> bool:
    if matrix is None or not matrix.numel():
        return True
    return bool((torch.stack(matrix.aminmax()) * factor).isfinite().all())


def _is_run_by(site: Site, module: str) -> bool:
    # A layer of experts also runs the router and the shared experts that lie beside it.
    owner = site.name.removesuffix(".local").removesuffix(".experts")
    return f"{module}.".startswith(f"{owner}.") or (owner == "logits" and "lm_head" in module)


def _name(request: LoRARequest) -> str:
    """Shorten the name that a client chose. It is often a path, which may hold a user's name."""
    name = PurePath(request.lora_name).name[:_LONGEST_NAME]
    return "".join(filter(str.isprintable, name)) or f"number {request.lora_int_id}"
