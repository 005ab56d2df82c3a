"""MLA's decode, which reads the latents from the paged cache."""

from typing import Any

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.operations.attention.kernels import builds
from nanprobe.operations.attention.kernels.pages import (
    add_cache,
    add_table_for_each_request,
    add_table_for_each_row,
    bounds,
    in_cache_format,
    longest_query,
    query_starts,
)
from nanprobe.operations.common.call import Call, integer, real
from nanprobe.operations.spec import Release

_FLASHMLA_PAGE = 64


def flashinfer_mla_call(snapshot: Snapshot, _: Release) -> Call:
    _require_no_window(snapshot, "FlashInfer's MLA decode")
    query = in_cache_format(snapshot, _query(snapshot))
    is_fp8 = snapshot.operand("kv_cache").tensor.element_size() == 1
    q_scale, k_scale = (real(snapshot, name) if is_fp8 else 1.0 for name in ("q_scale", "k_scale"))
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


def add_query_in_parts(call: Call, snapshot: Snapshot) -> None:
    """Add the latent and the rotary part of the query, however the snapshot keeps them."""
    if "query_nope" in snapshot.tensors:
        call.add_saved(snapshot, "query_nope", "query_rope")
    else:
        query, rank = snapshot.operand("query").tensor, integer(snapshot, "kv_lora_rank")
        call.add("query_nope", query[..., :rank])
        call.add("query_rope", query[..., rank:])


def flash_attn_mla_call(snapshot: Snapshot, _: Release) -> Call:
    _require_no_window(snapshot, "FlashAttention's MLA decode")
    if snapshot.operand("kv_cache").tensor.element_size() == 1:
        raise UnavailableError("FlashAttention's MLA decode has no FP8 cache")
    settings = {name: integer(snapshot, name, 0) for name in ("num_splits", "is_scheduled")}
    call = Call(
        flash_attn_mla, {**bounds(snapshot), **settings}, builds=builds.of_flash_attention(3)
    )
    call.scalars["softmax_scale"] = real(snapshot, "softmax_scale")
    call.scalars["causal"] = bool(snapshot.scalars.get("causal", True))
    add_query_in_parts(call, snapshot)
    add_cache(call, snapshot)
    add_table_for_each_request(call, snapshot, with_padding=True)
    return call


def flash_attn_mla(
    build: Any,
    query_nope: torch.Tensor,
    query_rope: torch.Tensor,
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    query_start_loc: torch.Tensor,
    softmax_scale: float,
    is_scheduled: int,
    **planned: Any,
) -> dict[str, torch.Tensor]:
    rank = query_nope.shape[-1]
    plan = {
        "batch_size": len(seq_lens),
        "num_heads_q": query_rope.shape[1],
        "num_heads_kv": 1,
        "headdim": query_rope.shape[2],
        "headdim_v": rank,
        "cache_seqlens": seq_lens,
        "cu_seqlens_q": query_start_loc,
        "qkv_dtype": kv_cache.dtype,
        "page_size": kv_cache.shape[1],
    }
    output = build(
        q=query_rope,
        k=kv_cache[..., rank:].unsqueeze(2),
        v=kv_cache[..., :rank].unsqueeze(2),
        q_v=query_nope,
        cu_seqlens_q=query_start_loc,
        seqused_k=seq_lens,
        block_table=block_table,
        softmax_scale=softmax_scale,
        plan=plan | planned if is_scheduled else None,
        fa_version=3,
        **planned,
    )
    return {"output": output}


def flashmla_call(snapshot: Snapshot, _: Release) -> Call:
    _require_no_window(snapshot, "FlashMLA")
    if integer(snapshot, "page_size") != _FLASHMLA_PAGE:
        raise UnavailableError(f"FlashMLA reads only pages of {_FLASHMLA_PAGE} tokens")
    scales = {name: real(snapshot, name) for name in ("softmax_scale", "q_scale", "k_scale")}
    call = Call(flashmla, {**scales, "head_dim_v": integer(snapshot, "kv_lora_rank")})
    is_fp8 = snapshot.operand("kv_cache").tensor.element_size() == 1
    call.builds = builds.of_flashmla("only its fork has a dense FP8 decode" if is_fp8 else "")
    _add_uniform_batch(call, snapshot)
    return call


