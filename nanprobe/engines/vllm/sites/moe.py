"""The MoE seam, inside the opaque op and so before the all-reduce."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor, nn

from nanprobe.device.operands import OperandTable
from nanprobe.engines.common import selections
from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm import tactics
from nanprobe.engines.vllm.older import fused_moe_layer
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sites import sharding
from nanprobe.engines.vllm.sites.pooled_experts import PooledExperts
from nanprobe.engines.vllm.weights import expert_format, linears
from nanprobe.errors import log_failure
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.moe import MOE, routing
from nanprobe.tracer.site import Site
from nanprobe.tracer.writer.snapshots import WEIGHT_BUDGET, Selection

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.moe_output import UnfinalizedMoEOutput
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner


def watch(plan: Plan) -> None:
    for path, module in plan.modules():
        if (runner := runner_of(module)) is not None:
            with plan.seam(path):
                Watcher(runner, path).install(plan)


def runner_of(module: nn.Module) -> MoERunner | None:
    """Return the runner of a layer of experts, and None for any other module."""
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    if fused_moe_layer.is_layer(module):
        return cast(MoERunner, fused_moe_layer.LayerAsRunner(module))
    return module if isinstance(module, MoERunner) else None


class Watcher:
    """Notes the operands on the way in, and launches one probe on the way out."""

    def __init__(self, runner: MoERunner, path: str) -> None:
        self._runner, self._experts = runner, runner.routed_experts
        self._noted: dict[str, Tensor] = {}
        self._pooled: PooledExperts | None = None
        self._kernel: Any = None
        self._config: Any = None
        self._names: list[str] = []  # of every kernel that has run here
        self._ran = 0  # an index into those, which the probe carries through graphs
        logits = Role.INPUT if runner.gate is None else Role.INNER
        self.site = Site(
            path,
            MOE,
            "",  # `_follow_kernel` keeps this and the scalars up to date
            operands=OperandTable(MOE.operands_with(router_logits=logits)),
            value_names=("kernel", tactics.VALUE),
            weights=functools.partial(_select_weights, runner),
            refine=self._name_kernel,
            group=path,
        )

    def install(self, plan: Plan) -> None:
        """Wrap the layer's calls, using only objects that survive a weight reload."""
        runner = self._runner
        self._follow_kernel()
        plan.add(self.site)
        if isinstance(runner, fused_moe_layer.LayerAsRunner):
            runner.listen(self._note_logits, self._note_routing, self._probe, self._noted.clear)
            return
        observe(runner, "_maybe_dispatch", before=self._note_logits)
        for method in ("forward_modular", "forward_monolithic_routed"):
            if hasattr(self._experts, method):
                observe(self._experts, method, before=self._note_routing)
        observe(runner, "_forward_impl", after=self._probe, always=self._leave)
        if runner.moe_config.dp_size > 1:
            self._pooled = PooledExperts(plan, self.site)

    def _leave(self) -> None:
        self._noted.clear()
        if self._pooled:
            self._pooled.leave()

    def _follow_kernel(self) -> None:
        """Describe the kernel again if it changed, as after a reload or at its first call."""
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
            self.site.scalars = expert_format.describe(runner) | _weight_scalars(runner)
            if isinstance(runner, fused_moe_layer.LayerAsRunner):
                self.site.scalars |= runner.scalars(self.site.scalars["format"])
        except Exception:  # the probe is worth having without them
            log_failure("describing a layer of experts")
            self.site.scalars = {"layout": "unknown"}

    def _note_kernel(self, kernel: Any, *_: Any, **__: Any) -> None:
        if (name := expert_format.kernel_name(self._experts, kernel)) not in self._names:
            self._names.append(name)
        self._ran = self._names.index(name)

    def _name_kernel(self, site: Site, snapshot: Snapshot) -> tuple[Site, Snapshot]:
        name = self._names[snapshot.scalars["kernel"]]
        site = site if name == site.backend else replace(site, backend=name)
        snapshot = tactics.spell_out(snapshot)
        return site, replace(snapshot, scalars=snapshot.scalars | {"kernel": name})

    def _note_logits(self, hidden_states: Tensor, router_logits: Tensor) -> None:
        """Note the router's logits, after the gate and before other ranks' rows join them."""
        self._noted["router_logits"] = router_logits
        self._follow_kernel()
        tactics.start()
        if self._pooled:
            self._pooled.enter(self._ran)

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
        """Probe the result. The shared experts' stream is joined, and dispatched rows are back."""
        shared, routed = result if isinstance(result, tuple) else (None, result)
        tensors = _routed_outputs(routed) | {"shared_output": shared}
        is_overwritten = (
            isinstance(routed, Tensor) and routed.data_ptr() == hidden_states.data_ptr()
        )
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
        if self._pooled:
            self.site.scalars["experts_watched"] = self._pooled.has_run
        self.site.probe(tensors, first, [self._ran, tactics.finish()])


