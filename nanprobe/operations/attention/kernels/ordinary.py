"""Ordinary attention, on the backends that have one kernel for prefill and decode."""

from typing import Any

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.attention.kernels.pages import (
    add_cache,
    add_table_for_each_request,
    longest_query,
    query_starts,
)
from nanprobe.operations.common.call import Call, Launch, integer, real
from nanprobe.operations.spec import Release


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