def _add_uniform_batch(call: Call, snapshot: Snapshot) -> None:
    """Add the operands of a causal kernel that needs all requests to have as many rows."""
    call.add("query", query := in_cache_format(snapshot, _query(snapshot)))
    add_cache(call, snapshot)
    causal, starts = bool(snapshot.scalars.get("causal", True)), query_starts(snapshot)
    longest, requests = longest_query(starts), len(snapshot.operand("query_start_loc").tensor) - 1
    is_uniform = starts[-1] == longest * (len(starts) - 1)
    if causal and is_uniform and len(query.tensor) == longest * requests:
        add_table_for_each_request(call, snapshot, with_padding=True)
    else:  # another kernel recorded it, or it was cut down
        add_table_for_each_row(call, snapshot, causal)


def flashmla(
    build: Any,
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    q_scale: float,
    k_scale: float,
    query_start_loc: torch.Tensor | None = None,  # unused, as all requests have as many rows
    **arguments: Any,
) -> dict[str, torch.Tensor]:
    module, q = build(), query.view(len(seq_lens), -1, *query.shape[1:])
    arguments |= {"q": q, "k_cache": kv_cache.unsqueeze(2), "causal": True}
    arguments |= {"block_table": block_table, "cache_seqlens": seq_lens}
    if kv_cache.element_size() == 1:
        tiles, splits = module.get_mla_metadata_dense_fp8(seq_lens, q.shape[1] * q.shape[2], 1)
        output, _ = module.flash_mla_with_kvcache_fp8(
            tile_scheduler_metadata=tiles,
            num_splits=splits,
            descale_q=torch.tensor([q_scale], device=q.device),
            descale_k=torch.tensor([k_scale], device=q.device),
            **arguments,
        )
    else:  # this kernel fills its empty plan by itself
        plan, _ = module.get_mla_metadata()
        output, _ = module.flash_mla_with_kvcache(tile_scheduler_metadata=plan, **arguments)
    return {"output": output.flatten(0, 1)}


def tokenspeed_call(snapshot: Snapshot, _: Release) -> Call:
    _require_no_window(snapshot, "vLLM's call of TokenSpeed")
    if snapshot.operand("kv_cache").tensor.element_size() > 1:
        raise UnavailableError("vLLM runs TokenSpeed only on an FP8 cache")
    q_scale, k_scale = real(snapshot, "q_scale"), real(snapshot, "k_scale")
    call = Call(
        tokenspeed,
        {
            "kv_lora_rank": integer(snapshot, "kv_lora_rank"),
            "max_seq_len": bounds(snapshot)["max_seqlen_k"],
            "softmax_scale": real(snapshot, "softmax_scale") * q_scale * k_scale,
            "output_scale": k_scale,
            "min_splits": integer(snapshot, "min_splits", 1),
        },
    )
    _add_uniform_batch(call, snapshot)
    return call


def tokenspeed(
    query: torch.Tensor,
    block_table: torch.Tensor,
    kv_lora_rank: int,
    min_splits: int,
    query_start_loc: torch.Tensor | None = None,  # unused, as all requests have as many rows
    **arguments: Any,
) -> dict[str, torch.Tensor]:
    import tokenspeed_mla

    if min_splits > 1:  # earlier versions have no such parameter
        arguments["min_split_kv"] = min_splits
    rows, heads, width = query.shape
    q = query.view(len(block_table), -1, heads, width)
    # Each split of a row has a latent and a sum for each head. Few rows fill the GPU with splits.
    splits = max(tokenspeed_mla.get_num_sm(query.device) * q.shape[1], rows * min_splits)
    size = splits * max(heads, 128) * (kv_lora_rank + 1) * 4
    output = tokenspeed_mla.tokenspeed_mla_decode(
        query=q,
        workspace_buffer=torch.empty(size, dtype=torch.int8, device=query.device),
        kv_lora_rank=kv_lora_rank,
        qk_rope_head_dim=width - kv_lora_rank,
        block_tables=block_table,
        **arguments,
    )
    return {"output": output.flatten(0, 1)}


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


def _require_no_window(snapshot: Snapshot, kernel: str) -> None:
    if snapshot.scalars.get("sliding_window"):
        raise UnavailableError(f"{kernel} has no sliding window")


def _query(snapshot: Snapshot) -> Saved:
    if "query_nope" not in snapshot.tensors:
        return snapshot.operand("query")
    parts = [snapshot.operand(name).tensor for name in ("query_nope", "query_rope")]
    return Saved(torch.cat(parts, -1), "input")
