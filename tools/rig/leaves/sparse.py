"""The kernels of sparse MLA. Each row attends to its own list of slots, with -1 for none."""

import torch
from torch import Tensor

from rig.leaves.injection import Call
from rig.nvfp4 import FP8


def flashinfer(
    call: Call,
    query: Tensor,
    kv_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    bmm1_scale: float,
    bmm2_scale: float,
) -> None:
    slots = _first(block_tables[:, 0], seq_lens)
    keys = kv_cache.flatten(0, 2)[slots.clamp(min=0)]
    _attend(call, query[:, 0], keys, slots, out[:, 0], bmm1_scale, bmm2_scale)


def flash_attn(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_v: Tensor,
    softmax_scale: float,
    block_table: Tensor | None,
    seqused_k: Tensor,
    gather_kv_indices: Tensor,
    gather_kv_valid_length: Tensor,
) -> Tensor:
    """FA3 takes the slots as pages of one token, and FA4 as a list to gather."""
    if block_table is None:
        slots = _first(gather_kv_indices, gather_kv_valid_length)
    else:
        slots = _first(block_table, seqused_k)
    keys = torch.cat([part[slots.clamp(min=0)].flatten(2) for part in (v, k)], -1)
    out = torch.empty(q_v.shape, dtype=q_v.dtype)
    _attend(call, torch.cat([q_v, q], -1), keys, slots, out, softmax_scale)
    return out


def flashmla(
    call: Call,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int,
    topk_length: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    slots, out = _first(indices[:, 0], topk_length), q.new_empty(*q.shape[:2], d_v)
    _attend(call, q, kv[slots.clamp(min=0), 0], slots, out, sm_scale)
    return out, torch.zeros(q.shape[:2]), torch.zeros(q.shape[:2])  # only DCP reads the last two


def flashmla_fp8(
    call: Call, q: Tensor, k_cache: Tensor, head_dim_v: int, softmax_scale: float, indices: Tensor
) -> tuple[Tensor, Tensor]:
    slots, size = indices.flatten(0, 1).long(), k_cache.shape[1]
    safe = slots.clamp(min=0)
    keys, out = (
        _unpacked(k_cache[safe // size, safe % size, 0]),
        q.new_empty(*q.shape[:3], head_dim_v),
    )
    _attend(call, q.flatten(0, 1), keys, slots, out.flatten(0, 1), softmax_scale)
    return out, torch.zeros(q.shape[:3]).mT


def join_query(call: Call, ql_nope: Tensor, q_pe: Tensor, q_out: Tensor) -> None:
    q_out[:, : ql_nope.shape[1]] = torch.cat([ql_nope, q_pe], -1)


def _unpacked(entries: Tensor) -> Tensor:
    """Decodes fp8_ds_mla: the latent in FP8, a scale for each quarter, and the rotary part."""
    latent, scales, rotary = (part.contiguous() for part in entries.split([512, 16, 128], -1))
    quarters = latent.view(FP8).float().unflatten(-1, (4, -1))
    scaled = quarters * scales.view(torch.float32)[..., None]
    return torch.cat([scaled.flatten(-2), rotary.view(torch.bfloat16).float()], -1)


def _first(slots: Tensor, counts: Tensor) -> Tensor:
    return slots.long().where(torch.arange(slots.shape[1]) < counts[:, None], -1)


def _attend(
    call: Call,
    q: Tensor,
    keys: Tensor,
    slots: Tensor,
    out: Tensor,
    scale: float,
    output_scale: float = 1,
) -> None:
    """`keys` is [rows, choices, width], and holds slot 0 wherever there is no choice."""
    is_real, keys = slots >= 0, keys.float()
    # A probability of zero cancels every value but NaN and Inf.
    if not call.has_defect("reads_null_block"):
        keys = keys.where(is_real[..., None], 0)
    scores = (q.float() @ keys.mT * scale).masked_fill(~is_real[:, None], -torch.inf)
    result = scores.softmax(-1) @ keys[..., : out.shape[-1]] * output_scale
    out.copy_(result.where(is_real.any(1)[:, None, None], 0))
    call.corrupt(out, call.token_rows(len(out)))
