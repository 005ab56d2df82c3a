"""Ordinary attention, on FlashAttention, FlashInfer and Triton."""

from itertools import pairwise
from typing import Any

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.attention.kernels import builds
from nanprobe.operations.attention.kernels.pages import (
    add_cache,
    add_table_for_each_request,
    bounds,
    in_cache_format,
    longest_query,
    query_starts,
)
from nanprobe.operations.common.call import Call, Launch, integer, real
from nanprobe.operations.spec import Release

_SCALES = ("q_scale", "k_scale", "v_scale")
_FA2_PAGE = 256


def _call(launch: Launch, snapshot: Snapshot, sink_dtype: torch.dtype | None = None) -> Call:
    """Gather what all three kernels take."""
    if lacking := snapshot.scalars.get("unmodelled"):
        raise UnavailableError(f"replay cannot rebuild {lacking[0]}")
    call = Call(launch, {})
    call.add_saved(snapshot, "q")
    if (sinks := snapshot.optional_weight("sinks")) is not None:
        call.add("sinks", sinks.to(sink_dtype or sinks.dtype))
    if snapshot.scalars.get("has_alibi"):
        call.add_saved(snapshot, "alibi_slopes")
    call.add_output("out", snapshot.operand("output"))
    add_cache(call, snapshot)
    # Without the settings, the index buffers were saved whole, and do not tell the padding.
    add_table_for_each_request(call, snapshot, with_padding="max_query_len" in snapshot.scalars)
    starts = query_starts(snapshot)
    # A full graph pads the requests and the rows. Otherwise the kernel gets neither.
    is_padded = call.layouts["query_start_loc"].shape[0] > len(starts)
    call.scalars = {
        "rows": call.layouts["out"].shape[0] if is_padded else starts[-1],
        "heads_first": snapshot.scalars.get("slot_axis") == 2,
        "window": integer(snapshot, "sliding_window", 0),
    }
    return call


def _varlen_scalars(snapshot: Snapshot) -> dict[str, Any]:
    return {
        **bounds(snapshot),
        "causal": bool(snapshot.scalars.get("causal", True)),
        "softmax_scale": real(snapshot, "softmax_scale"),
        "softcap": real(snapshot, "soft_cap", 0),
        **{name: real(snapshot, name, 1) for name in _SCALES},
    }


def keys_and_values(kv_cache: torch.Tensor, heads_first: bool) -> list[torch.Tensor]:
    """View each half of the cache as blocks by slots by heads."""
    halves = (kv_cache.transpose(1, 2) if heads_first else kv_cache).chunk(2, -1)
    # The stride of a lone head is arbitrary, and the GPU's copy engine needs an aligned one.
    return [each.squeeze(2).unsqueeze(2) if each.shape[2] == 1 else each for each in halves]


