"""The routed experts of an MoE block, before the all-reduce. Its shared experts are a block."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from nanprobe.device.operands import OperandTable
from nanprobe.engines.common.classes import is_a
from nanprobe.engines.common.patching import observe
from nanprobe.engines.sglang.plan import Plan
from nanprobe.engines.sglang.sites import blocks
from nanprobe.engines.sglang.sites.cpu_experts import CpuExperts
from nanprobe.engines.sglang.sites.expert_format import ExpertFormat
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.moe import MOE
from nanprobe.operations.spec import Operand, Scan
from nanprobe.tracer.site import Site

if TYPE_CHECKING:
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

_ROUTING = {name: name for name in ("router_logits", "topk_weights", "topk_ids")}
_ROUTING["raw_router_logits"] = "router_logits"
# The gate runs before this site, and SGLang's routers pass over a NaN logit in silence. On ROCm,
# the gate may leave its sums to the router.
_LOGITS = Operand(
    "router_logits", Role.INPUT, scan=Scan.UNSCANNED if torch.version.hip else Scan.MASKED
)
OPERANDS = OperandTable(_LOGITS if each.name == _LOGITS.name else each for each in MOE.operands)


def watch(plan: Plan, path: str, block: nn.Module) -> None:
    observe(block, "forward", before=plan.branches.enter, always=plan.branches.leave)
    router = next((x.topk_config for x in block.modules() if hasattr(x, "topk_config")), None)
    for name, part in block.named_children():
        if not any(is_a(each, "FusedMoE") for each in part.modules()):
            blocks.watch(plan, f"{path}.{name}", part)
    for name, layer in block.named_modules(prefix=path):
        if is_a(layer, "FusedMoE"):
            _Experts(plan, name, layer, router)


class _Experts:
    """With ktransformers, this site has only the experts that are on the GPU."""

    def __init__(self, plan: Plan, path: str, layer: FusedMoE | Any, router: Any) -> None:
        self._plan, self._layer = plan, layer
        self._noted: dict[str, Tensor] = {}
        self._on_gpu: dict[str, Tensor | None] = {}  # what the GPU's half gave
        self._gpu_ids: dict[str, Tensor] = {}
        method: Any = layer.quant_method
        self._is_split = is_a(method, "KTEPWrapperMethod")
        self._format = ExpertFormat(layer, method.gpu_method if self._is_split else method, router)
        self._site = Site(
            path,
            MOE,
            self._format.backend + (", GPU experts" if self._is_split else ""),
            operands=OPERANDS,
            scalars={"has_some_experts": self._is_split or layer.moe_ep_size > 1},
            step_scalars=lambda _: self._format.scalars(),  # loading may yet change the layout
            value_names=("has_all_experts",),
            weights=self._format.select_weights,
            refine=self._name_borrowed_experts,
            group=path,
        )
        plan.add(self._site)
        if plan.reserve is None and layer.moe_runner_config.inplace:  # for the copy of the input
            dtype, shape = plan.runner.model_config.dtype, (plan.most_tokens, layer.hidden_size)
            plan.reserve = torch.empty(shape, dtype=dtype, device=plan.device)
        self._cpu: CpuExperts | None = None
        if self._is_split:
            observe(method.gpu_method, "apply", after=self._note_gpu_half)
            if hasattr(type(method), mover := "_update_gpu_experts_from_batch"):  # in the fork
                plan.expert_movers.append((method, mover))
            if method.wrapper is not None:  # only the first rank has them
                self._cpu = CpuExperts(plan, self._site, method, self._format)
        observe(layer, "run_moe_core", before=self._enter, after=self._probe, always=self._leave)

    def _enter(self, dispatch_output: Any) -> None:
        given, routing = dispatch_output.hidden_states, dispatch_output.topk_output._asdict()
        self._noted |= {
            _ROUTING[name]: value
            for name, value in routing.items()
            if name in _ROUTING and isinstance(value, Tensor) and len(value) == len(given)
        }
        if given.is_floating_point() and given.itemsize > 1:  # else it is already quantised
            is_overwritten = self._layer.moe_runner_config.inplace
            self._noted["input"] = self._plan.branches.preserve(given) if is_overwritten else given
        if self._cpu and "topk_ids" in self._noted:  # the CPU's experts are about to be masked
            self._noted["topk_ids"] = self._noted["topk_ids"].clone()

    def _note_gpu_half(self, result: Any, layer: Any, dispatch_output: Any) -> None:
        self._on_gpu = _outputs(result.hidden_states)
        self._gpu_ids = {"topk_ids": dispatch_output.topk_output.topk_ids}

    def _probe(self, result: Any, dispatch_output: Any) -> None:
        self._plan.branches.await_turn()
        if self._on_gpu:
            self._site.probe(self._on_gpu | self._noted | self._gpu_ids, values=[0])
        elif not (self._cpu and self._cpu.has_run):
            # For a long prefill, the fork sends every expert's weights to the GPU.
            least = getattr(self._layer.quant_method, "gpu_prefill_token_threshold", 0)
            is_borrowed = self._is_split and 0 < (least or 0) <= len(dispatch_output.hidden_states)
            self._site.probe(
                _outputs(result.hidden_states) | self._noted, values=[int(is_borrowed)]
            )
        if self._cpu:
            self._cpu.probe(self._noted)

    def _leave(self) -> None:
        self._noted, self._on_gpu, self._gpu_ids = {}, {}, {}

    def _name_borrowed_experts(self, site: Site, snapshot: Snapshot) -> tuple[Site, Snapshot]:
        if not snapshot.scalars["has_all_experts"]:
            return site, snapshot
        site = replace(
            site, backend=f"{self._format.backend}, all experts on the GPU", weights=None
        )
        scalars = snapshot.scalars | {"rebalanced": False}
        scalars["local_experts"] = scalars["experts"]
        omitted = [*snapshot.omitted, "the weights, which were on the GPU for this call only"]
        return site, replace(snapshot, scalars=scalars, omitted=omitted)


def _outputs(result: Any) -> dict[str, Tensor | None]:
    """A deferred output is each expert's own, with stale slots between them that nothing reads."""
    if isinstance(result, Tensor):
        return {"output": result}
    return {
        "output": result.gemm2_out,
        "output_slots": result.expanded_idx_to_permuted_idx.view(-1, result.top_k),
        "output_weights": result.expert_weights.view(-1, result.top_k),
    }