def _routed_outputs(routed: Tensor | UnfinalizedMoEOutput) -> dict[str, Tensor | None]:
    """A deferred output is each expert's own, with stale slots between them that nothing reads."""
    if isinstance(routed, Tensor):
        return {"output": routed}
    return {
        "output": routed.gemm2_permuted,
        "output_slots": routed.expanded_idx_to_permuted_idx,
        "output_weights": routed.expert_weights,
    }


def _weight_scalars(runner: MoERunner) -> dict[str, Any]:
    """The scalars that refer to the weights by name."""
    found = expert_format.tensors_of(runner.routed_experts)
    shared = shared_experts(runner)
    dense = {"divisors": []} if shared is None else _describe_shared(shared)
    divisors = [f"experts.{name}" for name in found.divisors]
    first = found.arguments.get("a1_gscale")
    config, places = runner.moe_config, runner.routed_experts.expert_map_manager
    order = getattr(runner.routed_experts, "w13_g_idx_sort_indices", None)
    extras = {
        "LoRA adapters": getattr(config, "is_lora_enabled", False),
        "weights sorted by activation order": order is not None and order.numel(),
        "shared experts among the routed ones": getattr(places, "num_fused_shared_experts", 0),
    }
    return dense | {
        "arguments": found.arguments,
        "divisors": dense["divisors"] + divisors,
        "common_scales": [f"experts.{first}"] if first else [],
        "unread": [f"experts.{name}" for name in found.unread],
        "situ": [getattr(config, f"activation_situ_{x}", None) for x in ("beta", "linear_beta")],
        "unmodelled": [name for name, is_present in extras.items() if is_present],
    }


def _select_weights(runner: MoERunner, snapshot: Snapshot) -> Selection:
    """Choose the weights to save. It runs twice: the experts depend on the bias and the map."""
    experts = runner.routed_experts
    whole, by_expert = _routing_weights(runner), {}
    for name, tensor in expert_format.tensors_of(experts).tensors.items():
        if expert_format.is_small(tensor) or len(tensor) != experts.local_num_experts:
            whole[f"experts.{name}"] = tensor
        else:
            by_expert[name] = tensor
    if WEIGHT_BUDGET not in snapshot.scalars:
        return Selection(whole, ask_again=True)

    selection = Selection(whole)
    if (shared := shared_experts(runner)) is not None:
        weights = linears.parameters(shared, "shared_experts")
        selection.add(weights, needed=selections.is_suspect(snapshot, "shared_output"))
    selections.add_experts(selection, by_expert, snapshot)
    return selection


def _routing_weights(runner: MoERunner) -> dict[str, Tensor]:
    experts, found = runner.routed_experts, {}
    if runner.gate is not None:
        found = linears.parameters(runner.gate, "gate")
    # A monolithic kernel may get its own copy of the bias, in another dtype.
    if (bias := experts.e_score_correction_bias) is not None:
        found[routing.BIAS] = bias.data
    if (places := experts.expert_map_manager.expert_map) is not None:
        found[routing.EXPERT_MAP] = places
    return found


def shared_experts(runner: MoERunner) -> nn.Module | None:
    return None if runner.shared_experts is None else runner.shared_experts._layer


def _describe_shared(shared: nn.Module) -> dict[str, Any]:
    from vllm.model_executor.layers.linear import RowParallelLinear

    found = linears.describe(shared, "shared_experts")
    closing = (each for each in shared.children() if isinstance(each, RowParallelLinear))
    is_summed_over_ranks = any(each.reduce_results and each.tp_size > 1 for each in closing)
    return found if is_summed_over_ranks else found | linears.structure(shared, "shared_experts")