def triton_attn_call(snapshot: Snapshot, _: Release) -> Call:
    call = _call(triton_attn, snapshot)
    heads = call.layouts["kv_cache"].shape[1 if call.scalars["heads_first"] else 2]
    call.scalars |= _varlen_scalars(snapshot) | {
        "seq_threshold_3D": integer(snapshot, "split_threshold", 128 // heads),
        "num_par_softmax_segments": integer(snapshot, "num_segments", 16),
    }
    return call


def triton_attn(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    out: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    rows: int,
    heads_first: bool,
    window: int,
    q_scale: float,
    k_scale: float,
    v_scale: float,
    **arguments: Any,
) -> dict[str, torch.Tensor]:
    from vllm.v1.attention.ops import triton_unified_attention as module

    k, v = keys_and_values(kv_cache, heads_first)
    ones = torch.ones(len(seq_lens), k.shape[2], device=q.device)
    if k.element_size() == 1 and hasattr(module, "KVQuantMode"):
        arguments["kv_quant_mode"] = module.KVQuantMode.FP8_PER_TENSOR
    # Given this scratch memory, the kernel splits a small batch of decodes along the keys.
    is_small = rows <= 16 * arguments["seq_threshold_3D"]  # it counts blocks of up to 16 rows
    scratch = (rows if is_small else 1, q.shape[1], arguments["num_par_softmax_segments"])
    module.unified_attention(
        q=q[:rows],
        k=k,
        v=v,
        out=out[:rows],
        cu_seqlens_q=query_start_loc,
        seqused_k=seq_lens,
        window_size=(window - 1, 0) if window else (-1, -1),
        q_descale=ones.new_tensor(q_scale) if q.element_size() == 1 else None,
        k_descale=ones * k_scale,
        v_descale=ones * v_scale,
        softmax_segm_output=ones.new_empty(*scratch, 1 << (q.shape[2] - 1).bit_length()),
        softmax_segm_max=ones.new_empty(scratch),
        softmax_segm_expsum=ones.new_empty(scratch),
        **arguments,
    )
    return {"output": out}


def flash_attn_call(snapshot: Snapshot, _: Release) -> Call:
    call = _call(flash_attn_paged, snapshot, snapshot.working_dtype)
    if "fa_version" not in snapshot.scalars:  # another kernel may have recorded it
        call.add("q", in_cache_format(snapshot, snapshot.operand("q")))
    settings = ("fa_version", "num_splits", "is_scheduled")
    call.scalars |= _varlen_scalars(snapshot) | {x: integer(snapshot, x, 0) for x in settings}
    version = integer(snapshot, "fa_version", 0)
    call.builds = builds.of_flash_attention(version, _only_in_fork(call, snapshot, version))
    return call


def _only_in_fork(call: Call, snapshot: Snapshot, version: int) -> str:
    if version == 2 and integer(snapshot, "page_size") % _FA2_PAGE:
        return f"FlashAttention 2's own package reads only pages of {_FA2_PAGE} tokens"
    if version == 3 and "sinks" in call.layouts:
        return "only its fork of FlashAttention 3 has sinks"
    if call.layouts["q"].dtype != call.layouts["kv_cache"].dtype:
        return "only its fork reads an FP8 cache with a wider query"
    return ""


def flash_attn_paged(
    build: Any,
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    out: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    block_table: torch.Tensor,
    rows: int,
    heads_first: bool,
    window: int,
    softmax_scale: float,
    softcap: float,
    q_scale: float,
    k_scale: float,
    v_scale: float,
    fa_version: int,
    is_scheduled: int,
    sinks: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    **planned: Any,
) -> dict[str, torch.Tensor]:
    if not fa_version:  # another kernel recorded the call
        from vllm.v1.attention.backends.fa_utils import get_flash_attn_version

        fa_version = get_flash_attn_version(head_size=q.shape[2]) or 0
    k, v = keys_and_values(kv_cache, heads_first)
    ahead = 0 if planned["causal"] else window - 1
    planned["window_size"] = (window - 1, ahead) if window else (-1, -1)
    planned["cu_seqlens_q"] = query_start_loc
    extras: dict[str, Any] = {"fa_version": fa_version}
    for name, operand, scale in (("q", q, q_scale), ("k", k, k_scale), ("v", v, v_scale)):
        if operand.element_size() == 1:
            shape = len(seq_lens), k.shape[2]
            extras[f"{name}_descale"] = torch.full(shape, scale, device=q.device)
    if is_scheduled:
        extras["plan"] = planned | {
            "batch_size": len(seq_lens),
            "num_heads_q": q.shape[1],
            "num_heads_kv": k.shape[2],
            "headdim": q.shape[2],
            "cache_seqlens": seq_lens,
            "qkv_dtype": k.dtype,
            "page_size": k.shape[1],
        }
    build(
        q=q[:rows],
        k=k,
        v=v,
        out=out[:rows],
        seqused_k=seq_lens,
        block_table=block_table,
        softmax_scale=softmax_scale,
        softcap=softcap,
        s_aux=sinks,
        alibi_slopes=alibi_slopes,
        **planned,
        **extras,
    )
    return {"output": out}


def flashinfer_call(snapshot: Snapshot, _: Release) -> Call:
    call = _call(flashinfer_paged, snapshot, torch.float32)
    starts, query = query_starts(snapshot), snapshot.operand("q")
    live = len(starts) - 1
    if is_own := "num_decodes" in snapshot.scalars:
        decodes = min(integer(snapshot, "num_decodes"), live)
    else:
        decodes = next((at for at in range(live) if starts[at + 1] - starts[at] > 1), live)
        call.add("q", query := in_cache_format(snapshot, query))
    _require_trtllm(snapshot, is_own, {"decode": decodes, "prefill": live - decodes})
    cache_dtype = snapshot.operand("kv_cache").tensor.dtype
    if decodes < live and query.tensor.dtype != cache_dtype:
        raise UnavailableError("vLLM ran this prefill on a widened copy of the cache")

    q_scale, k_scale, v_scale = (
        real(snapshot, name, 1) if dtype.itemsize == 1 else 1.0
        for name, dtype in zip(_SCALES, (query.tensor.dtype, cache_dtype, cache_dtype), strict=True)
    )
    folded = real(snapshot, "softmax_scale") * q_scale * k_scale
    longest_decode = longest_query(starts[: decodes + 1]) if decodes else 0
    longest_prefill = longest_query(starts[decodes:]) if decodes < live else 0
    bound = integer(snapshot, "max_ragged_decode_len", 0)
    if decodes < live:
        add_table_for_each_request(call, snapshot)
        call.scalars |= {"rows": starts[-1], "decode_rows": starts[decodes]}
    else:  # the padding counts as decodes
        decodes = call.layouts["seq_lens"].shape[0]
        call.scalars["decode_rows"] = call.scalars["rows"]
    is_uniform = not bound and call.scalars["decode_rows"] == decodes * longest_decode
    is_uniform &= all(b - a == longest_decode for a, b in pairwise(starts[: decodes + 1]))
    call.scalars |= {
        "decodes": decodes,
        "ragged_decode_len": 0 if is_uniform else max(bound, longest_decode),
        "max_q_len": max(integer(snapshot, "max_query_len", 0), longest_prefill),
        "max_seq_len": bounds(snapshot)["max_seqlen_k"],
        "bmm1_scale": real(snapshot, "bmm1_scale", folded),
        "bmm2_scale": real(snapshot, "bmm2_scale", v_scale),
    }
    return call


def _require_trtllm(snapshot: Snapshot, is_own: bool, requests: dict[str, int]) -> None:
    scalars = snapshot.scalars
    for phase, count in requests.items():
        if count and scalars.get(f"{phase}_kernel", "trtllm-gen") != "trtllm-gen":
            raise UnavailableError(
                f"FlashInfer ran this {phase} on another kernel than TRT-LLM's, the only one that "
                "replay calls"
            )
    has_cap = scalars.get("soft_cap") and not is_own  # vLLM's own call passed none either
    if has_cap or scalars.get("has_alibi") or not scalars.get("causal", True):
        raise UnavailableError("TRT-LLM's attention is causal, and has no soft cap or ALiBi")


def flashinfer_paged(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    out: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    block_table: torch.Tensor,
    rows: int,
    heads_first: bool,
    window: int,
    decodes: int,
    decode_rows: int,
    ragged_decode_len: int,
    max_q_len: int,
    max_seq_len: int,
    **shared: Any,
) -> dict[str, torch.Tensor]:
    from flashinfer.decode import trtllm_batch_decode_with_kv_cache
    from flashinfer.prefill import trtllm_batch_context_with_kv_cache

    k, v = keys_and_values(kv_cache, heads_first)
    shared["kv_cache"] = k.transpose(1, 2), v.transpose(1, 2)
    shared["workspace_buffer"] = torch.zeros(394 << 20, dtype=torch.uint8, device=q.device)
    shared["window_left"] = window - 1
    if decodes < len(seq_lens):
        pages = (seq_lens[decodes:] + k.shape[1] - 1) // k.shape[1]
        trtllm_batch_context_with_kv_cache(
            query=q[decode_rows:rows].contiguous(),
            out=out[decode_rows:rows],
            block_tables=block_table[decodes:].contiguous(),
            seq_lens=seq_lens[decodes:],
            max_q_len=max_q_len,
            max_kv_len=max_seq_len,
            batch_size=len(pages),
            cum_seq_lens_q=query_start_loc[decodes:] - decode_rows,
            # vLLM counts pages here, and not keys.
            cum_seq_lens_kv=torch.nn.functional.pad(pages.cumsum(0).int(), (1, 0)),
            **shared,
        )
    if decodes:
        shared["q_len_per_req"] = None if ragged_decode_len else decode_rows // decodes
        if ragged_decode_len:
            shared["cum_seq_lens_q"] = query_start_loc[: decodes + 1]
            shared["max_q_len"] = ragged_decode_len
        trtllm_batch_decode_with_kv_cache(
            query=q[:decode_rows].contiguous(),
            out=out[:decode_rows],
            block_tables=block_table[:decodes].contiguous(),
            seq_lens=seq_lens[:decodes],
            max_seq_len=max_seq_len,
            backend="trtllm-gen",
            **shared,
        )
    return {"output": out}
