"""Chooses the weights for an MoE's snapshot. On the writer's thread, it may only make views."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from nanprobe.diagnosis.damage import describe, numbered
from nanprobe.engines.vllm import expert_format, linears
from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference import routing
from nanprobe.reference.base import UnavailableError
from nanprobe.tracer.evidence import WEIGHT_BUDGET, Selection

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner


def scalars(runner: MoERunner) -> dict[str, Any]:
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


def select(runner: MoERunner, snapshot: Snapshot) -> Selection:
    """Asked twice: the experts cannot be chosen until the bias and the map have been read."""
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
        selection.add(weights, needed=_is_suspect(snapshot, "shared_output"))
    try:
        _add_experts(selection, by_expert, snapshot)
    except UnavailableError as error:
        selection.notes.append(f"The experts' weights are left out, because {error}.")
        if _is_suspect(snapshot, "output"):
            selection.missing.append("the experts' weights")
    return selection


def _add_experts(selection: Selection, by_expert: dict[str, Tensor], snapshot: Snapshot) -> None:
    """Takes whole rows while they fit. Any one bad row is enough to decide the cause."""
    by_row, places = routing.experts_of_bad_rows(snapshot), routing.local_places(snapshot)
    if not by_row:
        raise UnavailableError("the rows' routing was not kept")
    room = snapshot.scalars[WEIGHT_BUDGET] - sum(each.nbytes for each in selection.values())
    size = sum(tensor[0].nbytes for tensor in by_expert.values())
    rows: list[int] = []
    chosen: set[int] = set()
    for row, used in by_row.items():
        more = chosen | (places.keys() & used)
        if rows and more != chosen and len(more) * size > room:
            break
        rows.append(row)
        chosen = more
    weights = {
        f"experts.{expert}.{name}": tensor[places[expert]]
        for expert in sorted(chosen)
        for name, tensor in by_expert.items()
    }
    selection.add(weights, needed=_is_suspect(snapshot, "output"))
    if len(rows) < len(snapshot.bad_rows) and len(chosen) < len(places):
        selection.notes.append(
            f"Of {len(snapshot.bad_rows):,} rows, only the experts of {numbered('row', rows)} "
            "were kept and examined."
        )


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


def _is_suspect(snapshot: Snapshot, output: str) -> bool:
    """Weights whose own output is finite cannot be the cause."""
    if output not in snapshot.tensors:
        return output in snapshot.omitted
    return (
        describe(snapshot, output, torch.tensor(snapshot.bad_rows, dtype=torch.int64)) is not None
    )
