"""The MoE seam, inside the opaque op and so before the all-reduce."""

from typing import Any

from torch import Tensor

from nanprobe.device import layout
from nanprobe.device.operands import Operand, OperandTable
from nanprobe.engines.vllm.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.tracer.site import Site

_OPERANDS = OperandTable(
    [
        Operand("output", "output", rule=layout.FINITE),
        Operand("shared_output", "output", rule=layout.FINITE),
        Operand("input", "input", rule=layout.FINITE),
        Operand("router_logits", "inner"),
        Operand("topk_weights", "inner"),
        Operand("topk_ids", "index"),
    ]
)


def watch(plan: Plan) -> None:
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    for path, runner in plan.modules():
        if isinstance(runner, MoERunner):
            with plan.seam(path):
                _watch(plan, path, runner)


def _watch(plan: Plan, path: str, runner: Any) -> None:
    """Patches only objects that a weight reload keeps. It rebuilds the kernel object."""
    experts = runner.routed_experts
    site = plan.add(Site(path, "moe", _kernel_name(experts), "moe", _OPERANDS, group=path))
    noted: dict[str, Tensor] = {}

    def note_logits(hidden_states: Tensor, router_logits: Tensor, *_: Any, **__: Any) -> None:
        noted["router_logits"] = router_logits

    def note_routing(x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> None:
        noted.update(topk_weights=topk_weights, topk_ids=topk_ids)

    # By now the shared experts' stream is joined, and dispatched rows are back with their rank.
    def probe(result: Any, hidden_states: Tensor, *_: Any, **__: Any) -> None:
        shared, routed = result if isinstance(result, tuple) else (None, result)
        site.backend = _kernel_name(experts)
        tensors = {
            # A deferred output is permuted and padded. The next site sees what it becomes.
            "output": routed if isinstance(routed, Tensor) else None,
            "shared_output": shared,
            "input": hidden_states,
        }
        rows = len(hidden_states)
        tensors |= {name: each for name, each in noted.items() if len(each) == rows}
        site.probe(tensors, _first_row(runner, rows))

    observe(runner, "_apply_quant_method", before=note_logits)
    for method in ("forward_modular", "forward_monolithic_routed"):
        if hasattr(experts, method):
            observe(experts, method, before=note_routing)
    observe(runner, "_forward_impl", after=probe, always=noted.clear)


def _first_row(runner: Any, rows: int) -> int:
    """Under sequence parallelism each tensor rank has its own run of the batch's tokens."""
    if not runner.moe_config.is_sequence_parallel:
        return 0
    from vllm.distributed import get_tp_group

    return int(get_tp_group().rank_in_group * rows)


def _kernel_name(experts: Any) -> str:
    method = experts.quant_method
    kernel = getattr(getattr(method, "moe_kernel", None), "fused_experts", method)
    name = type(kernel).__name__
    backend = getattr(method, "nvfp4_backend", None)
    return f"{name}, NVFP4 {backend.name}" if backend else name
