"""The MoE seam, inside the opaque op and so before the all-reduce."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor, nn

from nanprobe.device import layout
from nanprobe.device.operands import Operand, OperandTable
from nanprobe.engines.vllm import expert_format, expert_weights, sharding
from nanprobe.engines.vllm.older import fused_moe_layer
from nanprobe.engines.vllm.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.errors import log_failure
from nanprobe.incident.snapshot import Snapshot
from nanprobe.tracer.site import Site

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.moe_output import UnfinalizedMoEOutput
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner


def _operands(logits_role: str) -> OperandTable:
    return OperandTable(
        [
            Operand("output", "output", rule=layout.FINITE),
            Operand("shared_output", "output", rule=layout.FINITE),
            Operand("input", "input", rule=layout.FINITE),
            Operand("input_as_logits", "input", rule=layout.FINITE),
            Operand("shared_input", "input"),
            Operand("router_logits", logits_role),
            Operand("topk_weights", "inner"),
            Operand("topk_ids", "index"),
        ]
    )


_WITH_GATE, _WITHOUT_GATE = _operands("inner"), _operands("input")


def watch(plan: Plan, *, gathers_deferred: bool = False) -> None:
    """`gathers_deferred` allows the extra kernels that it takes to scan a deferred output."""
    for path, module in plan.modules():
        if (runner := runner_of(module)) is not None:
            with plan.seam(path):
                Watcher(runner, path, gathers_deferred).install(plan)


def runner_of(module: nn.Module) -> MoERunner | None:
    """None unless the module is a layer of experts, whose body is one opaque op."""
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    if fused_moe_layer.is_layer(module):
        return cast(MoERunner, fused_moe_layer.LayerAsRunner(module))
    return module if isinstance(module, MoERunner) else None


class Watcher:
    """Notes the operands on the way in, and launches one probe on the way out."""

    def __init__(self, runner: MoERunner, path: str, gathers_deferred: bool) -> None:
        self._runner, self._experts = runner, runner.routed_experts
        self._gathers_deferred = gathers_deferred
        self._noted: dict[str, Tensor] = {}
        self._kernel: Any = None
        self._config: Any = None
        self._names: list[str] = []  # of every kernel that has run here
        self._ran = 0  # an index into those, which the probe carries through graphs
        operands = _WITHOUT_GATE if runner.gate is None else _WITH_GATE
        self.site = Site(path, "moe", "", "moe", operands, group=path, value_names=("kernel",))
        self.site.weights = functools.partial(expert_weights.select, runner)
        self.site.refine = self._name_kernel

    def install(self, plan: Plan) -> None:
        """Patches only objects that a weight reload keeps."""
        runner = self._runner
        self._follow_kernel()
        plan.add(self.site)
        is_deferred = getattr(runner.moe_config, "use_deferred_moe_finalize", False)
        if is_deferred and not self._gathers_deferred:
            reason = "vLLM defers the sum over experts; the level deep scans their outputs"
            plan.skip(f"the routed output of {self.site.name}", reason)
            self.site.scans_output = False
        if isinstance(runner, fused_moe_layer.LayerAsRunner):
            runner.listen(self._note_logits, self._note_routing, self._probe, self._noted.clear)
            return
        observe(runner, "_maybe_dispatch", before=self._note_logits)
        for method in ("forward_modular", "forward_monolithic_routed"):
            if hasattr(self._experts, method):
                observe(self._experts, method, before=self._note_routing)
        observe(runner, "_forward_impl", after=self._probe, always=self._noted.clear)

    def _follow_kernel(self) -> None:
        """A reload builds the kernel anew, and some methods configure it at the first call."""
        kernel = expert_format.kernel_of(self._experts)
        config = self._experts.quant_method.moe_quant_config
        if kernel is self._kernel and config is self._config:
            return
        if kernel is not self._kernel and hasattr(kernel, "_select_experts_impl"):
            # Such a class picks one of two kernels in each call.
            observe(kernel, "_select_experts_impl", after=self._note_kernel)
        self._kernel, self._config = kernel, config
        self._note_kernel(kernel)
        self.site.backend = self._names[self._ran]
        runner = self._runner
        try:
            self.site.scalars = expert_format.describe(runner) | expert_weights.scalars(runner)
            if isinstance(runner, fused_moe_layer.LayerAsRunner):
                self.site.scalars |= runner.scalars(self.site.scalars["format"])
        except Exception:  # the probe is worth having without them
            log_failure("describing a layer of experts")
            self.site.scalars = {"layout": "unknown"}

    def _note_kernel(self, kernel: Any, *_: Any, **__: Any) -> None:
        if (name := expert_format.kernel_name(self._experts, kernel)) not in self._names:
            self._names.append(name)
        self._ran = self._names.index(name)

    def _name_kernel(self, snapshot: Snapshot) -> tuple[Site, Snapshot]:
        name = self._names[snapshot.scalars["kernel"]]
        site = self.site if name == self.site.backend else replace(self.site, backend=name)
        return site, replace(snapshot, scalars=snapshot.scalars | {"kernel": name})

    def _note_logits(self, hidden_states: Tensor, router_logits: Tensor) -> None:
        """After the gate, and before other ranks' rows join these."""
        self._noted["router_logits"] = router_logits
        self._follow_kernel()

    def _note_routing(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> None:
        self._noted.update(topk_weights=topk_weights, topk_ids=topk_ids)

    def _probe(
        self,
        result: Any,
        hidden_states: Tensor,
        router_logits: Tensor,
        shared_experts_input: Tensor | None,
        *_: Any,
        **__: Any,
    ) -> None:
        """By now the shared experts' stream is joined, and dispatched rows are back."""
        shared, routed = result if isinstance(result, tuple) else (None, result)
        if not isinstance(routed, Tensor):
            routed = _gather(routed) if self._gathers_deferred else None
        tensors = {"output": routed, "shared_output": shared}
        is_overwritten = routed is not None and routed.data_ptr() == hidden_states.data_ptr()
        if is_overwritten and self._runner.gate is not None:
            # One non-finite value in a row makes all of the gate's logits for it non-finite.
            tensors["input_as_logits"] = self._noted["router_logits"]
        else:
            tensors["input"] = hidden_states
        given = shared_experts_input
        if given is not None and given.data_ptr() != hidden_states.data_ptr():
            tensors["shared_input"] = given
        rows = len(hidden_states)
        # Routing that ran after a dispatch is for other rows than these.
        tensors |= {name: each for name, each in self._noted.items() if len(each) == rows}
        first = sharding.first_row(rows) if self._runner.moe_config.is_sequence_parallel else 0
        self.site.probe(tensors, first, [self._ran])


def _gather(deferred: UnfinalizedMoEOutput) -> Tensor:
    """Each row's unweighted expert outputs. Slots that no row maps to hold old memory."""
    slots, outputs = deferred.expanded_idx_to_permuted_idx, deferred.gemm2_permuted
    valid = slots.clamp(0, len(outputs) - 1)
    gathered: Tensor = outputs[valid].masked_fill_((valid != slots).unsqueeze(-1), 0)
    return gathered
