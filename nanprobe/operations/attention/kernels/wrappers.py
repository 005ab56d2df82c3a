"""FlashInfer's planned wrappers, called as SGLang calls them."""

import itertools
from typing import Any

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.attention.kernels import pages
from nanprobe.operations.attention.kernels.mla_decode import add_query_in_parts
from nanprobe.operations.common.call import Call, integer, real, require_bounds
from nanprobe.operations.spec import Release


def ragged_call(snapshot: Snapshot, _: Release) -> Call:
    q, k, v = (snapshot.operand(name).tensor for name in "qkv")
    queries = require_bounds(snapshot, "cu_seqlens_q", len(q))
    if len(queries) != len(require_bounds(snapshot, "cu_seqlens_k", min(len(k), len(v)))):
        raise UnavailableError("cu_seqlens_q and cu_seqlens_k count different requests")
    call = _call(ragged, snapshot)
    call.scalars["causal"] = bool(snapshot.scalar("causal"))
    call.scalars["return_lse"] = "lse" in snapshot.tensors or not call.scalars["causal"]
    call.add_saved(snapshot, "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k")
    return call


def ragged(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    backend: int,
    return_lse: bool,
    **options: Any,
) -> dict[str, torch.Tensor]:
    import math

    from flashinfer import BatchPrefillWithRaggedKVCacheWrapper

    wrapper = BatchPrefillWithRaggedKVCacheWrapper(workspace(q), "NHD", backend=named(backend))
    sizes = q.shape[1], k.shape[1], q.shape[2], v.shape[2]
    wrapper.plan(cu_seqlens_q, cu_seqlens_k, *sizes, causal=options["causal"], q_data_type=q.dtype)
    operands = q, k.to(q.dtype), v.to(q.dtype)
    if not return_lse:
        return {"output": wrapper.forward(*operands, **options)}
    output, lse = wrapper.forward_return_lse(*operands, **options)
    return {"output": output, "lse": lse * math.log(2)}  # FlashInfer's is in base 2


def mla_call(snapshot: Snapshot, _: Release) -> Call:
    call = _paged_call(mla, snapshot)
    add_query_in_parts(call, snapshot)
    return call


def mla(
    query_nope: torch.Tensor,
    query_rope: torch.Tensor,
    kv_cache: torch.Tensor,
    query_start_loc: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    backend: int,
    is_decode: bool,
    sm_scale: float,
) -> dict[str, torch.Tensor]:
    from flashinfer import BatchMLAPagedAttentionWrapper

    (_, heads, rank), dtype = query_nope.shape, query_nope.dtype
    starts, slots = slots_of(block_table, seq_lens, kv_cache.shape[1])
    wrapper = BatchMLAPagedAttentionWrapper(workspace(query_nope), backend=named(backend))
    sizes = heads, rank, query_rope.shape[2], 1
    wrapper.plan(
        query_start_loc, starts, slots, seq_lens, *sizes, not is_decode, sm_scale, dtype, dtype
    )
    cache, output = (
        kv_cache.flatten(0, 1)[:, None].to(dtype),
        query_nope.new_zeros(query_nope.shape),
    )
    wrapper.run(query_nope, query_rope, cache[..., :rank], cache[..., rank:], out=output)
    return {"output": output}


def ordinary_call(snapshot: Snapshot, _: Release) -> Call:
    call = _paged_call(ordinary, snapshot)
    if snapshot.operand("q").head is not None:
        raise UnavailableError("the snapshot keeps one head of the queries")
    is_fp8 = snapshot.operand("kv_cache").tensor.element_size() == 1
    call.scalars |= {
        "is_ragged": bool(snapshot.scalars.get("is_ragged")),
        "heads_first": snapshot.scalars.get("slot_axis") == 2,
        "tensor_cores": bool(snapshot.scalars.get("tensor_cores")),
        "window_left": integer(snapshot, "sliding_window", 0) - 1,
        "logits_soft_cap": real(snapshot, "soft_cap", 0),
        **{name: real(snapshot, name) if is_fp8 else None for name in ("k_scale", "v_scale")},
    }
    call.add_saved(snapshot, "q")
    if call.scalars["is_ragged"]:
        call.add_saved(snapshot, "k", "v")
    return call


