"""Calls the kernels of sparse MLA as vLLM does. Each reads the cache as one list of slots."""

from typing import Any

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.fp8 import is_fp8
from nanprobe.operations.attention.kernels import builds
from nanprobe.operations.common.call import Call, integer, real
from nanprobe.operations.sparse.chosen import ROWS, chosen_by
from nanprobe.operations.spec import Release

_FP8_PAGE = 64  # FlashMLA's


def flashinfer_call(snapshot: Snapshot, _: Release) -> Call:
    pages = snapshot.operand("kv_cache").tensor
    if not pages.is_floating_point():
        raise UnavailableError("FlashInfer's kernel does not read this format of the KV cache")
    scales = [real(snapshot, name) if is_fp8(pages) else 1.0 for name in ("q_scale", "k_scale")]
    folded = real(snapshot, "softmax_scale") * scales[0] * scales[1]
    call = Call(
        flashinfer,
        {
            "qk_nope_head_dim": integer(snapshot, "qk_nope_head_dim"),
            "bmm1_scale": real(snapshot, "bmm1_scale", folded),
            "bmm2_scale": real(snapshot, "bmm2_scale", scales[1]),
        },
    )
    return _with_operands(call, snapshot, is_joined=True)


def flashinfer(
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    slots: torch.Tensor,
    counts: torch.Tensor,
    kv_lora_rank: int,
    **arguments: Any,
) -> dict[str, torch.Tensor]:
    import math

    from flashinfer.decode import trtllm_batch_decode_with_kv_cache_mla as decode

    rows, page = all_slots(kv_cache), math.gcd(kv_cache.shape[1], 64)
    output = torch.full((*query.shape[:2], kv_lora_rank), torch.nan)
    output = output.to(query.device, torch.bfloat16)
    if query.shape[-1] == kv_lora_rank:  # a model with no rotary part
        arguments["sparse_mla_top_k_lens"] = counts
    decode(
        query=query.unsqueeze(1),
        kv_cache=rows[: len(rows) // page * page].view(-1, 1, page, rows.shape[1]),
        workspace_buffer=torch.zeros(394 << 20, dtype=torch.int8, device=query.device),
        kv_lora_rank=kv_lora_rank,
        qk_rope_head_dim=query.shape[-1] - kv_lora_rank,
        block_tables=slots.unsqueeze(1),
        seq_lens=counts,
        max_seq_len=slots.shape[1],
        sparse_mla_top_k=slots.shape[1],
        out=output.unsqueeze(1),
        **arguments,
    )
    return {"output": output}


def flash_attn_call(version: int, snapshot: Snapshot, release: Release) -> Call:
    if version == 4 and not snapshot.scalars.get("is_decode"):
        call = flashinfer_call(snapshot, release)
        call.packages = ("flashinfer",)
        call.notes.append("As in vLLM, FA4's backend gives a batch with a prefill to FlashInfer.")
        return call
    pages = snapshot.operand("kv_cache").tensor
    if pages.element_size() == 1 or pages.shape[-1] == integer(snapshot, "kv_lora_rank"):
        raise UnavailableError("this call needs a KV cache of 16 bits that has a rotary part")
    scalars = {"softmax_scale": real(snapshot, "softmax_scale"), "fa_version": version}
    why = "only its fork takes the number of each row's choices" if version == 4 else ""
    call = Call(flash_attn, {**scalars}, builds=builds.of_flash_attention(version, why))
    return _with_operands(call, snapshot, is_joined=False)


def flash_attn(
    build: Any,
    query_nope: torch.Tensor,
    query_rope: torch.Tensor,
    kv_cache: torch.Tensor,
    slots: torch.Tensor,
    counts: torch.Tensor,
    kv_lora_rank: int,
    **arguments: Any,
) -> dict[str, torch.Tensor]:
    rows = all_slots(kv_cache).unsqueeze(1)
    starts = torch.arange(len(counts) + 1, dtype=torch.int32, device=counts.device)
    if arguments["fa_version"] == 3:  # each slot is a page
        rows = rows.unsqueeze(1)
        arguments |= {"block_table": slots, "seqused_k": counts, "causal": True}
        arguments |= {"max_seqlen_k": slots.shape[1]}
    else:  # each row gathers from the whole cache
        arguments |= {"gather_kv_indices": slots, "gather_kv_valid_length": counts}
        arguments |= {"cu_seqlens_k": torch.zeros_like(starts), "max_seqlen_k": len(rows)}
        arguments |= {"seqused_k": torch.full_like(counts, len(rows))}
    output = build(
        q=query_rope,
        q_v=query_nope,
        k=rows[..., kv_lora_rank:],
        v=rows[..., :kv_lora_rank],
        cu_seqlens_q=starts,
        max_seqlen_q=1,
        **arguments,
    )
    return {"output": output}


def flashmla_call(snapshot: Snapshot, _: Release) -> Call:
    pages = snapshot.operand("kv_cache").tensor
    is_packed = snapshot.scalars.get("kv_cache_dtype") == "fp8_ds_mla"
    if not (pages.shape[1] == _FP8_PAGE if is_packed else pages.dtype == torch.bfloat16):
        raise UnavailableError("this call needs a KV cache in bfloat16, or pages of fp8_ds_mla")
    call = Call(flashmla, {"softmax_scale": real(snapshot, "softmax_scale")})
    call.builds = builds.of_flashmla()
    return _with_operands(call, snapshot, is_joined=True, is_paged=is_packed)


def flashmla(
    build: Any,
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    slots: torch.Tensor,
    counts: torch.Tensor,
    kv_lora_rank: int,
    softmax_scale: float,
) -> dict[str, torch.Tensor]:
    kernels, heads = build(), query.shape[1]
    padded = torch.nn.functional.pad(query, (0, 0, 0, -heads % 64))
    if kv_cache.dtype == torch.bfloat16:
        rows = all_slots(kv_cache).unsqueeze(1)
        output, *_ = kernels.flash_mla_sparse_fwd(
            padded, rows, slots.unsqueeze(1), softmax_scale, topk_length=counts
        )
        return {"output": output[:, :heads]}
    output, _ = kernels.flash_mla_with_kvcache(
        q=padded.unsqueeze(0),
        k_cache=kv_cache.unsqueeze(2),
        block_table=None,
        cache_seqlens=None,
        head_dim_v=kv_lora_rank,
        tile_scheduler_metadata=kernels.get_mla_metadata()[0],
        is_fp8_kvcache=True,
        indices=slots.unsqueeze(0),
        softmax_scale=softmax_scale,
    )
    return {"output": output[0, :, :heads]}


def all_slots(kv_cache: torch.Tensor) -> torch.Tensor:
    """View the pages as one list of slots, in which the gaps between pages count too."""
    blocks, size, width = kv_cache.shape
    count = (blocks - 1) * (kv_cache.stride(0) // width) + size
    return kv_cache.as_strided((count, width), (width, 1))


def _with_operands(
    call: Call, snapshot: Snapshot, *, is_joined: bool, is_paged: bool = False
) -> Call:
    if others := snapshot.scalars.get("unmodelled"):
        raise UnavailableError(f"replay has no model of {others[0]}")
    rank = call.scalars["kv_lora_rank"] = integer(snapshot, "kv_lora_rank")
    names = ["query"] if "query" in snapshot.tensors else ["query_nope", "query_rope"]
    parts = [snapshot.operand(name).tensor for name in names]
    if is_joined == (len(names) == 1):
        call.add_saved(snapshot, *names)
    elif is_joined:
        call.add("query", torch.cat(parts, -1))
    else:
        call.add("query_nope", parts[0][..., :rank])
        call.add("query_rope", parts[0][..., rank:])
    _add_slots(call, snapshot, is_paged=is_paged)
    return call


def _add_slots(call: Call, snapshot: Snapshot, *, is_paged: bool) -> None:
    """Add the cache, with each page where it was, and the numbers of the slots that rows chose."""
    pages, ids = snapshot.operand("kv_cache"), snapshot.operand("block_ids").tensor.tolist()
    _, size, width = pages.tensor.shape
    strides = pages.source.strides if pages.source else [*pages.tensor.stride()]
    if strides[1:] != [width, 1] or (strides[0] % width and not is_paged):
        raise UnavailableError("the cache's strides do not make it a list of slots")
    step = size if is_paged else strides[0] // width
    limit = pages.source.shape[0] if pages.source else max(ids) + 1
    slots, wanted = [], {0}
    for rows in snapshot.operand("output").row_numbers().split(ROWS):
        chosen = chosen_by(snapshot, rows)
        blocks = chosen.blocks[chosen.is_real]
        if ((blocks < 0) | (blocks >= limit)).any():
            raise UnavailableError(
                "the block table points outside the cache, so a kernel would too"
            )
        wanted.update(blocks.unique().tolist())
        slots.append((chosen.blocks * step + chosen.offsets).where(chosen.is_real, -1).int())
    if missing := wanted - {0, *ids}:
        call.notes.append(f"Zeros stand for {len(missing):,} KV pages that were not kept.")
    call.add_scattered("kv_cache", pages, ids, wanted, strides)
    call.add("slots", numbers := torch.cat(slots))
    call.add("counts", (numbers >= 0).sum(1, dtype=torch.int32))
