"""How an attention call is replayed, changed by what-ifs, and cut down to some of its requests."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import as_integers
from nanprobe.numerics.fp8 import is_fp8
from nanprobe.operations.attention import ATTENTION, MERGE, MLA_DECODE, MLA_PREFILL
from nanprobe.operations.attention.kernels import mla_decode, ordinary, prefill, wrappers
from nanprobe.operations.attention.kernels.builds import FLASH_ATTENTION, FLASHMLA
from nanprobe.operations.attention.reference import paged_requests
from nanprobe.operations.common.call import Fork, Kernel, Prepare
from nanprobe.operations.common.replay import (
    CONTIGUOUS,
    REQUEST_ALONE,
    WIDER_DTYPE,
    ZERO_PADDING,
    Change,
    Replay,
    to_bfloat16,
    with_tensors,
)
from nanprobe.operations.common.rows import Part, gather, holding

_QUERIES = ("q", "query", "query_nope", "query_rope")


def zero_unused_slots(snapshot: Snapshot, _: Record) -> Snapshot | None:
    """Zero the null block, and the slots past each request's length or before its window."""
    if "kv_cache" not in snapshot.tensors:
        return None
    pages, size = snapshot.tensors["kv_cache"], snapshot.scalar("page_size")
    is_used = torch.zeros(len(pages.tensor), size, dtype=torch.bool)
    first_rows = snapshot.operand("query_start_loc").tensor.unique()
    for request in paged_requests(snapshot, first_rows):
        oldest = request.oldest_key(snapshot)
        for start, place in zip(itertools.count(0, size), request.places, strict=False):
            if place is not None:
                is_used[place, max(oldest - start, 0) : request.length - start] = True
    copy = gather(pages.tensor, torch.arange(len(pages.tensor)))
    as_integers(copy).movedim(snapshot.scalars.get("slot_axis", 1), 1)[~is_used] = 0
    return with_tensors(snapshot, {"kv_cache": replace(pages, tensor=copy)})


def low_block_ids(snapshot: Snapshot, _: Record) -> Snapshot | None:
    """Renumber the KV blocks from 1. The null block stays where it is."""
    if "kv_cache" not in snapshot.tensors:
        return None
    ids, table = snapshot.operand("block_ids"), snapshot.operand("block_table")
    named = torch.cat([ids.tensor, table.tensor.flatten(), ids.tensor.new_zeros(1)]).unique()
    named = named[named >= 0]
    if int(named[-1]) < len(named):
        return None

    def renumbered(saved: Saved) -> Saved:
        old = saved.tensor.long().contiguous()
        new = torch.searchsorted(named, old).where(old >= 0, old)
        return replace(saved, tensor=new.to(saved.tensor.dtype))

    return with_tensors(snapshot, {"block_ids": renumbered(ids), "block_table": renumbered(table)})


def unquantized_cache(snapshot: Snapshot, record: Record) -> Snapshot | None:
    """Widen to bfloat16. The scales of an FP8 cache go into its values, and then become 1."""
    wide = to_bfloat16(snapshot, record)
    if not (wide and (cache := snapshot.tensors.get("kv_cache")) and is_fp8(cache.tensor)):
        return wide
    for name, saved in snapshot.tensors.items():
        if is_fp8(saved.tensor):
            _apply_scale(name, wide.tensors[name].tensor, snapshot)
    scalars = wide.scalars | {"kv_cache_dtype": "auto", "bmm1_scale": None, "bmm2_scale": None}
    scalars |= dict.fromkeys(scalars.keys() & {"q_scale", "k_scale", "v_scale"}, 1.0)
    return replace(wide, scalars=scalars)


def _apply_scale(name: str, values: torch.Tensor, snapshot: Snapshot) -> None:
    if name in _QUERIES:
        values *= float(snapshot.scalar("q_scale"))
    elif name == "kv_cache":
        # In MLA, keys and values are the same bytes.
        parts = values.chunk(2, -1) if "v_scale" in snapshot.scalars else [values]
        for part, scale in zip(parts, ("k_scale", "v_scale"), strict=False):
            part *= float(snapshot.scalar(scale))


def _spans(snapshot: Snapshot) -> list[tuple[range, range]]:
    """Give each request's rows and keys at an attention site."""

    def between(name: str) -> list[range]:
        return [range(*pair) for pair in itertools.pairwise(snapshot.operand(name).tensor.tolist())]

    if "cu_seqlens_k" in snapshot.tensors:
        return list(zip(between("cu_seqlens_q"), between("cu_seqlens_k"), strict=False))
    if "block_table" in snapshot.tensors:
        lengths = map(range, snapshot.operand("seq_lens").tensor.tolist())
        return list(zip(between("query_start_loc"), lengths, strict=False))
    return []


def _reindex(snapshot: Snapshot, parts: Sequence[Part], padding: int) -> None:
    if "cu_seqlens_k" in snapshot.tensors:
        _index_keys(snapshot, parts)
    elif "block_table" in snapshot.tensors:
        _index_pages(snapshot, parts, padding)


def _index_keys(snapshot: Snapshot, parts: Sequence[Part]) -> None:
    queries = [len(part.rows) for part in parts]
    keys = [len(part.keys or ()) for part in parts]
    _set_index(snapshot, "cu_seqlens_q", [0, *itertools.accumulate(queries)])
    _set_index(snapshot, "cu_seqlens_k", [0, *itertools.accumulate(keys)])
    snapshot.scalars.update(max_seqlen_q=max(queries), max_seqlen_k=max(keys))


