"""Lists the kernels that replay an MoE, and cuts its snapshot down to the experts in use."""

import itertools
from dataclasses import replace

from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.common.call import Kernel
from nanprobe.operations.common.replay import Replay
from nanprobe.operations.moe import MOE, routing
from nanprobe.operations.moe.kernels import humming, trtllm

_CHOSEN = 16.0  # a router logit that no random one competes with


def _without_unused_experts(snapshot: Snapshot) -> Snapshot | None:
    if not _kept_experts(snapshot):
        return None
    used = {None, *itertools.chain(*routing.experts_of_bad_rows(snapshot).values())}
    kept = {name: saved for name, saved in snapshot.tensors.items() if _expert_of(name) in used}
    return replace(snapshot, tensors=kept)


def _route_to_kept_experts(snapshot: Snapshot) -> Snapshot:
    """Make random routing valid, and steer it to the experts whose weights the snapshot has."""
    if "topk_weights" in snapshot.tensors:
        snapshot.tensors["topk_weights"].tensor.sigmoid_()
    if "router_logits" in snapshot.tensors and (kept := _kept_experts(snapshot)):
        logits = snapshot.tensors["router_logits"].tensor
        logits -= _CHOSEN
        logits[:, sorted(kept)] += 2 * _CHOSEN
    return snapshot


def _kept_experts(snapshot: Snapshot) -> set[int]:
    return {number for number in map(_expert_of, snapshot.tensors) if number is not None}


def _expert_of(name: str) -> int | None:
    """The `N` of a tensor named `experts.N.NAME`."""
    parts = name.split(".")
    return int(parts[1]) if parts[0] == "experts" and parts[2:] and parts[1].isdecimal() else None


_KERNELS = (
    Kernel(
        "FLASHINFER_TRTLLM",
        trtllm.prepare,
        recorded_as=r".*(FP4|INT4|FP8) FLASHINFER_TRTLLM\w*$",
        packages=("vllm", "flashinfer"),
    ),
    Kernel(
        "HUMMING",
        humming.prepare,
        recorded_as="HummingIndexed",
        packages=("vllm", "humming"),
        why_only_vllm="Humming compiles the activation from vLLM's source, and vLLM sorts and sums",
    ),
)
REPLAYS = {MOE: Replay(_KERNELS, prune=_without_unused_experts, randomize=_route_to_kept_experts)}
