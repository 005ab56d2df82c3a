"""MLA's prefill over ragged keys, and the merge of its chunks."""

from dataclasses import replace
from typing import Any

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.operations.attention.kernels import builds
from nanprobe.operations.common.call import Call, Launch, integer, real, require_bounds
from nanprobe.operations.spec import Release

_LAST_WITH_STRIDED_QUERY = (0, 27)  # since then vLLM packs the query for TRT-LLM


def flash_attn_call(version: int, snapshot: Snapshot, _: Release) -> Call:
    call = _prefill_call(flash_attn, snapshot)
    call.builds = builds.of_flash_attention(version)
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
    build: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    return_lse: bool,
    pad_v: bool,
    **arguments: Any,
) -> dict[str, torch.Tensor]:
    if pad_v:
        v = torch.nn.functional.pad(v, [0, q.shape[-1] - v.shape[-1]])
    result = build(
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
