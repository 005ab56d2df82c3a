"""Calls the real attention kernels on a snapshot's operands.

Each kernel has two functions. The one whose name ends in `_call` turns a snapshot into plain
data. The other launches the kernel on that data, and `replay --script` copies its source.
"""

import itertools
from dataclasses import replace
from typing import Any

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import FLOATS
from nanprobe.operations.common.call import Call, Launch, integer, real, require_bounds
from nanprobe.operations.spec import Release

_LAST_WITH_STRIDED_QUERY = (0, 27)  # since then vLLM packs the query for TRT-LLM


def flash_attn_call(version: int, snapshot: Snapshot, _: Release) -> Call:
    call = _prefill_call(flash_attn, snapshot)
    # Before FA4, only FA3 on Hopper takes values that are narrower than the keys.
    was_padded = snapshot.operand("output").tensor.shape[-1] > call.layouts["v"].shape[-1]
    call.scalars |= {"fa_version": version, "pad_v": version == 2 or (version == 3 and was_padded)}
    if version > 2 and "num_splits" in snapshot.scalars:
        call.scalars["num_splits"] = integer(snapshot, "num_splits")
    return call


def trtllm_ragged_call(snapshot: Snapshot, release: Release) -> Call:
    call, q = _prefill_call(trtllm_ragged, snapshot), snapshot.operand("q")
    if release > _LAST_WITH_STRIDED_QUERY and not q.tensor.is_contiguous():
        call.add("q", q.tensor.contiguous())
    return call


def _prefill_call(launch: Launch, snapshot: Snapshot) -> Call:
    q, k, v, output = (snapshot.operand(name) for name in ("q", "k", "v", "output"))
    if output.tensor.element_size() == 1:
        raise UnavailableError("the kernel quantised its output, with a scale that is not kept")
    queries = require_bounds(snapshot, "cu_seqlens_q", len(q.tensor))
    keys = require_bounds(snapshot, "cu_seqlens_k", min(len(k.tensor), len(v.tensor)))
    if len(queries) != len(keys):
        raise UnavailableError("cu_seqlens_q and cu_seqlens_k count different requests")
    causal = bool(snapshot.scalar("causal"))
    call = Call(
        launch,
        {
            "max_seqlen_q": integer(snapshot, "max_seqlen_q"),
            "max_seqlen_k": integer(snapshot, "max_seqlen_k"),
            "softmax_scale": real(snapshot, "softmax_scale"),
            "causal": causal,
            "return_lse": "lse" in snapshot.tensors or not causal,
        },
    )
    call.add_saved(snapshot, "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k")
    shape = (*q.tensor.shape[:2], v.tensor.shape[-1])
    if output.tensor.shape != shape:
        output = Saved(output.tensor.new_empty(shape, device="meta"), "output")
    call.add_output("out", output)
    return call


def flash_attn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    return_lse: bool,
    pad_v: bool,
    **arguments: Any,
) -> dict[str, torch.Tensor]:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    if pad_v:
        v = torch.nn.functional.pad(v, [0, q.shape[-1] - v.shape[-1]])
    result = flash_attn_varlen_func(
        q=q, k=k, v=v, out=None if pad_v else out, return_softmax_lse=return_lse, **arguments
    )
    return {"output": result[0], "lse": result[1].T} if return_lse else {"output": result}


def trtllm_ragged(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    return_lse: bool,
) -> dict[str, torch.Tensor]:
    import math

    from flashinfer.prefill import trtllm_ragged_attention_deepseek

    result = trtllm_ragged_attention_deepseek(
        query=q,
        key=k,
        value=v,
        workspace_buffer=torch.zeros(394 << 20, dtype=torch.uint8, device=q.device),
        seq_lens=cu_seqlens_k.diff(),
        max_q_len=max_seqlen_q,
        max_kv_len=max_seqlen_k,
        bmm1_scale=softmax_scale,
        bmm2_scale=1.0,
        o_sf_scale=1.0,
        batch_size=len(cu_seqlens_q) - 1,
        window_left=-1,
        cum_seq_lens_q=cu_seqlens_q,
        cum_seq_lens_kv=cu_seqlens_k,
        enable_pdl=False,
        is_causal=causal,
        return_lse=return_lse,
        out=out,
    )
    # This kernel's logarithms are in base 2.
    return {"output": out, "lse": result[1] * math.log(2)} if return_lse else {"output": out}


