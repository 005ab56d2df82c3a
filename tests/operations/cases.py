"""Snapshots of made-up calls."""

import dataclasses
import itertools

import torch

from nanprobe import reference
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.replay.compare import compare

PAGE = 16
FP8 = torch.float8_e4m3fn
ATTENTION = {"softmax_scale": 0.2, "causal": True, "page_size": PAGE, "slot_axis": 1}
ATTENTION |= {"q_scale": 0.5, "k_scale": 0.25, "v_scale": 2.0}


def snapshot_of(operation, scalars, weights=None, bad_rows=(), **tensors):
    saved = {name: Saved(each, _role(name, each)) for name, each in tensors.items()}
    saved |= {name: Saved(each, "weight") for name, each in (weights or {}).items()}
    rows = len(next(iter(tensors.values())))
    return Snapshot(operation, saved, dict(scalars), rows, list(bad_rows))


def _role(name, tensor):
    if name in ("output", "shared_output", "lse"):
        return "output"
    return "input" if tensor.is_floating_point() or name == "kv_cache" else "index"


def edited(snapshot, scalars=None, without=(), **tensors):
    saved = {name: each for name, each in snapshot.tensors.items() if name not in without}
    for name, tensor in tensors.items():
        saved[name] = tensor if isinstance(tensor, Saved) else Saved(tensor, _role(name, tensor))
    return dataclasses.replace(snapshot, tensors=saved, scalars=snapshot.scalars | (scalars or {}))


def computed(snapshot, name="output"):
    return reference.evaluate(snapshot, torch.arange(snapshot.live_rows))[name]


def compared(snapshot):
    return compare(snapshot, lambda done, total: None)


def pages_for(requests, *row_shape):
    """`requests` holds each one's new and cached tokens. Their pages lie in no order."""
    lengths = [new + old for new, old in requests]
    counts = [-(-length // PAGE) for length in lengths]
    ids = torch.randperm(sum(counts)) + 1
    table = torch.nn.utils.rnn.pad_sequence(list(ids.split(counts)), batch_first=True)
    return {
        "kv_cache": torch.randn(len(ids) + 1, PAGE, *row_shape),
        "block_ids": torch.arange(len(ids) + 1),
        "block_table": table.int(),
        "seq_lens": torch.tensor(lengths).int(),
        "query_start_loc": torch.tensor([0, *itertools.accumulate(n for n, _ in requests)]).int(),
    }


def each_request(pages):
    """Its rows, and its tokens' slots in order."""
    starts = itertools.pairwise(pages["query_start_loc"].tolist())
    for rows, table, length in zip(starts, pages["block_table"], pages["seq_lens"], strict=True):
        yield slice(*rows), pages["kv_cache"].float()[table.long()].flatten(0, 1)[:length]


def ordinary(requests, key_heads=2, width=8, dtype=torch.float32, weights=None, **scalars):
    pages = pages_for(requests, key_heads, 2 * width)
    q = torch.randn(sum(new for new, _ in requests), 4, width).to(dtype)
    scalars = ATTENTION | {"head_size": width} | scalars
    pages["kv_cache"] = pages["kv_cache"].to(dtype)
    return snapshot_of("attention", scalars, weights, output=q * 0, q=q, **pages), pages


def mla_decode(requests, heads=4, rank=32, rotary=8, dtype=torch.bfloat16):
    """With the output of a kernel that rounds its probabilities to `dtype`, as real ones do."""
    pages = pages_for(requests, rank + rotary)
    pages["kv_cache"] = pages["kv_cache"].to(dtype)
    query = torch.randn(sum(new for new, _ in requests), heads, rank + rotary).to(dtype)
    scale, is_fp8, outputs = 2 * (rank + rotary) ** -0.5, dtype == FP8, []
    for rows, slots in each_request(pages):
        scores = query[rows].float() @ slots.T * scale * (0.5 * 0.25 if is_fp8 else 1)
        future = torch.ones(len(scores), len(slots)).triu(len(slots) - len(scores) + 1).bool()
        scores = scores.masked_fill(future[:, None], -torch.inf)
        weights = (scores - scores.amax(2, keepdim=True)).exp()
        mixed = weights.to(dtype).float() @ slots[:, :rank] / weights.sum(2, keepdim=True)
        outputs.append((mixed * 0.25).bfloat16() if is_fp8 else mixed.to(dtype))
    scalars = ATTENTION | {"softmax_scale": scale, "kv_lora_rank": rank}
    return snapshot_of("mla_decode", scalars, output=torch.cat(outputs), query=query, **pages)


ROUTING = {
    "scoring": "sigmoid",
    "top_k": 2,
    "groups": 1,
    "has_bias": False,
    "renormalize": True,
    "routed_scaling_factor": 2.5,
}
MOE = ROUTING | {"layout": "plain", "kernel": "Made up", "activation_scale": "none"}
MOE |= {"activation": "silu", "swiglu": [None] * 3, "arguments": {"w1": "w13", "w2": "w2"}}


def by_expert(**stacks):
    return {
        f"experts.{number}.{name}": each
        for name, stack in stacks.items()
        for number, each in enumerate(stack)
    }


def expert_outputs(x, w13, w2):
    """Of every expert for every row, as [rows, experts, hidden]."""
    gate, up = torch.einsum("rh,eih->rei", x.float(), w13.float()).chunk(2, 2)
    return torch.einsum("rei,ehi->reh", torch.nn.functional.silu(gate) * up, w2.float())


def shares(logits, top_k=2):
    scores = logits.sigmoid()
    scores = scores * (scores >= scores.topk(top_k).values[:, -1:])
    return 2.5 * scores / scores.sum(1, keepdim=True)


def moe(rows=12, experts=8, top_k=2, dtype=torch.bfloat16):
    """The snapshot, and each expert's weighted part of its output."""
    x, logits = torch.randn(rows, 32).to(dtype), torch.randn(rows, experts)
    w13, w2 = (torch.randn(experts, 32, size).div(5).to(dtype) for size in (32, 16))
    parts = expert_outputs(x, w13, w2) * shares(logits, top_k)[..., None]
    scalars, weights = MOE | {"local_experts": experts, "top_k": top_k}, by_expert(w13=w13, w2=w2)
    tensors = {"output": parts.sum(1).to(dtype), "input": x, "router_logits": logits}
    return snapshot_of("moe", scalars, weights, **tensors), parts
