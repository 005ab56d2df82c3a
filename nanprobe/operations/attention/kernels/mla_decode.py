"""MLA's decode, which reads the latents from the paged cache."""

from typing import Any

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.operations.attention.kernels.pages import (
    add_cache,
    add_table_for_each_request,
    add_table_for_each_row,
    longest_query,
    query_starts,
)
from nanprobe.operations.common.call import Call, integer, real
from nanprobe.operations.spec import Release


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