def merge_call(snapshot: Snapshot, _: Release) -> Call:
    call = Call(merge, {})
    call.add_saved(snapshot, "prefix_output", "suffix_output")
    if snapshot.is_overwritten("prefix_output"):
        raise UnavailableError("the merge ran in place, and overwrote its prefix")
    call.add_output("output", snapshot.operand("output"))
    for name in ("prefix_lse", "suffix_lse"):
        call.add(name, _by_head(snapshot.operand(name)))
    if "lse" in snapshot.tensors:
        call.add_output("output_lse", _by_head(snapshot.tensors["lse"]))
    return call


def merge(**operands: Any) -> dict[str, torch.Tensor]:
    from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

    merge_attn_states(**operands)
    lse = {"lse": operands["output_lse"].T} if "output_lse" in operands else {}
    return {"output": operands["output"], **lse}


def _by_head(lse: Saved) -> Saved:
    """Transpose an LSE from a snapshot's rows by heads to vLLM's heads by rows."""
    return replace(lse, tensor=lse.tensor.T)


def flashinfer_mla_call(snapshot: Snapshot, _: Release) -> Call:
    if snapshot.scalars.get("sliding_window"):
        raise UnavailableError("FlashInfer's MLA decode has no sliding window")
    query = _query(snapshot)
    is_fp8 = snapshot.operand("kv_cache").tensor.element_size() == 1
    q_scale, k_scale = (real(snapshot, name) if is_fp8 else 1.0 for name in ("q_scale", "k_scale"))
    if is_fp8 and query.tensor.element_size() > 1:  # another kernel recorded it
        dtype = snapshot.tensors["kv_cache"].tensor.dtype
        limit = torch.finfo(dtype).max
        query = Saved((query.tensor.float() / q_scale).clamp(-limit, limit).to(dtype), "input")
    rank = integer(snapshot, "kv_lora_rank")
    # Releases fold the scales differently, so the recorded products come first.
    folded = real(snapshot, "softmax_scale") * q_scale * k_scale
    call = Call(
        flashinfer_mla,
        {
            "qk_nope_head_dim": integer(snapshot, "qk_nope_head_dim"),
            "kv_lora_rank": rank,
            "qk_rope_head_dim": query.tensor.shape[-1] - rank,
            "max_seq_len": integer(snapshot, "max_seq_len"),
            "bmm1_scale": real(snapshot, "bmm1_scale", folded),
            "bmm2_scale": real(snapshot, "bmm2_scale", k_scale),
        },
    )
    call.add("query", query)
    add_cache(call, snapshot)
    causal = bool(snapshot.scalars.get("causal", True))
    # TRT-LLM picks its kernel by vLLM's bound on a query's length, and by the padded batch's size.
    bound = integer(snapshot, "max_query_len", 0)
    if causal and (longest := max(bound, longest_query(query_starts(snapshot)))) > 1:
        add_table_for_each_request(call, snapshot, with_padding=bound > 1)
        call.scalars["max_q_len"] = longest
    else:
        add_table_for_each_row(call, snapshot, causal)
    return call


def flashinfer_mla(
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    kv_lora_rank: int,
    query_start_loc: torch.Tensor | None = None,
    max_q_len: int = 1,
    **arguments: Any,
) -> dict[str, torch.Tensor]:
    import inspect

    from flashinfer.decode import trtllm_batch_decode_with_kv_cache_mla as decode

    if query_start_loc is not None and "cum_seq_lens_q" in inspect.signature(decode).parameters:
        arguments |= {"cum_seq_lens_q": query_start_loc, "max_q_len": max_q_len}
    else:
        query = query.view(len(block_table), max_q_len, *query.shape[1:])
    heads = query.shape[-2]
    if heads % min(heads, 16 if heads <= 32 else 64):  # vLLM's rule for what TRT-LLM cannot tile
        arguments["backend"] = "cute-dsl"
    unwritten = torch.full((*query.shape[:-1], kv_lora_rank), torch.nan)
    output = decode(
        out=unwritten.to(query.device, torch.bfloat16),
        query=query,
        kv_cache=kv_cache.unsqueeze(1),
        workspace_buffer=torch.zeros(128 << 20, dtype=torch.int8, device=query.device),
        block_tables=block_table,
        kv_lora_rank=kv_lora_rank,
        **arguments,
    )
    return {"output": output.flatten(0, -3)}


def triton_mla_call(snapshot: Snapshot, _: Release) -> Call:
    query = _query(snapshot)
    if query.tensor.element_size() == 1:  # another kernel recorded it
        widened = query.tensor.float() * real(snapshot, "q_scale")
        query = Saved(widened.to(snapshot.operand("output").tensor.dtype), "input")
    counts = {name: integer(snapshot, name) for name in ("kv_lora_rank", "max_seq_len")}
    if snapshot.scalars.get("sliding_window"):
        counts["sliding_window"] = integer(snapshot, "sliding_window")
    scales = {name: real(snapshot, name) for name in ("softmax_scale", "k_scale")}
    call = Call(triton_mla, {**counts, **scales})
    call.add("query", query)
    add_cache(call, snapshot)
    add_table_for_each_row(call, snapshot, bool(snapshot.scalars.get("causal", True)))
    return call


