"""An MoE layer on one rank: routing, this rank's experts, and the shared experts."""

import torch
from torch import Tensor

from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference import linear, routing
from nanprobe.reference.base import (
    Reach,
    Stages,
    UnavailableError,
    input_rows,
    marker,
    require_room,
    rows_of,
)
from nanprobe.reference.expert import Expert, layout_of


def moe(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    """The experts' stages are [rows, choices, width], with zeros for another rank's experts."""
    _require_own_work(snapshot)
    values, places = input_rows(snapshot, "input", rows, dtype), routing.local_places(snapshot)
    ids, weights = routing.choices(snapshot, rows)
    require_room(*ids.shape, values.shape[1])
    stages = {"routing weights": marker(weights)}
    on_input = bool(snapshot.scalars.get("weights_on_input"))
    for number in ids[ids >= 0].unique().tolist():
        own = torch.nonzero(ids == number, as_tuple=True)
        if number not in places:
            weights = weights.masked_fill(ids == number, 0)
            continue
        given = values[own[0]] * weights[own][:, None] if on_input else values[own[0]]
        for name, result in Expert(snapshot, number, places[number]).run(given).items():
            if name not in stages:
                require_room(*ids.shape, *result.shape[1:])
                stages[name] = result.new_zeros(*ids.shape, *result.shape[1:])
            stages[name][own] = result
    width = values.shape[1]  # the kernel's may be padded
    parts = stages.get("down_proj", values.new_zeros(*ids.shape, width))[..., :width]
    if "output" in snapshot.tensors and snapshot.tensors["output"].tensor.dim() == 3:
        output = _in_recorded_order(snapshot, rows, parts)
    else:
        output = (parts if on_input else parts * weights[..., None]).sum(1)
    return stages | _shared(snapshot, rows, dtype) | {"output": output}


def reach(snapshot: Snapshot, rows: Tensor) -> Reach:
    """A snapshot keeps the experts of only a few rows. Other rows may happen to use the same."""
    _require_own_work(snapshot)
    places, ids = routing.local_places(snapshot), routing.choices(snapshot, rows)[0]
    used = places.keys() & ids.unique().tolist()
    lacking = [each for each in used if not Expert(snapshot, each, places[each]).is_kept]
    kept = rows[~torch.isin(ids, ids.new_tensor(lacking)).any(1)]
    if (
        layout_of(snapshot).startswith("nvfp4")
        and snapshot.scalars.get("activation_scale") == "row"
    ):
        return Reach(kept, kept[:0], "it has no model of NVFP4 with a global scale for each token")
    return Reach(kept, kept, "the weights of the rows' experts were not kept")


def _require_own_work(snapshot: Snapshot) -> None:
    layout_of(snapshot)
    if snapshot.scalars.get("combines_ranks"):
        raise UnavailableError("the output includes the work of other ranks' experts")


def _shared(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    if "shared_output" not in snapshot.tensors:
        return {}
    source = "shared_input" if "shared_input" in snapshot.tensors else "input"
    try:
        values = input_rows(snapshot, source, rows, dtype)
        stages = linear.feed_forward(snapshot, "shared_experts.", values, source)
    except UnavailableError as error:
        if rows_of(snapshot, "shared_output", rows, dtype).isfinite().all():
            return {}  # the fault, if there is one, lies in the routed experts
        raise UnavailableError(f"for the shared experts, {error}") from error
    output = stages.pop("output")
    named = {f"shared experts' {name}": values for name, values in stages.items()}
    return named | {"shared_output": output}


def _in_recorded_order(snapshot: Snapshot, rows: Tensor, parts: Tensor) -> Tensor:
    """A deferred output has a slot for each choice, in an order that is the kernel's own."""
    if "topk_ids" in snapshot.tensors:
        return parts
    recorded = rows_of(snapshot, "output", rows, parts.dtype)[..., : parts.shape[2]]
    # The nearest pair first, so that a slot that is wrong gets what the others leave.
    distances = torch.cdist(recorded, parts).nan_to_num(torch.finfo(parts.dtype).max)
    count, each = parts.shape[1], torch.arange(len(rows))
    ordered = torch.empty_like(parts)
    for _ in range(count):
        nearest = distances.flatten(1).argmin(1)
        slot, choice = nearest // count, nearest % count
        ordered[each, slot] = parts[each, choice]
        distances[each, slot] = distances[each, :, choice] = torch.inf
    return ordered