def _index_pages(snapshot: Snapshot, parts: Sequence[Part], padding: int) -> None:
    size, old = snapshot.scalar("page_size"), snapshot.operand("block_table").tensor
    old_lengths = snapshot.operand("seq_lens").tensor.tolist()
    table = []
    used = {0}
    for part in parts:
        keys, entries = part.keys or range(0), old[part.entry].tolist()
        blocks = entries[keys.start // size : -(-keys.stop // size)]
        used.update(blocks)
        # What lay past the length stays there: a kernel that reads it may be the fault.
        unused = entries[-(-old_lengths[part.entry] // size) :]
        table.append([*blocks, *unused, *[0] * len(entries)][: len(entries)])
    lengths = [len(part.keys or ()) for part in parts]
    # A graph freezes this at the model's limit, where it stays.
    if snapshot.scalars.get("max_seq_len") == max(old_lengths):
        snapshot.scalars["max_seq_len"] = max(lengths)
    if type(decodes := snapshot.scalars.get("num_decodes")) is int:
        snapshot.scalars["num_decodes"] = sum(part.entry < decodes for part in parts)
    queries = [len(part.rows) for part in parts] + [0] * padding
    _set_index(snapshot, "query_start_loc", [0, *itertools.accumulate(queries)])
    _set_index(snapshot, "seq_lens", lengths + [0] * padding)
    _set_index(snapshot, "block_table", table + [[0] * old.shape[1]] * padding)
    ids, pages = snapshot.operand("block_ids"), snapshot.operand("kv_cache")
    kept = torch.isin(ids.tensor, torch.tensor(sorted(used))).nonzero()[:, 0]
    snapshot.tensors["block_ids"] = replace(ids, tensor=ids.tensor[kept])
    snapshot.tensors["kv_cache"] = replace(pages, tensor=gather(pages.tensor, kept))


def _set_index(snapshot: Snapshot, name: str, values: list[int] | list[list[int]]) -> None:
    old: Saved = snapshot.tensors[name]
    snapshot.tensors[name] = holding(old, torch.tensor(values, dtype=old.tensor.dtype))


def _flash_attn(version: int, other_name: str | None = None) -> Kernel:
    prepare = partial(prefill.flash_attn_call, version)
    return Kernel(
        f"FA{version}", prepare, rf".*\bFA{version}\b", other_name=other_name, fork=FLASH_ATTENTION
    )


def _backend(
    name: str, prepare: Prepare, package: str = "vllm", fork: Fork | None = None
) -> Kernel:
    return Kernel(name, prepare, recorded_as=f"{name}$", packages=(package,), fork=fork)


def _wrapper(name: str, prepare: Prepare, backend: str) -> Kernel:
    return Kernel(name, prepare, recorded_as=f"{backend}$", packages=("flashinfer",))


_PAGED_WHAT_IFS = (
    ZERO_PADDING,
    Change(
        "zero_cache_tail",
        action="zeroing the cache's tails and null block",
        meaning="the kernel reads KV slots past a request's length, or before its window",
        edit=zero_unused_slots,
    ),
    CONTIGUOUS,
    replace(WIDER_DTYPE, edit=unquantized_cache),
    REQUEST_ALONE,
    Change(
        "low_block_ids",
        action="moving the blocks to low ids",
        meaning="an offset into the cache may wrap",
        edit=low_block_ids,
    ),
)
_ragged = partial(Replay, spans=_spans, reindex=_reindex)
_paged = partial(_ragged, what_ifs=_PAGED_WHAT_IFS, compact=low_block_ids)
REPLAYS = {
    MLA_PREFILL: _ragged(
        [
            _flash_attn(4, other_name="FLASH_ATTN"),  # vLLM's name, which means FA4 where it runs
            _flash_attn(3),
            _flash_attn(2),
            _backend("TRTLLM_RAGGED", prefill.trtllm_ragged_call, "flashinfer"),
            _wrapper("FLASHINFER_RAGGED", wrappers.ragged_call, "FlashInferMLA"),
        ]
    ),
    MERGE: Replay([Kernel("MERGE_ATTN_STATES", prefill.merge_call, "merge_attn_states")]),
    MLA_DECODE: _paged(
        [
            _backend("FLASHINFER_MLA", mla_decode.flashinfer_mla_call, "flashinfer"),
            _backend("FLASH_ATTN_MLA", mla_decode.flash_attn_mla_call, fork=FLASH_ATTENTION),
            _backend("FLASHMLA", mla_decode.flashmla_call, fork=FLASHMLA),
            _backend("TOKENSPEED_MLA", mla_decode.tokenspeed_call, "tokenspeed_mla"),
            _backend("TRITON_MLA", mla_decode.triton_mla_call),
            _wrapper("FLASHINFER_MLA_WRAPPER", wrappers.mla_call, "FlashInferMLA"),
        ]
    ),
    ATTENTION: _paged(
        [
            _backend("TRITON_ATTN", ordinary.triton_attn_call),
            _backend("FLASH_ATTN", ordinary.flash_attn_call, fork=FLASH_ATTENTION),
            _backend("FLASHINFER", ordinary.flashinfer_call, "flashinfer"),
            _wrapper("FLASHINFER_WRAPPER", wrappers.ordinary_call, "FlashInfer"),
        ]
    ),
}