def triton_mla(
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    kv_lora_rank: int,
    max_seq_len: int,
    softmax_scale: float,
    k_scale: float,
    **arguments: Any,
) -> dict[str, torch.Tensor]:
    import inspect

    from vllm.utils.platform_utils import num_compute_units
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    splits = min(1 << (max(max_seq_len // 512, 1) - 1).bit_length(), 2 * num_compute_units())
    output = query.new_zeros(*query.shape[:2], kv_lora_rank)
    lse = query.new_zeros(query.shape[:2], dtype=torch.float32)
    keys, scale = kv_cache.unsqueeze(2), lse.new_tensor(k_scale)
    if "is_mla" in inspect.signature(decode_attention_fwd).parameters:
        arguments["is_mla"] = True
    decode_attention_fwd(
        q=query,
        k_buffer=keys,
        v_buffer=keys[..., :kv_lora_rank],
        o=output,
        lse=lse,
        req_to_token=block_table,
        b_seq_len=seq_lens,
        attn_logits=lse.new_empty(*lse.shape, splits, kv_lora_rank + 1),
        num_kv_splits=splits,
        sm_scale=softmax_scale,
        page_size=kv_cache.shape[1],
        k_scale=scale,
        v_scale=scale,
        **arguments,
    )
    return {"output": output}


def _query(snapshot: Snapshot) -> Saved:
    if "query_nope" not in snapshot.tensors:
        return snapshot.operand("query")
    parts = [snapshot.operand(name).tensor for name in ("query_nope", "query_rope")]
    return Saved(torch.cat(parts, -1), "input")


def attention_call(launch: Launch, snapshot: Snapshot, _: Release) -> Call:
    if lacking := snapshot.scalars.get("unmodelled"):
        raise UnavailableError(f"replay cannot rebuild {lacking[0]}")
    call = Call(launch, {})
    call.add_saved(snapshot, "q", *{"sinks"} & snapshot.tensors.keys())
    if snapshot.scalars.get("has_alibi"):
        call.add_saved(snapshot, "alibi_slopes")
    call.add_output("out", snapshot.operand("output"))
    add_cache(call, snapshot)
    add_table_for_each_request(call, snapshot)
    starts = query_starts(snapshot)
    call.scalars = {
        "heads_first": snapshot.scalars.get("slot_axis") == 2,
        "causal": bool(snapshot.scalars.get("causal", True)),
        "window": integer(snapshot, "sliding_window", 0),
        "max_seqlen_q": longest_query(starts),
        "max_seqlen_k": int(snapshot.operand("seq_lens").tensor[: len(starts) - 1].max()),
        "softmax_scale": real(snapshot, "softmax_scale"),
        "softcap": real(snapshot, "soft_cap", 0),
        **{name: real(snapshot, name, 1) for name in ("q_scale", "k_scale", "v_scale")},
    }
    return call


def triton_attn(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    out: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    heads_first: bool,
    window: int,
    q_scale: float,
    k_scale: float,
    v_scale: float,
    **arguments: Any,
) -> dict[str, torch.Tensor]:
    from vllm.v1.attention.ops import triton_unified_attention as module

    k, v = (kv_cache.transpose(1, 2) if heads_first else kv_cache).chunk(2, -1)
    ones = torch.ones(len(seq_lens), k.shape[2], device=q.device)
    if k.element_size() == 1 and hasattr(module, "KVQuantMode"):
        arguments["kv_quant_mode"] = module.KVQuantMode.FP8_PER_TENSOR
    # Given this scratch memory, the kernel splits a small batch of decodes along the keys.
    threshold, width = 128 // k.shape[2], 1 << (q.shape[2] - 1).bit_length()
    scratch = (threshold, q.shape[1], 16)
    module.unified_attention(
        q=q,
        k=k,
        v=v,
        out=out,
        cu_seqlens_q=query_start_loc,
        seqused_k=seq_lens,
        window_size=(window - 1, 0) if window else (-1, -1),
        q_descale=ones.new_tensor(q_scale) if q.element_size() == 1 else None,
        k_descale=ones * k_scale,
        v_descale=ones * v_scale,
        seq_threshold_3D=threshold,
        num_par_softmax_segments=scratch[-1],
        softmax_segm_output=ones.new_empty(*scratch, width),
        softmax_segm_max=ones.new_empty(scratch),
        softmax_segm_expsum=ones.new_empty(scratch),
        **arguments,
    )
    return {"output": out}


def flash_attn_paged(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    out: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    heads_first: bool,
    window: int,
    q_scale: float,
    k_scale: float,
    v_scale: float,
    sinks: torch.Tensor | None = None,
    **arguments: Any,
) -> dict[str, torch.Tensor]:
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    k, v = (kv_cache.transpose(1, 2) if heads_first else kv_cache).chunk(2, -1)
    if k.element_size() == 1:
        ones = torch.ones(len(seq_lens), k.shape[2], device=q.device)
        scales = {"q_descale": q_scale, "k_descale": k_scale, "v_descale": v_scale}
        arguments |= {name: ones * scale for name, scale in scales.items()}
    arguments["fa_version"] = get_flash_attn_version(head_size=q.shape[2])  # not in a snapshot
    flash_attn_varlen_func(
        q=q,
        k=k,
        v=v,
        out=out,
        cu_seqlens_q=query_start_loc,
        seqused_k=seq_lens,
        window_size=[window - 1, 0] if window else [-1, -1],
        s_aux=sinks,
        **arguments,
    )
    return {"output": out}


def add_cache(call: Call, snapshot: Snapshot) -> None:
    """Add a KV cache that ends at the table's last block. Only the table's blocks are filled."""
    pages, table = snapshot.operand("kv_cache"), snapshot.operand("block_table").tensor
    if pages.tensor.dtype not in FLOATS:
        raise UnavailableError("the KV cache mixes number formats, which these kernels do not read")
    ids = snapshot.operand("block_ids").tensor.tolist()
    blocks = pages.source.shape[0] if pages.source else max(ids) + 1
    lengths, size = snapshot.operand("seq_lens").tensor, integer(snapshot, "page_size")
    count = len(query_starts(snapshot)) - 1
    table, lengths = table[:count], lengths[:count]
    is_live = torch.arange(table.shape[1]) * size < lengths[:, None]
    is_valid = (table >= 0) & (table < blocks)
    if (is_live & ~is_valid).any() or int(lengths.max()) > table.shape[1] * size:
        raise UnavailableError("the block table points outside the cache, so a kernel would too")
    if missing := set(table[is_live].tolist()) - set(ids):
        call.notes.append(f"Zeros stand for {len(missing):,} KV pages that were not kept.")
    strides = pages.source.strides if pages.source else [*pages.tensor.stride()]
    if len(strides) != pages.tensor.dim():
        raise UnavailableError("the cache's strides do not fit its pages")
    call.add_scattered("kv_cache", pages, ids, [0, *table[is_valid].unique().tolist()], strides)


def query_starts(snapshot: Snapshot) -> list[int]:
    """List where each request's rows start, without the unused end of the index buffer."""
    rows = len(snapshot.operand("output").tensor)
    starts = require_bounds(snapshot, "query_start_loc", rows)
    starts = starts[: max(starts.index(starts[-1]), 1) + 1]
    held = (len(snapshot.operand(name).tensor) for name in ("seq_lens", "block_table"))
    if min(held) < len(starts) - 1:
        raise UnavailableError("some requests have no length or no block table")
    return starts


def longest_query(starts: list[int]) -> int:
    return max(stop - start for start, stop in itertools.pairwise(starts))


def add_table_for_each_row(call: Call, snapshot: Snapshot, causal: bool) -> None:
    """Add a block table with an entry for each row. Padding rows get no keys."""
    starts = torch.tensor(query_starts(snapshot))
    rows = torch.arange(len(snapshot.operand("output").tensor))
    owners = torch.searchsorted(starts[1:], rows, right=True).clamp(max=len(starts) - 2)
    is_padding = rows >= starts[-1]
    table, lengths = (snapshot.operand(name).tensor for name in ("block_table", "seq_lens"))
    later = (starts[owners + 1] - 1 - rows).to(lengths.dtype) * causal
    call.add("block_table", table[owners].masked_fill(is_padding[:, None], 0))
    call.add("seq_lens", (lengths[owners] - later).clamp(min=0).masked_fill(is_padding, 0))


def add_table_for_each_request(call: Call, snapshot: Snapshot, with_padding: bool = False) -> None:
    """Add a block table with an entry for each request. Padding gets no rows and no keys."""
    count = len(query_starts(snapshot)) - 1
    starts = snapshot.operand("query_start_loc").tensor
    starts = starts if with_padding else starts[: count + 1]
    call.add("query_start_loc", starts)
    for name in ("block_table", "seq_lens"):
        live = snapshot.operand(name).tensor[:count]
        padding = live.new_zeros(len(starts) - 1 - count, *live.shape[1:])
        call.add(name, torch.cat([live, padding]) if len(padding) else live)
