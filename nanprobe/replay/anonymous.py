"""A case with random operands and no trace of the requests, which is safe to hand to a stranger."""

from dataclasses import replace

import torch

from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import FLOATS
from nanprobe.numerics.strides import span

# What is left of each is listed, so that whatever a later release adds is dropped.
_INDICES = {"cu_seqlens_q", "cu_seqlens_k", "query_start_loc", "seq_lens", "block_table"}
_INDICES |= {"block_ids", "slot_mapping", "slots", "topk_ids"}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_ENVIRONMENT = ["versions", "cuda", "hip", "driver", "device", "engine", "architecture", "dtype"]
_ENVIRONMENT += ["kv_cache_dtype", "quantization", "compilation", "parallel"]
_CHOSEN = 16.0  # a router logit that no random one competes with


def with_random_operands(snapshot: Snapshot) -> Snapshot:
    """Shapes, strides, block ids, scales and the model's weights stay."""
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: saved if saved.role == "weight" or name in _INDICES else _random(saved, generator)
        for name, saved in snapshot.tensors.items()
    }
    if "topk_weights" in tensors:
        tensors["topk_weights"].tensor.sigmoid_()
    if "router_logits" in tensors and (kept := kept_experts(snapshot)):
        logits = tensors["router_logits"].tensor
        logits -= _CHOSEN
        logits[:, sorted(kept)] += 2 * _CHOSEN
    scalars = dict(snapshot.scalars)
    if "parameters" in scalars:
        scalars["parameters"] = {
            slot: {name: given[name] for name in _SAMPLING if name in given}
            for slot, given in scalars["parameters"].items()
        }
    return replace(snapshot, tensors=tensors, scalars=scalars)


def without_identities(record: Record) -> Record:
    requests = record.batch.requests
    renamed = [replace(each, id=f"request-{place}") for place, each in enumerate(requests)]
    known = record.environment
    return replace(
        record,
        batch=replace(record.batch, requests=renamed),
        environment={name: known[name] for name in _ENVIRONMENT if name in known},
        links=[],
    )


def kept_experts(snapshot: Snapshot) -> set[int]:
    return {number for number in map(expert_of, snapshot.tensors) if number is not None}


def expert_of(name: str) -> int | None:
    """The `N` of a tensor named `experts.N.NAME`."""
    parts = name.split(".")
    return int(parts[1]) if parts[0] == "experts" and parts[2:] and parts[1].isdecimal() else None


def _random(saved: Saved, generator: torch.Generator) -> Saved:
    """The gaps are replaced too, since they hold parts of other operands."""
    old = saved.tensor
    length = span(old.shape, old.stride())
    flat = torch.randn(length, generator=generator) if old.dtype in FLOATS else torch.zeros(length)
    return replace(saved, tensor=flat.to(old.dtype).as_strided(old.shape, old.stride()))