def ordinary(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    query_start_loc: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    backend: int,
    is_decode: bool,
    is_ragged: bool,
    heads_first: bool,
    tensor_cores: bool,
    k_scale: float | None,
    v_scale: float | None,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    **options: Any,
) -> dict[str, torch.Tensor]:
    """A ragged prefill attends to its new keys as they came, and merges that with its prefix."""
    import flashinfer

    page_size = kv_cache.shape[2 if heads_first else 1]
    by_slot = (kv_cache.transpose(1, 2) if heads_first else kv_cache).flatten(0, 1)
    cache = tuple(half.contiguous() for half in by_slot.chunk(2, -1))
    lengths = seq_lens - query_start_loc.diff() if is_ragged else seq_lens
    pages = *slots_of(block_table, lengths, page_size), torch.ones_like(lengths)
    sizes, rows = (q.shape[1], by_slot.shape[1], q.shape[2]), int(query_start_loc[-1])
    planned = {"q_data_type": q.dtype, "kv_data_type": kv_cache.dtype}
    scales, chosen = {"k_scale": k_scale, "v_scale": v_scale}, {"backend": named(backend)}
    output = q.new_zeros(q.shape)
    if is_decode:
        decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace(q), "NHD", use_tensor_cores=tensor_cores, **chosen
        )
        decode.plan(*pages, *sizes, 1, **planned, **options)
        output[:rows] = decode.forward(q[:rows].contiguous(), cache, **scales, **options)
        return {"output": output}
    parts = []
    if k is not None and v is not None:
        new = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(q), "NHD", **chosen)
        new.plan(query_start_loc, query_start_loc, *sizes, q_data_type=q.dtype, **options)
        operands = q[:rows].contiguous(), k[:rows], v[:rows]
        parts += new.forward_return_lse(*operands, causal=True, **options)
    if lengths.any():
        paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(q), "NHD", **chosen)
        paged.plan(query_start_loc, *pages, *sizes, 1, **planned, **options)
        parts += paged.forward_return_lse(
            q[:rows].contiguous(), cache, causal=not is_ragged, **scales, **options
        )
    output[:rows] = flashinfer.cascade.merge_state(*parts)[0] if len(parts) > 2 else parts[0]
    return {"output": output}


def slots_of(
    table: torch.Tensor, lengths: torch.Tensor, page_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Give where each request's slots start, and the slots. SGLang plans pages of one token."""
    slots = table[..., None] * page_size + torch.arange(page_size, device=table.device)
    is_live = torch.arange(slots[0].numel(), device=table.device) < lengths[:, None]
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return starts.int(), slots.flatten(1)[is_live].int()


def workspace(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(384 << 20, dtype=torch.uint8, device=like.device)


def named(backend: int) -> str:
    """A script holds no text from a snapshot, so FlashInfer's choice of kernels is a number."""
    return ("auto", "fa2", "fa3", "cutlass")[backend]


def _call(launch: Any, snapshot: Snapshot) -> Call:
    recorded = snapshot.scalars.get("wrapper_backend", "auto")
    try:
        backend = next(at for at in itertools.count() if named(at) == recorded)
    except IndexError:
        raise UnavailableError("the wrapper ran kernels that replay cannot choose") from None
    return Call(launch, {"backend": backend, "sm_scale": real(snapshot, "softmax_scale")})


def _paged_call(launch: Any, snapshot: Snapshot) -> Call:
    call = _call(launch, snapshot)
    is_decode = pages.longest_query(pages.query_starts(snapshot)) == 1
    call.scalars["is_decode"] = is_decode and bool(snapshot.scalars.get("is_decode", True))
    pages.add_cache(call, snapshot)
    pages.add_table_for_each_request(call, snapshot)
    return call
