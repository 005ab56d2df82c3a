"""The operands that every kernel of an MoE takes."""

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import as_integers
from nanprobe.operations.common.call import Call, Launch, packed_strides
from nanprobe.operations.moe import routing


def call_with_input(launch: Launch, snapshot: Snapshot) -> Call:
    if snapshot.scalars.get("weights_on_input"):
        raise UnavailableError("vLLM scaled each row of the input in a way that is not rebuilt")
    call = Call(launch, {}, only_bad_rows=True)
    call.add_saved(snapshot, "input")
    if snapshot.is_overwritten("input"):
        raise UnavailableError("the op overwrote its input")
    if snapshot.scalars.get("combines_ranks"):
        call.notes.append("Other ranks' rows and experts were part of the recorded call.")
    return call


def has_power_of_two_scales(snapshot: Snapshot) -> bool:
    return 1 in snapshot.scalars.get("power_of_two_scales", [])


def add_weights(
    call: Call, snapshot: Snapshot, needed: dict[str, str], optional: dict[str, str]
) -> None:
    """Add the experts' tensors. Both tables give the kernel's parameter for vLLM's operand."""
    names, places = snapshot.scalar("arguments"), routing.local_places(snapshot)
    wanted = needed | {field: each for field, each in optional.items() if field in names}
    for field, parameter in wanted.items():
        if field not in names:
            raise UnavailableError(f"the snapshot does not say which tensor is {field}")
        if (whole := snapshot.tensors.get(f"experts.{names[field]}")) is not None:
            call.add(parameter, whole)
            continue
        keys = {place: f"experts.{expert}.{names[field]}" for expert, place in places.items()}
        kept = {at: snapshot.tensors[key] for at, key in keys.items() if key in snapshot.tensors}
        if not kept:
            raise UnavailableError(f"the snapshot holds no expert's {names[field]}")
        dtype = next(iter(kept.values())).tensor.dtype
        stack = torch.stack([as_integers(each.tensor) for each in kept.values()]).view(dtype)
        strides = packed_strides(stack.shape)
        call.add_scattered(parameter, Saved(stack, Role.WEIGHT), [*kept], keys, strides)
        if field == "w1" and len(kept) < len(places):
            call.notes.append(f"Zeros stand for {len(places) - len(kept):,} experts not kept.")
